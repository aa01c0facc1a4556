#include "cli/hub/adapter_base.h"

#include "cli/hub/files.h"
#include "cli/hub/hub.h"
#include "common/file.h"
#include "common/json.h"
#include "common/memory.h"

static bool holds_any(const char *folder, const char *const *names)
{
    while (*names && !folder_has_file(folder, *names)) names++;
    return *names != NULL;
}

bool folder_holds_adapter(const char *folder)
{
    return folder_has_file(folder, "adapter_config.json") && holds_any(folder, adapter_weight_files);
}

static bool holds_model(const char *folder)
{
    struct error ignored;
    struct json_object *config = json_read_object(folder, "config.json", &ignored);
    const struct span named = json_span(json_member(config, "transformers_weights"));
    const bool found =
        named.size ? folder_has_file(folder, named.data) : holds_any(folder, model_weight_files);
    json_object_put(config);
    return found;
}

static char *resolve_named(const struct json_object *config, bool newest, struct error *err)
{
    const struct span name = json_span(json_member(config, "base_model_name_or_path")),
                      revision = json_span(json_member(config, "revision"));
    if (!name.size) {
        error_set(err, ERROR_INVALID, "not set");
        return NULL;
    }
    const bool has_revision = revision.size && !folder_exists(name.data);
    char *base = hub_resolve((struct hub_request){.name = name.data,
                                                  .revision = has_revision ? revision.data : NULL,
                                                  .newest = newest},
                             err);
    if (!base || !folder_holds_adapter(base)) return base;
    error_set(err, ERROR_UNSUPPORTED, "%s: holds an adapter itself", name.data);
    free(base);
    return NULL;
}

char *adapter_resolve_base(const char *adapter_folder, bool newest, struct error *err)
{
    if (holds_model(adapter_folder)) return string_format("%s", adapter_folder);
    struct json_object *config = json_read_object(adapter_folder, "adapter_config.json", err);
    if (!config) return NULL;
    char *base = resolve_named(config, newest, err);
    json_object_put(config);
    if (!base)
        error_set(err, err->kind,
                  "%s/adapter_config.json: base_model_name_or_path: %s; to choose the base, serve it with "
                  "--lora-modules NAME=ADAPTER",
                  adapter_folder, err->message);
    return base;
}
