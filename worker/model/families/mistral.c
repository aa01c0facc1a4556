/* Mistral and Ministral: Llama with a sliding window. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 32000,
    .hidden = 4096,
    .intermediate = 14336,
    .layers = 32,
    .positions = 131072,
    .heads = {.queries = 32, .keys = 8},
    .epsilon = 1e-6,
};

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    layer.attention.window = read_window(reader, 4096);
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e4});
    spec_repeat_layer(reader->spec, layer);
    read_layer_types(reader, layer.attention.window ? layer.attention.window : ENDLESS_WINDOW);
}

const struct family mistral_family = {
    .model_type = "mistral",
    .other_model_type = "ministral",
    .classes = {"MistralForCausalLM", "MistralModel"},
    .read_config = read_config,
    .tolerates_unused_tensors = true,
};
