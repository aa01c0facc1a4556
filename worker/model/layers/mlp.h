/* The dense feed-forward block. Experts are a stack of these. */
#pragma once

#include "worker/model/layers/flow.h"

struct mlp {
    struct linear up, down; /* `up` holds the gate too, if there is one. */
    enum epilogue activation;
    struct columns activated;
};

/* With a `routing`, each matrix is a stack, and `activated` has a row for each pick. */
struct mlp mlp_load(struct builder *builder, const struct mlp_spec *spec, const struct mlp_names *names,
                    const struct routing *routing);

void mlp_run(const struct flow *flow, const struct mlp *mlp, const struct columns *out);
