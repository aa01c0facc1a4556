/* One model's folder in the hub cache, laid out as huggingface_hub lays it out:
 *
 *     models--OWNER--NAME/blobs/ETAG               a file's bytes
 *     models--OWNER--NAME/snapshots/COMMIT/FILE    a link to them
 *     models--OWNER--NAME/.no_exist/COMMIT/FILE    empty; the commit has no such file
 *     models--OWNER--NAME/.unlisted/COMMIT/FILE    the same, by a mirror's listing; Lockstep's own
 *     models--OWNER--NAME/.pending/COMMIT/FOLDER   empty; its files are still to be fetched; also our own
 *     models--OWNER--NAME/refs/REVISION            the commit of a branch or tag
 *     .locks/models--OWNER--NAME/ETAG.lock         held while that blob is written
 *
 * Several processes may use it at once. The caller frees every path. */
#pragma once

#include "cli/hub/names.h"
#include "common/error.h"

struct cache {
    const char *root;
    char *folder, *locks_folder;
    char commit[SHA256_DIGITS + 1]; /* The snapshot at hand; empty if there is none. */
};

/* Begins at the commit that `revision` is or last named. Borrows `root`, and writes nothing. */
struct cache cache_open(const char *root, const char *model, const char *revision);
void cache_close(struct cache *cache);

char *cache_snapshot_path(const struct cache *cache);
char *cache_blob_path(const struct cache *cache, const char *etag);

bool cache_has_file(const struct cache *cache, const char *name);
bool cache_knows_absent(const struct cache *cache, const char *name);
/* These only save a request, so a cache that is read-only is no failure. */
void cache_note_absent(const struct cache *cache, const char *name);
void cache_note_unlisted(const struct cache *cache, const char *name);

/* Whether a folder of the commit may have files that a busy or absent hub kept from us. */
bool cache_is_pending(const struct cache *cache, const char *folder);
void cache_set_pending(const struct cache *cache, const char *folder, bool pending);

/* Makes the folders for a blob and its lock. */
bool cache_prepare(const struct cache *cache, struct error *err);

/* Some shared volumes have no locks, so a lock only spares a second download. */
struct blob_lock {
    int descriptor;
    bool excludes; /* It is known to keep out other processes, if only those of this machine. */
};

/* Waits for any other process that writes the blob. */
struct blob_lock cache_lock_blob(const struct cache *cache, const char *etag);
void cache_unlock_blob(struct blob_lock lock);

/* Gives a blob its name in the snapshot. */
bool cache_link_file(const struct cache *cache, const char *name, const char *etag, bool avoid_symlinks,
                     struct error *err);

/* Points the branch or tag at the snapshot at hand. */
bool cache_save_commit(const struct cache *cache, const char *revision, struct error *err);

/* Reports errno for a path in the cache, with the remedy. Returns false. */
bool cache_failure(const char *path, struct error *err);
