/* A model's adapters. All its decoders apply them, so its own low-bit drafter does too. Their passes never
 * overlap. */
#pragma once

#include "worker/lora/pool.h"

struct adapters {
    struct lora_targets targets;
    size_t most_sums; /* The floats that a row of a batch gives any epilogue. */

    /* These are NULL unless there is memory for adapters. */
    struct lora_pool *pool;
    float *sums;   /* Device memory, where sums wait for their terms. */
    bool *touched; /* For each matrix: whether the pass at hand may change it. */

    /* Device memory with the place of each row of the pass at hand, and of each that is getting logits. NULL
     * if it has no adapter. */
    const uint32_t *row_places, *logit_places;
};

/* These set `touched`: for a record, which must serve any adapters, or for those in the places, of which 0 is
 * none. */
void adapters_touch_all(const struct adapters *adapters);
void adapters_touch_only(const struct adapters *adapters, const uint32_t *places, uint32_t count);
