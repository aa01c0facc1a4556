/* The mixer of a transformer: causal attention over the KV cache. */
#pragma once

#include "worker/model/layers/fused.h"
#include "worker/model/rope_cache.h"

struct attention {
    const struct attention_spec *spec;
    struct head_split split;
    struct cache_layer kept;
    uint32_t kv_layer; /* Of the cache: its own, or the one that it shares. */
    uint32_t first_key;
    float scale, epsilon;
    const float *rope_cache; /* May be NULL. */
    uint32_t rotary_size;

    struct fused qkv;
    struct linear gate, output; /* The first only if the spec has one. */
    struct norm query_norm, key_norm;
    const float *sinks; /* May be NULL. */

    struct columns projected, queries, gates, attended;
    struct columns all_queries, all_keys; /* Only for a norm that spans the heads of several ranks. */
};

/* `ropes` has an entry for each of the spec's, NULL where that is none. */
void attention_load(struct builder *builder, uint32_t layer, struct rope_cache *const *ropes,
                    struct attention *attention);

/* Stores the keys and values of all rows, and narrows the flow to the `wanted` ones, which may be none. */
void attention_run(struct flow *flow, const struct attention *attention, struct share wanted);
