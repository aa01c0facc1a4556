#include "worker/model/config.h"

#include "common/log.h"
#include "common/numbers.h"
#include "worker/model/folder.h"
#include "worker/model/rope_config.h"
#include "worker/model/window_config.h"

/* Switches that change what a model computes, and the one setting of each that the decoder has. */
static const struct {
    const char *key;
    bool value;
} fixed_switches[] = {
    {"add_cross_attention", false},
    {"rope_interleaved", false},
    {"is_causal", true},
};

/* ---- What is refused */

static bool check_unquantised(const struct json_object *json, struct error *err)
{
    const char *key = json_member(json, "quantization") ? "quantization" : "quantization_config";
    const struct json_object *quantisation = json_member(json, key);
    if (!quantisation) return true;
    const struct span method = json_span(json_member(quantisation, "quant_method"));
    return error_set(
        err, ERROR_UNSUPPORTED,
        "%s: %.*s%squantised weights are not supported; use the model's bf16, f16 or f32 release", key,
        SPAN_EXCERPT(method), method.size ? "-" : "");
}

static bool is_filled(const struct json_object *value)
{
    return value && (!json_object_is_type(value, json_type_object) || json_object_object_length(value) > 0);
}

static bool check_computation(const struct json_object *json, const struct config_keys *keys,
                              struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(fixed_switches); i++) {
        bool value = fixed_switches[i].value;
        if (!json_get_bool(json, fixed_switches[i].key, &value, err)) return false;
        if (value != fixed_switches[i].value)
            return error_set(err, ERROR_UNSUPPORTED, "%s: %s is not supported", fixed_switches[i].key,
                             value ? "true" : "false");
    }
    if (is_filled(json_member(json, "per_layer_config")))
        return error_set(err, ERROR_UNSUPPORTED,
                         "per_layer_config: settings for single layers are not supported");
    struct span activation = span_of(keys->activations[0]);
    if (!json_get_span(json, keys->activation, &activation, err)) return false;
    for (const char *const *name = keys->activations; *name; name++)
        if (span_is(activation, *name)) return true;
    return error_set(err, ERROR_UNSUPPORTED, "%s: \"%.*s\" is not supported, only %s", keys->activation,
                     SPAN_EXCERPT(activation), keys->activations[0]);
}

/* ---- The spec */

/* `*size` holds the default. */
static bool read_size(const struct json_object *json, const char *key, uint32_t most, uint32_t *size,
                      struct error *err)
{
    if (!json_get_u32(json, key, size, err)) return false;
    return (*size >= 1 && *size <= most) ||
           error_set(err, ERROR_INVALID, "%s: must be from 1 to %u", key, most);
}

static bool is_gpt2(const struct model_spec *spec)
{
    return spec->names == &gpt2_tensor_names;
}

static bool read_sizes(const struct json_object *json, const struct config_keys *keys,
                       struct model_spec *spec, struct error *err)
{
    if (!read_size(json, "vocab_size", MAX_VOCABULARY, &spec->vocabulary, err) ||
        !read_size(json, keys->hidden, MAX_WIDTH, &spec->hidden, err))
        return false;
    if (is_gpt2(spec)) spec->intermediate = 4 * spec->hidden;
    return read_size(json, keys->intermediate, MAX_WIDTH, &spec->intermediate, err) &&
           read_size(json, keys->layers, MAX_LAYERS, &spec->layers, err) &&
           read_size(json, keys->positions, MAX_POSITIONS, &spec->positions, err) &&
           read_size(json, keys->heads, MAX_WIDTH, &spec->heads.queries, err);
}

static bool read_heads(const struct json_object *json, const struct config_keys *keys,
                       struct model_spec *spec, struct error *err)
{
    struct head_shape *heads = &spec->heads;
    if (heads->keys == 0) heads->keys = heads->queries;
    if (heads->size == 0) heads->size = spec->hidden / heads->queries;
    if (is_gpt2(spec)) {
        if (spec->hidden % heads->queries)
            return error_set(err, ERROR_INVALID, "%s: must divide %s", keys->heads, keys->hidden);
        json = NULL; /* It has neither of the settings below, whatever the file says. */
    }
    if (!read_size(json, "num_key_value_heads", MAX_WIDTH, &heads->keys, err) ||
        !read_size(json, "head_dim", MAX_HEAD_SIZE, &heads->size, err))
        return false;
    if (heads->queries % heads->keys)
        return error_set(err, ERROR_INVALID, "num_key_value_heads: must divide %s", keys->heads);
    if (heads->size % 2 && !is_gpt2(spec)) return error_set(err, ERROR_INVALID, "head_dim: must be even");
    return heads->queries * heads->size <= MAX_WIDTH ||
           error_set(err, ERROR_INVALID, "%s: together wider than the limit of %d", keys->heads, MAX_WIDTH);
}

static bool read_score_scaling(const struct json_object *json, struct model_spec *spec, struct error *err)
{
    bool scaled = true;
    if (!json_get_bool(json, "scale_attn_weights", &scaled, err)) return false;
    spec->unscaled_scores = !scaled;
    return json_get_bool(json, "scale_attn_by_inverse_layer_idx", &spec->scores_shrink_by_layer, err);
}

static bool read_options(const struct json_object *json, const struct family *family, struct model_spec *spec,
                         struct error *err)
{
    double epsilon = spec->epsilon;
    if (!json_get_double(json, family->keys->epsilon, &epsilon, err)) return false;
    if (epsilon < 0 || epsilon > 1)
        return error_set(err, ERROR_INVALID, "%s: must be from 0 to 1", family->keys->epsilon);
    spec->epsilon = (float)epsilon;
    if (family->reads_attention_bias) {
        if (!json_get_bool(json, "attention_bias", &spec->qkv_bias, err)) return false;
        spec->output_bias = spec->qkv_bias;
    }
    if (is_gpt2(spec) && !read_score_scaling(json, spec, err)) return false;
    return (!family->reads_mlp_bias || json_get_bool(json, "mlp_bias", &spec->mlp_bias, err)) &&
           json_get_bool(json, "tie_word_embeddings", &spec->tied_head, err);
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

bool config_parse(const struct json_object *json, struct model_config *config, struct error *err)
{
    const struct family *family = family_find(json, err);
    if (!family) return false;
    *config = (struct model_config){
        .model_type = family->model_type, .keys = family_keys(family, json), .spec = family->defaults};
    struct model_spec *spec = &config->spec;
    return check_unquantised(json, err) && check_computation(json, family->keys, err) &&
           read_sizes(json, &config->keys, spec, err) && read_heads(json, &config->keys, spec, err) &&
           read_options(json, family, spec, err) && window_config_parse(json, family->window, spec, err) &&
           (is_gpt2(spec) || rope_config_parse(json, spec->positions, &spec->rope, err)) &&
           read_special_ids(json, config, err);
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

bool config_read(const char *folder, struct model_config *config, struct error *err)
{
    struct config_file file;
    if (!folder_read_config(folder, &file, err)) return false;
    const bool ok = config_parse(file.json, config, err);
    if (ok && json_member(json_member(file.json, "auto_map"), "AutoModelForCausalLM"))
        log_warning("%s/%s: auto_map: the folder's own code is not run; it is served as a plain %s model",
                    folder, file.name, config->model_type);
    json_object_put(file.json);
    return ok ? read_generation_config(folder, config, err) : error_prefix(err, "%s/%s", folder, file.name);
}
