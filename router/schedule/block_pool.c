#include "router/schedule/block_pool.h"

#include <string.h>
#include <sys/queue.h>

#include "common/check.h"
#include "common/memory.h"

struct block {
    TAILQ_ENTRY(block) link; /* In `free` or `cached`, while it has no reference. */
    struct block *next_in_bucket;
    struct block_key key;
    uint32_t references;
    bool published;
};

TAILQ_HEAD(block_list, block);

struct block_pool {
    struct block *blocks;
    struct block **buckets; /* As many as there are blocks. */
    struct block_list free, cached;
    /* Blocks from here on have never been used. They are taken last of the free ones, since a CPU
     * worker pays for a block's memory when it is first written. */
    uint32_t first_untouched;
    struct block_census census;
};

struct block_pool *block_pool_create(uint32_t block_count)
{
    CHECK(block_count > 0);
    struct block_pool *pool = NEW(struct block_pool);
    pool->blocks = NEW_ARRAY(struct block, block_count);
    pool->buckets = NEW_ARRAY(struct block *, block_count);
    TAILQ_INIT(&pool->free);
    TAILQ_INIT(&pool->cached);
    pool->census = (struct block_census){.free = block_count, .total = block_count};
    return pool;
}

void block_pool_destroy(struct block_pool *pool)
{
    if (!pool) return;
    free(pool->buckets);
    free(pool->blocks);
    free(pool);
}

/* The link that points to the block with this key, or the NULL that ends its bucket. */
static struct block **link_to(struct block_pool *pool, const struct block_key *key)
{
    uint64_t hash;
    memcpy(&hash, key->bytes, sizeof hash);
    struct block **link = &pool->buckets[hash % pool->census.total];
    while (*link && memcmp(&(*link)->key, key, sizeof *key) != 0) link = &(*link)->next_in_bucket;
    return link;
}

static struct block *take_free(struct block_pool *pool)
{
    pool->census.free--;
    struct block *block = TAILQ_FIRST(&pool->free);
    if (!block) return &pool->blocks[pool->first_untouched++];
    TAILQ_REMOVE(&pool->free, block, link);
    return block;
}

static struct block *take_cached(struct block_pool *pool)
{
    pool->census.cached--;
    struct block *block = TAILQ_FIRST(&pool->cached);
    TAILQ_REMOVE(&pool->cached, block, link);
    *link_to(pool, &block->key) = block->next_in_bucket;
    block->published = false;
    return block;
}

uint32_t block_pool_take(struct block_pool *pool)
{
    if (pool->census.free == 0 && pool->census.cached == 0) return BLOCK_NONE;
    struct block *block = pool->census.free > 0 ? take_free(pool) : take_cached(pool);
    block->references = 1;
    pool->census.referenced++;
    return (uint32_t)(block - pool->blocks);
}

void block_pool_retain(struct block_pool *pool, uint32_t block)
{
    CHECK(pool->blocks[block].references++ > 0);
}

void block_pool_release(struct block_pool *pool, uint32_t block)
{
    struct block *released = &pool->blocks[block];
    CHECK(released->references > 0);
    if (--released->references > 0) return;
    pool->census.referenced--;
    if (released->published) {
        TAILQ_INSERT_TAIL(&pool->cached, released, link);
        pool->census.cached++;
    } else {
        TAILQ_INSERT_HEAD(&pool->free, released, link);
        pool->census.free++;
    }
}

void block_pool_publish(struct block_pool *pool, uint32_t block, const struct block_key *key)
{
    struct block *published = &pool->blocks[block];
    CHECK(published->references > 0 && !published->published);
    published->key = *key;
    struct block **link = link_to(pool, key);
    if (*link) return;
    published->published = true;
    published->next_in_bucket = NULL;
    *link = published;
}

struct block_key block_pool_key(const struct block_pool *pool, uint32_t block)
{
    return pool->blocks[block].key;
}

uint32_t block_pool_find(struct block_pool *pool, const struct block_key *key)
{
    struct block *block = *link_to(pool, key);
    if (!block) return BLOCK_NONE;
    if (block->references++ == 0) {
        TAILQ_REMOVE(&pool->cached, block, link);
        pool->census.cached--;
        pool->census.referenced++;
    }
    return (uint32_t)(block - pool->blocks);
}

enum block_state block_pool_peek(struct block_pool *pool, const struct block_key *key)
{
    const struct block *block = *link_to(pool, key);
    if (!block) return BLOCK_ABSENT;
    return block->references > 0 ? BLOCK_REFERENCED : BLOCK_CACHED;
}

struct block_census block_pool_census(const struct block_pool *pool)
{
    return pool->census;
}
