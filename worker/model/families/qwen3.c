/* Dense Qwen3: Llama with a norm on each query and key head. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 151936,
    .hidden = 4096,
    .intermediate = 22016,
    .layers = 32,
    .positions = 32768,
    .heads = {.queries = 32, .size = 128},
    .epsilon = 1e-6,
};

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    layer.attention.qk_norm = QK_NORM_EACH_HEAD;
    read_attention_bias(reader, &layer, false);
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e4});
    spec_repeat_layer(reader->spec, layer);
    read_later_windows(reader);
}

const struct family qwen3_family = {
    .model_type = "qwen3",
    .classes = {"Qwen3ForCausalLM", "Qwen3Model"},
    .read_config = read_config,
    .tolerates_unused_tensors = true,
};
