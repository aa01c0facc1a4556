#include "cli/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"

bool cache_failure(const char *path, struct error *err)
{
    return error_set(err, ERROR_INTERNAL, "%s: %s; HF_HUB_CACHE chooses another folder for downloads", path,
                     strerror(errno));
}

/* Makes the folders that lead to `path`. */
static bool make_parents(const char *path, struct error *err)
{
    char *parent = string_format("%s", path);
    bool ok = true;
    for (char *slash = strchr(parent + 1, '/'); ok && slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        ok = folder_exists(parent) || mkdir(parent, 0777) == 0 || errno == EEXIST ||
             cache_failure(parent, err);
        *slash = '/';
    }
    free(parent);
    return ok;
}

static char *ref_path(const struct cache *cache, const char *revision)
{
    return string_format("%s/refs/%s", cache->folder, revision);
}

/* Leaves `commit` alone if the cache does not know the revision. */
static void read_commit(const struct cache *cache, const char *revision, char commit[SHA256_DIGITS + 1])
{
    char *path = ref_path(cache, revision);
    struct buffer text = {0};
    struct error ignored;
    if (is_commit(revision) || !file_read_text(path, 4 * SHA256_DIGITS, &text, &ignored))
        buffer_append_string(&text, revision);
    buffer_truncate(&text, strcspn(text.data, "\r\n"));
    if (is_commit(text.data)) memcpy(commit, text.data, text.size + 1);
    buffer_free(&text);
    free(path);
}

struct cache cache_open(const char *root, const char *model, const char *revision)
{
    const int owner_size = (int)strcspn(model, "/");
    char *name = model[owner_size]
                     ? string_format("models--%.*s--%s", owner_size, model, model + owner_size + 1)
                     : string_format("models--%s", model);
    struct cache cache = {.root = root,
                          .folder = string_format("%s/%s", root, name),
                          .locks_folder = string_format("%s/.locks/%s", root, name)};
    free(name);
    read_commit(&cache, revision, cache.commit);
    return cache;
}

void cache_close(struct cache *cache)
{
    free(cache->folder);
    free(cache->locks_folder);
}

char *cache_snapshot_path(const struct cache *cache)
{
    return string_format("%s/snapshots/%s", cache->folder, cache->commit);
}

char *cache_blob_path(const struct cache *cache, const char *etag)
{
    return string_format("%s/blobs/%s", cache->folder, etag);
}

static char *entry_path(const struct cache *cache, const char *section, const char *name)
{
    return string_format("%s/%s/%s/%s", cache->folder, section, cache->commit, name);
}

static bool has_entry(const struct cache *cache, const char *section, const char *name)
{
    char *path = entry_path(cache, section, name);
    const bool found = file_exists(path);
    free(path);
    return found;
}

bool cache_has_file(const struct cache *cache, const char *name)
{
    return has_entry(cache, "snapshots", name);
}

bool cache_knows_absent(const struct cache *cache, const char *name)
{
    return has_entry(cache, ".no_exist", name) || has_entry(cache, ".unlisted", name);
}

static bool write_file(const char *path, const char *text, struct error *err)
{
    if (!make_parents(path, err)) return false;
    FILE *file = fopen(path, "we");
    if (!file) return cache_failure(path, err);
    const bool written = fputs(text, file) >= 0;
    return (fclose(file) == 0 && written) || cache_failure(path, err);
}

static void note(const struct cache *cache, const char *section, const char *name)
{
    char *path = entry_path(cache, section, name);
    struct error ignored;
    write_file(path, "", &ignored);
    free(path);
}

void cache_note_absent(const struct cache *cache, const char *name)
{
    note(cache, ".no_exist", name);
}

void cache_note_unlisted(const struct cache *cache, const char *name)
{
    note(cache, ".unlisted", name);
}

bool cache_is_pending(const struct cache *cache, const char *folder)
{
    return has_entry(cache, ".pending", folder);
}

void cache_set_pending(const struct cache *cache, const char *folder, bool pending)
{
    char *path = entry_path(cache, ".pending", folder);
    if (pending)
        note(cache, ".pending", folder);
    else
        unlink(path);
    free(path);
}

/* Tells backup programs that the folder can be made again. */
static void tag_as_cache(const struct cache *cache)
{
    char *path = string_format("%s/CACHEDIR.TAG", cache->root);
    struct error ignored;
    if (!file_exists(path)) write_file(path, "Signature: 8a477f597d28d172789f06886806bc55\n", &ignored);
    free(path);
}

bool cache_prepare(const struct cache *cache, struct error *err)
{
    char *blobs = cache_blob_path(cache, ""), *locks = string_format("%s/", cache->locks_folder);
    struct error ignored;
    const bool ok = make_parents(blobs, err);
    if (ok) make_parents(locks, &ignored);
    if (ok) tag_as_cache(cache);
    free(locks);
    free(blobs);
    return ok;
}

/* Users who share a cache share its locks, whatever their umask. One that cannot be written can be locked. */
static int open_lock(const char *path)
{
    const int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (descriptor < 0) return errno == EACCES ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    fchmod(descriptor, 0664);
    return descriptor;
}

static bool wait_for_lock(int descriptor)
{
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) return true;
    if (errno != EWOULDBLOCK) return false;
    log_info("waiting for another process, which is downloading the same file");
    return flock(descriptor, LOCK_EX) == 0;
}

static int lock_file(const char *path)
{
    for (;;) {
        const int descriptor = open_lock(path);
        struct stat status;
        if (descriptor < 0) return -1;
        const bool locked = wait_for_lock(descriptor) && fstat(descriptor, &status) == 0;
        if (locked && status.st_nlink > 0) return descriptor;
        close(descriptor);
        if (!locked) return -1;
        /* Its last holder removed the file, so this lock kept nobody out. */
    }
}

/* Where flock does nothing, it grants the lock a second time. */
static bool is_locked(const char *path)
{
    const int descriptor = open_lock(path);
    if (descriptor < 0) return false;
    const bool refused = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(descriptor);
    return refused;
}

struct blob_lock cache_lock_blob(const struct cache *cache, const char *etag)
{
    char *path = string_format("%s/%s.lock", cache->locks_folder, etag);
    const int descriptor = lock_file(path);
    const struct blob_lock lock = {descriptor, descriptor >= 0 && is_locked(path)};
    free(path);
    return lock;
}

void cache_unlock_blob(struct blob_lock lock)
{
    if (lock.descriptor >= 0) close(lock.descriptor);
}

static bool link_softly(const char *name, const char *etag, const char *path)
{
    struct buffer target = {0};
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        buffer_append_string(&target, "../");
    buffer_printf(&target, "../../blobs/%s", etag);
    const bool linked = symlink(target.data, path) == 0 || errno == EEXIST;
    buffer_free(&target);
    return linked;
}

/* On a volume without any links, no other snapshot can depend on the blob, so it moves. */
static bool link_or_move(const char *blob, const char *name, const char *etag, const char *path,
                         bool avoid_symlinks)
{
    if (avoid_symlinks && linkat(AT_FDCWD, blob, AT_FDCWD, path, AT_SYMLINK_FOLLOW) == 0) return true;
    if (link_softly(name, etag, path)) return true;
    return (errno == EPERM || errno == ENOSYS || errno == EOPNOTSUPP) &&
           (link(blob, path) == 0 || rename(blob, path) == 0);
}

bool cache_link_file(const struct cache *cache, const char *name, const char *etag, bool avoid_symlinks,
                     struct error *err)
{
    char *path = entry_path(cache, "snapshots", name), *blob = cache_blob_path(cache, etag);
    char *record = entry_path(cache, ".no_exist", name);
    if (!file_exists(path)) unlink(path); /* It may be a link to a blob that is gone. */
    const bool ok = make_parents(path, err) && (link_or_move(blob, name, etag, path, avoid_symlinks) ||
                                                file_exists(path) || cache_failure(path, err));
    if (ok) unlink(record); /* transformers believes a wrong record before it looks for the file. */
    free(record);
    free(blob);
    free(path);
    return ok;
}

bool cache_save_commit(const struct cache *cache, const char *revision, struct error *err)
{
    char saved[sizeof cache->commit] = "";
    read_commit(cache, revision, saved);
    if (strcmp(saved, cache->commit) == 0) return true;
    char *path = ref_path(cache, revision);
    /* Containers that share a cache may have the same process id. */
    char *draft = string_format("%s.%08x.tmp", path, randombytes_random());
    const bool ok =
        write_file(draft, cache->commit, err) && (rename(draft, path) == 0 || cache_failure(path, err));
    if (!ok) unlink(draft);
    free(draft);
    free(path);
    return ok;
}
