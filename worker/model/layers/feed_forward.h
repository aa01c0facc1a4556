/* A layer's second block: dense, experts, or the sum of both. */
#pragma once

#include "worker/model/layers/experts.h"

struct feed_forward {
    const struct feed_forward_spec *spec;
    struct mlp dense;
    struct experts experts;
    struct columns routed;     /* The experts' part of a sum. */
    struct linear shared_gate; /* With gates_shared, as is the next. */
    struct columns shared_logits;
    struct norm after_dense, before_router, before_experts, after_experts; /* With separate_norms. */
};

void feed_forward_load(struct builder *builder, const struct feed_forward_spec *spec,
                       struct feed_forward *block);
void feed_forward_run(struct flow *flow, const struct feed_forward *block);
