/* The KV blocks that hold the first positions of a list of tokens, and how they are shared: through the
 * prefix cache, and between the branches of one prompt. */
#pragma once

#include "router/request/request.h"
#include "router/schedule/block_pool.h"

struct prefix {
    struct id_list blocks; /* One reference to each. */
    uint32_t computed;     /* Positions whose keys and values the blocks hold. */
    uint32_t keyed_blocks; /* Full blocks that have been found in the cache or offered to it. */
    struct block_key key;  /* Of the last of those, or the salt's. */
};

/* The key that comes before the first block's. */
struct block_key salt_key(struct span cache_salt);

/* The keys of a prompt's full blocks. */
struct prompt_keys {
    struct block_key *keys;
    uint32_t count;
};

/* The caller frees `keys`. */
struct prompt_keys prompt_keys_create(struct block_key salt, struct ids prompt);

/* A prompt and what follows it. Only what follows is left to be hashed. */
struct keyed_tokens {
    const uint32_t *ids;
    struct prompt_keys prompt;
};

/* Leaves it without blocks, and not to be used further. */
void prefix_release(struct prefix *prefix, struct block_pool *pool);

/* Takes blocks until `positions` fit. Returns false, keeping those taken, if the pool runs out. */
bool prefix_grow(struct prefix *prefix, struct block_pool *pool, uint32_t positions);

/* Goes on through cached blocks, but not past `limit` positions. It does nothing once the prefix has a
 * block of its own that is not full. Returns the positions gained. */
uint32_t prefix_skip_cached(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens,
                            uint32_t limit);

/* Offers the cache the blocks that have become full. */
void prefix_publish(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens);

/* A prefix of the first `positions` of `source`, with the same blocks. If the last block is not
 * full, only one of the two may write to it. */
struct prefix prefix_share(const struct prefix *source, struct block_pool *pool, uint32_t positions);
