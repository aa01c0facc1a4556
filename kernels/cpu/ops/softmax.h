/* The softmax of a tile of queries over one segment of keys, but for its division. */
#pragma once

#include "kernels/cpu/ops/segment.h"

enum { SCORE_STRIDE = SEGMENT_KEYS + TILE_PANELS * LANES }; /* A tile may write past the last block. */

/* Keys are counted from the segment's first. */
struct tile_scores {
    struct key_range visible[TILE_ROWS];
    float highest[TILE_ROWS], total[TILE_ROWS]; /* As in a partial. */
    alignas(CACHE_LINE_BYTES) float scores[TILE_ROWS][SCORE_STRIDE];
};

INLINE uint32_t block_start(uint32_t position)
{
    return position - position % TOKENS_PER_BLOCK;
}

/* Replaces the visible scores with weights, by factors_store, and sets `highest` and `total`. */
void ISA(cpu_weigh_scores)(struct tile_scores *tile, uint32_t rows, bool to_bf16);
