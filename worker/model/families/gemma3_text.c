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

/* The older layout has the two thetas at the top level, and `rope_scaling` for the full layers alone. */
static void read_ropes(struct config_reader *reader, uint32_t head_size)
{
    const struct json_object *types = json_member(reader->json, "rope_parameters");
    const struct json_object *full = json_member(types, "full_attention"),
                             *scaling = json_member(reader->json, "rope_scaling");
    const bool is_scaled = scaling && !(json_object_is_type(scaling, json_type_object) &&
                                        json_object_object_length(scaling) == 0);
    if (is_scaled && (types || !json_member(scaling, "rope_type")))
        REFUSE(reader, ERROR_UNSUPPORTED,
               "rope_scaling: must have a rope_type, and no rope_parameters beside it");
    if (json_member(types, "rope_type") || json_member(types, "rope_theta"))
        REFUSE(reader, ERROR_UNSUPPORTED, "rope_parameters: must have a set for each type of layer");
    struct rope_spec *ropes = reader->spec->ropes;
    ropes[FULL_ROPE] = read_layer_rope(reader, is_scaled ? scaling : full,
                                       is_scaled ? "rope_scaling" : "rope_parameters: full_attention",
                                       head_size, read_number(reader, "rope_theta", 1e6, 1, 1e15));
    ropes[SLIDING_ROPE] =
        read_layer_rope(reader, json_member(types, "sliding_attention"), "rope_parameters: sliding_attention",
                        head_size, read_number(reader, "rope_local_base_freq", 1e4, 1, 1e15));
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
    /* In transformers, the multimodal class leaves the cap out. */
    if (!reader->is_wrapped) spec->logit_cap = read_optional_factor(reader, "final_logit_softcapping");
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
};
