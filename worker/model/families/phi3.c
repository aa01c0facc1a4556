/* Phi-3 and Phi-4: Llama with fused matrices, partial rotation and longrope. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 32064,
    .hidden = 3072,
    .intermediate = 8192,
    .layers = 32,
    .positions = 4096,
    .heads.queries = 32,
    .epsilon = 1e-5,
};

static void name_tensors(struct tensor_names *names)
{
    names->attention.query = "self_attn.qkv_proj";
    names->attention.key = names->attention.value = NULL;
    names->mlp = (struct mlp_names){.up = "mlp.gate_up_proj", .down = "mlp.down_proj"};
}

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    layer.attention.window = read_window(reader, 0);
    read_rope(
        reader, layer.attention.heads.size,
        (struct rope_defaults){
            .theta = 1e4, .rotated_share = 1, .original_positions = 4096, .has_longrope_aliases = true});
    spec_repeat_layer(reader->spec, layer);
}

const struct family phi3_family = {
    .model_type = "phi3",
    .classes = {"Phi3ForCausalLM", "Phi3Model"},
    .name_tensors = name_tensors,
    .read_config = read_config,
    .has_pad_id = true,
    .pad_id = 32000,
};
