/* Granite with experts: Mixtral with four multipliers. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 32000,
    .hidden = 4096,
    .intermediate = 11008,
    .layers = 32,
    .positions = 2048,
    .heads.queries = 32,
    .epsilon = 1e-6,
};

static void name_tensors(struct tensor_names *names)
{
    static const struct tensor_alias aliases[] = {
        {"input_linear.weight", {"experts.*.gate_proj.weight", "experts.*.up_proj.weight"}},
        {"output_linear.weight", {"experts.*.down_proj.weight"}},
        {"experts.gate_up_proj", {"experts.*.gate_proj.weight", "experts.*.up_proj.weight"}},
        {"experts.down_proj", {"experts.*.down_proj.weight"}},
        {"router.weight", {"router.layer.weight"}},
        {0},
    };
    names->router.scores = "block_sparse_moe.router.layer";
    names->expert = (struct mlp_names){.gate = "block_sparse_moe.experts.*.gate_proj",
                                       .up = "block_sparse_moe.experts.*.up_proj",
                                       .down = "block_sparse_moe.experts.*.down_proj"};
    names->aliases = aliases;
}

static void read_config(struct config_reader *reader)
{
    struct model_spec *spec = reader->spec;
    struct layer_spec layer = read_usual(reader, defaults);
    read_attention_bias(reader, &layer, false);
    layer.attention.scale = read_factor(reader, "attention_multiplier", 1);
    spec->embedding_factor = read_factor(reader, "embedding_multiplier", 1);
    spec->residual_factor = read_factor(reader, "residual_multiplier", 1);
    spec->logit_factor = 1 / read_factor(reader, "logits_scaling", 1);
    layer.feed_forward =
        (struct feed_forward_spec){.experts = read_experts(reader, layer.feed_forward.dense,
                                                           "num_local_experts", 8, "num_experts_per_tok", 2)};
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e4});
    spec_repeat_layer(spec, layer);
}

const struct family granitemoe_family = {
    .model_type = "granitemoe",
    .classes = {"GraniteMoeForCausalLM", "GraniteMoeModel"},
    .name_tensors = name_tensors,
    .read_config = read_config,
};
