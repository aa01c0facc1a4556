#include "worker/model/config/usual.h"

#include "common/bounds.h"
#include "common/numbers.h"

static enum epilogue read_gated_activation(struct config_reader *reader, bool is_gemma)
{
    const char *key = is_gemma ? "hidden_activation" : "hidden_act";
    const struct span name = read_text(reader, key, is_gemma ? "gelu_pytorch_tanh" : "silu");
    if (is_tanh_gelu(name)) return EPILOGUE_GEGLU;
    if (!span_is(name, "silu") && !span_is(name, "swish"))
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: \"%.*s\" is not supported, only silu and gelu_pytorch_tanh",
               key, SPAN_EXCERPT(name));
    return EPILOGUE_SWIGLU;
}

bool is_tanh_gelu(struct span name)
{
    static const char *const names[] = {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast",
                                        "gelu_accurate"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (span_is(name, names[i])) return true;
    return false;
}

struct head_shape read_heads(struct config_reader *reader, struct head_shape heads)
{
    if (heads.keys == 0 || is_null(reader, "num_key_value_heads")) heads.keys = heads.queries;
    heads.keys = read_size(reader, "num_key_value_heads", heads.keys);
    heads.size = read_integer(
        reader, "head_dim", heads.size ? heads.size : reader->spec->hidden / heads.queries, 1, MAX_HEAD_SIZE);
    if (heads.queries % heads.keys)
        REFUSE(reader, ERROR_INVALID, "num_key_value_heads: must divide num_attention_heads");
    if (heads.size % 2) REFUSE(reader, ERROR_INVALID, "head_dim: must be even");
    if (heads.queries * heads.size > MAX_WIDTH)
        REFUSE(reader, ERROR_INVALID, "num_attention_heads: together wider than the limit of %d", MAX_WIDTH);
    return heads;
}

struct layer_spec read_usual(struct config_reader *reader, struct usual_defaults defaults)
{
    struct model_spec *spec = reader->spec;
    const struct tensor_names *names = &spec->names;
    struct layer_spec layer = {.norms = {names->before_mixer != NULL, names->after_mixer != NULL,
                                         names->before_feed_forward != NULL,
                                         names->after_feed_forward != NULL}};
    spec->vocabulary = read_integer(reader, "vocab_size", defaults.vocabulary, 1, MAX_VOCABULARY);
    spec->hidden = read_size(reader, "hidden_size", defaults.hidden);
    layer.feed_forward.dense.width = read_size(reader, "intermediate_size", defaults.intermediate);
    layer.feed_forward.dense.activation =
        defaults.activation ? defaults.activation : read_gated_activation(reader, defaults.is_gemma);
    spec->layer_count = read_integer(reader, "num_hidden_layers", defaults.layers, 1, MAX_LAYERS);
    defaults.heads.queries = read_size(reader, "num_attention_heads", defaults.heads.queries);
    layer.attention.heads = read_heads(reader, defaults.heads);
    spec->positions = read_integer(reader, "max_position_embeddings", defaults.positions, 1, MAX_POSITIONS);
    spec->norm.epsilon = (float)read_number(reader, "rms_norm_eps", defaults.epsilon, 0, 1);
    spec->tied_head = read_switch(reader, "tie_word_embeddings", defaults.tied_head);
    return layer;
}

void read_attention_bias(struct config_reader *reader, struct layer_spec *layer, bool fallback)
{
    layer->attention.qkv_bias = layer->attention.output_bias =
        read_switch(reader, "attention_bias", fallback);
}

struct experts_spec read_experts(struct config_reader *reader, struct mlp_spec each, const char *count_key,
                                 uint32_t count, const char *top_k_key, uint32_t top_k)
{
    count = read_integer(reader, count_key, count, 1, MAX_EXPERTS);
    top_k = read_integer(reader, top_k_key, top_k, 1, MIN(count, (uint32_t)MAX_TOP_K));
    return (struct experts_spec){each,
                                 .routing = {count, top_k, SCORING_SOFTMAX, .normalises = true, .scale = 1}};
}

void read_sparse_layers(struct config_reader *reader, struct feed_forward_spec sparse)
{
    struct model_spec *spec = reader->spec;
    const struct feed_forward_spec dense = spec->layers[0].feed_forward;
    const uint32_t step = read_size(reader, "decoder_sparse_step", 1);
    for (uint32_t layer = step - 1; layer < spec->layer_count; layer += step)
        spec->layers[layer].feed_forward = sparse;

    const struct json_object *listed = read_list(reader, "mlp_only_layers", 0);
    for (size_t i = 0; listed && i < json_object_array_length(listed); i++) {
        const int64_t layer = read_entry(reader, "mlp_only_layers", i);
        if (layer >= 0 && layer < spec->layer_count) spec->layers[layer].feed_forward = dense;
    }
}
