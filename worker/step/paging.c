#include "worker/step/paging.h"

#include "common/memory.h"

enum { PART_ALIGNMENT = 256, FLAT_UNIT_BYTES = 8 << 10, SHARED_UNIT_BYTES = 1 << 10 };

/* What a further table for each sequence is taken to cost, as a share of the cache. */
static const double TABLE_COST = 1.0 / 512;

struct item {
    struct cache_part *part;
    size_t bytes;
    bool slides;
    uint32_t order;
};

struct items {
    struct item *items;
    uint32_t count;
    size_t first_bytes; /* What the first page holds before them. */
};

static void add_items(struct items *list, struct kv_cache *cache, bool may_slide)
{
    for (uint32_t i = 0; cache && i < cache->part_count; i++) {
        struct cache_part *part = &cache->parts[i];
        if (part->bytes == 0) continue;
        list->items[list->count] = (struct item){part, ROUND_UP(part->bytes, PART_ALIGNMENT),
                                                 may_slide && part->window > 0, list->count};
        list->count++;
    }
}

/* Those with the least choice of pages first, and then the largest. */
static int compare_items(const void *left, const void *right)
{
    const struct item *a = left, *b = right;
    if (a->slides != b->slides) return a->slides ? 1 : -1;
    if (a->bytes != b->bytes) return a->bytes < b->bytes ? 1 : -1;
    return (int)a->order - (int)b->order;
}

/* The caller frees `items`. */
static struct items list_items(struct block_contents contents)
{
    const size_t most = contents.target->part_count + (contents.drafter ? contents.drafter->part_count : 0);
    struct items list = {.items = NEW_ARRAY(struct item, most),
                         .first_bytes = ROUND_UP(contents.feature_bytes * TOKENS_PER_BLOCK, PART_ALIGNMENT)};
    add_items(&list, contents.target, true);
    add_items(&list, contents.drafter, false);
    qsort(list.items, list.count, sizeof *list.items, compare_items);
    return list;
}

/* Puts each item into the emptiest page that it may lie in. Returns the bytes of the fullest. */
static size_t deal(struct items list, struct cache_shape shape)
{
    size_t used_bytes[MAX_BLOCK_PAGES] = {list.first_bytes}, most_bytes = list.first_bytes;
    for (const struct item *item = list.items; item < list.items + list.count; item++) {
        const uint32_t tables = item->slides ? cache_block_pages(shape) : shape.full_pages;
        uint32_t table = 0;
        for (uint32_t other = 1; other < tables; other++)
            if (used_bytes[other] <= used_bytes[table]) table = other;
        item->part->table = table;
        item->part->offset_bytes = used_bytes[table];
        used_bytes[table] += item->bytes;
        most_bytes = MAX(most_bytes, used_bytes[table]);
    }
    return most_bytes;
}

/* The memory of a sequence that is twice as long as the window. */
static double cost_of(struct items list, struct cache_shape shape)
{
    return (double)deal(list, shape) * (2 * shape.full_pages + shape.sliding_pages) *
           (1 + TABLE_COST * cache_block_pages(shape));
}

struct cache_shape paging_choose(struct block_contents contents, uint32_t context_tokens)
{
    uint32_t window = 0;
    for (uint32_t i = 0; i < contents.target->part_count; i++)
        window = MAX(window, contents.target->parts[i].window);
    if (window == 0 || window >= context_tokens) return FLAT_CACHE;

    const struct items list = list_items(contents);
    const bool needs_full = list.first_bytes > 0 || !list.items[0].slides;
    struct cache_shape best = FLAT_CACHE;
    double least_cost = cost_of(list, best);
    for (uint32_t full = needs_full; full < MAX_BLOCK_PAGES; full++) {
        for (uint32_t sliding = 1; full + sliding <= MAX_BLOCK_PAGES; sliding++) {
            const struct cache_shape shape = {full, sliding, DIVIDE_UP(window - 1, TOKENS_PER_BLOCK)};
            const double cost = cost_of(list, shape);
            if (cost >= least_cost) continue;
            best = shape;
            least_cost = cost;
        }
    }
    free(list.items);
    return best;
}

/* Features are found by their index, so a page must be a whole number of them. */
static size_t page_unit_bytes(struct cache_shape shape, size_t feature_bytes)
{
    if (feature_bytes == 0) return cache_block_pages(shape) == 1 ? FLAT_UNIT_BYTES : SHARED_UNIT_BYTES;
    size_t bytes = feature_bytes;
    while (bytes % PART_ALIGNMENT != 0) bytes *= 2;
    return bytes;
}

struct cache_pages paging_place(struct block_contents contents, struct cache_shape shape)
{
    const struct items list = list_items(contents);
    const size_t unit_bytes = page_unit_bytes(shape, contents.feature_bytes), used_bytes = deal(list, shape);
    free(list.items);
    /* With a stride of a large power of two, all blocks of a layer would compete for the same cache sets. */
    const size_t page_bytes = (DIVIDE_UP(used_bytes, unit_bytes) | 1) * unit_bytes;
    return (struct cache_pages){
        .page_bytes = page_bytes,
        .tables = cache_block_pages(shape),
        .places_per_page = contents.feature_bytes ? (uint32_t)(page_bytes / contents.feature_bytes) : 0,
    };
}
