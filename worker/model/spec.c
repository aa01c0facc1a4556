#include "worker/model/spec.h"

#include <math.h>

#include "common/numbers.h"

const struct tensor_names llama_tensor_names = {
    .prefix = "model.",
    .embedding = "embed_tokens",
    .final_norm = "norm",
    .head = "lm_head",
    .layers = "layers",
    .attention_norm = "input_layernorm",
    .query_norm = "self_attn.q_norm",
    .key_norm = "self_attn.k_norm",
    .mlp_norm = "post_attention_layernorm",
    .query = "self_attn.q_proj",
    .key = "self_attn.k_proj",
    .value = "self_attn.v_proj",
    .output = "self_attn.o_proj",
    .gate = "mlp.gate_proj",
    .up = "mlp.up_proj",
    .down = "mlp.down_proj",
};

const struct tensor_names gpt2_tensor_names = {
    .prefix = "transformer.",
    .embedding = "wte",
    .positions = "wpe",
    .final_norm = "ln_f",
    .head = "lm_head",
    .layers = "h",
    .attention_norm = "ln_1",
    .mlp_norm = "ln_2",
    .query = "attn.c_attn",
    .output = "attn.c_proj",
    .up = "mlp.c_fc",
    .down = "mlp.c_proj",
    .transposed = true,
};

uint32_t spec_window(const struct model_spec *spec, uint32_t layer)
{
    const bool is_reached = spec->window < MAX(spec->positions, spec->stretched_positions);
    return is_reached && !spec->full_layers[layer] ? spec->window : 0;
}

/* The count of layers if none has a window. */
static uint32_t first_window_layer(const struct model_spec *spec)
{
    uint32_t layer = 0;
    while (layer < spec->layers && !spec_window(spec, layer)) layer++;
    return layer;
}

bool spec_has_window(const struct model_spec *spec)
{
    return first_window_layer(spec) < spec->layers;
}

float spec_attention_scale(const struct model_spec *spec, uint32_t layer)
{
    const double scale = spec->unscaled_scores ? 1 : 1 / sqrt(spec->heads.size);
    return (float)(spec->scores_shrink_by_layer ? scale / (layer + 1) : scale);
}

uint32_t spec_longest_context(const struct model_spec *spec)
{
    if (spec->rope.kind != ROPE_LINEAR) return spec->positions;
    return (uint32_t)MIN(spec->positions * spec->rope.factor, (double)MAX_POSITIONS);
}

void spec_set_context(struct model_spec *spec, uint32_t context_tokens)
{
    spec->stretched_positions = context_tokens > spec->positions ? context_tokens : 0;
}

uint64_t spec_multiplied_weights(const struct model_spec *spec)
{
    const uint64_t attention = 2 * (uint64_t)(spec->heads.queries + spec->heads.keys) * spec->heads.size;
    const uint64_t mlp = (spec->names->gate ? 3 : 2) * (uint64_t)spec->intermediate;
    return (spec->layers * (attention + mlp) + spec->vocabulary) * spec->hidden;
}

/* Floats are spelled in hexadecimal, which is exact. */
void spec_describe(const struct model_spec *spec, struct buffer *out)
{
    const struct rope_spec *rope = &spec->rope;
    buffer_printf(out, "vocabulary=%u hidden=%u intermediate=%u layers=%u heads=%u/%u/%u", spec->vocabulary,
                  spec->hidden, spec->intermediate, spec->layers, spec->heads.queries, spec->heads.keys,
                  spec->heads.size);
    buffer_printf(out, " mlp=%s norm=%s/%a", spec->names->gate ? "swiglu" : "gelu",
                  spec->norm == NORM_RMS ? "rms" : "layer", (double)spec->epsilon);
    buffer_printf(out, " rope=%d/%a/%a/%a/%a/%u", (int)rope->kind, rope->theta, rope->factor,
                  rope->low_frequency_factor, rope->high_frequency_factor, rope->original_positions);
    const uint32_t first = spec_has_window(spec) ? first_window_layer(spec) : 0,
                   window = spec_window(spec, first);
    buffer_printf(out, " window=%u/%u biases=%d%d%d head_norms=%d tied=%d", window, first, spec->qkv_bias,
                  spec->output_bias, spec->mlp_bias, spec->head_norms, spec->tied_head);
    /* The rest appears only where it applies, so that other models keep their fingerprints. */
    for (uint32_t layer = first; window && layer < spec->layers; layer++)
        if (spec->full_layers[layer]) buffer_printf(out, " full=%u", layer);
    if (spec->unscaled_scores || spec->scores_shrink_by_layer)
        buffer_printf(out, " scores=%d%d", spec->unscaled_scores, spec->scores_shrink_by_layer);
}
