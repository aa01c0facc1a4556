/* A runner of the tiny model that claims experts and a sliding first layer, for tests of what the runner
 * itself does about those. The layer still reads all positions, so its numbers are right only within a
 * window. */
#pragma once

#include "tests/unit/worker/support.h"

enum { CLAIMED_EXPERT_LAYERS = 3, CLAIMED_TOP_K = 3 };

/* The pick that is claimed for this row of every batch. */
static inline uint32_t claimed_expert(uint32_t layer, uint32_t row, uint32_t place)
{
    return (row * CLAIMED_EXPERT_LAYERS + layer) * CLAIMED_TOP_K + place;
}

/* Each block has one full page and one sliding page, with a window of one block. It has no drafter. */
struct tiny_worker paged_worker_create(struct tiny_options options);
