#include "cli/hub/hub.h"

#include "cli/hub/files.h"
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"

/* As in huggingface_hub, the cache stands in unless the hub has said that there is no such thing. */
static bool fall_back_on_cache(const struct snapshot *snapshot, const struct error *err)
{
    const struct setback setback = remote_setback(snapshot->remote);
    if (setback.kind == SETBACK_NO_FILE || setback.kind == SETBACK_NO_REVISION) return false;
    log_warning("%s: using the cached files, which may be out of date: %s", snapshot->model, err->message);
    return true;
}

/* The ref moves last, so that an update that breaks off leaves the older snapshot in use. */
static bool fetch_newest(struct snapshot *snapshot, struct hub_request request, bool cached,
                         struct error *err)
{
    const struct cache before = snapshot->cache;
    if (!snapshot_move_to(snapshot, request.revision, cached, err))
        return cached && fall_back_on_cache(snapshot, err);
    snapshot->is_whole = cached && strcmp(before.commit, snapshot->cache.commit) == 0;
    snapshot->doubts_records = request.newest;
    return files_fetch(snapshot, request.kind, err) &&
           cache_save_commit(&snapshot->cache, request.revision, err);
}

static bool fill_snapshot(struct snapshot *snapshot, struct hub_request request, struct error *err)
{
    const bool known = snapshot->cache.commit[0];
    const bool cached =
        known ? files_fetch(snapshot, request.kind, err) : snapshot_lacks(snapshot, "snapshot", err);
    if (snapshot->environment->offline) return cached;
    const bool stays = known && (!request.newest || is_commit(request.revision));
    snapshot->asking = stays && cached ? ASK_BRIEFLY : ASK_PATIENTLY;
    return stays ? files_fetch(snapshot, request.kind, err) : fetch_newest(snapshot, request, cached, err);
}

static char *fetch_snapshot(struct hub_request request, const struct hub_environment *environment,
                            struct error *err)
{
    const char *given_revision = request.revision;
    if (!given_revision) request.revision = "main";
    struct snapshot snapshot = {.model = request.name,
                                .environment = environment,
                                .remote = remote_create(environment),
                                .cache =
                                    cache_open(environment->cache_folder, request.name, request.revision),
                                .asking = ASK_NEVER};
    char *folder = fill_snapshot(&snapshot, request, err) ? cache_snapshot_path(&snapshot.cache) : NULL;
    if (!folder && given_revision)
        error_prefix(err, "revision %s", given_revision);
    else if (!folder && !snapshot.cache.commit[0])
        error_prefix(err, "not a folder here, so taken as a name");
    cache_close(&snapshot.cache);
    remote_destroy(snapshot.remote);
    return folder;
}

static bool check_name(struct hub_request request, struct error *err)
{
    const char *name = request.name;
    if (file_exists(name))
        return error_set(err, ERROR_NOT_FOUND, "a file; give the folder that holds %s",
                         request.kind == HUB_ADAPTER ? "adapter_config.json" : "config.json");
    if (strstr(name, "://"))
        return error_set(err, ERROR_NOT_FOUND, "a URL; give the model's name, as OWNER/NAME");
    return is_model_name(name) ||
           error_set(err, ERROR_NOT_FOUND, "no such folder, and not a name on the hub (OWNER/NAME)");
}

static bool check_revision(struct hub_request request, struct error *err)
{
    if (!request.revision) return true;
    if (folder_exists(request.name))
        return error_set(err, ERROR_INVALID, "a folder, but --revision is for a model on the hub");
    return is_plain_path(span_of(request.revision)) ||
           error_set(err, ERROR_INVALID, "--revision: \"%.80s\" is not a branch, tag or commit",
                     request.revision);
}

char *hub_resolve(struct hub_request request, struct error *err)
{
    if (folder_exists(request.name) && !request.revision) return string_format("%s", request.name);
    struct hub_environment environment = {0};
    const bool ready =
        check_revision(request, err) && check_name(request, err) && hub_environment_read(&environment, err);
    char *folder = ready ? fetch_snapshot(request, &environment, err) : NULL;
    hub_environment_free(&environment);
    if (!folder) error_prefix(err, "%s", request.name);
    return folder;
}
