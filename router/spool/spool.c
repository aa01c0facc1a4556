#include "router/spool/spool.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/queue.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/check.h"
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"

#define OWN_PREFIX "lockstep-spool-"
#define LOCK_NAME "router.lock"

enum { MAX_CONFIGURATION_BYTES = 64 << 20, REMOVAL_DESCRIPTORS = 4 };

struct kept_file {
    char *name;
    struct buffer text;
};

struct spool_folder {
    STAILQ_ENTRY(spool_folder) link;
    struct spool *spool;
    char *path;
    uint64_t bytes;
    uint32_t owners;
};

struct spool {
    char *path;
    int lock;
    uint64_t most_bytes;
    struct kept_file *configuration;
    size_t configuration_count, configuration_capacity;
    pthread_t remover; /* Unlinking a large file takes long. */

    pthread_mutex_t mutex; /* Guards the rest, and the folders' numbers. */
    pthread_cond_t changed;
    STAILQ_HEAD(, spool_folder) released;
    uint64_t used_bytes, made_count;
    bool stopping;
};

bool spool_fail(struct error *err)
{
    return error_set(err, ERROR_UNAVAILABLE, "--spool-dir: cannot be written to: %s", strerror(errno));
}

/* ---- Removing */

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status;
    (void)kind;
    /* The lock goes last, so that a removal which is cut short is taken up again at the next start. */
    if (place->level == 1 && strcmp(path + place->base, LOCK_NAME) == 0) return 0;
    if (place->level == 0) {
        char *lock = string_format("%s/" LOCK_NAME, path);
        unlink(lock);
        free(lock);
    }
    if (remove(path) != 0) log_warning("cannot remove %s: %s", path, strerror(errno));
    return 0;
}

/* It follows no link, such as a partial upload's to the model's folder. */
static void remove_tree(const char *path)
{
    nftw(path, remove_entry, REMOVAL_DESCRIPTORS, FTW_DEPTH | FTW_PHYS);
}

static void *remove_released(void *context)
{
    struct spool *spool = context;
    pthread_mutex_lock(&spool->mutex);
    while (!spool->stopping || !STAILQ_EMPTY(&spool->released)) {
        struct spool_folder *folder = STAILQ_FIRST(&spool->released);
        if (!folder) {
            pthread_cond_wait(&spool->changed, &spool->mutex);
            continue;
        }
        pthread_mutex_unlock(&spool->mutex);
        remove_tree(folder->path);
        pthread_mutex_lock(&spool->mutex);
        STAILQ_REMOVE_HEAD(&spool->released, link);
        spool->used_bytes -= folder->bytes;
        free(folder->path);
        free(folder);
        pthread_cond_broadcast(&spool->changed);
    }
    pthread_mutex_unlock(&spool->mutex);
    return NULL;
}

void spool_await_removals(struct spool *spool)
{
    pthread_mutex_lock(&spool->mutex);
    while (!STAILQ_EMPTY(&spool->released)) pthread_cond_wait(&spool->changed, &spool->mutex);
    pthread_mutex_unlock(&spool->mutex);
}

static void remove_if_abandoned(const char *root, const char *name)
{
    char *path = string_format("%s/%s", root, name), *lock_path = string_format("%s/" LOCK_NAME, path);
    struct stat status;
    const bool is_ours = lstat(path, &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid();
    const int lock = is_ours ? open(lock_path, O_RDWR | O_CLOEXEC | O_NOFOLLOW) : -1;
    if (lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) == 0) {
        log_info("removing %s, which an earlier router has left", path);
        remove_tree(path);
    }
    if (lock >= 0) close(lock);
    free(lock_path);
    free(path);
}

static void remove_leftovers(const char *root)
{
    DIR *listing = opendir(root);
    if (!listing) return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch(OWN_PREFIX "??????", entry->d_name, 0) == 0) remove_if_abandoned(root, entry->d_name);
    closedir(listing);
}

/* ---- The spool */

/* The lock gets its name once it is held, so that a router which starts meanwhile leaves the folder alone. */
static bool lock_own_folder(struct spool *spool)
{
    char *fresh = string_format("%s/new.lock", spool->path),
         *final = string_format("%s/" LOCK_NAME, spool->path);
    spool->lock = open(fresh, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    const bool ok = spool->lock >= 0 && flock(spool->lock, LOCK_EX) == 0 && rename(fresh, final) == 0;
    free(fresh);
    free(final);
    return ok;
}

static bool make_own_folder(struct spool *spool, const char *spool_dir, struct error *err)
{
    char *root = mkdir(spool_dir, 0700) == 0 || errno == EEXIST ? realpath(spool_dir, NULL) : NULL;
    if (root) {
        remove_leftovers(root);
        spool->path = string_format("%s/" OWN_PREFIX "XXXXXX", root);
    }
    const bool made = root && mkdtemp(spool->path), ok = made && lock_own_folder(spool);
    if (!ok) error_set(err, ERROR_INVALID, "--spool-dir: %s: %s", spool_dir, strerror(errno));
    if (!ok && made) remove_tree(spool->path);
    free(root);
    return ok;
}

static uint64_t free_disk_bytes(const char *path)
{
    struct statvfs disk;
    /* Some file systems give no size at all. */
    if (statvfs(path, &disk) != 0 || disk.f_blocks == 0) return UINT64_MAX;
    return (uint64_t)disk.f_bavail * disk.f_frsize;
}

/* The workers report a file that is missing or bad. */
static void keep_file(struct spool *spool, const char *folder, const char *name)
{
    char *path = string_format("%s/%s", folder, name);
    struct buffer text = {0};
    struct error ignored;
    if (file_exists(path) && file_read(path, MAX_CONFIGURATION_BYTES, &text, &ignored)) {
        RESERVE(spool->configuration, spool->configuration_capacity, spool->configuration_count + 1);
        spool->configuration[spool->configuration_count++] =
            (struct kept_file){string_format("%s", name), text};
    } else {
        buffer_free(&text);
    }
    free(path);
}

static void keep_configuration(struct spool *spool, const char *folder)
{
    keep_file(spool, folder, "config.json");
    keep_file(spool, folder, "generation_config.json");
    DIR *listing = opendir(folder);
    if (!listing) return;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (fnmatch("config.[0-9]*.json", entry->d_name, 0) == 0) keep_file(spool, folder, entry->d_name);
    closedir(listing);
}

static void free_spool(struct spool *spool)
{
    if (spool->lock >= 0) close(spool->lock);
    for (size_t i = 0; i < spool->configuration_count; i++) {
        free(spool->configuration[i].name);
        buffer_free(&spool->configuration[i].text);
    }
    free(spool->configuration);
    free(spool->path);
    free(spool);
}

struct spool *spool_create(const struct settings *settings, struct error *err)
{
    struct spool *spool = NEW(struct spool);
    *spool =
        (struct spool){.lock = -1, .mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    STAILQ_INIT(&spool->released);
    if (!make_own_folder(spool, settings->spool_dir, err)) {
        free_spool(spool);
        return NULL;
    }
    spool->most_bytes = settings->max_spool_mib ? (uint64_t)settings->max_spool_mib << 20
                                                : free_disk_bytes(spool->path) / 10 * 9;
    keep_configuration(spool, settings->model);
    CHECK(pthread_create(&spool->remover, NULL, remove_released, spool) == 0);
    return spool;
}

void spool_destroy(struct spool *spool)
{
    if (!spool) return;
    pthread_mutex_lock(&spool->mutex);
    spool->stopping = true;
    pthread_cond_broadcast(&spool->changed);
    pthread_mutex_unlock(&spool->mutex);
    pthread_join(spool->remover, NULL);
    remove_tree(spool->path);
    free_spool(spool);
}

/* ---- Its folders */

/* As a cleaner of temporary files may have removed it. Under the mutex. */
static bool restore_own_folder(struct spool *spool)
{
    if (mkdir(spool->path, 0700) != 0) return false;
    close(spool->lock);
    return lock_own_folder(spool);
}

struct spool_folder *spool_folder_create(struct spool *spool, struct error *err)
{
    pthread_mutex_lock(&spool->mutex);
    char *path = string_format("%s/%ju", spool->path, (uintmax_t)++spool->made_count);
    const bool made = mkdir(path, 0700) == 0 ||
                      (errno == ENOENT && restore_own_folder(spool) && mkdir(path, 0700) == 0) ||
                      spool_fail(err);
    pthread_mutex_unlock(&spool->mutex);
    if (!made) {
        free(path);
        return NULL;
    }
    struct spool_folder *folder = NEW(struct spool_folder);
    *folder = (struct spool_folder){.spool = spool, .path = path, .owners = 1};
    return folder;
}

struct spool_folder *spool_folder_share(struct spool_folder *folder)
{
    pthread_mutex_lock(&folder->spool->mutex);
    folder->owners++;
    pthread_mutex_unlock(&folder->spool->mutex);
    return folder;
}

void spool_folder_release(struct spool_folder *folder)
{
    if (!folder) return;
    struct spool *spool = folder->spool;
    pthread_mutex_lock(&spool->mutex);
    if (--folder->owners == 0) {
        STAILQ_INSERT_TAIL(&spool->released, folder, link);
        pthread_cond_broadcast(&spool->changed);
    }
    pthread_mutex_unlock(&spool->mutex);
}

const char *spool_folder_path(const struct spool_folder *folder)
{
    return folder->path;
}

static uintmax_t mib_up(uint64_t bytes)
{
    return DIVIDE_UP(bytes, (uint64_t)1 << 20);
}

/* Under the mutex. */
static bool has_room(const struct spool_folder *folder, uint64_t bytes, struct error *err)
{
    const struct spool *spool = folder->spool;
    const uintmax_t needed_mib = mib_up(folder->bytes + bytes), most_mib = spool->most_bytes >> 20;
    if (bytes > spool->most_bytes - folder->bytes)
        return error_set(err, ERROR_INVALID, "the upload needs %ju MiB, but --max-spool-mib is %ju",
                         needed_mib, most_mib);
    if (bytes > spool->most_bytes - spool->used_bytes)
        return error_set(err, ERROR_UNAVAILABLE,
                         "the upload needs %ju MiB, but --max-spool-mib is %ju, of which uploads that are "
                         "served or arriving take %ju",
                         needed_mib, most_mib, mib_up(spool->used_bytes - folder->bytes));
    const uint64_t free_bytes = free_disk_bytes(spool->path);
    return bytes <= free_bytes ||
           error_set(err, ERROR_UNAVAILABLE,
                     "the upload needs %ju MiB, but the disk of --spool-dir has %ju free", mib_up(bytes),
                     (uintmax_t)free_bytes >> 20);
}

static bool take_room(struct spool_folder *folder, uint64_t bytes, struct error *err)
{
    struct spool *spool = folder->spool;
    struct error lack;
    bool fits;
    pthread_mutex_lock(&spool->mutex);
    while (!(fits = has_room(folder, bytes, &lack)) && !STAILQ_EMPTY(&spool->released))
        pthread_cond_wait(&spool->changed, &spool->mutex);
    if (fits) {
        folder->bytes += bytes;
        spool->used_bytes += bytes;
    } else {
        *err = lack;
    }
    pthread_mutex_unlock(&spool->mutex);
    return fits;
}

int spool_folder_open(struct spool_folder *folder, const char *name, uint64_t bytes, struct error *err)
{
    if (!take_room(folder, bytes, err)) return -1;
    char *path = string_format("%s/%s", folder->path, name);
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    /* Where the disk can promise the room, nobody else takes it during the upload. */
    const bool ok = (descriptor >= 0 &&
                     (bytes == 0 || fallocate(descriptor, 0, 0, (off_t)bytes) == 0 || errno == EOPNOTSUPP)) ||
                    spool_fail(err);
    free(path);
    if (!ok && descriptor >= 0) close(descriptor);
    return ok ? descriptor : -1;
}

bool spool_folder_write(struct spool_folder *folder, const char *name, struct span text, struct error *err)
{
    const int descriptor = spool_folder_open(folder, name, text.size, err);
    if (descriptor < 0) return false;
    const bool ok = spool_write(descriptor, &(struct iovec){(void *)text.data, text.size}, 1, err);
    return (close(descriptor) == 0 || spool_fail(err)) && ok;
}

bool spool_folder_write_configuration(struct spool_folder *folder, struct error *err)
{
    const struct spool *spool = folder->spool;
    for (size_t i = 0; i < spool->configuration_count; i++) {
        const struct kept_file *file = &spool->configuration[i];
        if (!spool_folder_write(folder, file->name, buffer_span(&file->text), err)) return false;
    }
    return true;
}

bool spool_write(int descriptor, struct iovec *pieces, size_t count, struct error *err)
{
    while (count > 0) {
        const ssize_t written = writev(descriptor, pieces, (int)MIN(count, (size_t)UIO_MAXIOV));
        if (written < 0 && errno != EINTR) return spool_fail(err);
        size_t bytes = written < 0 ? 0 : (size_t)written;
        for (; count > 0 && bytes >= pieces->iov_len; count--) bytes -= pieces++->iov_len;
        if (count > 0) *pieces = (struct iovec){(char *)pieces->iov_base + bytes, pieces->iov_len - bytes};
    }
    return true;
}
