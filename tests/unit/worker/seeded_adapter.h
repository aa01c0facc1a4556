/* Adapters with random numbers, for a tiny worker that has a pool. Empty that before the device goes. */
#pragma once

#include "tests/unit/worker/support.h"

struct seeded_adapter {
    uint64_t seed;
    uint32_t rank;
    const char *modules; /* It changes those that have this in their names, or with NULL all. */
};

/* The arena owns the result. */
struct lora_source seeded_source(struct seeded_adapter adapter, const struct lora_targets *targets,
                                 struct arena *arena);

struct lora_pool *tiny_pool(struct tiny_worker worker);

/* Moves others if it must. Returns false if the pool has no room. */
bool seeded_adapter_load(struct tiny_worker worker, uint32_t place, struct seeded_adapter adapter);
