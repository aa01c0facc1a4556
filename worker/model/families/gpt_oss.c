/* gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped gate. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 201088,
    .hidden = 2880,
    .intermediate = 2880,
    .layers = 36,
    .positions = 131072,
    .heads = {64, 8, 64},
    .epsilon = 1e-5,
    .activation = EPILOGUE_CLAMPED_SWIGLU,
};

static void name_tensors(struct tensor_names *names)
{
    static const struct tensor_alias stacks[] = {
        {"experts.gate_up_proj", {"experts.*.gate_up_proj.weight"}},
        {"experts.gate_up_proj_bias", {"experts.*.gate_up_proj.bias"}},
        {"experts.down_proj", {"experts.*.down_proj.weight"}},
        {"experts.down_proj_bias", {"experts.*.down_proj.bias"}},
        {0},
    };
    names->router.scores = "mlp.router";
    names->expert = (struct mlp_names){.up = "mlp.experts.*.gate_up_proj",
                                       .down = "mlp.experts.*.down_proj",
                                       .gate_alternates = true,
                                       .transposed = true};
    names->aliases = stacks;
}

static struct experts_spec read_biased_experts(struct config_reader *reader, struct mlp_spec each)
{
    if (read_factor(reader, "swiglu_limit", GLU_LIMIT) != GLU_LIMIT)
        REFUSE(reader, ERROR_UNSUPPORTED, "swiglu_limit: only %g is supported", (double)GLU_LIMIT);
    each.bias = true;
    struct experts_spec experts = read_experts(
        reader, each, either_key(reader, "num_local_experts", "num_experts"), 128, "num_experts_per_tok", 4);
    experts.router_bias = true;
    return experts;
}

static void read_config(struct config_reader *reader)
{
    static const char yarn[] = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, "
                               "\"original_max_position_embeddings\": 4096}";
    struct layer_spec layer = read_usual(reader, defaults);
    read_attention_bias(reader, &layer, true);
    layer.attention.sinks = true;
    layer.feed_forward =
        (struct feed_forward_spec){.experts = read_biased_experts(reader, layer.feed_forward.dense)};
    read_rope(reader, layer.attention.heads.size,
              (struct rope_defaults){.theta = 150000, .parameters = yarn});
    spec_repeat_layer(reader->spec, layer);
    read_periodic_windows(reader, 128, 2);
}

const struct family gpt_oss_family = {
    .model_type = "gpt_oss",
    .classes = {"GptOssForCausalLM", "GptOssModel"},
    .name_tensors = name_tensors,
    .read_config = read_config,
};
