/* Deals out all that is kept of a block over its pages; see common/cache_shape.h. It only computes.
 *
 * Pages are equal, so memory that sliding layers give up serves any layer of any sequence. A sliding layer
 * may lie in a full page that has room left. Without sliding layers a block is one page, with its layers in
 * order, and on a CPU only the pages in use cost memory. */
#pragma once

#include "common/cache_shape.h"
#include "worker/model/kv_cache.h"

struct block_contents {
    struct kv_cache *target;
    /* A drafter catches up from position 0 when it is first asked, so all of its layers count as full. */
    struct kv_cache *drafter; /* May be NULL. */
    size_t feature_bytes;     /* Of one position, or 0. A block's features begin its first full page. */
};

/* The shape that wastes least. Ranks with other heads may prefer another, but can use this one. */
struct cache_shape paging_choose(struct block_contents contents, uint32_t context_tokens);

/* Gives every part its place. The result has no memory yet. */
struct cache_pages paging_place(struct block_contents contents, struct cache_shape shape);
