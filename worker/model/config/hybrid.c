#include "worker/model/config/hybrid.h"

void name_hybrid_tensors(struct tensor_names *names)
{
    names->delta_net.qkv = "linear_attn.in_proj_qkv";
    names->delta_net.z = "linear_attn.in_proj_z";
    names->delta_net.b = "linear_attn.in_proj_b";
    names->delta_net.a = "linear_attn.in_proj_a";
    names->delta_net.convolution = "linear_attn.conv1d";
    names->delta_net.norm = "linear_attn.norm";
    names->delta_net.output = "linear_attn.out_proj";
    names->delta_net.log_rates = "linear_attn.A_log";
    names->delta_net.rate_biases = "linear_attn.dt_bias";
    names->shared_expert = (struct mlp_names){"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj",
                                              .down = "mlp.shared_expert.down_proj"};
    names->shared_expert_gate = "mlp.shared_expert_gate";
}

static struct delta_net_spec read_delta_net(struct config_reader *reader)
{
    struct delta_shape shape;
    shape.key_heads = read_size(reader, "linear_num_key_heads", 16);
    shape.value_heads = read_size(reader, "linear_num_value_heads", 32);
    shape.key_size = read_integer(reader, "linear_key_head_dim", 128, 1, MAX_HEAD_SIZE);
    shape.value_size = read_integer(reader, "linear_value_head_dim", 128, 1, MAX_HEAD_SIZE);
    if (shape.value_heads % shape.key_heads)
        REFUSE(reader, ERROR_INVALID, "linear_num_key_heads: must divide linear_num_value_heads");
    if (delta_channels(shape) > MAX_WIDTH)
        REFUSE(reader, ERROR_INVALID,
               "linear_num_value_heads: with the key heads, wider than the limit of %d", MAX_WIDTH);
    return (struct delta_net_spec){
        shape, read_integer(reader, "linear_conv_kernel_dim", 4, 2, MAX_CONVOLUTION_TAPS)};
}

static bool is_listed_as_linear(struct config_reader *reader, const struct json_object *types, uint32_t layer)
{
    const struct span type = json_span(json_object_array_get_idx(types, layer));
    if (!span_is(type, "full_attention") && !span_is(type, "linear_attention"))
        REFUSE(reader, ERROR_UNSUPPORTED,
               "layer_types: \"%.*s\" at layer %u is not supported, only full_attention and linear_attention",
               SPAN_EXCERPT(type), layer);
    return span_is(type, "linear_attention");
}

static void read_recurrent_layers(struct config_reader *reader, struct delta_net_spec delta_net)
{
    struct model_spec *spec = reader->spec;
    const struct json_object *types = read_layer_list(reader);
    const uint32_t interval = types ? 1 : read_size(reader, "full_attention_interval", 4);
    bool attends = false;
    for (uint32_t i = 0; i < spec->layer_count && !reader_has_failed(reader); i++) {
        const bool is_linear = types ? is_listed_as_linear(reader, types, i) : (i + 1) % interval != 0;
        buffer_printf(reader->settings, "layer_types[%u]: %s_attention\n", i, is_linear ? "linear" : "full");
        attends |= !is_linear;
        if (!is_linear) continue;
        spec->layers[i].attention = (struct attention_spec){0};
        spec->layers[i].delta_net = delta_net;
    }
    /* The scheduler counts a sequence's memory in blocks of keys and values. */
    if (!attends)
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: no layer is full_attention, which is not supported",
               types ? "layer_types" : "full_attention_interval");
}

/* `mrope_section` is not read: it deals the pairs out to three positions, which for text are the same. */
void read_hybrid(struct config_reader *reader, struct usual_defaults defaults)
{
    struct layer_spec layer = read_usual(reader, defaults);
    if (layer.feed_forward.dense.activation != EPILOGUE_SWIGLU)
        REFUSE(reader, ERROR_UNSUPPORTED, "hidden_act: only silu is supported after a convolution");
    reader->spec->norm.plus_one = true;
    layer.attention.qk_norm = QK_NORM_EACH_HEAD;
    layer.attention.gated = true;
    read_attention_bias(reader, &layer, false);
    read_rope(reader, layer.attention.heads.size,
              (struct rope_defaults){.theta = 1e4, .rotated_share = 0.25});
    spec_repeat_layer(reader->spec, layer);
    read_recurrent_layers(reader, read_delta_net(reader));
}

struct feed_forward_spec read_hybrid_experts(struct config_reader *reader, uint32_t count, uint32_t top_k)
{
    const struct mlp_spec each = {read_size(reader, "moe_intermediate_size", 512),
                                  .activation = EPILOGUE_SWIGLU};
    struct feed_forward_spec block = {
        each, read_experts(reader, each, "num_experts", count, "num_experts_per_tok", top_k),
        .gates_shared = true};
    block.dense.width = read_size(reader, "shared_expert_intermediate_size", 512);
    return block;
}
