#include "worker/model/layers/layer_inputs.h"

#include <math.h>

const struct layer_inputs *layer_inputs_load(struct builder *builder)
{
    const struct model_spec *spec = builder->spec;
    const struct split split = split_columns(spec->layer_count * spec->layer_inputs.width, builder->rank);
    const struct split columns = table_columns(builder, split.total);
    struct layer_inputs *inputs = ARENA_NEW(&builder->loader.device->arena, struct layer_inputs);
    inputs->layer_count = spec->layer_count;
    inputs->table = load_table(builder, spec->names.layer_inputs.table, spec->layer_inputs.vocabulary,
                               &columns, vocabulary_format(builder));
    inputs->projection = load_exact_linear(
        builder, builder_split(builder, spec->names.layer_inputs.projection, &split, spec->hidden), false);
    inputs->norm = load_scaled_norm(builder, spec->names.layer_inputs.norm, ".weight",
                                    spec->layer_inputs.width, (float)M_SQRT1_2);
    inputs->unchanged = load_norm(builder, NULL, spec->hidden);
    inputs->inputs = declare_columns(builder, split, sizeof(float), 1);
    builder_keep_declared(builder);
    inputs->looked_up = declare_columns(builder, columns, sizeof(float), 1);
    return inputs;
}

/* (norm(projection / sqrt(hidden)) + table * sqrt(width)) / sqrt(2), with the last factor in the norm's
 * weight. */
void layer_inputs_run(struct flow *flow, const struct layer_inputs *inputs)
{
    const uint32_t hidden = inputs->unchanged.width, width = inputs->norm.width;
    normalise(flow, &inputs->unchanged);
    flow_project(flow, &inputs->projection, flow->input, EPILOGUE_STORE, &inputs->inputs);
    flow_update(flow, &inputs->inputs, POINTWISE_SCALE, NULL, (float)(1 / sqrt(hidden)));
    flow_norm_in_place(flow, &inputs->norm, flow_memory(flow, &inputs->inputs), width,
                       flow->rows.count * inputs->layer_count);
    flow_look_up(flow, inputs->table, NULL, &inputs->looked_up);
    flow_update(flow, &inputs->inputs, POINTWISE_ADD, &inputs->looked_up, (float)sqrt(width / 2.0));
}

void input_gate_load(struct builder *builder, const struct layer_inputs *inputs, uint32_t layer,
                     struct input_gate *gate)
{
    const struct model_spec *spec = builder->spec;
    const uint32_t width = spec->layer_inputs.width;
    *gate = (struct input_gate){inputs, layer, spec->layer_inputs.gate, .before = inputs->unchanged};
    gate->gate = load_exact_linear(
        builder, builder_whole(builder, spec->names.layer_inputs.gate, width, spec->hidden), false);
    gate->output = load_exact_linear(
        builder, builder_split(builder, spec->names.layer_inputs.output, &builder->hidden, width), false);
    gate->after = load_norm(builder, spec->names.layer_inputs.after, spec->hidden);
    builder_begin_block(builder);
    gate->opened = declare_own(builder, width, sizeof(float), 1);
    gate->gated = declare_own(builder, width, operand_bytes(builder->loader.device), 1);
}

void input_gate_run(const struct flow *flow, const struct input_gate *gate)
{
    const struct columns *inputs = &gate->inputs->inputs;
    const uint32_t width = gate->opened.split.total;
    const struct pointwise_args args = {.out = flow_memory(flow, &gate->gated),
                                        .a = flow_memory(flow, &gate->opened),
                                        .b = (float *)flow_first_row(flow, inputs) +
                                             (size_t)gate->layer * width,
                                        .out_stride = width,
                                        .a_stride = width,
                                        .b_stride = inputs->split.total,
                                        .rows = flow->rows.count,
                                        .width = width,
                                        .kind = gate->kind};
    flow_project(flow, &gate->gate, flow->input, EPILOGUE_STORE, &gate->opened);
    flow->device->ops->pointwise(flow->device->backend, &args);
    flow_project(flow, &gate->output, args.out, EPILOGUE_STORE, &flow->stream->output);
}
