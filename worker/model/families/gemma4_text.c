/* Gemma 4: sliding and full layers with heads of two sizes, last layers that share earlier keys and values,
 * per-layer inputs, and experts beside the dense block. */
#include <math.h>
#include <stdlib.h>

#include "common/bounds.h"
#include "common/numbers.h"
#include "worker/model/config/family.h"

enum { FULL, SLIDING, LAYER_TYPES }; /* Each type has its own RoPE. */

static const struct usual_defaults defaults = {
    .vocabulary = 262144,
    .hidden = 2304,
    .intermediate = 9216,
    .layers = 30,
    .positions = 131072,
    .heads = {8, 4, 256},
    .epsilon = 1e-6,
    .tied_head = true,
    .is_gemma = true,
};

static void name_tensors(struct tensor_names *names)
{
    names->after_mixer = "post_attention_layernorm";
    names->before_feed_forward = "pre_feedforward_layernorm";
    names->after_feed_forward = "post_feedforward_layernorm";
    names->layer_scalar = "layer_scalar";

    names->shared_expert = names->mlp;
    names->expert = (struct mlp_names){
        .gate = "experts.*.gate_proj", .up = "experts.*.up_proj", .down = "experts.*.down_proj"};
    names->router.scores = "router.proj";
    names->router.expert_scales = "router.per_expert_scale";
    names->branch_norms.before_router = "router.scale";
    names->branch_norms.after_dense = "post_feedforward_layernorm_1";
    names->branch_norms.before_experts = "pre_feedforward_layernorm_2";
    names->branch_norms.after_experts = "post_feedforward_layernorm_2";

    names->layer_inputs.table = "embed_tokens_per_layer";
    names->layer_inputs.projection = "per_layer_model_projection";
    names->layer_inputs.norm = "per_layer_projection_norm";
    names->layer_inputs.gate = "per_layer_input_gate";
    names->layer_inputs.output = "per_layer_projection";
    names->layer_inputs.after = "post_per_layer_input_norm";
}

static void read_per_layer_config(struct config_reader *reader)
{
    struct config_reader layers = reader_enter(reader, json_member(reader->json, "per_layer_config"));
    if (layers.json && !reader_has_failed(&layers)) {
        json_object_object_foreach(layers.json, number, settings) {
            char *end;
            const unsigned long layer = strtoul(number, &end, 10);
            if (end == number || *end || layer >= reader->spec->layer_count) {
                REFUSE(&layers, ERROR_INVALID, "\"%.40s\" is not the number of a layer", number);
                break;
            }
            struct config_reader inner = reader_enter(&layers, settings);
            struct head_shape *heads = &reader->spec->layers[layer].attention.heads;
            *heads = read_heads(&inner, *heads);
            refuse_other_keys(&inner, (const char *[]){"head_dim", "num_key_value_heads", NULL});
            reader_leave(&layers, &inner, number);
        }
    }
    reader_leave(reader, &layers, "per_layer_config");
}

/* The older spelling of per_layer_config. */
static struct head_shape read_global_heads(struct config_reader *reader, struct head_shape heads,
                                           bool values_are_keys)
{
    heads.size = read_integer(reader, "global_head_dim", 512, 1,
                              MIN((uint32_t)MAX_HEAD_SIZE, MAX_WIDTH / heads.queries));
    if (values_are_keys) heads.keys = read_size(reader, "num_global_key_value_heads", heads.keys);
    if (heads.size % 2) REFUSE(reader, ERROR_INVALID, "global_head_dim: must be even");
    if (heads.queries % heads.keys)
        REFUSE(reader, ERROR_INVALID, "num_global_key_value_heads: must divide num_attention_heads");
    return heads;
}

static void read_types_and_heads(struct config_reader *reader, struct head_shape usual)
{
    struct model_spec *spec = reader->spec;
    read_periodic_windows(reader, 512, 6);
    spec->layers[spec->layer_count - 1].attention.window = 0; /* Whatever layer_types says. */
    const bool values_are_keys = read_switch(reader, "attention_k_eq_v", false);
    const bool is_listed = json_object_object_get_ex(reader->json, "per_layer_config", NULL);
    const struct head_shape global = is_listed ? usual : read_global_heads(reader, usual, values_are_keys);
    for (struct layer_spec *layer = spec->layers; layer < spec->layers + spec->layer_count; layer++) {
        struct attention_spec *attention = &layer->attention;
        attention->rope = attention->window ? SLIDING : FULL;
        if (attention->window) continue;
        attention->heads = global;
        attention->values_are_keys = values_are_keys;
    }
    read_per_layer_config(reader);
}

static void read_type_rope(struct config_reader *reader, uint32_t type, uint32_t head_size)
{
    const struct json_object *types = json_member(reader->json, "rope_parameters");
    const char *name = type == FULL ? "full_attention" : "sliding_attention";
    struct rope_spec *rope = &reader->spec->ropes[type];
    struct config_reader inner = reader_enter(reader, types);
    if (types && !json_member(types, name)) REFUSE(&inner, ERROR_INVALID, "%s: missing", name);
    reader_leave(reader, &inner, "rope_parameters");
    if (types)
        *rope = read_layer_rope(reader, json_member(types, name), name, head_size, 0);
    else if (type == FULL)
        *rope = (struct rope_spec){ROPE_PROPORTIONAL, head_size, .theta = 1e6, .factor = 1,
                                   .turning_pairs = head_size / 8};
    else
        *rope = (struct rope_spec){ROPE_DEFAULT, head_size, .theta = 1e4};
}

/* The layers of a type share a RoPE, and the last of them perhaps a cache, so they must have the same heads.
 */
static void read_ropes(struct config_reader *reader)
{
    const struct model_spec *spec = reader->spec;
    const struct head_shape *first[LAYER_TYPES] = {0};
    if (json_member(reader->json, "rope_scaling"))
        REFUSE(reader, ERROR_UNSUPPORTED, "rope_scaling: not supported by this family; use rope_parameters");
    for (const struct layer_spec *layer = spec->layers; layer < spec->layers + spec->layer_count; layer++) {
        const struct head_shape *heads = &layer->attention.heads;
        const uint32_t type = layer->attention.rope;
        if (!first[type]) read_type_rope(reader, type, (first[type] = heads)->size);
        if (heads->size != first[type]->size || heads->keys != first[type]->keys)
            REFUSE(reader, ERROR_UNSUPPORTED,
                   "per_layer_config: the layers of one type must have the same heads");
    }
}

/* Each of the last layers attends to the cache of the last layer of its type that has one. */
static void read_shared_kv(struct config_reader *reader)
{
    struct model_spec *spec = reader->spec;
    const uint32_t owners =
        spec->layer_count - read_integer(reader, "num_kv_shared_layers", 0, 0, spec->layer_count - 1);
    const bool is_double_wide = read_switch(reader, "use_double_wide_mlp", false);
    uint32_t owner[LAYER_TYPES] = {UINT32_MAX, UINT32_MAX};
    for (uint32_t i = 0; i < owners; i++) owner[spec->layers[i].attention.rope] = i;
    for (uint32_t i = owners; i < spec->layer_count; i++) {
        struct layer_spec *layer = &spec->layers[i];
        if (owner[layer->attention.rope] == UINT32_MAX)
            REFUSE(reader, ERROR_INVALID,
                   "num_kv_shared_layers: layer %u has no earlier one of its type to share with", i);
        layer->attention.kv_layers_back = i - owner[layer->attention.rope];
        if (is_double_wide) layer->feed_forward.dense.width *= 2;
    }
}

static void read_moe_block(struct config_reader *reader, struct feed_forward_spec *block)
{
    struct mlp_spec each = block->dense;
    each.width = read_size(reader, "moe_intermediate_size", 0);
    block->experts = read_experts(reader, each, "num_experts", 0, "top_k_experts", 0);
    block->experts.expert_scales = block->separate_norms = true;
}

static void read_layer_inputs(struct config_reader *reader, enum epilogue activation)
{
    struct layer_inputs_spec *inputs = &reader->spec->layer_inputs;
    inputs->width = read_integer(reader, "hidden_size_per_layer_input",
                                 is_null(reader, "hidden_size_per_layer_input") ? 0 : 256, 0,
                                 MAX_WIDTH / reader->spec->layer_count);
    if (inputs->width)
        inputs->vocabulary = read_integer(reader, "vocab_size_per_layer_input", 262144,
                                          reader->spec->vocabulary, MAX_VOCABULARY);
    inputs->gate = activation == EPILOGUE_GEGLU ? POINTWISE_GEGLU : POINTWISE_SWIGLU;
}

static void read_config(struct config_reader *reader)
{
    struct model_spec *spec = reader->spec;
    if (span_is(read_text(reader, "use_bidirectional_attention", "null"), "all"))
        REFUSE(reader, ERROR_UNSUPPORTED, "use_bidirectional_attention: \"all\" is not supported");
    struct layer_spec layer = read_usual(reader, defaults);
    spec->embedding_factor = sqrtf((float)spec->hidden);
    spec->logit_cap = read_optional_factor(reader, "final_logit_softcapping");
    read_layer_inputs(reader, layer.feed_forward.dense.activation);
    layer.attention.scale = 1;
    layer.attention.qk_norm = QK_NORM_EACH_HEAD;
    layer.attention.norms_values = layer.scalar = true;
    read_attention_bias(reader, &layer, false);
    if (read_switch(reader, "enable_moe_block", false)) read_moe_block(reader, &layer.feed_forward);
    spec_repeat_layer(spec, layer);
    read_types_and_heads(reader, layer.attention.heads);
    read_ropes(reader);
    read_shared_kv(reader);
}

const struct family gemma4_text_family = {
    .model_type = "gemma4_text",
    .classes = {"Gemma4ForCausalLM", "Gemma4TextModel"},
    .name_tensors = name_tensors,
    .read_config = read_config,
    .has_pad_id = true,
    .pad_id = 0,
    .reads_per_layer_config = true,
};
