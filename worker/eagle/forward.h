/* What a head adds to the target's forward pass, and its own.
 *
 * A "feature" is what the head sees of one position of the target. Features are kept under the target's
 * block ids, like keys and values. The head's row at position p joins token p with feature p - 1, so it
 * depends on no later token, and a cached block suits every sequence that shares it. That is one position
 * later than heads are trained with, which changes nothing, since RoPE is relative. Position 0 has no row.
 *
 * A guess leaves the head's state as the feature of its position, where the next guess finds it. Verifying
 * then overwrites it with the target's. */
#pragma once

#include "worker/eagle/head.h"
#include "worker/model/decoder.h"

struct eagle {
    const struct eagle_head *head;
    const struct decoder *target;
    struct decoder *decoder; /* The head's. */

    /* Device memory. */
    float
        *features; /* [places, hidden], within the cache's pages. The owner sets it before the first pass. */
    void *joined;  /* Operands: two or three hidden vectors a row, side by side. */
    float *draft_logits;
};

/* From now on, `target` keeps its features. The device keeps any failure. */
void eagle_init(struct eagle *eagle, const struct eagle_head *head, struct decoder *target,
                const struct kv_cache *cache);
