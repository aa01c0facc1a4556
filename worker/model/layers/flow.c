#include "worker/model/layers/flow.h"

#include "worker/group/gather.h"

void *flow_memory(const struct flow *flow, const struct columns *columns)
{
    return flow->workspace + columns->offset_bytes * flow->capacity;
}

void *flow_own_memory(const struct flow *flow, const struct columns *columns)
{
    return (char *)flow_memory(flow, columns) + columns->split.own.first * columns->element_bytes;
}

void *flow_first_row(const struct flow *flow, const struct columns *columns)
{
    return (char *)flow_memory(flow, columns) +
           columns->element_bytes * columns->split.total * flow->rows.first;
}

void flow_gather(const struct flow *flow, const struct columns *columns)
{
    const struct gather_args args = {flow_memory(flow, columns), flow->parts, &columns->split,
                                     flow->rows.count * columns->repeats, columns->element_bytes};
    gather_columns(flow->device, &args);
}

static void multiply(const struct flow *flow, const struct linear *linear, struct product product, void *to,
                     uint32_t stride)
{
    const struct device *device = flow->device;
    const struct matrix *weights = linear->weights[flow->precision];
    if (product.picks) {
        const struct grouped_matmul_args args = {.out = to,
                                                 .out_stride = stride,
                                                 .in = product.in,
                                                 .in_by_pick = product.in_by_pick,
                                                 .weights = weights,
                                                 .bias = linear->bias,
                                                 .picks = *product.picks,
                                                 .epilogue = product.epilogue};
        device->ops->grouped_matmul(device->backend, &args);
        return;
    }
    const struct matmul_args args = {.out = to,
                                     .out_stride = stride,
                                     .in = product.in,
                                     .weights = weights,
                                     .bias = linear->bias,
                                     .rows = flow->rows.count,
                                     .epilogue = product.epilogue};
    device->ops->matmul(device->backend, &args);
}

static void multiply_with_adapters(const struct flow *flow, const struct linear *linear,
                                   struct product product, void *to, uint32_t stride)
{
    const struct lora_matrix *matrix = linear->lora;
    const bool stores = product.epilogue == EPILOGUE_STORE;
    struct lora_args args = {.sums = stores ? to : flow->adapters->sums,
                             .sums_stride = stores ? stride : lora_outputs(matrix),
                             .out = to,
                             .out_stride = stride,
                             .epilogue = product.epilogue,
                             .in = product.in,
                             .rows = flow->rows.count,
                             .inputs = matrix->inputs,
                             .part_count = matrix->part_count,
                             .interleaved = matrix->interleaved,
                             .places = flow->adapter_places + flow->rows.first,
                             .adapters = flow->adapters->pool->table,
                             .first_term = matrix->first_term};
    for (uint32_t i = 0; i < matrix->part_count; i++) args.part_outputs[i] = matrix->parts[i].taken.count;
    if (product.picks) {
        args.picks = *product.picks;
        args.experts = matrix->height;
        args.in_by_pick = product.in_by_pick;
    }
    product.epilogue = EPILOGUE_STORE;
    multiply(flow, linear, product, args.sums, args.sums_stride);
    flow->device->ops->lora(flow->device->backend, &args);
}

void flow_multiply(const struct flow *flow, const struct linear *linear, struct product product,
                   const struct columns *out, uint32_t first_column)
{
    void *to = (char *)flow_own_memory(flow, out) + first_column * out->element_bytes;
    if (flow->adapter_places && flow->adapters->touched[linear->lora->index])
        multiply_with_adapters(flow, linear, product, to, out->split.total);
    else
        multiply(flow, linear, product, to, out->split.total);
}

void flow_project(const struct flow *flow, const struct linear *linear, const void *in,
                  enum epilogue epilogue, const struct columns *out)
{
    flow_multiply(flow, linear, (struct product){.in = in, .epilogue = epilogue}, out, 0);
    flow_gather(flow, out);
}

void flow_look_up(const struct flow *flow, const struct matrix *table, const struct matrix *positions,
                  const struct columns *out)
{
    const struct embed_args args = {flow_own_memory(flow, out), out->split.total, table, positions,
                                    *flow->batch};
    flow->device->ops->embed(flow->device->backend, &args);
    flow_gather(flow, out);
}

/* `a` and `b` are rows without gaps. */
static void update(const struct flow *flow, float *a, enum pointwise_kind kind, const float *b,
                   uint32_t width, float factor)
{
    const struct pointwise_args args = {.out = a,
                                        .a = a,
                                        .b = b,
                                        .out_stride = width,
                                        .a_stride = width,
                                        .b_stride = kind == POINTWISE_GATE_ROW ? 1 : width,
                                        .rows = flow->rows.count,
                                        .width = width,
                                        .kind = kind,
                                        .factor = factor};
    flow->device->ops->pointwise(flow->device->backend, &args);
}

void flow_update(const struct flow *flow, const struct columns *a, enum pointwise_kind kind,
                 const struct columns *b, float factor)
{
    update(flow, flow_memory(flow, a), kind, b ? flow_memory(flow, b) : NULL, a->split.total, factor);
}

struct norm_args norm_of(const struct norm *norm, const float *in, uint32_t rows)
{
    return (struct norm_args){.out_stride = norm->width,
                              .in = in,
                              .in_stride = norm->width,
                              .weight = norm->weight,
                              .bias = norm->bias,
                              .rows = rows,
                              .width = norm->width,
                              .kind = norm->kind,
                              .epsilon = norm->epsilon};
}

void flow_norm_in_place(const struct flow *flow, const struct norm *norm, float *rows, uint32_t stride,
                        uint32_t count)
{
    if (norm->kind == NORM_NONE) return;
    struct norm_args args = norm_of(norm, rows, count);
    args.out = rows;
    args.float_out = true;
    args.in_stride = args.out_stride = stride;
    flow->device->ops->norm(flow->device->backend, &args);
}

/* ---- The residual stream */

void normalise(struct flow *flow, const struct norm *norm)
{
    float *residual = flow_first_row(flow, &flow->stream->residual);
    struct norm_args args = norm_of(norm, residual, flow->rows.count);
    flow->input = args.out = flow_memory(flow, &flow->stream->normed);
    if (flow->output_is_owed) {
        args.in = flow_memory(flow, &flow->stream->output);
        args.in_factor = flow->residual_factor;
        args.residual = residual;
    }
    flow->device->ops->norm(flow->device->backend, &args);
    flow->output_is_owed = false;
}

void add_to_residual(struct flow *flow, const struct norm *norm)
{
    flow_norm_in_place(flow, norm, flow_memory(flow, &flow->stream->output), norm->width, flow->rows.count);
    flow->output_is_owed = true;
}

float *flow_settle(struct flow *flow)
{
    const struct stream_columns *stream = flow->stream;
    float *residual = flow_first_row(flow, &stream->residual);
    if (flow->output_is_owed)
        update(flow, residual, POINTWISE_ADD, flow_memory(flow, &stream->output),
               stream->residual.split.total, flow->residual_factor);
    flow->output_is_owed = false;
    return residual;
}

void flow_scale_residual(struct flow *flow, const float *scalar)
{
    update(flow, flow_settle(flow), POINTWISE_SCALE_BY, scalar, flow->stream->residual.split.total, 0);
}
