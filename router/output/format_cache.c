#include "router/output/format_cache.h"

#include <pthread.h>
#include <sodium.h>

#include "common/memory.h"

enum { CACHE_ENTRIES = 64, MAX_ENTRY_BYTES = 256 << 10 };

struct entry {
    struct turn_key key;
    char *grammar; /* NULL if the entry is free. */
    size_t size;
    uint64_t last_use;
};

struct turn_cache {
    pthread_mutex_t mutex;
    struct entry entries[CACHE_ENTRIES];
    uint64_t uses;
};

struct turn_cache *turn_cache_create(void)
{
    struct turn_cache *cache = NEW(struct turn_cache);
    pthread_mutex_init(&cache->mutex, NULL);
    return cache;
}

void turn_cache_destroy(struct turn_cache *cache)
{
    for (size_t i = 0; i < CACHE_ENTRIES; i++) free(cache->entries[i].grammar);
    pthread_mutex_destroy(&cache->mutex);
    free(cache);
}

static void hash_part(crypto_generichash_state *state, const void *data, uint64_t bytes)
{
    crypto_generichash_update(state, (const uint8_t *)&bytes, sizeof bytes);
    if (bytes > 0) crypto_generichash_update(state, data, bytes);
}

struct turn_key turn_key_of(const struct turn_rules *rules, enum turn_opening opening)
{
    const struct tools *tools = rules->tools;
    const uint64_t named = tools->named ? (uint64_t)(tools->named - tools->items) : tools->count;
    const uint64_t numbers[] = {opening,       rules->only_calls,  tools->count,
                                tools->choice, tools->single_call, named};
    const char *answer = json_object_to_json_string_ext(rules->answer, JSON_C_TO_STRING_PLAIN);
    struct turn_key key;
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof key.bytes);
    hash_part(&state, numbers, sizeof numbers);
    hash_part(&state, answer, strlen(answer));
    hash_part(&state, rules->ending_ids, rules->ending_count * sizeof *rules->ending_ids);
    hash_part(&state, tools->allowed, tools->allowed ? tools->count * sizeof *tools->allowed : 0);
    for (uint32_t i = 0; i < tools->count; i++) {
        const struct tool *tool = &tools->items[i];
        hash_part(&state, tool->name.data, tool->name.size);
        hash_part(&state, tool->parameters_json.data, tool->parameters_json.size);
        hash_part(&state, &tool->strict, sizeof tool->strict);
    }
    crypto_generichash_final(&state, key.bytes, sizeof key.bytes);
    return key;
}

static bool holds(const struct entry *entry, const struct turn_key *key)
{
    return entry->grammar && memcmp(entry->key.bytes, key->bytes, sizeof key->bytes) == 0;
}

/* The key's own entry, or else the one to replace. */
static struct entry *entry_for(struct turn_cache *cache, const struct turn_key *key)
{
    struct entry *oldest = cache->entries;
    for (struct entry *entry = cache->entries; entry < cache->entries + CACHE_ENTRIES; entry++) {
        if (holds(entry, key)) return entry;
        if (entry->last_use < oldest->last_use) oldest = entry;
    }
    return oldest;
}

bool turn_cache_find(struct turn_cache *cache, const struct turn_key *key, struct buffer *out)
{
    pthread_mutex_lock(&cache->mutex);
    struct entry *entry = entry_for(cache, key);
    const bool is_there = holds(entry, key);
    if (is_there) {
        entry->last_use = ++cache->uses;
        buffer_append(out, (struct span){entry->grammar, entry->size});
    }
    pthread_mutex_unlock(&cache->mutex);
    return is_there;
}

void turn_cache_add(struct turn_cache *cache, const struct turn_key *key, struct span grammar)
{
    if (grammar.size > MAX_ENTRY_BYTES) return;
    pthread_mutex_lock(&cache->mutex);
    struct entry *entry = entry_for(cache, key);
    free(entry->grammar);
    *entry = (struct entry){*key, memory_duplicate(grammar.data, grammar.size), grammar.size, ++cache->uses};
    pthread_mutex_unlock(&cache->mutex);
}
