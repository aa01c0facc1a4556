/* AdminService's calls, and the flags that load adapters, as far as their own threads can check them. */
#include <limits.h>

#include "common/check.h"
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/utf8.h"
#include "router/engine/model_description.h"
#include "router/engine/state.h"

static bool lies_within(const char *path, const char *root)
{
    const size_t size = strcmp(root, "/") == 0 ? 0 : strlen(root);
    return strncmp(path, root, size) == 0 && (path[size] == '\0' || path[size] == '/');
}

/* The caller frees the result. One error serves for all faults, so that it tells nothing of other folders. */
static char *resolve_folder(const char *weights_dir, struct span given, struct error *err)
{
    if (given.size == 0 || given.size >= PATH_MAX || memchr(given.data, '\0', given.size)) {
        error_set(err, ERROR_INVALID, "folder: must be a path of 1 to %d bytes", PATH_MAX - 1);
        return NULL;
    }
    char *joined =
        string_format("%s/%.*s", given.data[0] == '/' ? "" : weights_dir, (int)given.size, given.data);
    char *folder = realpath(joined, NULL), *root = realpath(weights_dir, NULL);
    const bool allowed = folder && root && lies_within(folder, root) && folder_exists(folder);
    free(joined);
    free(root);
    if (allowed) return folder;
    free(folder);
    error_set(err, ERROR_NOT_FOUND, "folder: \"%.*s\" is no folder within --weights-dir",
              SPAN_EXCERPT(given));
    return NULL;
}

static char *find_folder(const struct engine *engine, struct span given, struct error *err)
{
    char *root = realpath(engine->settings->weights_dir, NULL);
    char *folder = resolve_folder(root ? root : engine->first_weights_dir, given, err);
    free(root);
    return folder;
}

struct adapter_name {
    char text[MAX_ADAPTER_NAME_BYTES + 1];
};

static bool read_name(struct span given, struct adapter_name *name, struct error *err)
{
    if (given.size == 0 || given.size > MAX_ADAPTER_NAME_BYTES)
        return error_set(err, ERROR_INVALID, "name: must have 1 to %d bytes", MAX_ADAPTER_NAME_BYTES);
    for (size_t at = 0, size; at < given.size; at += size) {
        const int32_t character = utf8_decode(span_from(given, at), &size);
        if (character < ' ' || (character >= 0x7f && character <= 0x9f))
            return error_set(err, ERROR_INVALID, "name: must be valid UTF-8, without control characters");
    }
    snprintf(name->text, sizeof name->text, "%.*s", (int)given.size, given.data);
    return true;
}

static bool is_not_the_models(const struct engine *engine, const char *name, struct error *err)
{
    return strcmp(name, engine->model->name) != 0 ||
           error_set(err, ERROR_INVALID, "name: \"%s\" is the model's own", name);
}

/* With --adapter, the model's own name is an adapter's. */
static bool read_name_to_load(const struct engine *engine, struct span given, struct adapter_name *name,
                              struct error *err)
{
    return read_name(given, name, err) &&
           (engine->settings->adapter || is_not_the_models(engine, name->text, err));
}

/* They are taken while the workers restart, too. */
static bool takes_calls(struct engine *engine, struct error *err)
{
    const enum engine_state state = engine->state;
    const bool may_refuse =
        engine->draining || engine->first_loads > 0 || state == ENGINE_STARTING || state == ENGINE_FAILED;
    return !may_refuse || engine_model(engine, err);
}

static bool takes_folders(struct engine *engine, const char *what, struct error *err)
{
    if (engine->settings->weights_dir) return takes_calls(engine, err);
    return error_set(err, ERROR_UNSUPPORTED, "this server takes no new %s; start it with --weights-dir",
                     what);
}

static bool takes_other_calls(struct engine *engine, struct error *err)
{
    if (settings_takes_new_weights(engine->settings)) return takes_calls(engine, err);
    return error_set(err, ERROR_UNSUPPORTED,
                     "this server takes no admin's calls; start it with --weights-dir or --spool-dir");
}

/* Reading a tokenizer takes a while, so later requests wait already. */
static struct update *open_and_check(struct engine *engine, struct change change, struct stream_waker waker,
                                     struct error *err)
{
    struct update *update = update_open(engine->updates, change, waker, err);
    struct error refusal;
    if (!update) return NULL;
    if (served_model_check_folder(engine->model, change.folder, change.kind == CHANGE_LOAD_ADAPTER, &refusal))
        refusal = (struct error){0};
    else
        error_prefix(&refusal, "folder");
    update_check(update, &refusal);
    return update;
}

static struct update *load_folder(struct engine *engine, struct change change, struct span given,
                                  struct stream_waker waker, struct error *err)
{
    char *folder = find_folder(engine, given, err);
    change.folder = folder;
    struct update *update = folder ? open_and_check(engine, change, waker, err) : NULL;
    free(folder);
    return update;
}

#define DRAIN_SECONDS(engine, request) \
    ((request)->drain_seconds_presence_case ? (request)->drain_seconds : (engine)->settings->drain_seconds)

struct update *engine_load_weights(struct engine *engine, const Lockstep__V1__LoadWeightsRequest *request,
                                   struct stream_waker waker, struct error *err)
{
    if (!takes_folders(engine, "weights", err)) return NULL;
    const struct change change = {CHANGE_WEIGHTS, .drain_seconds = DRAIN_SECONDS(engine, request)};
    return load_folder(engine, change, message_span(request->folder), waker, err);
}

struct update *engine_load_adapter(struct engine *engine, const Lockstep__V1__LoadAdapterRequest *request,
                                   struct stream_waker waker, struct error *err)
{
    struct adapter_name name;
    if (!takes_folders(engine, "adapters", err) ||
        !read_name_to_load(engine, message_span(request->name), &name, err))
        return NULL;
    const struct change change = {CHANGE_LOAD_ADAPTER, .name = name.text,
                                  .drain_seconds = DRAIN_SECONDS(engine, request)};
    struct update *update = load_folder(engine, change, message_span(request->folder), waker, err);
    /* Some trainers show their user nothing of a 404 but its number. */
    if (!update) log_warning("the adapter \"%s\" was not loaded: %s", name.text, err->message);
    return update;
}

struct update *engine_unload_adapter(struct engine *engine, struct span name, struct stream_waker waker,
                                     struct error *err)
{
    struct adapter_name read;
    if (!takes_other_calls(engine, err) || !read_name(name, &read, err) ||
        !is_not_the_models(engine, read.text, err))
        return NULL;
    return update_open(engine->updates, (struct change){CHANGE_UNLOAD_ADAPTER, .name = read.text}, waker,
                       err);
}

/* The engine leaves the update and the served weights alone until it is checked. */
static void complete_upload(struct engine *engine, struct update *update, struct upload *upload)
{
    const struct upload *served;
    char *served_folder = recovery_served_files(engine, &served);
    struct error refusal;
    if (upload_complete(upload, served_folder, served, &refusal)) refusal = (struct error){0};
    free(served_folder);
    update_check(update, &refusal);
}

struct update *engine_load_upload(struct engine *engine, struct upload *upload, struct stream_waker waker,
                                  struct error *err)
{
    const struct upload_terms terms = upload_terms(upload);
    const bool is_adapter = terms.adapter.size > 0;
    struct adapter_name name = {0};
    if (!takes_calls(engine, err) || (is_adapter && !read_name_to_load(engine, terms.adapter, &name, err))) {
        update_speak_of_upload(err, upload_folder(upload));
        upload_destroy(upload);
        return NULL;
    }
    const struct change change = {
        .kind = is_adapter ? CHANGE_LOAD_ADAPTER : CHANGE_WEIGHTS,
        .name = name.text,
        .folder = upload_folder(upload),
        .drain_seconds = terms.has_drain_seconds ? terms.drain_seconds : engine->settings->drain_seconds,
        .checked = is_adapter,
        .files = upload,
    };
    struct update *update = update_open(engine->updates, change, waker, err);
    if (update && !is_adapter) complete_upload(engine, update, upload);
    return update;
}

struct update *engine_pause(struct engine *engine, Lockstep__V1__PauseMode mode, struct stream_waker waker,
                            struct error *err)
{
    if (!takes_other_calls(engine, err)) return NULL;
    struct change change = {.kind = CHANGE_PAUSE};
    switch (mode) {
    case LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_UNSPECIFIED:
    case LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_KEEP: change.earlier_jobs = EARLIER_GO_ON; break;
    case LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_WAIT: change.earlier_jobs = EARLIER_ARE_AWAITED; break;
    case LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_ABORT: change.earlier_jobs = EARLIER_ARE_ENDED; break;
    default: error_set(err, ERROR_INVALID, "mode: %d is no PauseMode", (int)mode); return NULL;
    }
    return update_open(engine->updates, change, waker, err);
}

struct update *engine_resume(struct engine *engine, struct stream_waker waker, struct error *err)
{
    if (!takes_other_calls(engine, err)) return NULL;
    return update_open(engine->updates, (struct change){.kind = CHANGE_RESUME}, waker, err);
}

/* ---- The flags */

static bool pin_folder(const char *flag, const char *given, char **folder, struct error *err)
{
    *folder = realpath(given, NULL);
    return (*folder && folder_exists(*folder)) ||
           error_set(err, ERROR_INVALID, "%s: %s: no such folder", flag, given);
}

static bool read_module(struct engine *engine, const char *module, struct error *err)
{
    const size_t name_bytes = strcspn(module, "=");
    if (!module[name_bytes])
        return error_set(err, ERROR_INVALID, "--lora-modules: \"%s\" is not NAME=PATH", module);
    struct adapter_name name;
    if (!read_name((struct span){module, name_bytes}, &name, err) ||
        !is_not_the_models(engine, name.text, err))
        return error_prefix(err, "--lora-modules");
    for (uint32_t i = 0; i < engine->first_adapter_count; i++)
        if (strcmp(engine->first_adapters[i].name, name.text) == 0)
            return error_set(err, ERROR_INVALID, "--lora-modules: \"%s\" is given twice", name.text);
    struct first_adapter *first = &engine->first_adapters[engine->first_adapter_count++];
    first->name = string_format("%s", name.text);
    return pin_folder("--lora-modules", module + name_bytes + 1, &first->folder, err);
}

bool read_admin_flags(struct engine *engine, struct error *err)
{
    const struct settings *settings = engine->settings;
    if (settings->weights_dir &&
        !pin_folder("--weights-dir", settings->weights_dir, &engine->first_weights_dir, err))
        return false;
    engine->first_loads = settings->lora_modules.count + (settings->adapter != NULL);
    if (engine->first_loads > settings->max_loras)
        return error_set(err, ERROR_INVALID, "--max-loras: %u, but %u adapters are given",
                         settings->max_loras, engine->first_loads);
    if (settings->adapter) {
        struct first_adapter *first = &engine->first_adapters[engine->first_adapter_count++];
        first->name = string_format("%s", engine->model->name);
        if (!pin_folder("--adapter", settings->adapter, &first->folder, err)) return false;
    }
    for (uint32_t i = 0; i < settings->lora_modules.count; i++)
        if (!read_module(engine, settings->lora_modules.items[i], err)) return false;
    return true;
}

void free_admin_flags(struct engine *engine)
{
    free(engine->first_weights_dir);
    for (uint32_t i = 0; i < engine->first_adapter_count; i++) {
        free(engine->first_adapters[i].name);
        free(engine->first_adapters[i].folder);
    }
}

void load_first_adapters(struct engine *engine)
{
    for (uint32_t i = 0; i < engine->first_adapter_count; i++) {
        const struct first_adapter *first = &engine->first_adapters[i];
        /* The served tokenizer is that of --adapter, if it has one. */
        const struct change change = {CHANGE_LOAD_ADAPTER, .name = first->name, .folder = first->folder,
                                      .checked = i == 0 && engine->settings->adapter};
        struct error err;
        CHECK(change.checked ? update_open(engine->updates, change, (struct stream_waker){0}, &err)
                             : open_and_check(engine, change, (struct stream_waker){0}, &err));
    }
}
