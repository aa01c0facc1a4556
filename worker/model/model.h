/* A rank's share of a model's weights, on its device. */
#pragma once

#include "worker/model/layers/attention.h"
#include "worker/model/layers/delta_net.h"
#include "worker/model/layers/feed_forward.h"
#include "worker/model/layers/layer_inputs.h"

struct layer {
    struct norm before_mixer, after_mixer, before_feed_forward, after_feed_forward;
    struct attention attention; /* Unless it has the next. */
    const struct delta_net *delta_net;
    struct feed_forward feed_forward;
    struct input_gate input_gate;
    const float *scalar; /* May be NULL. */
};

struct model {
    struct model_spec spec;
    struct sparsity sparsity;
    uint32_t context_tokens;

    struct matrix *embedding, *positions;    /* This rank's hidden columns. NULL if the spec names none. */
    const struct layer_inputs *layer_inputs; /* May be NULL. */
    struct rope_cache *ropes[MAX_ROPES];     /* NULL for one that it lacks. */
    struct layer *layers;
    struct cache_layer *cache_layers;
    struct norm final_norm;
    struct linear head;
    struct adapters *adapters;

    struct stream_columns stream;
    struct split vocabulary;
    struct pass_needs needs;
};

/* The device owns the result. `source` is not used afterwards. */
const struct model *model_load(struct device *device, const struct model_spec *spec,
                               struct tensor_source *source, struct model_options options, struct error *err);
