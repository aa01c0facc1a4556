/* Publishes KV events, on a thread of its own, from what the scheduler writes into a journal. */
#pragma once

#include "common/settings.h"
#include "router/events/channel.h"
#include "router/events/journal.h"

struct publisher_limits {
    size_t journal_bytes;
    struct history_limits history;
};

/* docs/gateways.md lists these. */
static const struct publisher_limits PUBLISHER_LIMITS = {64 << 20, {100000, 64 << 20}};

struct publisher;

/* Sets `*publisher`, unless the flags ask for no events. `model` is its name, for the default topic. */
bool publisher_start(const struct settings *settings, const char *model, struct publisher_limits limits,
                     struct publisher **publisher, struct error *err);

/* Sends what the journal still has. It may be NULL. */
void publisher_stop(struct publisher *publisher);

/* NULL if `publisher` is. */
struct journal *publisher_journal(const struct publisher *publisher);
