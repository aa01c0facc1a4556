/* A rank's share of a model's weights, on its device. */
#pragma once

#include "common/sparsity.h"
#include "worker/device.h"
#include "worker/group/split.h"
#include "worker/model/kv_cache.h"
#include "worker/model/tensors.h"

enum precision { PRECISION_EXACT, PRECISION_LOW_BIT, PRECISIONS };

struct linear {
    struct matrix *weights[PRECISIONS]; /* NULL for one that was not loaded. */
    const float *bias;                  /* May be NULL. */
};

struct norm_weights {
    const float *weight, *bias;
};

struct layer_weights {
    struct norm_weights attention_norm, mlp_norm;
    const float *query_norm, *key_norm;
    struct linear qkv, output;
    struct linear up, down; /* `up` holds the gate too, if there is one. */
};

struct model {
    struct model_spec spec;
    struct model_split split;
    uint32_t context_tokens;
    struct matrix *embedding, *positions; /* This rank's hidden columns. NULL if the spec names none. */
    struct rope_cache *rope_cache;        /* NULL if there are `positions`. */
    struct layer_weights *layers;
    struct cache_layer *cache_layers;
    uint32_t layer_count;
    struct sparsity sparsity;
    struct norm_weights final_norm;
    struct linear head;
};

struct model_options {
    uint32_t context_tokens; /* See spec_set_context. */
    bool exact, low_bit;     /* The precisions to load; at least one. */
    bool replicated;         /* Every rank holds all of it. */
};

/* The device owns the result. `source` is not used afterwards. */
const struct model *model_load(struct device *device, const struct model_spec *spec,
                               struct tensor_source *source, struct model_options options, struct error *err);
