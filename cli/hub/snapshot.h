/* One commit of a model in the cache, filled from the hub file by file. */
#pragma once

#include "cli/hub/cache.h"
#include "cli/hub/remote.h"

enum asking {
    ASK_NEVER,     /* What the cache lacks counts as absent. */
    ASK_BRIEFLY,   /* The cache would do. A request that fails gives a warning, and is the last. */
    ASK_PATIENTLY, /* With retries. */
};

struct snapshot {
    const char *model;
    const struct hub_environment *environment;
    struct remote *remote;
    struct cache cache;
    enum asking asking;
    bool doubts_records; /* Asks again about files that the cache knows as absent. */
    bool is_whole;       /* The cache could serve this commit as it was, so the hub may stay busy. */
    bool has_asked;
};

/* Moves to the commit that the hub names for `revision`, with one attempt or with retries. A failure leaves
 * the commit alone, and remote_setback tells its kind. */
bool snapshot_move_to(struct snapshot *snapshot, const char *revision, bool once, struct error *err);

/* Succeeds also if the commit has no such file. `name` is a plain path. */
bool snapshot_fetch(struct snapshot *snapshot, const char *name, struct error *err);

/* Fetches the files of a folder whose names end in `ending`. A hub that cannot list them gives a warning,
 * and if that may pass, the next run asks again. */
bool snapshot_fetch_folder(struct snapshot *snapshot, const char *folder, const char *ending,
                           struct error *err);

bool snapshot_has(const struct snapshot *snapshot, const char *name);

/* Reports that the model cannot do without `what`. Returns false. */
bool snapshot_lacks(const struct snapshot *snapshot, const char *what, struct error *err);

/* A JSON object of the snapshot, which the caller releases. */
struct json_object *snapshot_read_json(const struct snapshot *snapshot, const char *name, struct error *err);
