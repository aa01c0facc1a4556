#include "router/schedule/mask_table.h"

#include <string.h>
#include <sys/queue.h>
#include <xxhash.h>

#include "common/memory.h"

struct place {
    TAILQ_ENTRY(place) by_use;
    LIST_ENTRY(place) in_bucket;
    uint64_t hash;
    uint32_t *words; /* NULL until it is first written. */
};

LIST_HEAD(bucket, place);

struct mask_table {
    uint32_t place_count;
    size_t mask_bytes;
    struct place *places;
    struct bucket *buckets;     /* [place_count] */
    TAILQ_HEAD(, place) by_use; /* The next to be written is first. */
};

struct mask_table *mask_table_create(uint32_t place_count, uint32_t mask_words)
{
    struct mask_table *table = NEW(struct mask_table);
    table->place_count = place_count;
    table->mask_bytes = mask_words * sizeof(uint32_t);
    table->places = NEW_ARRAY(struct place, place_count);
    table->buckets = NEW_ARRAY(struct bucket, place_count);
    TAILQ_INIT(&table->by_use);
    for (uint32_t i = 0; i < place_count; i++) TAILQ_INSERT_TAIL(&table->by_use, &table->places[i], by_use);
    return table;
}

void mask_table_destroy(struct mask_table *table)
{
    if (!table) return;
    for (uint32_t i = 0; i < table->place_count; i++) free(table->places[i].words);
    free(table->places);
    free(table->buckets);
    free(table);
}

/* Only the latest place with that hash is looked at, so colliding masks cost no more than new ones. */
static struct place *look_up(const struct mask_table *table, const uint32_t *words, uint64_t hash)
{
    struct place *place;
    LIST_FOREACH(place, &table->buckets[hash % table->place_count], in_bucket)
    if (place->hash == hash) return memcmp(place->words, words, table->mask_bytes) == 0 ? place : NULL;
    return NULL;
}

static struct place *write_oldest(struct mask_table *table, const uint32_t *words, uint64_t hash)
{
    struct place *place = TAILQ_FIRST(&table->by_use);
    if (place->words) {
        LIST_REMOVE(place, in_bucket);
        memcpy(place->words, words, table->mask_bytes);
    } else {
        place->words = memory_duplicate(words, table->mask_bytes);
    }
    place->hash = hash;
    LIST_INSERT_HEAD(&table->buckets[hash % table->place_count], place, in_bucket);
    return place;
}

bool mask_table_find(struct mask_table *table, const uint32_t *words, uint32_t *place)
{
    const uint64_t hash = XXH3_64bits(words, table->mask_bytes);
    struct place *found = look_up(table, words, hash);
    struct place *used = found ? found : write_oldest(table, words, hash);
    TAILQ_REMOVE(&table->by_use, used, by_use);
    TAILQ_INSERT_TAIL(&table->by_use, used, by_use);
    *place = (uint32_t)(used - table->places);
    return found != NULL;
}
