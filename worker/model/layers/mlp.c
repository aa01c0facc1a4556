#include "worker/model/layers/mlp.h"

/* The kernels want each gate next to the output that it opens. */
static struct weight_mapping up_mapping(struct builder *builder, const struct mlp_spec *spec,
                                        const struct mlp_names *names, const struct split *split)
{
    struct weight_mapping mapping = builder_split(builder, names->up, split, builder->spec->hidden);
    if (!mlp_is_gated(spec)) return mapping;
    struct weight_part *gate = &mapping.parts[0], *up = &mapping.parts[1];
    mapping.whole_outputs = 2 * spec->width;
    if (!names->gate) gate->outputs = mapping.whole_outputs;
    if (names->gate_alternates) {
        gate->taken = (struct share){2 * split->own.first, 2 * split->own.count};
        return mapping;
    }
    mapping.part_count = 2;
    mapping.interleaved = true;
    *up = *gate;
    if (names->gate)
        *gate = builder_part(builder, names->gate, spec->width, split->own);
    else
        up->taken.first += spec->width;
    return mapping;
}

struct mlp mlp_load(struct builder *builder, const struct mlp_spec *spec, const struct mlp_names *names,
                    const struct routing *routing)
{
    const struct split split = split_columns(spec->width, builder->rank);
    struct weight_mapping up = up_mapping(builder, spec, names, &split);
    struct weight_mapping down = builder_split(builder, names->down, &builder->hidden, spec->width);
    up.transposed = down.transposed = names->transposed;
    up.experts = down.experts = routing ? routing->experts : 0;
    struct mlp mlp = {.activation = spec->activation};
    mlp.up = load_fused(builder, up, spec->bias);
    mlp.down = load_linear(builder, down, spec->bias);
    mlp.activated =
        declare_columns(builder, split, operand_bytes(builder->loader.device), routing ? routing->top_k : 1);
    fused_declare(builder, &mlp.up, &mlp.activated);
    return mlp;
}

void mlp_run(const struct flow *flow, const struct mlp *mlp, const struct picks *picks,
             const struct columns *out)
{
    const struct product down = {flow_memory(flow, &mlp->activated), EPILOGUE_STORE, picks,
                                 .in_by_pick = true};
    fused_project(flow, &mlp->up, picks, mlp->activation, &mlp->activated);
    flow_multiply(flow, &mlp->down, down, out, 0);
    flow_gather(flow, out);
}
