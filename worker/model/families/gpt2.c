/* GPT-2: layer norms, learned positions, biases, and an MLP without a gate. */
#include "common/bounds.h"
#include "worker/model/config/family.h"

static void name_tensors(struct tensor_names *names)
{
    *names = (struct tensor_names){
        .prefix = "transformer.",
        .embedding = "wte",
        .positions = "wpe",
        .final_norm = "ln_f",
        .head = "lm_head",
        .layers = "h",
        .before_mixer = "ln_1",
        .before_feed_forward = "ln_2",
        .attention = {.query = "attn.c_attn", .output = "attn.c_proj", .transposed = true},
        .mlp = {.up = "mlp.c_fc", .down = "mlp.c_proj", .transposed = true},
    };
}

static struct attention_spec read_attention(struct config_reader *reader, const char *hidden_key)
{
    const char *key = either_key(reader, "n_head", "num_attention_heads");
    const uint32_t hidden = reader->spec->hidden, heads = read_size(reader, key, 12);
    if (hidden % heads) REFUSE(reader, ERROR_INVALID, "%s: must divide %s", key, hidden_key);
    if (hidden / heads > MAX_HEAD_SIZE)
        REFUSE(reader, ERROR_INVALID, "%s: makes heads wider than %d", key, MAX_HEAD_SIZE);
    struct attention_spec attention = {{heads, heads, hidden / heads}, .qkv_bias = true, .output_bias = true};
    attention.scale = read_switch(reader, "scale_attn_weights", true) ? 0 : 1;
    attention.scale_shrinks = read_switch(reader, "scale_attn_by_inverse_layer_idx", false);
    return attention;
}

static struct mlp_spec read_mlp(struct config_reader *reader)
{
    const struct span activation = read_text(reader, "activation_function", "gelu_new");
    if (!is_tanh_gelu(activation))
        REFUSE(reader, ERROR_UNSUPPORTED, "activation_function: \"%.*s\" is not supported, only gelu_new",
               SPAN_EXCERPT(activation));
    return (struct mlp_spec){read_size(reader, "n_inner", 4 * reader->spec->hidden), EPILOGUE_GELU,
                             .bias = true};
}

static void read_config(struct config_reader *reader)
{
    struct model_spec *spec = reader->spec;
    const char *hidden_key = either_key(reader, "n_embd", "hidden_size");
    spec->vocabulary = read_integer(reader, "vocab_size", 50257, 1, MAX_VOCABULARY);
    spec->hidden = read_size(reader, hidden_key, 768);
    spec->layer_count =
        read_integer(reader, either_key(reader, "n_layer", "num_hidden_layers"), 12, 1, MAX_LAYERS);
    spec->positions = read_integer(reader, either_key(reader, "n_positions", "max_position_embeddings"), 1024,
                                   1, MAX_POSITIONS);
    spec->norm.kind = NORM_LAYER;
    spec->norm.epsilon = (float)read_number(reader, "layer_norm_epsilon", 1e-5, 0, 1);
    spec->tied_head = read_switch(reader, "tie_word_embeddings", true);
    struct layer_spec layer = {.norms = {.before_mixer = true, .before_feed_forward = true}};
    layer.attention = read_attention(reader, hidden_key);
    layer.feed_forward.dense = read_mlp(reader);
    spec_repeat_layer(spec, layer);
}

const struct family gpt2_family = {
    .model_type = "gpt2",
    .classes = {"GPT2LMHeadModel", "GPT2Model"},
    .name_tensors = name_tensors,
    .read_config = read_config,
    .tolerates_unused_tensors = true,
};
