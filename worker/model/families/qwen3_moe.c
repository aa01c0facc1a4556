/* Qwen3 with experts, in all layers or in some. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 151936,
    .hidden = 2048,
    .intermediate = 6144,
    .layers = 24,
    .positions = 32768,
    .heads = {.queries = 32, .keys = 4},
    .epsilon = 1e-6,
};

static void make_sparse(struct config_reader *reader, struct feed_forward_spec dense, const char *count_key)
{
    struct mlp_spec each = dense.dense;
    each.width = read_size(reader, "moe_intermediate_size", 768);
    struct feed_forward_spec sparse = {
        .experts = read_experts(reader, each, count_key, 128, "num_experts_per_tok", 8)};
    sparse.experts.routing.normalises = read_switch(reader, "norm_topk_prob", false);
    read_sparse_layers(reader, sparse);
}

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    layer.attention.qk_norm = QK_NORM_EACH_HEAD;
    read_attention_bias(reader, &layer, false);
    if (read_switch(reader, "use_sliding_window", false)) layer.attention.window = read_window(reader, 4096);
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e4});
    spec_repeat_layer(reader->spec, layer);
    const char *count_key = either_key(reader, "num_experts", "num_local_experts");
    if (read_integer(reader, count_key, 128, 0, MAX_EXPERTS))
        make_sparse(reader, layer.feed_forward, count_key);
}

const struct family qwen3_moe_family = {
    .model_type = "qwen3_moe",
    .classes = {"Qwen3MoeForCausalLM", "Qwen3MoeModel"},
    .read_config = read_config,
};
