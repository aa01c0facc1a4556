#include "cli/hub/download.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/hub/cache.h"
#include "cli/terminal/progress.h"
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"

/* The file being written. `hash` covers all of its bytes. */
struct partial {
    const struct remote_file *file;
    char *path;
    int descriptor;
    uint64_t size_bytes;
    crypto_hash_sha256_state hash;
    struct progress progress;
};

/* What unfinished downloads of a blob have left, or are still writing. */
struct leftovers {
    char **paths;
    size_t count, capacity;
};

/* A lock may hold within one machine only, as on NFS without its lock manager. So the name is this user's on
 * this boot of this machine, and a random one if there is no lock at all. */
static char *own_path(const struct download *download)
{
    struct buffer owner = {0};
    struct error ignored;
    if (!download->alone || !file_read("/proc/sys/kernel/random/boot_id", 64, &owner, &ignored))
        buffer_printf(&owner, "%08x", randombytes_random());
    char *path = string_format("%s.lockstep-%.8s-%u.incomplete", download->blob_path, owner.data, getuid());
    buffer_free(&owner);
    return path;
}

/* Those of huggingface_hub are left alone: it may write them out of order, and removes them itself. */
static struct leftovers find_leftovers(const struct download *download)
{
    const char *etag = download->file->etag;
    char *folder =
        string_format("%.*s", (int)(strlen(download->blob_path) - strlen(etag)), download->blob_path);
    char *pattern = string_format("%s?(.lockstep-*).incomplete", etag);
    struct leftovers found = {0};
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (fnmatch(pattern, entry->d_name, FNM_EXTMATCH) != 0) continue;
        RESERVE(found.paths, found.capacity, found.count + 1);
        found.paths[found.count++] = string_format("%s%s", folder, entry->d_name);
    }
    if (listing) closedir(listing);
    free(pattern);
    free(folder);
    return found;
}

static void free_leftovers(struct leftovers *leftovers)
{
    for (size_t i = 0; i < leftovers->count; i++) free(leftovers->paths[i]);
    free(leftovers->paths);
}

static bool start_over(struct partial *partial, struct error *err)
{
    partial->size_bytes = 0;
    crypto_hash_sha256_init(&partial->hash);
    return ftruncate(partial->descriptor, 0) == 0 || cache_failure(partial->path, err);
}

static void count_bytes(struct partial *partial, const char *data, size_t size)
{
    crypto_hash_sha256_update(&partial->hash, (const uint8_t *)data, size);
    partial->size_bytes += size;
}

static bool append(void *context, uint64_t offset, struct span bytes, struct error *err)
{
    struct partial *partial = context;
    if (offset < partial->size_bytes && !start_over(partial, err)) return false;
    if (partial->size_bytes + bytes.size > partial->file->size_bytes)
        return start_over(partial, err) &&
               error_set(err, ERROR_INTERNAL,
                         "the hub sent more than the %" PRIu64 " bytes that it announced",
                         partial->file->size_bytes);
    while (bytes.size > 0) {
        const ssize_t written = write(partial->descriptor, bytes.data, bytes.size);
        if (written < 0) return cache_failure(partial->path, err);
        count_bytes(partial, bytes.data, written);
        bytes = span_from(bytes, written);
    }
    progress_update(&partial->progress, partial->size_bytes);
    return true;
}

static bool read_own_bytes(struct partial *partial, struct error *err)
{
    char block[1 << 16];
    ssize_t size;
    crypto_hash_sha256_init(&partial->hash);
    while ((size = read(partial->descriptor, block, sizeof block)) > 0) count_bytes(partial, block, size);
    if (size < 0) return cache_failure(partial->path, err);
    return partial->size_bytes <= partial->file->size_bytes || start_over(partial, err);
}

/* Appends what the file at `path` has beyond our own bytes. It is only a short cut, so it cannot fail. */
static void copy_further_bytes(struct partial *partial, const char *path)
{
    const int source = open(path, O_RDONLY | O_CLOEXEC);
    if (source < 0) return;
    char block[1 << 16];
    struct error ignored;
    for (ssize_t size; (size = pread(source, block, sizeof block, (off_t)partial->size_bytes)) > 0;)
        if (!append(partial, partial->size_bytes, (struct span){block, (size_t)size}, &ignored)) break;
    close(source);
}

/* Another's bytes are copied, as it may still be writing, and only if a hash will vouch for them. */
static bool take_earlier_bytes(const struct download *download, struct partial *partial, struct error *err)
{
    if (partial->file->size_bytes == SIZE_UNKNOWN) return start_over(partial, err);
    if (!read_own_bytes(partial, err)) return false;
    if (!is_sha256(partial->file->etag)) return true;
    struct leftovers leftovers = find_leftovers(download);
    for (size_t i = 0; i < leftovers.count; i++) copy_further_bytes(partial, leftovers.paths[i]);
    free_leftovers(&leftovers);
    return true;
}

static bool fetch_rest(const struct download *download, struct partial *partial, struct setback *setback,
                       struct error *err)
{
    const uint64_t size_bytes = partial->file->size_bytes;
    const bool ok = remote_fetch(download->remote, download->url, partial->size_bytes, append, partial, err);
    progress_clear(&partial->progress);
    *setback = ok ? (struct setback){SETBACK_BROKEN, 0} : remote_setback(download->remote);
    if (!ok || size_bytes == SIZE_UNKNOWN || partial->size_bytes == size_bytes) return ok;
    return error_set(err, ERROR_UNAVAILABLE, "the hub sent %" PRIu64 " of %" PRIu64 " bytes",
                     partial->size_bytes, size_bytes);
}

static void announce(const struct download *download, struct partial *partial)
{
    const uint64_t size_bytes = partial->file->size_bytes;
    if (size_bytes == SIZE_UNKNOWN) {
        log_info("downloading %s", download->label);
        return;
    }
    log_info("%s %s (%.1f %s)", partial->size_bytes ? "resuming" : "downloading", download->label,
             (double)size_bytes / (size_bytes < 1000000 ? 1e3 : 1e6), size_bytes < 1000000 ? "kB" : "MB");
    if (!download->hides_progress)
        partial->progress = progress_start(download->label, PROGRESS_BYTES, partial->size_bytes, size_bytes);
}

/* A connection that breaks is tried again for as long as that gets further. */
static bool fetch_with_retries(const struct download *download, struct partial *partial, struct error *err)
{
    announce(download, partial);
    struct retries retries = {.label = download->label, .downloading = true};
    struct setback setback;
    uint64_t furthest_bytes = partial->size_bytes;
    while (partial->size_bytes < partial->file->size_bytes && !fetch_rest(download, partial, &setback, err)) {
        if (partial->size_bytes > furthest_bytes) {
            furthest_bytes = partial->size_bytes;
            retries.failures = 0;
        }
        if (!retries_wait(&retries, setback, err)) return false;
    }
    return true;
}

/* The hub gives a SHA-256 for large files only. */
static bool has_right_hash(const struct partial *partial)
{
    if (!is_sha256(partial->file->etag)) return true;
    uint8_t digest[crypto_hash_sha256_BYTES];
    char digits[SHA256_DIGITS + 1];
    crypto_hash_sha256_state hash = partial->hash;
    crypto_hash_sha256_final(&hash, digest);
    return strcmp(sodium_bin2hex(digits, sizeof digits, digest, sizeof digest), partial->file->etag) == 0;
}

static bool has_size(const char *path, uint64_t size_bytes)
{
    struct stat status;
    return stat(path, &status) == 0 && (size_bytes == SIZE_UNKNOWN || (uint64_t)status.st_size == size_bytes);
}

static bool complete(const struct download *download, struct partial *partial, struct error *err)
{
    if (!take_earlier_bytes(download, partial, err)) return false;
    const bool resumed = partial->size_bytes > 0;
    if (!fetch_with_retries(download, partial, err)) return false;
    if (resumed && !has_right_hash(partial) && /* The earlier bytes may be at fault. */
        !(start_over(partial, err) && fetch_with_retries(download, partial, err)))
        return false;
    if (!has_right_hash(partial))
        return start_over(partial, err) &&
               error_set(err, ERROR_INTERNAL,
                         "the download has the wrong SHA-256 and was discarded; try again");
    if (fsync(partial->descriptor) != 0) return cache_failure(partial->path, err);
    if (!has_size(partial->path, partial->size_bytes))
        return start_over(partial, err) &&
               error_set(err, ERROR_INTERNAL, "%s: another process changed it; try again", partial->path);
    return rename(partial->path, download->blob_path) == 0 || cache_failure(partial->path, err);
}

static bool write_blob(const struct download *download, struct error *err)
{
    struct partial partial = {.file = download->file, .path = own_path(download)};
    partial.descriptor = open(partial.path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    const bool ok =
        partial.descriptor >= 0 ? complete(download, &partial, err) : cache_failure(partial.path, err);
    if (partial.descriptor >= 0) close(partial.descriptor);
    if (!ok && partial.size_bytes == 0) unlink(partial.path);
    free(partial.path);
    return ok;
}

bool download_blob(const struct download *download, struct error *err)
{
    const uint64_t size_bytes = download->file->size_bytes;
    if (has_size(download->blob_path, size_bytes)) return true;
    /* Whoever finishes first removes the others' files. They then fail, and find the blob. */
    if (!write_blob(download, err)) return has_size(download->blob_path, size_bytes);
    struct leftovers leftovers = find_leftovers(download);
    for (size_t i = 0; i < leftovers.count; i++) unlink(leftovers.paths[i]);
    free_leftovers(&leftovers);
    return true;
}
