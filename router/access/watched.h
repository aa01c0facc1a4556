/* What has been made of some files, and is made again when they change. It looks at what the paths lead to,
 * so it sees a file that is rewritten or renamed into place, and a link that is repointed, which is how
 * Kubernetes updates a mounted Secret. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "common/error.h"

enum { MAX_WATCHED_PATHS = 3 };

/* All zeros for a file that is not there. */
struct file_versions {
    struct {
        uint64_t device, inode, size, written_nanoseconds, changed_nanoseconds;
    } of[MAX_WATCHED_PATHS];
};

/* Its owner fills the first four, and zeroes the rest. */
struct watched {
    const char *flag;
    const char *paths[MAX_WATCHED_PATHS]; /* Any may be NULL. If all are, there is never a value. */
    void *(*read)(const struct watched *, struct error *);
    void (*destroy)(void *value);

    pthread_mutex_t mutex;
    void *value;
    atomic_bool is_stale; /* The files have changed, and could not be used. Any thread. */
    bool has_pipe;        /* It cannot be read twice. */
    struct file_versions tried, seen;
};

/* Reads the files for the first time. Close it even after a failure. */
bool watched_open(struct watched *watched, struct error *err);
void watched_close(struct watched *watched);

/* Reads them again if they have changed, but not since the last call, so that a writer has time to finish. It
 * logs the outcome. After a failure the old value stays. One thread at a time. */
void watched_refresh(struct watched *watched);

/* Any thread. The value, or NULL, for a moment: until watched_unlock. */
void *watched_lock(struct watched *watched);
void watched_unlock(struct watched *watched);
