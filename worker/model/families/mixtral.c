/* Mixtral: Mistral with experts in every layer. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 32000,
    .hidden = 4096,
    .intermediate = 14336,
    .layers = 32,
    .positions = 131072,
    .heads = {.queries = 32, .keys = 8},
    .epsilon = 1e-5,
};

static void name_tensors(struct tensor_names *names)
{
    static const struct tensor_alias in_memory[] = {
        {"mlp.gate.weight", {"block_sparse_moe.gate.weight"}},
        {"mlp.experts.gate_up_proj",
         {"block_sparse_moe.experts.*.w1.weight", "block_sparse_moe.experts.*.w3.weight"}},
        {"mlp.experts.down_proj", {"block_sparse_moe.experts.*.w2.weight"}},
        {"experts.gate_up_proj", {"experts.*.w1.weight", "experts.*.w3.weight"}},
        {"experts.down_proj", {"experts.*.w2.weight"}},
        {0},
    };
    names->router.scores = "block_sparse_moe.gate";
    names->expert = (struct mlp_names){.gate = "block_sparse_moe.experts.*.w1",
                                       .up = "block_sparse_moe.experts.*.w3",
                                       .down = "block_sparse_moe.experts.*.w2"};
    names->aliases = in_memory;
}

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    layer.attention.window = read_window(reader, 0);
    layer.feed_forward = (struct feed_forward_spec){
        .experts = read_experts(reader, layer.feed_forward.dense,
                                either_key(reader, "num_local_experts", "num_experts"), 8,
                                "num_experts_per_tok", 2)};
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e6});
    spec_repeat_layer(reader->spec, layer);
}

const struct family mixtral_family = {
    .model_type = "mixtral",
    .classes = {"MixtralForCausalLM", "MixtralModel"},
    .name_tensors = name_tensors,
    .read_config = read_config,
};
