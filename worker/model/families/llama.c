/* Llama 2 and 3, and the many models with their shape, such as SmolLM2. */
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

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    read_attention_bias(reader, &layer, false);
    layer.feed_forward.dense.bias = read_switch(reader, "mlp_bias", false);
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e4});
    spec_repeat_layer(reader->spec, layer);
}

const struct family llama_family = {
    .model_type = "llama",
    .classes = {"LlamaForCausalLM", "LlamaModel"},
    .read_config = read_config,
    .tolerates_unused_tensors = true,
};
