/* Qwen3-Next: like Qwen3.5, with fused projections, and experts in all layers or in some. */
#include "worker/model/config/hybrid.h"

static const struct usual_defaults defaults = {
    .vocabulary = 151936,
    .hidden = 2048,
    .intermediate = 5632,
    .layers = 48,
    .positions = 32768,
    .heads = {16, 2, 256},
    .epsilon = 1e-6,
};

static void name_tensors(struct tensor_names *names)
{
    name_hybrid_tensors(names);
    names->delta_net.qkv = "linear_attn.in_proj_qkvz";
    names->delta_net.b = "linear_attn.in_proj_ba";
    names->delta_net.z = names->delta_net.a = NULL;
}

static void read_config(struct config_reader *reader)
{
    read_hybrid(reader, defaults);
    if (read_integer(reader, "num_experts", 512, 0, MAX_EXPERTS) == 0) return;
    struct feed_forward_spec sparse = read_hybrid_experts(reader, 512, 10);
    sparse.experts.routing.normalises = read_switch(reader, "norm_topk_prob", true);
    read_sparse_layers(reader, sparse);
}

const struct family qwen3_next_family = {
    .model_type = "qwen3_next",
    .classes = {"Qwen3NextForCausalLM", "Qwen3NextModel"},
    .name_tensors = name_tensors,
    .read_config = read_config,
};
