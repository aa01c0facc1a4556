#include "router/access/watched.h"

#include <string.h>
#include <sys/stat.h>

#include "common/log.h"

static uint64_t nanoseconds(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static struct file_versions look(struct watched *watched)
{
    struct file_versions versions = {0};
    watched->has_pipe = false;
    for (int i = 0; i < MAX_WATCHED_PATHS; i++) {
        struct stat status;
        if (!watched->paths[i] || stat(watched->paths[i], &status) != 0) continue;
        watched->has_pipe |= !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode);
        versions.of[i].device = status.st_dev;
        versions.of[i].inode = status.st_ino;
        versions.of[i].size = (uint64_t)status.st_size;
        versions.of[i].written_nanoseconds = nanoseconds(status.st_mtim);
        versions.of[i].changed_nanoseconds = nanoseconds(status.st_ctim);
    }
    return versions;
}

static bool are_same(struct file_versions a, struct file_versions b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

bool watched_open(struct watched *watched, struct error *err)
{
    pthread_mutex_init(&watched->mutex, NULL);
    watched->tried = watched->seen = look(watched);
    for (int i = 0; i < MAX_WATCHED_PATHS; i++)
        if (watched->paths[i]) return (watched->value = watched->read(watched, err)) != NULL;
    return true;
}

void watched_close(struct watched *watched)
{
    if (watched->value) watched->destroy(watched->value);
    watched->value = NULL;
}

/* Returns the old value. */
static void *replace(struct watched *watched, void *value)
{
    void *old = watched_lock(watched);
    watched->value = value;
    watched_unlock(watched);
    watched->is_stale = false;
    log_info("%s: reloaded", watched->flag);
    return old;
}

void watched_refresh(struct watched *watched)
{
    const struct file_versions before = watched->seen;
    watched->seen = look(watched);
    if (watched->has_pipe || !are_same(watched->seen, before)) return;
    const bool is_new = !are_same(watched->seen, watched->tried);
    /* A failure may pass by itself, as when descriptors had run out. */
    if (!is_new && !watched->is_stale) return;
    struct error err;
    void *value = watched->read(watched, &err);
    /* Otherwise it may have been made of an old file and a new one. */
    if (are_same(look(watched), watched->seen)) {
        watched->tried = watched->seen;
        if (value) {
            value = replace(watched, value);
        } else if (is_new) {
            watched->is_stale = true;
            log_warning("%s; the server goes on with what it read before", err.message);
        }
    }
    if (value) watched->destroy(value);
}

void *watched_lock(struct watched *watched)
{
    pthread_mutex_lock(&watched->mutex);
    return watched->value;
}

void watched_unlock(struct watched *watched)
{
    pthread_mutex_unlock(&watched->mutex);
}
