#include "worker/model/config.h"

#include "common/log.h"
#include "common/numbers.h"
#include "worker/model/rope_config.h"

static const struct config_keys llama_keys = {
    .hidden = "hidden_size",
    .intermediate = "intermediate_size",
    .layers = "num_hidden_layers",
    .heads = "num_attention_heads",
    .positions = "max_position_embeddings",
    .epsilon = "rms_norm_eps",
    .activation = "hidden_act",
    .activations = {"silu", "swish"},
};

static const struct config_keys gpt2_keys = {
    .hidden = "n_embd",
    .intermediate = "n_inner",
    .layers = "n_layer",
    .heads = "n_head",
    .positions = "n_positions",
    .epsilon = "layer_norm_epsilon",
    .activation = "activation_function",
    .activations = {"gelu_new", "gelu_pytorch_tanh"},
};

enum window_style { WINDOW_NEVER, WINDOW_EVERY_LAYER, WINDOW_LATER_LAYERS };

struct family {
    const char *model_type;
    const char *classes[2]; /* With the head, and without. */
    const struct config_keys *keys;
    struct model_spec defaults; /* Those of transformers. A size of 0 is derived, or must be given. */
    bool reads_attention_bias, reads_mlp_bias;
    enum window_style window;
};

#define LIKE_LLAMA .names = &llama_tensor_names, .norm = NORM_RMS, .epsilon = 1e-6F

static const struct family families[] = {
    {"llama",
     {"LlamaForCausalLM", "LlamaModel"},
     &llama_keys,
     {LIKE_LLAMA, .positions = 2048},
     .reads_attention_bias = true,
     .reads_mlp_bias = true},
    {"mistral",
     {"MistralForCausalLM", "MistralModel"},
     &llama_keys,
     {LIKE_LLAMA, .positions = 131072, .heads.keys = 8},
     .window = WINDOW_EVERY_LAYER},
    {"qwen2",
     {"Qwen2ForCausalLM", "Qwen2Model"},
     &llama_keys,
     {LIKE_LLAMA, .positions = 32768, .qkv_bias = true},
     .window = WINDOW_LATER_LAYERS},
    {"qwen3",
     {"Qwen3ForCausalLM", "Qwen3Model"},
     &llama_keys,
     {LIKE_LLAMA, .positions = 32768, .heads.size = 128, .head_norms = true},
     .reads_attention_bias = true,
     .window = WINDOW_LATER_LAYERS},
    {"gpt2",
     {"GPT2LMHeadModel", "GPT2Model"},
     &gpt2_keys,
     {.names = &gpt2_tensor_names,
      .norm = NORM_LAYER,
      .epsilon = 1e-5F,
      .positions = 1024,
      .qkv_bias = true,
      .output_bias = true,
      .mlp_bias = true,
      .tied_head = true},
     .window = WINDOW_NEVER},
};

/* Switches that change what a model computes, and the one setting of each that the decoder has. */
static const struct {
    const char *key;
    bool value;
} fixed_switches[] = {
    {"scale_attn_weights", true},
    {"scale_attn_by_inverse_layer_idx", false},
    {"add_cross_attention", false},
    {"rope_interleaved", false},
    {"is_causal", true},
};

/* ---- What is refused */

static bool is_either(struct span name, const char *const choices[2])
{
    return span_is(name, choices[0]) || span_is(name, choices[1]);
}

static struct span first_class(const struct json_object *json)
{
    const struct json_object *classes = json_member(json, "architectures");
    return json_span(json_object_is_type(classes, json_type_array) ? json_object_array_get_idx(classes, 0)
                                                                   : NULL);
}

static const struct family *find_family(const struct json_object *json, struct error *err)
{
    const struct span type = json_span(json_member(json, "model_type")), class = first_class(json);
    for (const struct family *family = families; family < families + COUNT_OF(families); family++) {
        if (!span_is(type, family->model_type)) continue;
        if (class.size == 0 || is_either(class, family->classes)) return family;
        error_set(err, ERROR_UNSUPPORTED, "architectures: \"%.*s\" is not supported, only %s",
                  SPAN_EXCERPT(class), family->classes[0]);
        return NULL;
    }
    if (type.size == 0)
        error_set(err, ERROR_INVALID, "model_type: missing; the folder must be one that transformers saved");
    else
        error_set(err, ERROR_UNSUPPORTED,
                  "model_type: \"%.*s\"%s%.*s is not supported, only llama, mistral, qwen2, qwen3 and gpt2",
                  SPAN_EXCERPT(type), class.size ? " of " : "", SPAN_EXCERPT(class));
    return NULL;
}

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
    struct span activation = span_of(keys->activations[0]);
    if (!json_get_span(json, keys->activation, &activation, err)) return false;
    return is_either(activation, keys->activations) ||
           error_set(err, ERROR_UNSUPPORTED, "%s: \"%.*s\" is not supported, only %s", keys->activation,
                     SPAN_EXCERPT(activation), keys->activations[0]);
}

/* ---- The spec */

/* `*size` holds the default, or 0 if there is none. */
static bool read_size(const struct json_object *json, const char *key, uint32_t most, uint32_t *size,
                      struct error *err)
{
    if (!json_get_u32(json, key, size, err)) return false;
    return (*size >= 1 && *size <= most) || error_set(err, ERROR_INVALID, "%s: %smust be from 1 to %u", key,
                                                      json_member(json, key) ? "" : "missing; it ", most);
}

static bool read_sizes(const struct json_object *json, const struct config_keys *keys,
                       struct model_spec *spec, struct error *err)
{
    if (!read_size(json, "vocab_size", MAX_VOCABULARY, &spec->vocabulary, err) ||
        !read_size(json, keys->hidden, MAX_WIDTH, &spec->hidden, err))
        return false;
    if (!spec->names->gate) spec->intermediate = 4 * spec->hidden;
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
    if (heads->size == 0 && spec->hidden % heads->queries == 0) heads->size = spec->hidden / heads->queries;
    if (heads->size == 0 && !json_member(json, "head_dim"))
        return error_set(err, ERROR_INVALID, "%s: must divide %s", keys->heads, keys->hidden);
    if (!read_size(json, "num_key_value_heads", MAX_WIDTH, &heads->keys, err) ||
        !read_size(json, "head_dim", MAX_HEAD_SIZE, &heads->size, err))
        return false;
    if (heads->queries % heads->keys)
        return error_set(err, ERROR_INVALID, "num_key_value_heads: must divide %s", keys->heads);
    if (heads->size % 2 && !spec->names->positions)
        return error_set(err, ERROR_INVALID, "head_dim: must be even");
    return heads->queries * heads->size <= MAX_WIDTH ||
           error_set(err, ERROR_INVALID, "%s: together wider than the limit of %d", keys->heads, MAX_WIDTH);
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
    return (!family->reads_mlp_bias || json_get_bool(json, "mlp_bias", &spec->mlp_bias, err)) &&
           json_get_bool(json, "tie_word_embeddings", &spec->tied_head, err);
}

static bool read_layer_types(const struct json_object *types, struct model_spec *spec, struct error *err)
{
    if (!json_object_is_type(types, json_type_array) || json_object_array_length(types) != spec->layers)
        return error_set(err, ERROR_INVALID, "layer_types: must have one entry for each layer");
    spec->first_window_layer = 0;
    for (uint32_t layer = 0; layer < spec->layers; layer++) {
        const struct span type = json_span(json_object_array_get_idx(types, layer));
        if (span_is(type, "full_attention") && spec->first_window_layer == layer)
            spec->first_window_layer++;
        else if (!span_is(type, "sliding_attention"))
            return error_set(
                err, ERROR_UNSUPPORTED,
                "layer_types: \"%.*s\" at layer %u is not supported, only full_attention and then "
                "sliding_attention",
                SPAN_EXCERPT(type), layer);
    }
    return true;
}

static bool read_window(const struct json_object *json, enum window_style style, struct model_spec *spec,
                        struct error *err)
{
    bool used = style == WINDOW_EVERY_LAYER;
    if (style == WINDOW_LATER_LAYERS && !json_get_bool(json, "use_sliding_window", &used, err)) return false;
    if (!used) return true;
    /* Here alone, null and absent differ. */
    spec->window = json_object_object_get_ex(json, "sliding_window", NULL) ? 0 : 4096;
    spec->first_window_layer = style == WINDOW_LATER_LAYERS ? 28 : 0;
    if (!json_get_u32(json, "sliding_window", &spec->window, err)) return false;
    if (style == WINDOW_LATER_LAYERS &&
        !json_get_u32(json, "max_window_layers", &spec->first_window_layer, err))
        return false;
    const struct json_object *types = json_member(json, "layer_types");
    if (types && !read_layer_types(types, spec, err)) return false;
    if (spec->window == 0 || spec->window >= spec->positions || spec->first_window_layer >= spec->layers)
        spec->window = spec->first_window_layer = 0;
    return true;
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
    const struct family *family = find_family(json, err);
    if (!family) return false;
    *config = (struct model_config){
        .model_type = family->model_type, .keys = family->keys, .spec = family->defaults};
    struct model_spec *spec = &config->spec;
    return check_unquantised(json, err) && check_computation(json, family->keys, err) &&
           read_sizes(json, family->keys, spec, err) && read_heads(json, family->keys, spec, err) &&
           read_options(json, family, spec, err) && read_window(json, family->window, spec, err) &&
           (spec->names->positions || rope_config_parse(json, spec->positions, &spec->rope, err)) &&
           read_special_ids(json, config, err);
}

static bool read_file(const char *folder, const char *name,
                      bool (*parse)(const struct json_object *, struct model_config *, struct error *),
                      struct model_config *config, struct error *err)
{
    struct json_object *json = json_read_object(folder, name, err);
    if (!json) return false;
    const bool ok = parse(json, config, err);
    json_object_put(json);
    return ok || error_prefix(err, "%s/%s", folder, name);
}

bool config_read(const char *folder, struct model_config *config, struct error *err)
{
    return read_file(folder, "config.json", config_parse, config, err) &&
           (read_file(folder, "generation_config.json", read_special_ids, config, err) ||
            err->kind == ERROR_NOT_FOUND);
}
