/* Dense Qwen3.5: three gated delta nets to each layer of gated attention. */
#include "worker/model/config/hybrid.h"

static const struct usual_defaults defaults = {
    .vocabulary = 248320,
    .hidden = 4096,
    .intermediate = 12288,
    .layers = 32,
    .positions = 32768,
    .heads = {16, 4, 256},
    .epsilon = 1e-6,
};

static void read_config(struct config_reader *reader)
{
    read_hybrid(reader, defaults);
}

const struct family qwen3_5_text_family = {
    .model_type = "qwen3_5_text",
    .classes = {"Qwen3_5ForCausalLM", "Qwen3_5TextModel"},
    .name_tensors = name_hybrid_tensors,
    .read_config = read_config,
};
