#include "cli/hub/snapshot.h"

#include "cli/hub/download.h"
#include "common/json.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/numbers.h"

/* A model that can start from the cache should not wait long for a network that is down. */
enum { BRIEF_SECONDS = 2, RETRY_SECONDS = 60, MAX_LISTING_PAGES = 16 };

bool snapshot_has(const struct snapshot *snapshot, const char *name)
{
    return cache_has_file(&snapshot->cache, name);
}

bool snapshot_lacks(const struct snapshot *snapshot, const char *what, struct error *err)
{
    const struct hub_environment *environment = snapshot->environment;
    if (!environment->offline) return error_set(err, ERROR_NOT_FOUND, "the model has no %s", what);
    return error_set(err, ERROR_PRECONDITION, "%s has no %s for it, and %s forbids a download",
                     environment->cache_folder, what, environment->offline);
}

struct json_object *snapshot_read_json(const struct snapshot *snapshot, const char *name, struct error *err)
{
    char *folder = cache_snapshot_path(&snapshot->cache);
    struct json_object *object = json_read_object(folder, name, err);
    free(folder);
    return object;
}

static char *file_url(const struct snapshot *snapshot, const char *revision, const char *name)
{
    struct buffer url = {0};
    buffer_printf(&url, "%s/%s/resolve/", snapshot->environment->endpoint, snapshot->model);
    append_escaped(&url, revision, false);
    buffer_append_byte(&url, '/');
    append_escaped(&url, name, true);
    return url.data;
}

static long timeout_seconds(const struct snapshot *snapshot, const struct retries *retries)
{
    const long seconds = snapshot->environment->question_seconds;
    if (snapshot->asking == ASK_BRIEFLY) return MIN(seconds, BRIEF_SECONDS);
    return retries->failures ? MAX(seconds, RETRY_SECONDS) : seconds;
}

static bool describe(struct snapshot *snapshot, const char *url, const char *name, bool once,
                     struct remote_file *file, struct error *err)
{
    struct retries retries = {.label = name};
    snapshot->has_asked = true;
    while (!remote_describe(snapshot->remote, url, timeout_seconds(snapshot, &retries), file, err))
        if (once || !retries_wait(&retries, remote_setback(snapshot->remote), err)) return false;
    return true;
}

static bool hub_lacks_file(const struct snapshot *snapshot)
{
    return remote_setback(snapshot->remote).kind == SETBACK_NO_FILE;
}

/* As in huggingface_hub, only an answer that names its commit is recorded, and for that commit. */
static void note_absent(const struct snapshot *snapshot, const char *name, const struct remote_file *file)
{
    struct cache cache = snapshot->cache;
    memcpy(cache.commit, file->commit, sizeof cache.commit);
    if (file->commit[0]) cache_note_absent(&cache, name);
}

static bool move_by(struct snapshot *snapshot, const char *revision, const char *name, bool once,
                    struct error *err)
{
    char *url = file_url(snapshot, revision, name);
    struct remote_file file;
    const bool found = describe(snapshot, url, snapshot->model, once, &file, err);
    free(url);
    if (found) memcpy(snapshot->cache.commit, file.commit, sizeof file.commit);
    if (found || !hub_lacks_file(snapshot)) return found;
    note_absent(snapshot, name, &file);
    return snapshot_lacks(snapshot, name, err);
}

bool snapshot_move_to(struct snapshot *snapshot, const char *revision, bool once, struct error *err)
{
    if (move_by(snapshot, revision, "config.json", once, err)) return true;
    if (!hub_lacks_file(snapshot) && remote_setback(snapshot->remote).kind != SETBACK_BARE_404) return false;
    struct error second;
    if (move_by(snapshot, revision, "adapter_config.json", once, &second)) return true;
    if (setback_may_pass(remote_setback(snapshot->remote))) *err = second;
    return false;
}

static bool store(const struct snapshot *snapshot, const char *name, const char *url,
                  const struct remote_file *file, struct error *err)
{
    const struct cache *cache = &snapshot->cache;
    if (strcmp(file->commit, cache->commit) != 0)
        return error_set(err, ERROR_PRECONDITION, "the hub answered for commit %s, not %s; check HF_ENDPOINT",
                         file->commit, cache->commit);
    if (!cache_prepare(cache, err)) return false;
    const struct blob_lock lock = cache_lock_blob(cache, file->etag);
    char *blob_path = cache_blob_path(cache, file->etag);
    const struct download download = {.remote = snapshot->remote,
                                      .url = url,
                                      .file = file,
                                      .label = name,
                                      .blob_path = blob_path,
                                      .alone = lock.excludes,
                                      .hides_progress = snapshot->environment->hides_progress};
    const bool ok = snapshot_has(snapshot, name) ||
                    (download_blob(&download, err) &&
                     cache_link_file(cache, name, file->etag, snapshot->environment->avoids_symlinks, err));
    free(blob_path);
    cache_unlock_blob(lock);
    return ok;
}

/* Replaces `*url` with that of the next page, or NULL. */
static struct json_object *read_page(const struct snapshot *snapshot, char **url, struct error *err)
{
    struct retries retries = {.label = "the list of files"};
    struct buffer page = {0};
    char *next_url;
    bool ok;
    do {
        buffer_truncate(&page, 0);
        ok = remote_read_page(snapshot->remote, *url, timeout_seconds(snapshot, &retries), &page, &next_url,
                              err);
    } while (!ok && snapshot->asking == ASK_PATIENTLY &&
             retries_wait(&retries, remote_setback(snapshot->remote), err));
    free(*url);
    *url = next_url;
    struct json_object *entries = ok ? json_parse_foreign(buffer_span(&page), json_type_array, err) : NULL;
    buffer_free(&page);
    return entries;
}

static void add_files(struct json_object *files, struct json_object *entries)
{
    for (size_t i = 0; i < json_object_array_length(entries); i++) {
        struct json_object *entry = json_object_array_get_idx(entries, i);
        if (span_is(json_span(json_member(entry, "type")), "file"))
            json_object_object_add(files, json_span(json_member(entry, "path")).data,
                                   json_object_new_boolean(true));
    }
}

/* The paths of a folder's files, as the keys of an object that the caller releases. "" is the top folder. */
static struct json_object *list_files(const struct snapshot *snapshot, const char *folder, struct error *err)
{
    char *url = string_format("%s/api/models/%s/tree/%s%s%s", snapshot->environment->endpoint,
                              snapshot->model, snapshot->cache.commit, *folder ? "/" : "", folder);
    struct json_object *files = json_object_new_object();
    bool ok = true;
    for (int page = 0; ok && url && page < MAX_LISTING_PAGES; page++) {
        struct json_object *entries = read_page(snapshot, &url, err);
        ok = entries != NULL;
        if (ok) add_files(files, entries);
        json_object_put(entries);
    }
    ok = ok && (!url || error_set(err, ERROR_UNSUPPORTED, "a listing of over %d pages", MAX_LISTING_PAGES));
    free(url);
    if (ok) return files;
    json_object_put(files);
    return NULL;
}

/* Some mirrors give a bare 404 for every file that a model lacks. Their listing must then bear it out. */
static bool is_unlisted(const struct snapshot *snapshot, const char *name)
{
    if (remote_setback(snapshot->remote).kind != SETBACK_BARE_404 || strchr(name, '/')) return false;
    struct error ignored;
    struct json_object *files = list_files(snapshot, "", &ignored);
    const bool unlisted = (json_member(files, "config.json") || json_member(files, "adapter_config.json")) &&
                          !json_member(files, name);
    json_object_put(files);
    return unlisted;
}

static bool do_without(struct snapshot *snapshot, const char *name, bool recorded, const struct error *err)
{
    log_warning("%s: using the cached files, without %s: %s", snapshot->model, name, err->message);
    snapshot->doubts_records = false;
    if (!recorded) snapshot->asking = ASK_NEVER;
    return true;
}

static bool fetch_url(struct snapshot *snapshot, const char *name, const char *url, bool recorded,
                      struct error *err)
{
    const bool cache_would_do = snapshot->asking == ASK_BRIEFLY, may_fail = recorded || cache_would_do;
    struct remote_file file;
    if (describe(snapshot, url, name, may_fail, &file, err)) {
        snapshot->asking = ASK_PATIENTLY; /* The cache was not whole after all. */
        /* A cache that many servers share is often mounted read-only. */
        return store(snapshot, name, url, &file, err) ||
               (cache_would_do && do_without(snapshot, name, false, err));
    }
    if (hub_lacks_file(snapshot)) {
        note_absent(snapshot, name, &file);
        return true;
    }
    if (is_unlisted(snapshot, name)) {
        cache_note_unlisted(&snapshot->cache, name);
        return true;
    }
    const bool goes_on =
        may_fail || (snapshot->is_whole && setback_may_pass(remote_setback(snapshot->remote)));
    return goes_on && do_without(snapshot, name, recorded, err);
}

bool snapshot_fetch(struct snapshot *snapshot, const char *name, struct error *err)
{
    if (snapshot->asking == ASK_NEVER || snapshot_has(snapshot, name)) return true;
    const bool recorded = cache_knows_absent(&snapshot->cache, name);
    if (recorded && !snapshot->doubts_records) return true;
    char *url = file_url(snapshot, snapshot->cache.commit, name);
    const bool ok = fetch_url(snapshot, name, url, recorded, err);
    free(url);
    return ok || error_prefix(err, "%s", name);
}

static bool fetch_listed(struct snapshot *snapshot, struct json_object *files, const char *folder,
                         const char *ending, struct error *err)
{
    json_object_object_foreach(files, name, unused) {
        (void)unused;
        const struct span path = span_of(name);
        if (!span_is(span_from(path, path.size - MIN(path.size, strlen(ending))), ending)) continue;
        if (!is_plain_path(path) || !span_starts_with(path, span_of(folder)) ||
            strrchr(name, '/') != name + strlen(folder))
            return error_set(err, ERROR_UNSUPPORTED,
                             "%s: the hub lists %.*s, which is not a plain file name there", folder,
                             SPAN_EXCERPT(path));
        if (!snapshot_fetch(snapshot, name, err)) return false;
    }
    return true;
}

bool snapshot_fetch_folder(struct snapshot *snapshot, const char *folder, const char *ending,
                           struct error *err)
{
    if (snapshot->asking == ASK_NEVER) return true;
    /* A whole cache that has answered every question is taken to have these files too. */
    if (snapshot->asking == ASK_BRIEFLY && !snapshot->has_asked &&
        !cache_is_pending(&snapshot->cache, folder))
        return true;
    struct json_object *files = list_files(snapshot, folder, err);
    const bool may_list_later = !files && setback_may_pass(remote_setback(snapshot->remote));
    if (!files && !hub_lacks_file(snapshot))
        log_warning("%s: cannot list %s/, so any files there are left out: %s", snapshot->model, folder,
                    err->message);
    const bool ok = !files || fetch_listed(snapshot, files, folder, ending, err);
    cache_set_pending(&snapshot->cache, folder, may_list_later || !ok || snapshot->asking == ASK_NEVER);
    json_object_put(files);
    return ok;
}
