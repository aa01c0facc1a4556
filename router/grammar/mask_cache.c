#include "router/grammar/mask_cache.h"

#include <pthread.h>
#include <string.h>

#include "common/memory.h"
#include "router/grammar/bounds.h"

enum { MOST_SLOTS = 4096 };

struct slot {
    struct mask_key key;
    uint32_t *words;
};

/* A key has one slot, which it takes from whichever had it. */
struct mask_cache {
    pthread_mutex_t mutex;
    size_t mask_bytes, slot_count;
    struct slot slots[MOST_SLOTS];
};

struct mask_cache *mask_cache_create(uint32_t word_count)
{
    struct mask_cache *cache = NEW(struct mask_cache);
    pthread_mutex_init(&cache->mutex, NULL);
    cache->mask_bytes = word_count * sizeof(uint32_t);
    const size_t fitting = ((size_t)MASK_CACHE_MIB << 20) / cache->mask_bytes;
    cache->slot_count = fitting < MOST_SLOTS ? fitting : MOST_SLOTS;
    return cache;
}

void mask_cache_destroy(struct mask_cache *cache)
{
    if (!cache) return;
    for (size_t i = 0; i < cache->slot_count; i++) free(cache->slots[i].words);
    pthread_mutex_destroy(&cache->mutex);
    free(cache);
}

static struct slot *slot_of(struct mask_cache *cache, const struct mask_key *key)
{
    return &cache->slots[(key->state_hash[0] + key->grammar) % cache->slot_count];
}

bool mask_cache_find(struct mask_cache *cache, const struct mask_key *key, uint32_t *words)
{
    const struct slot *slot = slot_of(cache, key);
    pthread_mutex_lock(&cache->mutex);
    const bool found = memcmp(&slot->key, key, sizeof *key) == 0;
    if (found) memcpy(words, slot->words, cache->mask_bytes);
    pthread_mutex_unlock(&cache->mutex);
    return found;
}

void mask_cache_store(struct mask_cache *cache, const struct mask_key *key, const uint32_t *words)
{
    struct slot *slot = slot_of(cache, key);
    pthread_mutex_lock(&cache->mutex);
    if (!slot->words) slot->words = memory_allocate(1, cache->mask_bytes);
    slot->key = *key;
    memcpy(slot->words, words, cache->mask_bytes);
    pthread_mutex_unlock(&cache->mutex);
}
