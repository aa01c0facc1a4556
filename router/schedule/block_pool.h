/* Tracks the blocks of the KV cache; holds no tensor data. A block is free, referenced, or cached: no
 * longer referenced but still findable by its key, until its room is needed. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define BLOCK_NONE UINT32_MAX

/* Stands for a salt and all the tokens up to a block's end. Requests of different users meet by these
 * keys, so they are cryptographic hashes. */
struct block_key {
    uint8_t bytes[32];
};

struct block_pool;

struct block_pool *block_pool_create(uint32_t block_count);
void block_pool_destroy(struct block_pool *pool);

/* A block with one reference, or BLOCK_NONE. Takes a free one, or else the one cached longest. */
uint32_t block_pool_take(struct block_pool *pool);
void block_pool_retain(struct block_pool *pool, uint32_t block);
void block_pool_release(struct block_pool *pool, uint32_t block);

/* Makes a full block findable, unless another already has the key. */
void block_pool_publish(struct block_pool *pool, uint32_t block, const struct block_key *key);

/* The key that a referenced block was published with, even if another had it. */
struct block_key block_pool_key(const struct block_pool *pool, uint32_t block);

/* The block with this key and one more reference, or BLOCK_NONE. */
uint32_t block_pool_find(struct block_pool *pool, const struct block_key *key);

enum block_state { BLOCK_ABSENT, BLOCK_CACHED, BLOCK_REFERENCED };

/* What block_pool_find would find. It changes nothing. */
enum block_state block_pool_peek(struct block_pool *pool, const struct block_key *key);

struct block_census {
    uint32_t free, cached, referenced, total;
};

struct block_census block_pool_census(const struct block_pool *pool);
