/* A ZeroMQ connection to one other process of the server, which notices when that is lost.
 *
 * ZeroMQ's own thread answers heartbeats, so a peer that is busy, for however long, is not taken for
 * one that has died or frozen. Losing the peer is ERROR_UNAVAILABLE. One thread. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/link_key.h"
#include "common/span.h"

struct channel;

enum channel_end {
    CHANNEL_BIND,
    CHANNEL_CONNECT,
    CHANNEL_CONNECT_ONCE, /* A second connection could go on past frames that the first has lost. */
};

enum { CHANNEL_FOREVER = -1, CHANNEL_ARRIVAL_MILLISECONDS = 60000 };

/* Send no more in one frame to an end that binds over TCP. It hangs up on much longer ones, since ZeroMQ
 * would hold a stranger's first frame whole before it asked for the key. */
enum { CHANNEL_FRAME_BYTES = 4 << 20 };

/* Opens the socket `name` in `folder`. `peer` is what errors call the other end. `context` is ZeroMQ's. */
struct channel *channel_open(void *context, const char *folder, const char *name, enum channel_end end,
                             const char *peer, struct error *err);

/* The same to another host; see common/link_key.h for `address`. An end that binds never reports a loss,
 * since any stranger can connect and leave. Its peer does. */
struct channel *channel_open_tcp(void *context, const struct link_key *key, struct address *address,
                                 enum channel_end end, const char *peer, struct error *err);
void channel_close(struct channel *channel);

/* Sends one frame. Only an end that binds waits, and only until its peer has first arrived. */
bool channel_send(struct channel *channel, struct span frame, bool more_follow, struct error *err);

bool channel_send_message(struct channel *channel, const ProtobufCMessage *message, bool more_follow,
                          struct error *err);

/* Fails if a peer has been lost, even though another may have taken its place. */
bool channel_check(struct channel *channel, struct error *err);

struct awakening {
    bool by_channel, by_descriptor[2];
};

/* Sleeps until channel_receive would not, or one of the descriptors is readable. -1 stands for none. */
struct awakening channel_wait_with(struct channel *channel, int first, int second);

/* Sleeps until channel_receive would not, but at most for so long, or for a heartbeat. Returns whether it
 * would not. */
bool channel_wait(struct channel *channel, uint32_t milliseconds);

/* The frame is valid until the next call. */
bool channel_receive(struct channel *channel, int timeout_milliseconds, struct span *frame,
                     struct error *err);

/* Whether the last frame's message has another. */
bool channel_has_more(const struct channel *channel);
