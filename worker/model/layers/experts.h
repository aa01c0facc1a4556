/* A mixture of experts. Every rank routes every row, and holds some columns of every expert, so the number of
 * ranks changes neither a choice nor a sum. */
#pragma once

#include "worker/model/layers/mlp.h"

struct experts {
    struct routing routing;
    uint32_t index; /* Among the layers that have experts. */

    struct linear router;
    const float *choice_bias, *expert_scales; /* May be NULL. */
    struct mlp stack;

    struct columns logits, weights, by_expert, starts, outputs;
};

struct experts experts_load(struct builder *builder, const struct experts_spec *spec);

/* Picks the experts of each row of the input. */
void experts_route(const struct flow *flow, const struct experts *experts);
/* The weighted sum of what they make of the input. */
void experts_run(const struct flow *flow, const struct experts *experts, const struct columns *out);
