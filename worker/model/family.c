#include "worker/model/family.h"

#include <fnmatch.h>

#include "common/numbers.h"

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
    .activations = {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"},
};

#define LIKE_LLAMA                                                                                  \
    .names = &llama_tensor_names, .norm = NORM_RMS, .epsilon = 1e-6F, .hidden = 4096, .layers = 32, \
    .heads.queries = 32
#define LIKE_QWEN LIKE_LLAMA, .vocabulary = 151936, .intermediate = 22016, .positions = 32768

static const struct family families[] = {
    {"llama",
     {"LlamaForCausalLM", "LlamaModel"},
     &llama_keys,
     {LIKE_LLAMA, .vocabulary = 32000, .intermediate = 11008, .positions = 2048},
     .reads_attention_bias = true,
     .reads_mlp_bias = true},
    {"mistral",
     {"MistralForCausalLM", "MistralModel"},
     &llama_keys,
     {LIKE_LLAMA, .vocabulary = 32000, .intermediate = 14336, .positions = 131072, .heads.keys = 8},
     .window = WINDOW_EVERY_LAYER,
     .other_model_type = "ministral"},
    {"qwen2",
     {"Qwen2ForCausalLM", "Qwen2Model"},
     &llama_keys,
     {LIKE_QWEN, .qkv_bias = true},
     .window = WINDOW_LATER_LAYERS},
    {"qwen3",
     {"Qwen3ForCausalLM", "Qwen3Model"},
     &llama_keys,
     {LIKE_QWEN, .heads.size = 128, .head_norms = true},
     .reads_attention_bias = true,
     .window = WINDOW_LATER_LAYERS},
    {"gpt2",
     {"GPT2LMHeadModel", "GPT2Model"},
     &gpt2_keys,
     {.names = &gpt2_tensor_names,
      .norm = NORM_LAYER,
      .epsilon = 1e-5F,
      .vocabulary = 50257,
      .hidden = 768,
      .layers = 12,
      .heads.queries = 12,
      .positions = 1024,
      .qkv_bias = true,
      .output_bias = true,
      .mlp_bias = true,
      .tied_head = true},
     .window = WINDOW_NEVER},
};

static struct span first_class(const struct json_object *json)
{
    const struct json_object *classes = json_member(json, "architectures");
    return json_span(json_object_is_type(classes, json_type_array) ? json_object_array_get_idx(classes, 0)
                                                                   : NULL);
}

/* transformers goes by model_type alone, and tools write the names of their wrappers here, such as
 * FSDPLlamaForCausalLM. But a class for another task has no trained head, and one with code of its own in the
 * folder may compute anything. */
static bool takes_class(const struct family *family, const struct json_object *json, struct span class)
{
    static const char *const patterns[] = {"*ForCausalLM", "*LMHeadModel", "*WithValueHead",
                                           "GPT2DoubleHeadsModel", "OptimizedModule"};
    if (class.size == 0 || span_is(class, family->classes[0]) || span_is(class, family->classes[1]))
        return true;
    if (json_member(json, "auto_map")) return false;
    for (size_t i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], class.data, 0) == 0) return true;
    return false;
}

static bool has_type(const struct family *family, struct span type)
{
    return span_is(type, family->model_type) ||
           (family->other_model_type && span_is(type, family->other_model_type));
}

const struct family *family_find(const struct json_object *config, struct error *err)
{
    const struct span type = json_span(json_member(config, "model_type")), class = first_class(config);
    for (const struct family *family = families; family < families + COUNT_OF(families); family++) {
        if (!has_type(family, type)) continue;
        if (takes_class(family, config, class)) return family;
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

struct config_keys family_keys(const struct family *family, const struct json_object *config)
{
    struct config_keys keys = *family->keys;
    if (json_member(config, llama_keys.hidden)) keys.hidden = llama_keys.hidden;
    if (json_member(config, llama_keys.layers)) keys.layers = llama_keys.layers;
    if (json_member(config, llama_keys.heads)) keys.heads = llama_keys.heads;
    if (json_member(config, llama_keys.positions)) keys.positions = llama_keys.positions;
    return keys;
}
