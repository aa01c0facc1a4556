/* The versions of LoRA adapters, and their places on the workers; see step.proto. It does no I/O and is told
 * the time. One thread.
 *
 * A version comes, then has its name, and retires when the name is unloaded or goes to another. It keeps its
 * place until its last job has ended. One that restarted workers cannot load again with the same hash is
 * lost, until a later try succeeds. */
#pragma once

#include <sys/queue.h>

#include "router/request/request.h"
#include "router/request/served_model.h"
#include "router/schedule/block_pool.h"

/* docs/operations.md lists these. They hold for new weights too. */
enum { MAX_READING_SECONDS = 600, MAX_LOST_GROUPS = 3 };

/* What the workers say of a load; see AdapterLoaded. */
struct adapter_report {
    struct error error; /* ERROR_NONE if every rank holds it. */
    bool lacks_room;
    uint64_t hash[2];
    uint32_t rank;
    uint64_t rounded_values;
};

enum adapter_state { ADAPTER_COMING, ADAPTER_NAMED, ADAPTER_RETIRING };

/* Some ranks may hold something in a spoilt place. */
enum place_state { PLACE_EMPTY, PLACE_READING, PLACE_FULL, PLACE_SPOILT };

enum adapter_event_kind {
    ADAPTER_QUIET,
    ADAPTER_TO_LOAD, /* Have the workers load it. adapter_table_hear takes their answer. */
    ADAPTER_TO_DROP, /* Have them empty the place. */
    ADAPTER_EVICTED, /* Its jobs must end, since a load has waited long enough for its room. */
    ADAPTER_LOST,    /* They must end too. */
    ADAPTER_REGAINED,
};

struct adapter {
    char *name, *folder;
    uint32_t place; /* 0 while it waits for one. */
    uint32_t rank;
    uint64_t rounded_values;
    uint64_t hash[2];
    struct block_key key; /* Sets its cached prefixes apart. */
    uint32_t job_count;   /* Kept by whoever gives it to jobs. */
    struct error failure; /* Why it is lost or could not come, or ERROR_NONE. */
    enum adapter_state state;

    /* The table's own: */
    TAILQ_ENTRY(adapter) link;
    void *files;
    enum place_state place_state;
    enum adapter_event_kind news;
    bool evicted;
    uint32_t lost_groups;      /* In a row, while it was read. */
    uint64_t unused_from_step; /* Of one that retires: 0 while it has jobs. */
    double rest_seconds, retry_seconds;
};

struct block_key adapter_key(const uint64_t hash[2]);

/* It covers the base's and the adapter's hash. `adapter` may be NULL. */
struct fingerprint adapter_fingerprint(const struct adapter *adapter, struct fingerprint base);

struct adapter_table;

/* `release_files` is called when a version's folder is no longer needed. */
struct adapter_table *adapter_table_create(uint32_t places, uint32_t most_names,
                                           void (*release_files)(void *files));
void adapter_table_destroy(struct adapter_table *table);

/* The version that has this name, or NULL. */
struct adapter *adapter_table_find(const struct adapter_table *table, struct span name);

/* All versions, oldest first: the one after `adapter`, or after NULL the first. */
const struct adapter *adapter_table_next(const struct adapter_table *table, const struct adapter *adapter);

/* ---- Changes. One version comes at a time. */

/* If it lacks the room of retiring versions, it waits for that until `evict_seconds`, and then has them
 * evicted. Fails if there would be too many names. */
bool adapter_table_begin(struct adapter_table *table, const char *name, const char *folder,
                         double evict_seconds, struct error *err);

/* The version that comes, or NULL. It has failed if it has a `failure`. */
const struct adapter *adapter_table_coming(const struct adapter_table *table);
bool adapter_table_may_commit(const struct adapter_table *table);

/* Gives it its name. It takes `files`, which may be NULL. */
void adapter_table_commit(struct adapter_table *table, void *files);
void adapter_table_abandon(struct adapter_table *table);

void adapter_retire(struct adapter *adapter);

/* ---- The workers */

struct adapter_event {
    enum adapter_event_kind kind;
    uint32_t place;
    const struct adapter *adapter; /* Not with ADAPTER_TO_DROP. */
    struct ids leaving;            /* With ADAPTER_TO_LOAD; see Order. */
};

/* The numbers of the steps that are open: from `first`, and below `end`. */
struct open_steps {
    uint64_t first, end;
};

/* What is to be done or told next. Its pointers are valid until the next call. */
struct adapter_event adapter_table_next_event(struct adapter_table *table, bool has_workers,
                                              struct open_steps steps, double now_seconds);

void adapter_table_hear(struct adapter_table *table, const struct adapter_report *report, double now_seconds);

bool adapter_table_is_reading(const struct adapter_table *table);

/* Every place is empty. */
void adapter_table_lose_workers(struct adapter_table *table);

/* Whether the workers hold every version that a job may run on. No step may be planned otherwise. */
bool adapter_table_is_restored(const struct adapter_table *table);
