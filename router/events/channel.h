/* The ZeroMQ sockets of KV events: numbers messages, publishes them, and keeps them for replay. It never
 * waits for a subscriber. One thread at a time. */
#pragma once

#include "common/error.h"
#include "common/span.h"

/* How much is kept for replay, besides the messages with which a history begins. */
struct history_limits {
    size_t messages, bytes;
};

struct channel;

/* `replay_endpoint` may be NULL. `topic` must outlive the result. */
struct channel *channel_open(const char *endpoint, const char *replay_endpoint, const char *topic,
                             struct history_limits limits, struct error *err);
void channel_close(struct channel *channel);

void channel_send(struct channel *channel, struct span payload);

/* Waits so long, or until there is a subscriber or a request. Returns whether any subscriber has joined. */
bool channel_wait(struct channel *channel, int milliseconds);

/* Answers one request for a replay, if there is any. */
void channel_replay(struct channel *channel);

bool channel_history_is_full(const struct channel *channel);

/* Forgets all messages, and numbers the next ones from 0. `begin` sends those that a subscriber needs to
 * start from nothing. */
void channel_begin_history(struct channel *channel, void (*begin)(void *context), void *context);
