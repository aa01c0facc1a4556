#include "router/schedule/prefix.h"

#include <sodium.h>

#include "common/bounds.h"
#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"

/* The first byte keeps a salt from ever spelling what a block's hash reads. */
enum hashed { HASHED_SALT, HASHED_BLOCK };

static struct block_key hash(enum hashed kind, const struct block_key *before, const void *bytes, size_t size)
{
    const uint8_t tag = (uint8_t)kind;
    struct block_key key;
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof key.bytes);
    crypto_generichash_update(&state, &tag, sizeof tag);
    crypto_generichash_update(&state, before->bytes, sizeof before->bytes);
    crypto_generichash_update(&state, bytes, size);
    crypto_generichash_final(&state, key.bytes, sizeof key.bytes);
    return key;
}

static struct block_key hash_block(const struct block_key *before, const uint32_t *ids, uint32_t block)
{
    return hash(HASHED_BLOCK, before, ids + (size_t)block * TOKENS_PER_BLOCK, TOKENS_PER_BLOCK * sizeof *ids);
}

static struct block_key next_key(const struct prefix *prefix, struct keyed_tokens tokens)
{
    if (prefix->keyed_blocks < tokens.prompt.count) return tokens.prompt.keys[prefix->keyed_blocks];
    return hash_block(&prefix->key, tokens.ids, prefix->keyed_blocks);
}

struct prompt_keys prompt_keys_create(struct block_key salt, struct ids prompt)
{
    const uint32_t count = prompt.count / TOKENS_PER_BLOCK;
    struct block_key *keys = NEW_ARRAY(struct block_key, count);
    for (uint32_t i = 0; i < count; i++) keys[i] = hash_block(i ? &keys[i - 1] : &salt, prompt.ids, i);
    return (struct prompt_keys){keys, count};
}

struct block_key salt_key(struct span cache_salt)
{
    return hash(HASHED_SALT, &(struct block_key){0}, cache_salt.data, cache_salt.size);
}

void prefix_release(struct prefix *prefix, struct block_pool *pool)
{
    /* Last first, so that the cache gives up a prefix's end before its beginning. */
    for (size_t i = prefix->blocks.count; i-- > 0;) block_pool_release(pool, prefix->blocks.ids[i]);
    id_list_free(&prefix->blocks);
    *prefix = (struct prefix){0};
}

bool prefix_grow(struct prefix *prefix, struct block_pool *pool, uint32_t positions)
{
    while (prefix->blocks.count * TOKENS_PER_BLOCK < positions) {
        const uint32_t block = block_pool_take(pool);
        if (block == BLOCK_NONE) return false;
        id_list_push(&prefix->blocks, block);
    }
    return true;
}

uint32_t prefix_skip_cached(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens,
                            uint32_t limit)
{
    const uint32_t start = prefix->computed;
    while (prefix->keyed_blocks == prefix->blocks.count && prefix->computed + TOKENS_PER_BLOCK <= limit) {
        const struct block_key key = next_key(prefix, tokens);
        const uint32_t block = block_pool_find(pool, &key);
        if (block == BLOCK_NONE) break;
        id_list_push(&prefix->blocks, block);
        prefix->key = key;
        prefix->keyed_blocks++;
        prefix->computed += TOKENS_PER_BLOCK;
    }
    return prefix->computed - start;
}

void prefix_publish(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens)
{
    for (; prefix->keyed_blocks < prefix->computed / TOKENS_PER_BLOCK; prefix->keyed_blocks++) {
        prefix->key = next_key(prefix, tokens);
        block_pool_publish(pool, prefix->blocks.ids[prefix->keyed_blocks], &prefix->key);
    }
}

struct prefix prefix_share(const struct prefix *source, struct block_pool *pool, uint32_t positions)
{
    CHECK(positions <= source->computed);
    struct prefix shared = {.computed = positions,
                            .keyed_blocks = MIN(source->keyed_blocks, positions / TOKENS_PER_BLOCK)};
    if (shared.keyed_blocks > 0)
        shared.key = block_pool_key(pool, source->blocks.ids[shared.keyed_blocks - 1]);
    id_list_append(&shared.blocks, source->blocks.ids, DIVIDE_UP(positions, TOKENS_PER_BLOCK));
    for (size_t i = 0; i < shared.blocks.count; i++) block_pool_retain(pool, shared.blocks.ids[i]);
    return shared;
}
