/* The dense feed-forward block. Experts are a stack of these. */
#pragma once

#include "worker/model/layers/fused.h"

struct mlp {
    struct fused up; /* With the gate, if there is one. */
    struct linear down;
    enum epilogue activation;
    struct columns activated;
};

/* With a `routing`, each matrix is a stack, and `activated` has a row for each pick. */
struct mlp mlp_load(struct builder *builder, const struct mlp_spec *spec, const struct mlp_names *names,
                    const struct routing *routing);

/* `picks` is NULL unless it is a stack, and `out` then has a row for each. */
void mlp_run(const struct flow *flow, const struct mlp *mlp, const struct picks *picks,
             const struct columns *out);
