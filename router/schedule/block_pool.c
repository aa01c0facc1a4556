#include "router/schedule/block_pool.h"

#include <string.h>
#include <sys/queue.h>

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
    TAILQ_ENTRY(page) link; /* In one of `cached`. */
    struct page *next_in_bucket;
    struct block_key key;
};

TAILQ_HEAD(page_list, page);

struct block_pool {
    struct cache_shape shape;
    bool renews, holds_states;
    struct journal *journal;
    struct page *pages;
    struct page **buckets; /* As many as there are pages. */
    struct page_list cached[WATCHED_BY_SEVERAL + 1];
    uint32_t last_freed;
    /* Pages from here on have never been used. They are taken last of the free ones, since a CPU
     * worker pays for a page's memory when it is first written. */
    uint32_t first_untouched;
    struct cache_census census;
};

struct block_pool *block_pool_create(uint32_t block_count, struct cache_shape shape, bool renews)
{
    const uint32_t page_count = block_count * cache_block_pages(shape);
    CHECK(page_count > 0);
    struct block_pool *pool = NEW(struct block_pool);
    pool->shape = shape;
    pool->renews = renews;
    pool->pages = NEW_ARRAY(struct page, page_count);
    pool->buckets = NEW_ARRAY(struct page *, page_count);
    for (size_t i = 0; i < COUNT_OF(pool->cached); i++) TAILQ_INIT(&pool->cached[i]);
    pool->last_freed = BLOCK_NONE;
    pool->census = (struct cache_census){.free = page_count, .total = page_count};
    return pool;
}

void block_pool_destroy(struct block_pool *pool)
{
    if (!pool) return;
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

bool block_pool_has_cached(const struct block_pool *pool, enum watched watched)
{
    return !TAILQ_EMPTY(&pool->cached[watched]);
}

bool block_pool_has_unwatched_room(const struct block_pool *pool)
{
    return pool->census.free > 0 || block_pool_has_cached(pool, WATCHED_BY_NONE);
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

static struct page_list *list_of(struct block_pool *pool, const struct page *block)
{
    return &pool->cached[MIN(block->watchers, WATCHED_BY_SEVERAL)];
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
    pool->census.cached -= pages_of(pool, block->kind);
    TAILQ_REMOVE(list_of(pool, block), block, link);
    *link_to(pool, block->kind, &block->key) = block->next_in_bucket;
    block->published = false;
    free_pages(pool, (uint32_t)(block - pool->pages));
}

static void evict(struct block_pool *pool, struct page *block)
{
    journal_removed(pool->journal, part_of(pool, block), &block->key);
    drop_cached(pool, block);
}

static uint32_t take_page(struct block_pool *pool)
{
    for (const struct page_list *list = pool->cached; pool->census.free == 0; list++)
        if (!TAILQ_EMPTY(list)) evict(pool, TAILQ_FIRST(list));
    pool->census.free--;
    pool->census.referenced++;
    const uint32_t page = pool->last_freed;
    if (page == BLOCK_NONE) return pool->first_untouched++;
    pool->last_freed = pool->pages[page].next;
    return page;
}

uint32_t block_pool_take(struct block_pool *pool, enum block_kind kind)
{
    CHECK(pages_of(pool, kind) <= block_pool_room(pool));
    uint32_t block = BLOCK_NONE;
    for (uint32_t i = 0; i < pages_of(pool, kind); i++) {
        const uint32_t page = take_page(pool);
        pool->pages[page] = (struct page){.next = block, .references = 1, .kind = kind};
        block = page;
    }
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
    pool->census.referenced -= pages_of(pool, released->kind);
    if (released->published) {
        TAILQ_INSERT_TAIL(list_of(pool, released), released, link);
        pool->census.cached += pages_of(pool, released->kind);
    } else {
        free_pages(pool, block);
    }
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

uint32_t block_pool_find(struct block_pool *pool, enum block_kind kind, const struct block_key *key)
{
    struct page *block = look_up(pool, kind, key);
    if (!block) return BLOCK_NONE;
    if (block->references++ == 0) {
        TAILQ_REMOVE(list_of(pool, block), block, link);
        pool->census.cached -= pages_of(pool, kind);
        pool->census.referenced += pages_of(pool, kind);
    }
    return (uint32_t)(block - pool->pages);
}

void block_pool_watch(struct block_pool *pool, enum block_kind kind, const struct block_key *key,
                      bool watches)
{
    struct page *block = look_up(pool, kind, key);
    if (!block || (!watches && block->watchers == 0)) return;
    if (block->references == 0) TAILQ_REMOVE(list_of(pool, block), block, link);
    block->watchers = watches ? block->watchers + 1 : block->watchers - 1;
    if (block->references == 0) TAILQ_INSERT_TAIL(list_of(pool, block), block, link);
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
