#include "router/schedule/adapter_table.h"

#include <math.h>
#include <sodium.h>

#include "common/check.h"
#include "common/memory.h"

/* Between tries to load a lost version. docs/operations.md lists it. */
enum { LONGEST_REST_SECONDS = 60 };

struct adapter_table {
    TAILQ_HEAD(, adapter) versions;
    uint32_t places, most_names;
    struct id_list free_places, leaving;
    void (*release_files)(void *files);

    struct adapter *reading;
    double reading_seconds; /* When that began. */

    struct adapter *coming;
    double evict_seconds;
    bool lacked_room;   /* At its last try. */
    bool room_has_come; /* Since that try began. */
};

struct block_key adapter_key(const uint64_t hash[2])
{
    struct block_key key;
    crypto_generichash(key.bytes, sizeof key.bytes, (const uint8_t *)hash, 2 * sizeof *hash, NULL, 0);
    return key;
}

struct fingerprint adapter_fingerprint(const struct adapter *adapter, struct fingerprint base)
{
    if (!adapter) return base;
    uint8_t hash[FINGERPRINT_HASH_BYTES];
    crypto_generichash(hash, sizeof hash, (const uint8_t *)base.text, strlen(base.text), adapter->key.bytes,
                       sizeof adapter->key.bytes);
    return fingerprint_of_hash(hash);
}

struct adapter_table *adapter_table_create(uint32_t places, uint32_t most_names,
                                           void (*release_files)(void *files))
{
    struct adapter_table *table = NEW(struct adapter_table);
    *table =
        (struct adapter_table){.places = places, .most_names = most_names, .release_files = release_files};
    TAILQ_INIT(&table->versions);
    for (uint32_t place = places; place > 0; place--) id_list_push(&table->free_places, place);
    return table;
}

static void forget(struct adapter_table *table, struct adapter *adapter)
{
    CHECK(adapter->job_count == 0);
    TAILQ_REMOVE(&table->versions, adapter, link);
    if (adapter->place) id_list_push(&table->free_places, adapter->place);
    if (table->reading == adapter) table->reading = NULL;
    table->room_has_come = true;
    if (adapter->files) table->release_files(adapter->files);
    free(adapter->name);
    free(adapter->folder);
    free(adapter);
}

void adapter_table_destroy(struct adapter_table *table)
{
    for (struct adapter *adapter = TAILQ_FIRST(&table->versions), *next; adapter; adapter = next) {
        next = TAILQ_NEXT(adapter, link);
        forget(table, adapter);
    }
    id_list_free(&table->free_places);
    id_list_free(&table->leaving);
    free(table);
}

struct adapter *adapter_table_find(const struct adapter_table *table, struct span name)
{
    struct adapter *adapter;
    TAILQ_FOREACH(adapter, &table->versions, link)
        if (adapter->state == ADAPTER_NAMED && span_is(name, adapter->name)) break;
    return adapter;
}

const struct adapter *adapter_table_next(const struct adapter_table *table, const struct adapter *adapter)
{
    return adapter ? TAILQ_NEXT(adapter, link) : TAILQ_FIRST(&table->versions);
}

static uint32_t count_versions(const struct adapter_table *table, enum adapter_state state)
{
    uint32_t count = 0;
    const struct adapter *adapter;
    TAILQ_FOREACH(adapter, &table->versions, link) count += adapter->state == state;
    return count;
}

static bool has_failed(const struct adapter *adapter)
{
    return adapter->failure.kind != ERROR_NONE;
}

/* ---- Changes */

bool adapter_table_begin(struct adapter_table *table, const char *name, const char *folder,
                         double evict_seconds, struct error *err)
{
    CHECK(!table->coming);
    const uint32_t named = count_versions(table, ADAPTER_NAMED);
    if (named >= table->most_names && !adapter_table_find(table, span_of(name)))
        return error_set(err, ERROR_INVALID,
                         "name: the server has the %u adapters that --max-loras allows; unload one first",
                         named);
    if (named >= table->places)
        return error_set(err, ERROR_INVALID,
                         "name: the workers have places for %u adapters; give them the router's flags",
                         table->places);
    table->coming = NEW(struct adapter);
    table->coming->name = string_format("%s", name);
    table->coming->folder = string_format("%s", folder);
    TAILQ_INSERT_TAIL(&table->versions, table->coming, link);
    table->evict_seconds = evict_seconds;
    table->lacked_room = false;
    return true;
}

const struct adapter *adapter_table_coming(const struct adapter_table *table)
{
    return table->coming;
}

bool adapter_table_may_commit(const struct adapter_table *table)
{
    return table->coming && table->coming->place_state == PLACE_FULL;
}

void adapter_retire(struct adapter *adapter)
{
    adapter->state = ADAPTER_RETIRING;
}

void adapter_table_commit(struct adapter_table *table, void *files)
{
    CHECK(adapter_table_may_commit(table));
    struct adapter *replaced = adapter_table_find(table, span_of(table->coming->name));
    if (replaced) adapter_retire(replaced);
    table->coming->state = ADAPTER_NAMED;
    table->coming->files = files;
    table->coming = NULL;
}

void adapter_table_abandon(struct adapter_table *table)
{
    adapter_retire(table->coming);
    table->coming->unused_from_step = 1;
    table->coming = NULL;
}

/* ---- What becomes of a load */

static void fail(struct adapter *adapter, const struct error *cause, double retry_from_seconds)
{
    if (adapter->state != ADAPTER_COMING && !has_failed(adapter)) adapter->news = ADAPTER_LOST;
    adapter->failure = *cause;
    adapter->rest_seconds = fmin(fmax(2 * adapter->rest_seconds, 0.5), LONGEST_REST_SECONDS);
    adapter->retry_seconds = retry_from_seconds + adapter->rest_seconds;
}

static void take_facts(struct adapter *adapter, const struct adapter_report *report)
{
    adapter->rank = report->rank;
    adapter->rounded_values = report->rounded_values;
    memcpy(adapter->hash, report->hash, sizeof adapter->hash);
    adapter->key = adapter_key(adapter->hash);
}

static void succeed(struct adapter *adapter)
{
    if (has_failed(adapter)) adapter->news = ADAPTER_REGAINED;
    adapter->failure.kind = ERROR_NONE;
    adapter->place_state = PLACE_FULL;
    adapter->rest_seconds = 0;
}

void adapter_table_hear(struct adapter_table *table, const struct adapter_report *report, double now_seconds)
{
    struct adapter *adapter = table->reading;
    if (!adapter) return;
    table->reading = NULL;
    adapter->place_state = PLACE_SPOILT;
    adapter->lost_groups = 0;
    const bool comes = adapter == table->coming;
    if (comes && report->lacks_room &&
        (table->room_has_come || count_versions(table, ADAPTER_RETIRING) > 0)) {
        table->lacked_room = true;
    } else if (report->error.kind != ERROR_NONE) {
        fail(adapter, &report->error, now_seconds);
    } else if (comes || memcmp(adapter->hash, report->hash, sizeof adapter->hash) == 0) {
        take_facts(adapter, report);
        succeed(adapter);
    } else {
        struct error cause;
        error_set(&cause, ERROR_PRECONDITION, "%s: the folder has another adapter now", adapter->folder);
        fail(adapter, &cause, now_seconds);
    }
}

bool adapter_table_is_reading(const struct adapter_table *table)
{
    return table->reading != NULL;
}

void adapter_table_lose_workers(struct adapter_table *table)
{
    if (table->reading && ++table->reading->lost_groups >= MAX_LOST_GROUPS) {
        struct error cause;
        error_set(&cause, ERROR_INTERNAL, "the workers failed %d times while they loaded it",
                  MAX_LOST_GROUPS);
        fail(table->reading, &cause, INFINITY);
    }
    table->reading = NULL;
    table->lacked_room = false;
    struct adapter *adapter;
    TAILQ_FOREACH(adapter, &table->versions, link) adapter->place_state = PLACE_EMPTY;
}

static bool awaits_restoring(const struct adapter *adapter)
{
    return adapter->state != ADAPTER_COMING && adapter->place_state != PLACE_FULL && !has_failed(adapter) &&
           adapter->unused_from_step == 0;
}

bool adapter_table_is_restored(const struct adapter_table *table)
{
    const struct adapter *adapter;
    TAILQ_FOREACH(adapter, &table->versions, link)
        if (awaits_restoring(adapter) || adapter->news == ADAPTER_LOST) return false;
    return true;
}

/* ---- What to do next */

static struct adapter_event tend(struct adapter_table *table, struct adapter *adapter,
                                 struct open_steps steps)
{
    if (adapter->news != ADAPTER_QUIET) {
        const struct adapter_event news = {adapter->news, adapter->place, .adapter = adapter};
        adapter->news = ADAPTER_QUIET;
        return news;
    }
    if (adapter->state == ADAPTER_RETIRING && adapter->job_count == 0 && adapter->unused_from_step == 0)
        adapter->unused_from_step = steps.end;
    const struct adapter_event drop = {adapter->place_state == PLACE_EMPTY ? ADAPTER_QUIET : ADAPTER_TO_DROP,
                                       .place = adapter->place};
    if (adapter->unused_from_step != 0 && adapter->unused_from_step <= steps.first)
        forget(table, adapter);
    else if (adapter->place_state == PLACE_SPOILT)
        adapter->place_state = PLACE_EMPTY;
    else
        return (struct adapter_event){.kind = ADAPTER_QUIET};
    return drop;
}

static struct adapter_event load(struct adapter_table *table, struct adapter *adapter, double now_seconds)
{
    table->reading = adapter;
    table->reading_seconds = now_seconds;
    adapter->place_state = PLACE_READING;
    table->leaving.count = 0;
    const struct adapter *other;
    TAILQ_FOREACH(other, &table->versions, link)
        if (other != adapter && other->state == ADAPTER_RETIRING) id_list_push(&table->leaving, other->place);
    return (struct adapter_event){ADAPTER_TO_LOAD, adapter->place, adapter,
                                  .leaving = {table->leaving.ids, (uint32_t)table->leaving.count}};
}

/* One at a time and the oldest first, since its room may be enough. */
static struct adapter_event evict(struct adapter_table *table)
{
    struct adapter *adapter, *oldest = NULL;
    TAILQ_FOREACH(adapter, &table->versions, link) {
        if (adapter->state != ADAPTER_RETIRING) continue;
        if (adapter->evicted || adapter->job_count == 0) return (struct adapter_event){.kind = ADAPTER_QUIET};
        if (!oldest) oldest = adapter;
    }
    CHECK(oldest);
    oldest->evicted = true;
    return (struct adapter_event){ADAPTER_EVICTED, oldest->place, .adapter = oldest};
}

static struct adapter_event bring(struct adapter_table *table, double now_seconds)
{
    struct adapter *adapter = table->coming;
    if (!adapter->place && table->free_places.count > 0)
        adapter->place = table->free_places.ids[--table->free_places.count];
    if (!adapter->place || (table->lacked_room && !table->room_has_come))
        return now_seconds >= table->evict_seconds ? evict(table)
                                                   : (struct adapter_event){.kind = ADAPTER_QUIET};
    table->lacked_room = table->room_has_come = false;
    return load(table, adapter, now_seconds);
}

/* Streams wait for the first kind, and a caller for the second. */
static struct adapter_event next_load(struct adapter_table *table, double now_seconds)
{
    struct adapter *adapter;
    TAILQ_FOREACH(adapter, &table->versions, link)
        if (awaits_restoring(adapter)) return load(table, adapter, now_seconds);
    adapter = table->coming;
    if (adapter && adapter->place_state == PLACE_EMPTY && !has_failed(adapter))
        return bring(table, now_seconds);
    TAILQ_FOREACH(adapter, &table->versions, link)
        if (adapter->state == ADAPTER_NAMED && has_failed(adapter) && now_seconds >= adapter->retry_seconds)
            return load(table, adapter, now_seconds);
    return (struct adapter_event){.kind = ADAPTER_QUIET};
}

struct adapter_event adapter_table_next_event(struct adapter_table *table, bool has_workers,
                                              struct open_steps steps, double now_seconds)
{
    if (table->reading && now_seconds > table->reading_seconds + MAX_READING_SECONDS) {
        struct adapter_report report = {0};
        error_set(&report.error, ERROR_UNAVAILABLE, "not read within %d seconds", MAX_READING_SECONDS);
        adapter_table_hear(table, &report, now_seconds);
    }
    for (struct adapter *adapter = TAILQ_FIRST(&table->versions), *next; adapter; adapter = next) {
        next = TAILQ_NEXT(adapter, link);
        const struct adapter_event event = tend(table, adapter, steps);
        if (event.kind != ADAPTER_QUIET) return event;
    }
    return has_workers && !table->reading ? next_load(table, now_seconds)
                                          : (struct adapter_event){.kind = ADAPTER_QUIET};
}
