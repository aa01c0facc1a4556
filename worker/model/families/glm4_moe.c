/* GLM-4.5 and later: a few dense layers, and then experts that are routed by groups, beside a shared one. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 151552,
    .hidden = 4096,
    .intermediate = 10944,
    .layers = 46,
    .positions = 131072,
    .heads = {.queries = 96, .keys = 8},
    .epsilon = 1e-5,
};

static void name_tensors(struct tensor_names *names)
{
    names->prediction_marker = "eh_proj";
}

static void read_groups(struct config_reader *reader, struct routing *routing)
{
    routing->groups = read_integer(reader, "n_group", 1, 1, routing->experts);
    routing->kept_groups = read_integer(reader, "topk_group", 1, 1, routing->groups);
    const uint32_t members = routing->experts / routing->groups;
    if (routing->experts % routing->groups || members < 2)
        REFUSE(reader, ERROR_INVALID, "n_group: must divide n_routed_experts into groups of 2 or more");
    if (routing->kept_groups * members < routing->top_k)
        REFUSE(reader, ERROR_UNSUPPORTED,
               "topk_group: those groups hold fewer experts than num_experts_per_tok");
}

static struct feed_forward_spec read_sparse_block(struct config_reader *reader, struct mlp_spec each)
{
    each.width = read_size(reader, "moe_intermediate_size", 1408);
    struct feed_forward_spec block = {
        each,
        .experts = read_experts(reader, each, either_key(reader, "n_routed_experts", "num_local_experts"),
                                128, "num_experts_per_tok", 8)};
    block.dense.width *= read_integer(reader, "n_shared_experts", 1, 0, MAX_WIDTH / each.width);
    block.experts.choice_bias = true;
    struct routing *routing = &block.experts.routing;
    routing->scoring = SCORING_SIGMOID;
    routing->normalises = read_switch(reader, "norm_topk_prob", true);
    routing->scale = read_factor(reader, "routed_scaling_factor", 1);
    read_groups(reader, routing);
    return block;
}

static void read_config(struct config_reader *reader)
{
    struct model_spec *spec = reader->spec;
    struct layer_spec layer = read_usual(reader, defaults);
    layer.attention.qkv_bias = read_switch(reader, "attention_bias", false);
    if (read_switch(reader, "use_qk_norm", false)) layer.attention.qk_norm = QK_NORM_EACH_HEAD;
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e4, .rotated_share = 0.5});
    spec_repeat_layer(spec, layer);
    const struct feed_forward_spec sparse = read_sparse_block(reader, layer.feed_forward.dense);
    for (uint32_t i = read_integer(reader, "first_k_dense_replace", 1, 0, UINT32_MAX); i < spec->layer_count;
         i++)
        spec->layers[i].feed_forward = sparse;
}

const struct family glm4_moe_family = {
    .model_type = "glm4_moe",
    .classes = {"Glm4MoeForCausalLM", "Glm4MoeModel"},
    .name_tensors = name_tensors,
    .read_config = read_config,
};
