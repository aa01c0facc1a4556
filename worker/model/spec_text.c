/* The spelling of a spec that enters the fingerprint. It opens with a summary, which is all that there is to
 * say of a model like Llama or GPT-2 and so may never change. Whatever departs from the summary follows.
 * Floats are spelled in hexadecimal, which is exact. */
#include "worker/model/spec.h"

static void add_mlp(struct buffer *out, const char *label, const struct mlp_spec *mlp)
{
    const char *activation = mlp->activation == EPILOGUE_GELU     ? "gelu"
                             : mlp->activation == EPILOGUE_SWIGLU ? "swiglu"
                             : mlp->activation == EPILOGUE_GEGLU  ? "geglu"
                                                                  : "clamped";
    if (mlp->width) buffer_printf(out, " %s=%u/%s/%d", label, mlp->width, activation, mlp->bias);
}

static void add_experts(struct buffer *out, const struct experts_spec *experts)
{
    const struct routing *routing = &experts->routing;
    if (routing->experts == 0) return;
    add_mlp(out, "expert", &experts->each);
    buffer_printf(out, " routing=%u/%u/%s/%u/%u/%d/%a/%d%d%d", routing->experts, routing->top_k,
                  routing->scoring == SCORING_SOFTMAX ? "softmax" : "sigmoid", routing->groups,
                  routing->kept_groups, routing->normalises, (double)routing->scale, experts->router_bias,
                  experts->choice_bias, experts->expert_scales);
}

/* All but its window. */
static void add_layer(struct buffer *out, const struct layer_spec *layer)
{
    const struct attention_spec *attention = &layer->attention;
    buffer_printf(out, " heads=%u/%u/%u scale=%a/%d rope=%u/%d biases=%d%d qk_norm=%d",
                  attention->heads.queries, attention->heads.keys, attention->heads.size,
                  (double)attention->scale, attention->scale_shrinks, attention->rope, attention->skips_rope,
                  attention->qkv_bias, attention->output_bias, (int)attention->qk_norm);
    buffer_printf(out, " values=%d%d sinks=%d kv=%u", attention->norms_values, attention->values_are_keys,
                  attention->sinks, attention->kv_layers_back);
    add_mlp(out, "dense", &layer->feed_forward.dense);
    add_experts(out, &layer->feed_forward.experts);
    buffer_printf(out, " norms=%d%d%d%d%d scalar=%d", layer->norms.before_mixer, layer->norms.after_mixer,
                  layer->norms.before_feed_forward, layer->norms.after_feed_forward,
                  layer->feed_forward.separate_norms, layer->scalar);
    const struct delta_shape delta = layer->delta_net.shape;
    if (layer_is_recurrent(layer))
        buffer_printf(out, " delta_net=%u/%u/%u/%u/%u", delta.key_heads, delta.value_heads, delta.key_size,
                      delta.value_size, layer->delta_net.taps);
    if (attention->gated || layer->feed_forward.gates_shared)
        buffer_printf(out, " gates=%d%d", attention->gated, layer->feed_forward.gates_shared);
}

static void add_rope(struct buffer *out, const struct rope_spec *rope)
{
    buffer_printf(out, " rope=%d/%a/%a/%a/%a/%u", (int)rope->kind, rope->theta, rope->factor,
                  rope->low_frequency_factor, rope->high_frequency_factor, rope->original_positions);
}

/* ---- The summary */

/* As much of the first layer as the summary tells. */
static struct layer_spec summarised_layer(const struct model_spec *spec)
{
    const struct attention_spec *attention = &spec->layers[0].attention;
    const struct mlp_spec *dense = &spec->layers[0].feed_forward.dense;
    return (struct layer_spec){
        .attention = {.heads = attention->heads,
                      .scale = attention->scale == 1 ? 1 : 0,
                      .scale_shrinks = attention->scale_shrinks,
                      .qkv_bias = attention->qkv_bias,
                      .output_bias = attention->output_bias,
                      .qk_norm = attention->qk_norm ? QK_NORM_EACH_HEAD : QK_NORM_NONE},
        .feed_forward.dense = {dense->width, mlp_is_gated(dense) ? EPILOGUE_SWIGLU : EPILOGUE_GELU,
                               dense->bias},
        .norms = {.before_mixer = true, .before_feed_forward = true},
    };
}

/* 0 if none has one. */
static uint32_t first_window_layer(const struct model_spec *spec)
{
    for (uint32_t layer = 0; layer < spec->layer_count; layer++)
        if (spec_window(spec, layer)) return layer;
    return 0;
}

static void add_summary(struct buffer *out, const struct model_spec *spec, const struct layer_spec *usual)
{
    const struct attention_spec *attention = &usual->attention;
    const struct mlp_spec *dense = &usual->feed_forward.dense;
    buffer_printf(out, "vocabulary=%u hidden=%u intermediate=%u layers=%u heads=%u/%u/%u", spec->vocabulary,
                  spec->hidden, dense->width, spec->layer_count, attention->heads.queries,
                  attention->heads.keys, attention->heads.size);
    buffer_printf(out, " mlp=%s norm=%s/%a", mlp_is_gated(dense) ? "swiglu" : "gelu",
                  spec->norm.kind == NORM_RMS ? "rms" : "layer", (double)spec->norm.epsilon);
    add_rope(out, &spec->ropes[0]);
    const uint32_t first = first_window_layer(spec), window = spec_window(spec, first);
    buffer_printf(out, " window=%u/%u biases=%d%d%d head_norms=%d tied=%d", window, first,
                  attention->qkv_bias, attention->output_bias, dense->bias,
                  attention->qk_norm != QK_NORM_NONE, spec->tied_head);
    for (uint32_t layer = first; layer < spec->layer_count; layer++) {
        const uint32_t own = spec_window(spec, layer);
        if (window && !own) buffer_printf(out, " full=%u", layer);
        if (own && own != window) buffer_printf(out, " window=%u/%u", own, layer);
    }
    if (attention->scale != 0 || attention->scale_shrinks)
        buffer_printf(out, " scores=%d%d", attention->scale != 0, attention->scale_shrinks);
}

/* ---- What departs from it */

/* Spells each layer that is unlike the one before it. */
static void add_layers(struct buffer *out, const struct model_spec *spec, const struct layer_spec *usual)
{
    struct buffer previous = {0};
    add_layer(&previous, usual);
    for (uint32_t layer = 0; layer < spec->layer_count; layer++) {
        struct buffer own = {0};
        add_layer(&own, &spec->layers[layer]);
        if (!span_equal(buffer_span(&own), buffer_span(&previous)))
            buffer_printf(out, "; from layer %u:%s", layer, own.data);
        buffer_free(&previous);
        previous = own;
    }
    buffer_free(&previous);
}

static void add_ropes(struct buffer *out, const struct model_spec *spec)
{
    for (const struct rope_spec *rope = spec->ropes; rope < spec->ropes + MAX_ROPES; rope++) {
        const bool is_summarised = rope == spec->ropes && rope->kind <= ROPE_LLAMA3 &&
                                   rope->size == spec->layers[0].attention.heads.size;
        if (rope->kind == ROPE_NONE || is_summarised) continue;
        buffer_append_byte(out, ';');
        add_rope(out, rope);
        buffer_printf(out, "/%u/%d/%u/%a/%d", rope->size, rope->rounds_ramp, rope->turning_pairs,
                      (double)rope->amplitude, rope->is_long);
        for (uint32_t pair = 0; rope->kind == ROPE_LONG && pair < rope->size / 2; pair++)
            buffer_printf(out, "/%a", (double)rope->pair_factors[pair]);
    }
}

static void add_factor(struct buffer *out, const char *label, float factor)
{
    if (factor != 0) buffer_printf(out, "; %s=%a", label, (double)factor);
}

void spec_describe(const struct model_spec *spec, struct buffer *out)
{
    const struct layer_spec usual = summarised_layer(spec);
    add_summary(out, spec, &usual);
    add_layers(out, spec, &usual);
    add_ropes(out, spec);
    add_factor(out, "norm_addend", spec->norm.plus_one);
    add_factor(out, "embedding_factor", spec->embedding_factor);
    add_factor(out, "residual_factor", spec->residual_factor);
    add_factor(out, "logit_factor", spec->logit_factor);
    add_factor(out, "logit_cap", spec->logit_cap);
    const struct classifier *classifier = &spec->classifier;
    if (classifier->labels)
        buffer_printf(out, "; classifier=%u/%u/%u", classifier->labels, classifier->pad_id,
                      classifier->activation);
    const struct layer_inputs_spec *inputs = &spec->layer_inputs;
    if (inputs->width)
        buffer_printf(out, "; layer_inputs=%u/%u/%s", inputs->width, inputs->vocabulary,
                      inputs->gate == POINTWISE_GEGLU ? "geglu" : "swiglu");
}
