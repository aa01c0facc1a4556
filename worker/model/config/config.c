#include "worker/model/config/config.h"

#include "common/log.h"
#include "common/numbers.h"
#include "worker/model/config/classifier.h"
#include "worker/model/config/wrapper.h"
#include "worker/model/folder.h"
#include "worker/model/quantized/scheme.h"

/* ---- What is refused */

static bool is_filled(const struct json_object *value)
{
    return value && (!json_object_is_type(value, json_type_object) || json_object_object_length(value) > 0);
}

/* Settings that change what any model computes. */
static void check_computation(struct config_reader *reader, const struct family *family)
{
    require_switch(reader, "add_cross_attention", false);
    require_switch(reader, "rope_interleaved", false);
    require_switch(reader, "is_causal", true);
    if (!family->reads_per_layer_config && is_filled(json_member(reader->json, "per_layer_config")))
        REFUSE(reader, ERROR_UNSUPPORTED, "per_layer_config: settings for single layers are not supported");
}

/* ---- Special ids */

/* Leaves `ids` alone if the member is absent. */
static bool read_ids(const struct json_object *json, const char *key, uint32_t vocabulary,
                     struct special_ids *ids, struct error *err)
{
    const struct json_object *value = json_member(json, key);
    if (!value) return true;
    const bool is_list = json_object_is_type(value, json_type_array);
    const size_t count = is_list ? json_object_array_length(value) : 1;
    if (count > MAX_EOS_IDS) return error_set(err, ERROR_INVALID, "%s: more than %d ids", key, MAX_EOS_IDS);
    ids->count = 0;
    for (size_t i = 0; i < count; i++) {
        const struct json_object *item = is_list ? json_object_array_get_idx(value, i) : value;
        if (!json_object_is_type(item, json_type_int))
            return error_set(err, ERROR_INVALID, "%s: must be an id or a list of ids", key);
        const int64_t id = json_object_get_int64(item);
        if (id >= 0 && id < vocabulary)
            ids->items[ids->count++] = (uint32_t)id;
        else
            log_warning("%s: %jd lies outside the vocabulary, so it is ignored", key, (intmax_t)id);
    }
    return true;
}

static bool read_special_ids(const struct json_object *json, struct model_config *config, struct error *err)
{
    return read_ids(json, "bos_token_id", config->spec.vocabulary, &config->bos, err) &&
           read_ids(json, "eos_token_id", config->spec.vocabulary, &config->eos, err);
}

/* ---- Files */

/* `json` is all of `file`, or its text part. */
static bool read_family(const struct json_object *file, const struct json_object *json,
                        const struct family *family, struct model_config *config, struct error *err)
{
    struct model_spec *spec = &config->spec;
    spec->names = llama_tensor_names;
    spec->tolerates_unused_tensors = family->tolerates_unused_tensors;
    if (family->name_tensors) family->name_tensors(&spec->names);
    config->model_type = family->model_type;

    struct buffer settings = {0};
    struct config_reader reader = {json, spec, config->longrope, .settings = &settings};
    check_computation(&reader, family);
    family->read_config(&reader);
    reader.json = file;
    if (is_classifier(file)) read_classifier(&reader, family, json);
    /* They only word a message, so any that find no room are left out. */
    while (settings.size >= sizeof config->settings)
        buffer_truncate(
            &settings, (size_t)((char *)memrchr(settings.data, '\n', settings.size - 1) + 1 - settings.data));
    memcpy(config->settings, settings.data, settings.size);
    buffer_free(&settings);
    if (reader_has_failed(&reader)) *err = reader.failure;
    return !reader_has_failed(&reader) && read_special_ids(json, config, err);
}

static bool read_text_part(const struct json_object *json, const struct wrapper *wrapper,
                           struct model_config *config, struct error *err)
{
    const struct json_object *text = json_member(json, "text_config");
    const struct family *family = family_find(wrapper_text_type(wrapper, text), NULL, err);
    if (!family || !scheme_read(text, &config->spec, err) || !read_family(json, text, family, config, err))
        return error_prefix(err, "text_config");
    return (config->spec.classifier.labels || wrapper_settle_head(wrapper, json, &config->spec, err)) &&
           read_special_ids(json, config, err);
}

bool config_parse(const struct json_object *json, enum longrope longrope, struct model_config *config,
                  struct error *err)
{
    memset(config, 0, sizeof *config);
    config->longrope = longrope;
    const struct span type = json_span(json_member(json, "model_type"));
    const struct wrapper *wrapper = wrapper_find(type);
    if (wrapper)
        return wrapper_check(wrapper, json, err) && read_text_part(json, wrapper, config, err) &&
               scheme_read(json, &config->spec, err);
    const struct family *family = family_find(type, json, err);
    return family && scheme_read(json, &config->spec, err) && read_family(json, json, family, config, err);
}

static bool read_generation_config(const char *folder, struct model_config *config, struct error *err)
{
    static const char name[] = "generation_config.json";
    struct json_object *json = json_read_object(folder, name, err);
    if (!json) return err->kind == ERROR_NOT_FOUND;
    const bool ok = read_special_ids(json, config, err);
    json_object_put(json);
    return ok || error_prefix(err, "%s/%s", folder, name);
}

bool config_read(const char *folder, enum longrope longrope, struct model_config *config, struct error *err)
{
    struct config_file file;
    if (!folder_read_config(folder, &file, err)) return false;
    const bool ok = config_parse(file.json, longrope, config, err);
    if (ok && json_member(json_member(file.json, "auto_map"), "AutoModelForCausalLM"))
        log_warning("%s/%s: auto_map: the folder's own code is not run; it is served as a plain %s model",
                    folder, file.name, config->model_type);
    json_object_put(file.json);
    return ok ? read_generation_config(folder, config, err) : error_prefix(err, "%s/%s", folder, file.name);
}
