/* The recurrent mixer of Qwen3.5 and Qwen3-Next: a short convolution, the gated delta rule and a gated norm.
 */
#pragma once

#include "worker/model/layers/fused.h"

struct delta_net {
    uint32_t layer;
    struct cache_layer kept;

    struct fused qkvz; /* Queries, keys, values, and the gates of the norm. */
    struct linear ba;  /* How much each value head writes, and how much it forgets. */
    struct linear output;
    const float *convolution, *log_rates, *rate_biases;
    struct norm norm;

    struct columns projected, rates, recalled, gated;
};

/* The device owns the result. */
const struct delta_net *delta_net_load(struct builder *builder, uint32_t layer);

/* Runs all rows through the states, and narrows the flow to the `wanted` ones, which may be none. */
void delta_net_run(struct flow *flow, const struct delta_net *net, struct share wanted);
