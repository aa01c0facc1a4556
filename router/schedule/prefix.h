/* The KV blocks that hold the first positions of a list of tokens, and how they are shared: through the
 * prefix cache, and between the branches of one prompt. */
#pragma once

#include "router/request/request.h"
#include "router/schedule/block_pool.h"

struct prefix {
    /* One reference to each. If the cache has no full pages, `blocks` are all BLOCK_NONE. If it has no
     * sliding ones, `sliding` is empty; otherwise it is as long, and BLOCK_NONE before `passed_blocks`. */
    struct id_list blocks, sliding;
    struct holder *holder; /* Of the blocks that it takes or finds. */
    uint32_t passed_blocks;
    uint32_t computed;     /* Positions whose keys and values the blocks hold. */
    uint32_t keyed_blocks; /* Full blocks that have been found in the cache or offered to it. */
    struct block_key key;  /* Of the last of those, or the salt's. */
};

static inline uint32_t prefix_sliding_block(const struct prefix *prefix, size_t index)
{
    return index < prefix->sliding.count ? prefix->sliding.ids[index] : BLOCK_NONE;
}

struct block_counts {
    uint32_t full, sliding;
};

/* The key that comes before the first block's. */
struct block_key salt_key(struct span cache_salt);

/* Under an adapter, every key is the base's with the adapter's mixed in. Mixing twice undoes it. */
struct block_key key_mixed(struct block_key key, const struct block_key *adapter);

/* The keys of a prompt's full blocks. */
struct prompt_keys {
    struct block_key *keys;
    uint32_t count;
    const struct block_key *adapter; /* Or NULL. */
};

/* The caller frees `keys`. */
struct prompt_keys prompt_keys_create(struct block_key salt, struct ids prompt);

/* `adapter` must stay valid for as long as the keys are used. */
void prompt_keys_set_adapter(struct prompt_keys *keys, const struct block_key *adapter);

/* A prompt and what follows it. Only what follows is left to be hashed. */
struct keyed_tokens {
    const uint32_t *ids;
    struct prompt_keys prompt;
};

/* Leaves it without blocks, and not to be used further. */
void prefix_release(struct prefix *prefix, struct block_pool *pool);

/* Takes blocks until `positions` fit. Returns false, keeping those taken, if the pool runs out. */
bool prefix_grow(struct prefix *prefix, struct block_pool *pool, uint32_t positions);

/* Gives up the sliding blocks that no row from `computed` on reads. */
void prefix_slide(struct prefix *prefix, struct block_pool *pool);

/* A prefix can go on from where the cache has all full blocks before, and the sliding ones of one window. If
 * there is a pool of `states`, that must have a snapshot there too. A far search looks past what is missing
 * of those two for such a place, and so takes time even if it finds none. */
enum search { SEARCH_NEAR, SEARCH_FAR };

struct found_prefix {
    uint32_t blocks;            /* With the prefix's own. */
    uint32_t referenced_blocks; /* The full ones that were found and that others hold. */
    uint32_t matched_blocks;    /* How far the full ones reach. */
};

/* How far a prefix whose blocks are all keyed could go on, but not past `limit` positions. It changes
 * nothing. */
struct found_prefix prefix_search(const struct prefix *prefix, struct block_pool *pool,
                                  struct block_pool *states, struct keyed_tokens tokens, uint32_t limit,
                                  enum search search);

/* Goes on through the blocks that a search has just found, to `end` of them. Returns the positions gained. */
uint32_t prefix_skip_cached(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens,
                            uint32_t end);

/* Offers the cache the blocks that have become full. `salt` is the client's, for the pool's journal. */
void prefix_publish(struct prefix *prefix, struct block_pool *pool, struct keyed_tokens tokens,
                    struct span salt);

/* A prefix of the first `positions` of `source`, with the same blocks. `source` must hold their window.
 * If the last block is not full, only one of the two may write to it. The caller sets its `key` and `holder`.
 */
struct prefix prefix_share(const struct prefix *source, struct block_pool *pool, uint32_t positions);
