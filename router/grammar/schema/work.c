#include "router/grammar/schema/work.h"

#include <xxhash.h>

#include "router/grammar/schema.h"

/* Each level takes a few hundred bytes of the stack. */
enum { MAX_DEPTH = 2048 };

struct table_entry {
    struct table_entry *next;
    void *value;
    uint64_t hash;
    size_t size;
    char key[];
};

bool work_spend(struct work *work, uint64_t steps)
{
    work->steps += steps;
    work->exhausted |= work->steps > SCHEMA_MAX_STEPS || work->arena.used_bytes > SCHEMA_MAX_MEMORY;
    return !work->exhausted;
}

bool work_enter(struct work *work)
{
    work->exhausted |= work->depth == MAX_DEPTH;
    if (!work_spend(work, 1)) return false;
    work->depth++;
    return true;
}

void work_leave(struct work *work)
{
    work->depth--;
}

void *work_grow(struct work *work, void *items, size_t count, size_t element_bytes)
{
    if (count & (count - 1)) return items;
    void *larger = arena_allocate(&work->arena, count ? 2 * count : 1, element_bytes);
    return count ? memcpy(larger, items, count * element_bytes) : larger;
}

/* No result depends on the hash, so its seed can be one that a caller cannot aim at. */
static uint64_t hash_of(struct span key)
{
    static const char placed_at_random;
    return XXH3_64bits_withSeed(key.data, key.size, (uintptr_t)&placed_at_random);
}

static struct table_entry *find_entry(const struct table *table, struct span key, uint64_t hash)
{
    struct table_entry *entry = table->capacity ? table->buckets[hash & (table->capacity - 1)] : NULL;
    while (entry && !(entry->hash == hash && span_equal((struct span){entry->key, entry->size}, key)))
        entry = entry->next;
    return entry;
}

static void link_entry(struct table *table, struct table_entry *entry)
{
    struct table_entry **bucket = &table->buckets[entry->hash & (table->capacity - 1)];
    entry->next = *bucket;
    *bucket = entry;
}

static void enlarge(struct work *work, struct table *table)
{
    const struct table old = *table;
    table->capacity = old.capacity ? 4 * old.capacity : 8;
    table->buckets = ARENA_ARRAY(&work->arena, struct table_entry *, table->capacity);
    for (size_t i = 0; i < old.capacity; i++) {
        for (struct table_entry *entry = old.buckets[i], *next; entry; entry = next) {
            next = entry->next;
            link_entry(table, entry);
        }
    }
}

void *table_find(const struct table *table, struct span key)
{
    const struct table_entry *entry = find_entry(table, key, hash_of(key));
    return entry ? entry->value : NULL;
}

void **table_place(struct work *work, struct table *table, struct span key)
{
    const uint64_t hash = hash_of(key);
    struct table_entry *entry = find_entry(table, key, hash);
    work_spend(work, 1 + key.size / 64);
    if (entry) return &entry->value;
    if (table->count++ == table->capacity) enlarge(work, table);
    entry = arena_allocate(&work->arena, 1, sizeof *entry + key.size);
    entry->hash = hash;
    entry->size = key.size;
    if (key.size) memcpy(entry->key, key.data, key.size);
    link_entry(table, entry);
    return &entry->value;
}
