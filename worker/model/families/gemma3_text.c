/* Gemma 3: norms on both sides of each block, and sliding layers with a RoPE of their own. */
#include <math.h>

#include "worker/model/config/family.h"

enum { FULL_ROPE, SLIDING_ROPE };

static const struct usual_defaults defaults = {
    .vocabulary = 262208,
    .hidden = 2304,
    .intermediate = 9216,
    .layers = 26,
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
}

/* The older layout has the two thetas at the top level, and `rope_scaling`, for the full layers alone. Its
 * members replace those of the newer layout. */
static struct rope_spec read_full_rope(struct config_reader *reader, const struct json_object *parameters,
                                       uint32_t head_size)
{
    const double theta = read_number(reader, "rope_theta", 1e6, 1, 1e15);
    struct json_object *scaling = json_member(reader->json, "rope_scaling");
    if (!json_object_is_type(scaling, json_type_object))
        return read_layer_rope(reader, scaling ? scaling : parameters,
                               scaling ? "rope_scaling" : "rope_parameters", head_size, theta);
    if (json_member(scaling, "type") && !json_member(scaling, "rope_type"))
        REFUSE(reader, ERROR_UNSUPPORTED,
               "rope_scaling: transformers would ignore its `type` here; call it rope_type");
    struct json_object *merged = json_object_new_object();
    const struct json_object *sources[] = {parameters, scaling};
    for (size_t i = 0; i < 2; i++) {
        if (!json_object_is_type(sources[i], json_type_object)) continue;
        json_object_object_foreach(sources[i], key, value)
            json_object_object_add(merged, key, json_object_get(value));
    }
    const struct rope_spec rope = read_layer_rope(reader, merged, "rope_scaling", head_size, theta);
    json_object_put(merged);
    return rope;
}

static void read_ropes(struct config_reader *reader, uint32_t head_size)
{
    const struct json_object *types = json_member(reader->json, "rope_parameters");
    if (json_member(types, "rope_type") || json_member(types, "rope_theta"))
        REFUSE(reader, ERROR_UNSUPPORTED, "rope_parameters: must have a set for each type of layer");
    reader->spec->ropes[FULL_ROPE] = read_full_rope(reader, json_member(types, "full_attention"), head_size);
    const double theta = read_number(reader, "rope_local_base_freq", 1e4, 1, 1e15);
    reader->spec->ropes[SLIDING_ROPE] =
        read_layer_rope(reader, json_member(types, "sliding_attention"), "rope_parameters", head_size, theta);
}

static void read_config(struct config_reader *reader)
{
    struct model_spec *spec = reader->spec;
    require_switch(reader, "use_bidirectional_attention", false);
    if (json_member(reader->json, "attn_logit_softcapping"))
        REFUSE(reader, ERROR_UNSUPPORTED,
               "attn_logit_softcapping: a cap on attention's scores is not supported");
    struct layer_spec layer = read_usual(reader, defaults);
    spec->norm.plus_one = true;
    spec->embedding_factor = sqrtf((float)spec->hidden);
    spec->logit_cap = read_optional_factor(reader, "final_logit_softcapping");
    layer.attention.qk_norm = QK_NORM_EACH_HEAD;
    layer.attention.scale = 1 / sqrtf(read_factor(reader, "query_pre_attn_scalar", 256));
    read_attention_bias(reader, &layer, false);
    read_ropes(reader, layer.attention.heads.size);
    spec_repeat_layer(spec, layer);
    read_periodic_windows(reader, 4096, read_size(reader, "sliding_window_pattern", 6));
    for (uint32_t i = 0; i < spec->layer_count; i++)
        spec->layers[i].attention.rope = spec->layers[i].attention.window ? SLIDING_ROPE : FULL_ROPE;
}

const struct family gemma3_text_family = {
    .model_type = "gemma3_text",
    .classes = {"Gemma3ForCausalLM", "Gemma3TextModel"},
    .name_tensors = name_tensors,
    .read_config = read_config,
    .has_pad_id = true,
    .pad_id = 0,
};
