#include "worker/model/folder.h"

#include <fnmatch.h>
#include <stdio.h>

#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"

/* transformers takes the latest file that is not meant for a later version than its own. */
static const char followed_version[] = "config.5.17.0.json";

/* Empty if there is none. */
static const char *versioned_name(const struct config_file *file)
{
    const struct json_object *names = json_member(file->json, "configuration_files");
    const size_t count = json_object_is_type(names, json_type_array) ? json_object_array_length(names) : 0;
    const char *latest = "";
    for (size_t i = 0; i < count; i++) {
        const struct span name = json_span(json_object_array_get_idx(names, i));
        if (name.size && name.size < sizeof file->name &&
            fnmatch("config.[0-9]*.json", name.data, FNM_PATHNAME) == 0 &&
            strverscmp(name.data, followed_version) <= 0 && strverscmp(name.data, latest) > 0)
            latest = name.data;
    }
    return latest;
}

bool folder_read_config(const char *folder, struct config_file *file, struct error *err)
{
    *file = (struct config_file){.name = "config.json"};
    file->json = json_read_object(folder, file->name, err);
    const char *other = versioned_name(file);
    if (*other) {
        snprintf(file->name, sizeof file->name, "%s", other);
        json_object_put(file->json);
        file->json = json_read_object(folder, file->name, err);
    }
    return file->json != NULL;
}

bool folder_check_no_adapter(const char *folder, struct error *err)
{
    if (!folder_has_file(folder, "adapter_config.json")) return true;
    if (folder_has_file(folder, "adapter_model.safetensors") || folder_has_file(folder, "adapter_model.bin"))
        return error_set(
            err, ERROR_UNSUPPORTED,
            "%s/adapter_config.json: a PEFT adapter, not a model's weights; load it with LoadAdapter, "
            "/v1/load_lora_adapter or --lora-modules, or remove this file if the weights beside it are "
            "merged",
            folder);
    log_warning("%s/adapter_config.json: the adapter's weights are not in the folder, so none is applied",
                folder);
    return true;
}
