/* Qwen3.5 with experts in every layer, beside a gated shared one. */
#include "worker/model/config/hybrid.h"

static const struct usual_defaults defaults = {
    .vocabulary = 248320,
    .hidden = 2048,
    .intermediate = 1, /* No layer is dense. */
    .layers = 40,
    .positions = 32768,
    .heads = {16, 2, 256},
    .epsilon = 1e-6,
};

static void read_config(struct config_reader *reader)
{
    read_hybrid(reader, defaults);
    const struct feed_forward_spec sparse = read_hybrid_experts(reader, 256, 8);
    for (uint32_t i = 0; i < reader->spec->layer_count; i++) reader->spec->layers[i].feed_forward = sparse;
}

const struct family qwen3_5_moe_text_family = {
    .model_type = "qwen3_5_moe_text",
    .classes = {"Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"},
    .name_tensors = name_hybrid_tensors,
    .read_config = read_config,
};
