#include "worker/model/layers/delta_net.h"

#include "common/numbers.h"

/* ---- Loading. However they are stored, a rank's outputs are put in the order that the kernels read. */

/* This rank's queries, keys and values, where a module has all queries first, and all values last. */
static struct weight_mapping pick_channels(struct builder *builder, const char *module,
                                           struct delta_shape whole, const struct delta_split *split,
                                           uint32_t inputs)
{
    const uint32_t keys = whole.key_heads * whole.key_size;
    const struct output_runs runs[] = {{0, keys, 0, split->keys},
                                       {keys, keys, 0, split->keys},
                                       {2 * keys, split->values.total, 0, split->values.own}};
    return builder_pick(builder, module, delta_channels(whole), inputs, runs, COUNT_OF(runs));
}

static struct weight_mapping qkvz_mapping(struct builder *builder, struct delta_shape whole,
                                          const struct delta_split *split)
{
    const struct model_spec *model = builder->spec;
    const char *qkv = model->names.delta_net.qkv, *z = model->names.delta_net.z;
    const uint32_t outputs = delta_channels(whole) + split->values.total;
    if (z) {
        struct weight_mapping mapping = pick_channels(builder, qkv, whole, split, model->hidden);
        mapping.parts[mapping.part_count++] =
            builder_part(builder, z, split->values.total, split->values.own);
        mapping.whole_outputs = outputs;
        return mapping;
    }
    const uint32_t key = whole.key_size, values = split->values.total / whole.key_heads,
                   stride = outputs / whole.key_heads;
    const struct output_runs runs[] = {{0, key, stride, split->keys},
                                       {key, key, stride, split->keys},
                                       {2 * key, values, stride, split->values.own},
                                       {2 * key + values, values, stride, split->values.own}};
    return builder_pick(builder, qkv, outputs, model->hidden, runs, COUNT_OF(runs));
}

static struct weight_mapping ba_mapping(struct builder *builder, struct delta_shape whole, struct share heads)
{
    const struct model_spec *model = builder->spec;
    const char *b = model->names.delta_net.b, *a = model->names.delta_net.a;
    if (a)
        return (struct weight_mapping){.parts = {builder_part(builder, b, whole.value_heads, heads),
                                                 builder_part(builder, a, whole.value_heads, heads)},
                                       .part_count = 2,
                                       .inputs = model->hidden,
                                       .whole_outputs = 2 * whole.value_heads};
    const uint32_t group = whole.value_heads / whole.key_heads;
    const struct output_runs runs[] = {{0, group, 2 * group, heads}, {group, group, 2 * group, heads}};
    return builder_pick(builder, b, 2 * whole.value_heads, model->hidden, runs, COUNT_OF(runs));
}

/* It is stored channel by channel, and read tap by tap. */
static const float *load_convolution(struct builder *builder, const struct delta_net_spec *spec,
                                     const struct delta_split *split)
{
    if (loader_has_failed(&builder->loader)) return NULL;
    struct weight_mapping mapping =
        pick_channels(builder, builder->spec->names.delta_net.convolution, spec->shape, split, 0);
    struct weight_part *part = &mapping.parts[0];
    const uint32_t channels = part->taken.count;
    part->outputs *= spec->taps;
    part->taken.count *= spec->taps;
    uint32_t *picked = ARENA_ARRAY(&builder->loader.device->arena, uint32_t, part->taken.count);
    for (uint32_t i = 0; i < part->taken.count; i++)
        picked[i] = mapping.picked[i % channels] * spec->taps + i / channels;
    mapping.picked = picked;
    mapping.taps = spec->taps;
    return loader_load_vector(&builder->loader, &mapping, ".weight");
}

static const float *load_by_head(struct builder *builder, const char *name, uint32_t heads, struct share own)
{
    const struct weight_mapping mapping = {.parts = {builder_part(builder, name, heads, own)},
                                           .part_count = 1};
    return loader_load_vector(&builder->loader, &mapping, "");
}

/* Unlike the model's other norms, it adds nothing to its weight. */
static struct norm load_head_norm(struct builder *builder, uint32_t size)
{
    const struct weight_mapping weight = builder_whole(builder, builder->spec->names.delta_net.norm, size, 0);
    return (struct norm){NORM_RMS, builder->spec->norm.epsilon, size,
                         .weight = loader_load_vector(&builder->loader, &weight, ".weight")};
}

static void load_weights(struct builder *builder, const struct delta_net_spec *spec,
                         const struct delta_split *split, struct delta_net *net)
{
    const struct tensor_names *names = &builder->spec->names;
    const struct delta_shape whole = spec->shape;
    net->qkvz = load_fused(builder, qkvz_mapping(builder, whole, split), false);
    net->ba = load_exact_linear(builder, ba_mapping(builder, whole, split->value_heads), false);
    net->convolution = load_convolution(builder, spec, split);
    net->log_rates = load_by_head(builder, names->delta_net.log_rates, whole.value_heads, split->value_heads);
    net->rate_biases =
        load_by_head(builder, names->delta_net.rate_biases, whole.value_heads, split->value_heads);
    net->norm = load_head_norm(builder, whole.value_size);
    net->output = load_linear(
        builder, builder_split(builder, names->delta_net.output, &builder->hidden, split->values.total),
        false);
}

const struct delta_net *delta_net_load(struct builder *builder, uint32_t layer)
{
    const struct delta_net_spec *spec = &builder->spec->layers[layer].delta_net;
    const struct delta_split split = split_delta(spec->shape, builder->rank);
    struct delta_net *net = ARENA_NEW(&builder->loader.device->arena, struct delta_net);
    *net = (struct delta_net){layer, .kept = {.delta = split.shape, .taps = spec->taps}};
    load_weights(builder, spec, &split, net);

    const uint32_t values = split.values.own.count;
    builder_begin_block(builder);
    net->projected = declare_own(builder, delta_channels(split.shape) + values, sizeof(float), 1);
    net->rates = declare_own(builder, 2 * split.shape.value_heads, sizeof(float), 1);
    net->recalled = declare_own(builder, values, sizeof(float), 1);
    net->gated = declare_columns(builder, split.values, operand_bytes(builder->loader.device), 1);
    return net;
}

/* ---- Running */

/* From `projected`, `rates` and the states to `recalled`. */
static void recur(const struct flow *flow, const struct delta_net *net)
{
    const struct device *device = flow->device;
    const struct state_layer memory = state_cache_layer(flow->cache->states, net->layer);
    const struct convolve_args convolution = {.out = memory.steps,
                                              .in = flow_memory(flow, &net->projected),
                                              .passed = flow_memory(flow, &net->rates),
                                              .in_stride = net->projected.split.total,
                                              .passed_stride = net->rates.split.total,
                                              .weights = net->convolution,
                                              .channels = delta_channels(net->kept.delta),
                                              .carried = net->rates.split.total,
                                              .taps = net->kept.taps,
                                              .windows = memory.windows,
                                              .journals = memory.journals,
                                              .batch = memory.batch};
    const struct delta_rule_args rule = {.out = flow_memory(flow, &net->recalled),
                                         .steps = memory.steps,
                                         .log_rates = net->log_rates,
                                         .rate_biases = net->rate_biases,
                                         .shape = net->kept.delta,
                                         .matrices = memory.matrices,
                                         .batch = memory.batch};
    device->ops->convolve(device->backend, &convolution);
    device->ops->delta_rule(device->backend, &rule);
}

/* From the rows of `recalled` that are still computed to `gated`. */
static void norm_and_gate(const struct flow *flow, const struct delta_net *net)
{
    float *recalled = flow_first_row(flow, &net->recalled);
    const float *projected = flow_first_row(flow, &net->projected);
    const struct pointwise_args args = {.out = flow_own_memory(flow, &net->gated),
                                        .a = projected + delta_channels(net->kept.delta),
                                        .b = recalled,
                                        .out_stride = net->gated.split.total,
                                        .a_stride = net->projected.split.total,
                                        .b_stride = net->recalled.split.total,
                                        .rows = flow->rows.count,
                                        .width = net->recalled.split.total,
                                        .kind = POINTWISE_SWIGLU};
    flow_norm_in_place(flow, &net->norm, recalled, net->norm.width,
                       flow->rows.count * net->kept.delta.value_heads);
    flow->device->ops->pointwise(flow->device->backend, &args);
    flow_gather(flow, &net->gated);
}

void delta_net_run(struct flow *flow, const struct delta_net *net, struct share wanted)
{
    fused_project(flow, &net->qkvz, NULL, EPILOGUE_STORE, &net->projected);
    flow_project(flow, &net->ba, flow->input, EPILOGUE_STORE, &net->rates);
    recur(flow, net);
    flow->rows = wanted;
    if (wanted.count == 0) return;
    norm_and_gate(flow, net);
    flow_project(flow, &net->output, flow_memory(flow, &net->gated), EPILOGUE_STORE, &flow->stream->output);
}
