#include "worker/model/spec.h"

#include <math.h>

#include "common/numbers.h"

void spec_repeat_layer(struct model_spec *spec, struct layer_spec layer)
{
    for (uint32_t i = 0; i < spec->layer_count; i++) spec->layers[i] = layer;
}

float spec_attention_scale(const struct model_spec *spec, uint32_t layer)
{
    const struct attention_spec *attention = &spec->layers[layer].attention;
    const double scale = attention->scale != 0 ? attention->scale : 1 / sqrt(attention->heads.size);
    return (float)(attention->scale_shrinks ? scale / (layer + 1) : scale);
}

/* ---- The context */

uint32_t spec_window(const struct model_spec *spec, uint32_t layer)
{
    const uint32_t window = spec->layers[layer].attention.window;
    return window < MAX(spec->positions, spec->stretched_positions) ? window : 0;
}

static double rope_reach(const struct rope_spec *rope, double positions)
{
    if (rope->kind == ROPE_LINEAR) return positions * rope->factor;
    return rope->kind == ROPE_YARN ? MAX(positions, rope->original_positions * rope->factor) : positions;
}

uint32_t spec_longest_context(const struct model_spec *spec)
{
    double longest = MIN(rope_reach(&spec->ropes[0], spec->positions), (double)MAX_POSITIONS);
    for (size_t i = 1; i < MAX_ROPES && spec->ropes[i].kind != ROPE_NONE; i++)
        longest = MIN(longest, rope_reach(&spec->ropes[i], spec->positions));
    return (uint32_t)longest;
}

void spec_set_context(struct model_spec *spec, uint32_t context_tokens)
{
    spec->stretched_positions = context_tokens > spec->positions ? context_tokens : 0;
}

/* ---- Counts of weights */

static uint64_t mlp_columns(const struct mlp_spec *mlp)
{
    return (mlp_is_gated(mlp) ? 3 : 2) * (uint64_t)mlp->width;
}

static uint64_t mixer_columns(const struct layer_spec *layer)
{
    const struct attention_spec *attention = &layer->attention;
    const struct delta_shape delta = layer->delta_net.shape;
    if (layer_is_recurrent(layer))
        return delta_step_width(delta) + 2 * (uint64_t)delta.value_heads * delta.value_size;
    const uint64_t queries = attention->heads.queries,
                   keys = attention->kv_layers_back ? 0 : attention->heads.keys;
    return ((attention->gated ? 3 : 2) * queries + 2 * keys) * attention->heads.size;
}

/* Of the matrices that every token passes through. */
static uint64_t common_weights(const struct model_spec *spec)
{
    uint64_t columns = spec_logits(spec);
    for (const struct layer_spec *layer = spec->layers; layer < spec->layers + spec->layer_count; layer++) {
        columns += mixer_columns(layer) + layer->feed_forward.gates_shared;
        columns += mlp_columns(&layer->feed_forward.dense) + layer->feed_forward.experts.routing.experts;
        columns += 3 * (uint64_t)spec->layer_inputs.width;
    }
    return columns * spec->hidden;
}

static uint64_t expert_weights(const struct model_spec *spec, bool only_picked)
{
    uint64_t columns = 0;
    for (uint32_t layer = 0; layer < spec->layer_count; layer++) {
        const struct experts_spec *experts = &spec->layers[layer].feed_forward.experts;
        columns +=
            mlp_columns(&experts->each) * (only_picked ? experts->routing.top_k : experts->routing.experts);
    }
    return columns * spec->hidden;
}

uint64_t spec_multiplied_weights(const struct model_spec *spec)
{
    return common_weights(spec) + expert_weights(spec, true);
}

uint64_t spec_matrix_weights(const struct model_spec *spec)
{
    return common_weights(spec) + expert_weights(spec, false);
}

uint64_t spec_table_weights(const struct model_spec *spec)
{
    const struct layer_inputs_spec *inputs = &spec->layer_inputs;
    return (uint64_t)spec->vocabulary * spec->hidden +
           (uint64_t)inputs->vocabulary * inputs->width * spec->layer_count;
}

/* The layers that have experts all have as many, and pick as many. */
struct sparsity spec_sparsity(const struct model_spec *spec)
{
    _Static_assert((int)MAX_LAYERS <= (int)SPARSITY_MAX_LAYERS, "Each layer has a bit.");
    struct sparsity sparsity = {0};
    for (uint32_t layer = 0; layer < spec->layer_count; layer++) {
        const struct routing *routing = &spec->layers[layer].feed_forward.experts.routing;
        if (routing->experts == 0) continue;
        sparsity_add_layer(&sparsity, layer);
        sparsity.all_layers = spec->layer_count;
        sparsity.experts = routing->experts;
        sparsity.top_k = routing->top_k;
    }
    sparsity.routed_share = (float)expert_weights(spec, true) / (float)spec_multiplied_weights(spec);
    return sparsity;
}
