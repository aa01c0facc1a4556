#include "worker/model/layers/fused.h"

#include "common/check.h"

/* The first parts, which are modules of their own, as one matrix. */
static struct weight_mapping first_parts(struct weight_mapping mapping, uint32_t count)
{
    mapping.stops_short = count < mapping.part_count;
    mapping.part_count = count;
    mapping.whole_outputs = 0;
    for (uint32_t i = 0; i < count; i++) mapping.whole_outputs += mapping.parts[i].outputs;
    return mapping;
}

struct fused load_fused(struct builder *builder, struct weight_mapping mapping, bool biased)
{
    if (loader_fusible_parts(&builder->loader, &mapping) == mapping.part_count)
        return (struct fused){{load_linear(builder, mapping, biased)}, .count = 1};
    struct fused fused = {0};
    for (uint32_t column = 0; mapping.part_count > 0; fused.count++) {
        const struct weight_mapping first =
            first_parts(mapping, loader_fusible_parts(&builder->loader, &mapping));
        fused.matrices[fused.count] = load_linear(builder, first, biased);
        fused.first_columns[fused.count] = column;
        column += mapping_outputs(&first);
        mapping.picked = NULL;
        mapping.part_count -= first.part_count;
        memmove(mapping.parts, mapping.parts + first.part_count, mapping.part_count * sizeof *mapping.parts);
    }
    return fused;
}

void fused_declare(struct builder *builder, struct fused *fused, const struct columns *out)
{
    if (fused->count > 1)
        fused->ungated = declare_own(builder, 2 * out->split.own.count, sizeof(float), out->repeats);
    else
        declare_epilogue(builder, &fused->matrices[0], out);
}

static void apply_gate(const struct flow *flow, const struct columns *ungated, enum epilogue epilogue,
                       const struct columns *out)
{
    /* The family with the clamped gate stores both in one module. */
    CHECK(epilogue == EPILOGUE_SWIGLU || epilogue == EPILOGUE_GEGLU);
    const float *gates = flow_memory(flow, ungated);
    const struct pointwise_args args = {.out = flow_own_memory(flow, out),
                                        .a = gates,
                                        .b = gates + out->split.own.count,
                                        .out_stride = out->split.total,
                                        .a_stride = ungated->split.total,
                                        .b_stride = ungated->split.total,
                                        .rows = flow->rows.count * out->repeats,
                                        .width = out->split.own.count,
                                        .kind =
                                            epilogue == EPILOGUE_GEGLU ? POINTWISE_GEGLU : POINTWISE_SWIGLU};
    flow->device->ops->pointwise(flow->device->backend, &args);
}

void fused_project(const struct flow *flow, const struct fused *fused, const struct picks *picks,
                   enum epilogue epilogue, const struct columns *out)
{
    const bool gates_later = fused->count > 1 && epilogue != EPILOGUE_STORE;
    const struct product product = {flow->input, gates_later ? EPILOGUE_STORE : epilogue, .picks = picks};
    for (uint32_t i = 0; i < fused->count; i++)
        flow_multiply(flow, &fused->matrices[i], product, gates_later ? &fused->ungated : out,
                      fused->first_columns[i]);
    if (gates_later) apply_gate(flow, &fused->ungated, epilogue, out);
    flow_gather(flow, out);
}
