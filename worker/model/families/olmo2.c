/* OLMo 2: a norm after each block and none before, and one across all query heads and all key heads. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 50304,
    .hidden = 4096,
    .intermediate = 11008,
    .layers = 32,
    .positions = 2048,
    .heads.queries = 32,
    .epsilon = 1e-5,
};

static void name_tensors(struct tensor_names *names)
{
    names->before_mixer = names->before_feed_forward = NULL;
    names->after_mixer = "post_attention_layernorm";
    names->after_feed_forward = "post_feedforward_layernorm";
}

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    layer.attention.qk_norm = QK_NORM_ALL_HEADS;
    read_attention_bias(reader, &layer, false);
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 1e4});
    spec_repeat_layer(reader->spec, layer);
}

const struct family olmo2_family = {
    .model_type = "olmo2",
    .classes = {"Olmo2ForCausalLM", "Olmo2Model"},
    .name_tensors = name_tensors,
    .read_config = read_config,
    .has_pad_id = true,
    .pad_id = 1,
};
