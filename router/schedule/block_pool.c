#include "router/schedule/block_pool.h"

#include <math.h>
#include <string.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/events/journal.h"

struct page {
    uint32_t next; /* In its block, or among the free pages. */

    /* The rest counts only in a block's first page. */
    uint32_t references, watchers;
    enum block_kind kind;
    bool published;
    struct holder *holder;
    TAILQ_ENTRY(page) link; /* In one of its holder's lists. */
    struct page *next_in_bucket;
    struct block_key key;
};

struct block_pool {
    struct cache_shape shape;
    bool renews, holds_states;
    struct journal *journal;
    struct page *pages;
    struct page **buckets; /* As many as there are pages. */
    struct heap holders;   /* Those with cached blocks, the heaviest first. */
    struct holder nobody;
    uint32_t cached_blocks[WATCHED_BY_SEVERAL + 1];
    uint32_t last_freed;
    /* Pages from here on have never been used. They are taken last of the free ones, since a CPU
     * worker pays for a page's memory when it is first written. */
    uint32_t first_untouched;
    struct cache_census census;
};

void holder_init(struct holder *holder, uint32_t weight)
{
    *holder = (struct holder){.weight = weight};
    for (size_t i = 0; i < COUNT_OF(holder->lists); i++) TAILQ_INIT(&holder->lists[i]);
}

struct block_pool *block_pool_create(uint32_t block_count, struct cache_shape shape, bool renews)
{
    const uint32_t page_count = block_count * cache_block_pages(shape);
    CHECK(page_count > 0);
    struct block_pool *pool = NEW(struct block_pool);
    pool->shape = shape;
    pool->renews = renews;
    pool->pages = NEW_ARRAY(struct page, page_count);
    pool->buckets = NEW_ARRAY(struct page *, page_count);
    holder_init(&pool->nobody, 1);
    pool->last_freed = BLOCK_NONE;
    pool->census = (struct cache_census){.free = page_count, .total = page_count};
    return pool;
}

void block_pool_destroy(struct block_pool *pool)
{
    if (!pool) return;
    heap_free(&pool->holders);
    free(pool->buckets);
    free(pool->pages);
    free(pool);
}

void block_pool_set_journal(struct block_pool *pool, struct journal *journal, bool holds_states)
{
    pool->journal = journal;
    pool->holds_states = holds_states;
}

static enum cache_part part_of(const struct block_pool *pool, const struct page *block)
{
    return pool->holds_states ? PART_STATE : (enum cache_part)block->kind;
}

struct cache_shape block_pool_shape(const struct block_pool *pool)
{
    return pool->shape;
}

uint32_t block_pool_room(const struct block_pool *pool)
{
    return pool->census.free + pool->census.cached;
}

uint32_t block_pool_owned_cached(const struct block_pool *pool)
{
    return pool->census.cached - pool->nobody.cached;
}

bool block_pool_has_cached(const struct block_pool *pool, enum watched watched)
{
    return pool->cached_blocks[watched] > 0;
}

/* The one who loses the next block, or NULL. */
static struct holder *heaviest(const struct block_pool *pool)
{
    return HEAP_OWNER(heap_top(&pool->holders), struct holder, node);
}

bool block_pool_has_unwatched_room(const struct block_pool *pool)
{
    return pool->census.free > 0 || (heaviest(pool) && !TAILQ_EMPTY(&heaviest(pool)->lists[WATCHED_BY_NONE]));
}

bool block_pool_has_room_for(const struct block_pool *pool, const struct holder *holder)
{
    const struct holder *loser = heaviest(pool);
    return pool->census.free > 0 || loser == &pool->nobody ||
           (loser && holder_load(loser) >= holder_load(holder));
}

static uint32_t pages_of(const struct block_pool *pool, enum block_kind kind)
{
    return kind == BLOCK_FULL ? pool->shape.full_pages : pool->shape.sliding_pages;
}

/* The link that points to the block with this key, or the NULL that ends its bucket. */
static struct page **link_to(struct block_pool *pool, enum block_kind kind, const struct block_key *key)
{
    uint64_t hash;
    memcpy(&hash, key->bytes + kind * sizeof hash, sizeof hash);
    struct page **link = &pool->buckets[hash % pool->census.total];
    while (*link && ((*link)->kind != kind || memcmp(&(*link)->key, key, sizeof *key) != 0))
        link = &(*link)->next_in_bucket;
    return link;
}

static struct page *look_up(struct block_pool *pool, enum block_kind kind, const struct block_key *key)
{
    return pages_of(pool, kind) ? *link_to(pool, kind, key) : NULL;
}

static void weigh(struct block_pool *pool, struct holder *holder)
{
    if (holder->cached == 0)
        heap_remove(&pool->holders, &holder->node);
    else
        heap_set(&pool->holders, &holder->node, holder == &pool->nobody ? -INFINITY : -holder_load(holder));
}

/* These two count a block as cached or as referenced, or no longer. */

static void set_cached(struct block_pool *pool, struct page *block, bool cached)
{
    const enum watched watched = MIN(block->watchers, WATCHED_BY_SEVERAL);
    if (cached)
        TAILQ_INSERT_TAIL(&block->holder->lists[watched], block, link);
    else
        TAILQ_REMOVE(&block->holder->lists[watched], block, link);
    const uint32_t pages = pages_of(pool, block->kind);
    pool->cached_blocks[watched] += cached ? 1 : -1U;
    pool->census.cached += cached ? pages : -pages;
    block->holder->cached += cached ? pages : -pages;
    weigh(pool, block->holder);
}

static void set_referenced(struct block_pool *pool, const struct page *block, bool referenced)
{
    const uint32_t pages = pages_of(pool, block->kind);
    pool->census.referenced += referenced ? pages : -pages;
    block->holder->referenced += referenced ? pages : -pages;
    weigh(pool, block->holder);
}

static void free_pages(struct block_pool *pool, uint32_t block)
{
    for (uint32_t page = block, next; page != BLOCK_NONE; page = next) {
        next = pool->pages[page].next;
        pool->pages[page].next = pool->last_freed;
        pool->last_freed = page;
        pool->census.free++;
    }
}

static void drop_cached(struct block_pool *pool, struct page *block)
{
    set_cached(pool, block, false);
    *link_to(pool, block->kind, &block->key) = block->next_in_bucket;
    block->published = false;
    free_pages(pool, (uint32_t)(block - pool->pages));
}

static void evict(struct block_pool *pool, struct page *block)
{
    journal_removed(pool->journal, part_of(pool, block), &block->key);
    drop_cached(pool, block);
}

/* The one that it loses next, or NULL. */
static struct page *first_cached(const struct holder *holder)
{
    for (size_t i = 0; i < COUNT_OF(holder->lists); i++)
        if (!TAILQ_EMPTY(&holder->lists[i])) return TAILQ_FIRST(&holder->lists[i]);
    return NULL;
}

static uint32_t take_page(struct block_pool *pool)
{
    if (pool->census.free == 0) evict(pool, first_cached(heaviest(pool)));
    pool->census.free--;
    const uint32_t page = pool->last_freed;
    if (page == BLOCK_NONE) return pool->first_untouched++;
    pool->last_freed = pool->pages[page].next;
    return page;
}

uint32_t block_pool_take(struct block_pool *pool, enum block_kind kind, struct holder *holder)
{
    CHECK(pages_of(pool, kind) <= block_pool_room(pool));
    uint32_t block = BLOCK_NONE;
    for (uint32_t i = 0; i < pages_of(pool, kind); i++) {
        const uint32_t page = take_page(pool);
        pool->pages[page] = (struct page){.next = block, .references = 1, .kind = kind, .holder = holder};
        block = page;
    }
    if (block != BLOCK_NONE) set_referenced(pool, &pool->pages[block], true);
    return block;
}

void block_pool_retain(struct block_pool *pool, uint32_t block)
{
    if (block != BLOCK_NONE) CHECK(pool->pages[block].references++ > 0);
}

void block_pool_release(struct block_pool *pool, uint32_t block)
{
    if (block == BLOCK_NONE) return;
    struct page *released = &pool->pages[block];
    CHECK(released->references > 0);
    if (--released->references > 0) return;
    set_referenced(pool, released, false);
    if (released->published)
        set_cached(pool, released, true);
    else
        free_pages(pool, block);
}

uint32_t block_pool_next_page(const struct block_pool *pool, uint32_t page)
{
    return pool->pages[page].next;
}

void block_pool_publish(struct block_pool *pool, uint32_t block, const struct block_key *key,
                        const struct block_content *content)
{
    if (block == BLOCK_NONE) return;
    struct page *published = &pool->pages[block];
    CHECK(published->references > 0 && !published->published);
    struct page *other = look_up(pool, published->kind, key);
    if (other && (other->references > 0 || !pool->renews)) return;
    if (other) {
        published->watchers = other->watchers;
        drop_cached(pool, other);
    } else {
        journal_stored(pool->journal, part_of(pool, published), key, content);
    }
    published->key = *key;
    published->published = true;
    published->next_in_bucket = NULL;
    *link_to(pool, published->kind, key) = published;
}

uint32_t block_pool_find(struct block_pool *pool, enum block_kind kind, const struct block_key *key,
                         struct holder *holder)
{
    struct page *block = look_up(pool, kind, key);
    if (!block) return BLOCK_NONE;
    if (block->references++ == 0) {
        set_cached(pool, block, false);
        block->holder = holder;
        set_referenced(pool, block, true);
    }
    return (uint32_t)(block - pool->pages);
}

void block_pool_disown(struct block_pool *pool, struct holder *holder)
{
    CHECK(holder->referenced == 0);
    for (struct page *block; (block = first_cached(holder));) {
        set_cached(pool, block, false);
        block->holder = &pool->nobody;
        set_cached(pool, block, true);
    }
}

void block_pool_watch(struct block_pool *pool, enum block_kind kind, const struct block_key *key,
                      bool watches)
{
    struct page *block = look_up(pool, kind, key);
    if (!block || (!watches && block->watchers == 0)) return;
    if (block->references == 0) set_cached(pool, block, false);
    block->watchers = watches ? block->watchers + 1 : block->watchers - 1;
    if (block->references == 0) set_cached(pool, block, true);
}

void block_pool_forget(struct block_pool *pool, enum block_kind kind, const struct block_key *key)
{
    struct page *block = look_up(pool, kind, key);
    if (block && block->references == 0 && block->watchers == 0) evict(pool, block);
}

enum block_state block_pool_peek(struct block_pool *pool, enum block_kind kind, const struct block_key *key)
{
    const struct page *block = look_up(pool, kind, key);
    if (!block) return BLOCK_ABSENT;
    return block->references > 0 ? BLOCK_REFERENCED : BLOCK_CACHED;
}

bool block_pool_lacks(struct block_pool *pool, enum block_kind kind, const struct block_key *key)
{
    return pages_of(pool, kind) > 0 && !look_up(pool, kind, key);
}

struct cache_census block_pool_census(const struct block_pool *pool)
{
    return pool->census;
}
