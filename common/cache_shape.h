/* How a sequence's blocks draw on the KV cache, which is one pool of equal pages. Router and workers agree on
 * it; which layer lies where in which page is each rank's own affair.
 *
 * A block's full pages are kept for as long as its sequence runs, and its sliding pages only while a row can
 * see them. The cache's size is given in whole blocks, with pages of both kinds. */
#pragma once

#include <stdint.h>

#include "common/bounds.h"
#include "common/numbers.h"

enum { MAX_BLOCK_PAGES = 16 };

struct cache_shape {
    uint32_t full_pages, sliding_pages; /* Of one block. From 1 to MAX_BLOCK_PAGES together. */
    uint32_t window_blocks;             /* How many blocks before its own a row reads of the sliding pages. */
};

/* Every layer keeps every position. */
static const struct cache_shape FLAT_CACHE = {.full_pages = 1};

static inline uint32_t cache_block_pages(struct cache_shape shape)
{
    return shape.full_pages + shape.sliding_pages;
}

/* The blocks whose sliding pages no row from `position` on reads. */
static inline uint32_t cache_passed_blocks(struct cache_shape shape, uint32_t position)
{
    const uint32_t block = position / TOKENS_PER_BLOCK;
    return shape.sliding_pages ? block - MIN(block, shape.window_blocks) : 0;
}

/* The blocks whose sliding pages a stream holds at most: its window, its own, and one for rows in flight. */
static inline uint32_t cache_sliding_blocks(struct cache_shape shape)
{
    return shape.window_blocks + 2;
}

/* The least size of a cache that holds one sequence of this length. */
static inline uint32_t cache_blocks_for(struct cache_shape shape, uint32_t tokens)
{
    const uint64_t blocks = DIVIDE_UP((uint64_t)tokens, TOKENS_PER_BLOCK);
    const uint64_t pages =
        blocks * shape.full_pages + MIN(blocks, cache_sliding_blocks(shape)) * shape.sliding_pages;
    return (uint32_t)DIVIDE_UP(pages, cache_block_pages(shape));
}

/* The longest sequence that a cache of this size holds. */
static inline uint64_t cache_longest_sequence(struct cache_shape shape, uint32_t block_count)
{
    const uint64_t saved_blocks = block_count - MIN(block_count, cache_sliding_blocks(shape));
    if (shape.full_pages == 0 && block_count >= cache_sliding_blocks(shape)) return UINT64_MAX;
    return (block_count + saved_blocks * shape.sliding_pages / MAX(shape.full_pages, 1)) * TOKENS_PER_BLOCK;
}
