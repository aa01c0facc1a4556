/* Spells KV events in MessagePack, as llm-d reads them; see docs/gateways.md. One thread. */
#pragma once

#include "router/events/journal.h"

/* A block as subscribers know it. */
struct told_block {
    uint64_t hash, parent_hash;
    bool is_first; /* It then has a salt, which may be empty, and no parent. */
    struct span salt;
    const uint32_t *ids; /* [TOKENS_PER_BLOCK] */
    const char *adapter; /* Its name, or NULL. */
};

enum { BATCH_BYTES = 128 << 10 };

struct batch;

/* `send` gets each message's payload, of about BATCH_BYTES at most. */
struct batch *batch_create(void (*send)(void *context, struct span payload), void *context);
void batch_destroy(struct batch *batch);

void batch_store(struct batch *batch, enum cache_part part, const struct told_block *block);
void batch_remove(struct batch *batch, enum cache_part part, uint64_t hash);

/* Later events describe a cache of this shape. */
void batch_clear(struct batch *batch, struct cache_shape shape);

bool batch_is_empty(const struct batch *batch);

/* Sends the events so far, even if there are none. */
void batch_send(struct batch *batch);
