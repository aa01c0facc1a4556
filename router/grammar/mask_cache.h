/* Masks that were costly to work out, by the parser state that gave them. A loop in a grammar comes back to
 * the same state, and so do other outputs. Any thread. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct mask_key {
    uint64_t grammar; /* From 1, and never used again. */
    uint64_t state_hash[2];
};

struct mask_cache;

/* The caller owns the result, which takes memory only as it fills. */
struct mask_cache *mask_cache_create(uint32_t word_count);
void mask_cache_destroy(struct mask_cache *cache);

bool mask_cache_find(struct mask_cache *cache, const struct mask_key *key, uint32_t *words);
void mask_cache_store(struct mask_cache *cache, const struct mask_key *key, const uint32_t *words);
