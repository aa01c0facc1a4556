#include "router/schedule/prefix.h"

#include <sodium.h>

#include "common/bounds.h"
#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/events/journal.h"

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

struct block_key key_mixed(struct block_key key, const struct block_key *adapter)
{
    for (size_t i = 0; adapter && i < sizeof key.bytes; i++) key.bytes[i] ^= adapter->bytes[i];
    return key;
}

/* A block has one key, whether its tokens are a prompt's or an output's. */
static struct block_key key_of(uint32_t block, const struct block_key *before, struct keyed_tokens tokens)
{
    if (block < tokens.prompt.count) return tokens.prompt.keys[block];
    const struct block_key unmixed = key_mixed(*before, tokens.prompt.adapter);
    return key_mixed(hash_block(&unmixed, tokens.ids, block), tokens.prompt.adapter);
}

struct prompt_keys prompt_keys_create(struct block_key salt, struct ids prompt)
{
    const uint32_t count = prompt.count / TOKENS_PER_BLOCK;
    struct block_key *keys = NEW_ARRAY(struct block_key, count);
    for (uint32_t i = 0; i < count; i++) keys[i] = hash_block(i ? &keys[i - 1] : &salt, prompt.ids, i);
    return (struct prompt_keys){keys, count, NULL};
}

void prompt_keys_set_adapter(struct prompt_keys *keys, const struct block_key *adapter)
{
    keys->adapter = adapter;
    for (uint32_t i = 0; i < keys->count; i++) keys->keys[i] = key_mixed(keys->keys[i], adapter);
}

struct block_key salt_key(struct span cache_salt)
{
    return hash(HASHED_SALT, &(struct block_key){0}, cache_salt.data, cache_salt.size);
}

void prefix_release(struct prefix *prefix, struct block_pool *pool)
{
    /* Last first, so that the cache gives up a prefix's end before its beginning. */
    for (size_t i = prefix->blocks.count; i-- > 0;) {
        block_pool_release(pool, prefix_sliding_block(prefix, i));
        block_pool_release(pool, prefix->blocks.ids[i]);
    }
    id_list_free(&prefix->blocks);
    id_list_free(&prefix->sliding);
    *prefix = (struct prefix){0};
}

static void push_blocks(struct prefix *prefix, const struct block_pool *pool, uint32_t full, uint32_t sliding)
{
    id_list_push(&prefix->blocks, full);
    if (block_pool_shape(pool).sliding_pages) id_list_push(&prefix->sliding, sliding);
}

bool prefix_grow(struct prefix *prefix, struct block_pool *pool, uint32_t positions)
{
    while (prefix->blocks.count * TOKENS_PER_BLOCK < positions) {
        if (block_pool_room(pool) < cache_block_pages(block_pool_shape(pool))) return false;
        const uint32_t full = block_pool_take(pool, BLOCK_FULL, prefix->holder);
        push_blocks(prefix, pool, full, block_pool_take(pool, BLOCK_SLIDING, prefix->holder));
    }
    return true;
}

void prefix_slide(struct prefix *prefix, struct block_pool *pool)
{
    const uint32_t passed = cache_passed_blocks(block_pool_shape(pool), prefix->computed);
    for (; prefix->passed_blocks < passed; prefix->passed_blocks++) {
        block_pool_release(pool, prefix->sliding.ids[prefix->passed_blocks]);
        prefix->sliding.ids[prefix->passed_blocks] = BLOCK_NONE;
    }
}

struct found_prefix prefix_search(const struct prefix *prefix, struct block_pool *pool,
                                  struct block_pool *states, struct keyed_tokens tokens, uint32_t limit,
                                  enum search search)
{
    const struct cache_shape shape = block_pool_shape(pool);
    struct found_prefix found = {.blocks = prefix->keyed_blocks};
    struct block_key key = prefix->key;
    uint32_t referenced = 0, unbroken_from = 0;
    for (uint32_t block = prefix->keyed_blocks; block < limit / TOKENS_PER_BLOCK; block++) {
        key = key_of(block, &key, tokens);
        const enum block_state state = block_pool_peek(pool, BLOCK_FULL, &key);
        if (shape.full_pages && state == BLOCK_ABSENT) break;
        referenced += state == BLOCK_REFERENCED;
        if (block_pool_lacks(pool, BLOCK_SLIDING, &key)) unbroken_from = block + 1;
        found.matched_blocks = block + 1;
        if (unbroken_from <= cache_passed_blocks(shape, (block + 1) * TOKENS_PER_BLOCK) &&
            !(states && block_pool_lacks(states, BLOCK_FULL, &key)))
            found = (struct found_prefix){block + 1, referenced, block + 1};
        else if (search == SEARCH_NEAR)
            break;
    }
    return found;
}

uint32_t prefix_skip_cached(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens,
                            uint32_t end)
{
    const uint32_t start = prefix->computed;
    const uint32_t passed = cache_passed_blocks(block_pool_shape(pool), end * TOKENS_PER_BLOCK);
    for (; prefix->keyed_blocks < end; prefix->keyed_blocks++) {
        prefix->key = key_of(prefix->keyed_blocks, &prefix->key, tokens);
        const bool in_window = prefix->keyed_blocks >= passed;
        push_blocks(prefix, pool, block_pool_find(pool, BLOCK_FULL, &prefix->key, prefix->holder),
                    in_window ? block_pool_find(pool, BLOCK_SLIDING, &prefix->key, prefix->holder)
                              : BLOCK_NONE);
        prefix->computed += TOKENS_PER_BLOCK;
    }
    prefix_slide(prefix, pool);
    return prefix->computed - start;
}

void prefix_publish(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens,
                    struct span salt)
{
    for (; prefix->keyed_blocks < prefix->computed / TOKENS_PER_BLOCK; prefix->keyed_blocks++) {
        const uint32_t block = prefix->keyed_blocks;
        const struct block_key parent = prefix->key;
        const struct block_content content = {tokens.ids + (size_t)block * TOKENS_PER_BLOCK,
                                              block ? &parent : NULL, tokens.prompt.adapter, salt};
        prefix->key = key_of(block, &parent, tokens);
        block_pool_publish(pool, prefix->blocks.ids[block], &prefix->key, &content);
        block_pool_publish(pool, prefix_sliding_block(prefix, block), &prefix->key, &content);
    }
}

struct prefix prefix_share(const struct prefix *source, struct block_pool *pool, uint32_t positions)
{
    struct prefix shared = {.passed_blocks = cache_passed_blocks(block_pool_shape(pool), positions),
                            .computed = positions,
                            .keyed_blocks = MIN(source->keyed_blocks, positions / TOKENS_PER_BLOCK)};
    CHECK(positions <= source->computed && shared.passed_blocks >= source->passed_blocks);
    for (uint32_t i = 0; i < DIVIDE_UP(positions, TOKENS_PER_BLOCK); i++) {
        const uint32_t sliding = i < shared.passed_blocks ? BLOCK_NONE : prefix_sliding_block(source, i);
        block_pool_retain(pool, source->blocks.ids[i]);
        block_pool_retain(pool, sliding);
        push_blocks(&shared, pool, source->blocks.ids[i], sliding);
    }
    return shared;
}
