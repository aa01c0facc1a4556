#include "worker/model/layers/attention.h"

#include "worker/group/gather.h"

static struct share shifted(struct share share, uint32_t offset)
{
    return (struct share){share.first + offset, share.count};
}

/* ---- Loading */

/* The first or the second half of each of this rank's heads, in the query's module of a gated layer. */
static struct weight_mapping half_of_heads(struct builder *builder, const struct attention *attention,
                                           uint32_t half)
{
    const struct split *queries = &attention->split.queries;
    const uint32_t size = attention->spec->heads.size;
    const struct output_runs runs = {half * size, size, 2 * size, queries->own};
    struct weight_mapping mapping = builder_pick(builder, builder->spec->names.attention.query,
                                                 2 * queries->total, builder->spec->hidden, &runs, 1);
    mapping.whole_outputs = queries->total;
    return mapping;
}

static struct weight_mapping qkv_mapping(struct builder *builder, const struct attention *attention)
{
    const struct model_spec *model = builder->spec;
    const struct head_split *split = &attention->split;
    const uint32_t queries = split->queries.total, keys = split->key_sources.total;
    const char *key = model->names.attention.key, *value = model->names.attention.value;
    const uint32_t inputs = model->joined_attention_input ? 2 * model->hidden : model->hidden;
    struct weight_mapping mapping =
        attention->spec->gated
            ? half_of_heads(builder, attention, 0)
            : builder_split(builder, model->names.attention.query, &split->queries, inputs);
    mapping.transposed = model->names.attention.transposed;
    if (attention->spec->kv_layers_back) return mapping;
    mapping.part_count = 3;
    mapping.whole_outputs = queries + 2 * keys;
    if (key) {
        mapping.parts[1] = builder_part(builder, key, keys, split->keys);
        mapping.parts[2] =
            builder_part(builder, attention->spec->values_are_keys ? key : value, keys, split->keys);
        return mapping;
    }
    mapping.parts[0].outputs = mapping.whole_outputs;
    mapping.parts[1] = mapping.parts[2] = mapping.parts[0];
    mapping.parts[1].taken = shifted(split->keys, queries);
    mapping.parts[2].taken = shifted(split->keys, queries + keys);
    return mapping;
}

static void load_weights(struct builder *builder, struct attention *attention)
{
    const struct attention_spec *spec = attention->spec;
    const struct tensor_names *names = &builder->spec->names;
    const struct head_split *split = &attention->split;
    if (spec->gated)
        attention->gate = load_linear(builder, half_of_heads(builder, attention, 1), spec->qkv_bias);
    attention->qkv = load_fused(builder, qkv_mapping(builder, attention), spec->qkv_bias);
    if (spec->qk_norm) {
        const bool spans = spec->qk_norm == QK_NORM_ALL_HEADS;
        attention->query_norm =
            load_norm(builder, names->attention.query_norm, spans ? split->queries.total : spec->heads.size);
        attention->key_norm = load_norm(builder, spec->kv_layers_back ? NULL : names->attention.key_norm,
                                        spans ? split->key_sources.total : spec->heads.size);
    }
    const float *sinks =
        spec->sinks ? load_tensor(builder, names->attention.sinks, spec->heads.queries) : NULL;
    if (sinks) attention->sinks = sinks + split->queries.own.first / spec->heads.size;
    struct weight_mapping output =
        builder_split(builder, names->attention.output, &builder->hidden, split->queries.total);
    output.transposed = names->attention.transposed;
    attention->output = load_linear(builder, output, spec->output_bias);
}

static void declare_activations(struct builder *builder, struct attention *attention)
{
    const struct head_split *split = &attention->split;
    const struct head_shape heads = attention->kept.heads;
    const size_t operand = operand_bytes(builder->loader.device);
    builder_begin_block(builder);
    attention->projected =
        declare_own(builder, (heads.queries + 2 * heads.keys) * heads.size, sizeof(float), 1);
    attention->queries = declare_own(builder, split->queries.own.count, operand, 1);
    if (attention->spec->gated)
        attention->gates = declare_own(builder, split->queries.own.count, sizeof(float), 1);
    attention->attended = declare_columns(builder, split->queries, operand, 1);
    if (attention->spec->qk_norm == QK_NORM_ALL_HEADS && builder->rank.count > 1) {
        attention->all_queries = declare_columns(builder, split->queries, sizeof(float), 1);
        attention->all_keys = declare_columns(builder, split->key_sources, sizeof(float), 1);
    }
    builder_demand(builder, (struct backend_demand){.query_heads = heads.queries, .head_size = heads.size});
}

void attention_load(struct builder *builder, uint32_t layer, struct rope_cache *const *ropes,
                    struct attention *attention)
{
    const struct model_spec *model = builder->spec;
    const struct attention_spec *spec = &model->layers[layer].attention;
    const struct rope_cache *rope = spec->skips_rope ? NULL : ropes[spec->rope];
    *attention = (struct attention){.spec = spec,
                                    .split = split_heads(spec->heads, builder->rank),
                                    .kv_layer = layer - spec->kv_layers_back,
                                    .first_key = model->first_key,
                                    .scale = spec_attention_scale(model, layer),
                                    .epsilon = model->norm.epsilon,
                                    .rope_cache = rope ? rope_cache_table(rope) : NULL,
                                    .rotary_size = rope ? model->ropes[spec->rope].size : 0};
    attention->kept =
        (struct cache_layer){.heads = attention->split.heads, .window = spec_window(model, layer)};
    if (spec->kv_layers_back) attention->kept.heads.keys = 0;
    load_weights(builder, attention);
    declare_activations(builder, attention);
}

/* ---- Running */

static struct batch batch_for(const struct flow *flow, const struct attention *attention)
{
    struct batch batch = *flow->batch;
    batch.tables = kv_cache_tables(flow->cache, attention->kv_layer, batch.tables);
    return batch;
}

/* Norms the queries or the keys of all heads as one. This rank has the columns `held` of them, from column
 * `first` of `projected` on. */
static void norm_all_heads(const struct flow *flow, const struct attention *attention,
                           const struct norm *norm, uint32_t first, struct share held,
                           const struct columns *all)
{
    const struct device *device = flow->device;
    const uint32_t stride = attention->projected.split.total, rows = flow->rows.count;
    float *own = (float *)flow_memory(flow, &attention->projected) + first;
    if (held.count == norm->width) {
        flow_norm_in_place(flow, norm, own, stride, rows);
        return;
    }
    float *whole = flow_memory(flow, all);
    const struct copy_args out = {.to = whole + held.first,
                                  .from = own,
                                  .to_stride_bytes = norm->width * sizeof(float),
                                  .from_stride_bytes = stride * sizeof(float),
                                  .row_bytes = held.count * sizeof(float),
                                  .rows = rows};
    const struct copy_args back = copy_reversed(out);
    device->ops->copy(device->backend, &out, 1);
    flow_gather(flow, all);
    flow_norm_in_place(flow, norm, whole, norm->width, rows);
    device->ops->copy(device->backend, &back, 1);
}

/* From `projected` to `queries` and the cache. */
static void store_keys_and_values(const struct flow *flow, const struct attention *attention)
{
    const struct attention_spec *spec = attention->spec;
    const struct head_split *split = &attention->split;
    const bool spans = spec->qk_norm == QK_NORM_ALL_HEADS;
    if (spans)
        norm_all_heads(flow, attention, &attention->query_norm, 0, split->queries.own,
                       &attention->all_queries);
    if (spans && !spec->kv_layers_back)
        norm_all_heads(flow, attention, &attention->key_norm, split->queries.own.count, split->keys,
                       &attention->all_keys);
    const struct store_kv_args args = {
        .queries = flow_memory(flow, &attention->queries),
        .qkv = flow_memory(flow, &attention->projected),
        .cache = kv_cache_layer(flow->cache, attention->kv_layer),
        .heads = attention->kept.heads,
        .query_norm = spans ? NULL : attention->query_norm.weight,
        .key_norm = spans ? NULL : attention->key_norm.weight,
        .norms_values = spec->norms_values,
        .epsilon = attention->epsilon,
        .rope_cache = attention->rope_cache,
        .rotary_size = attention->rotary_size,
        .batch = batch_for(flow, attention),
    };
    flow->device->ops->store_kv(flow->device->backend, &args);
}

static void gate_attended(const struct flow *flow, const struct attention *attention)
{
    const struct split *queries = &attention->split.queries;
    flow_project(flow, &attention->gate, flow->input, EPILOGUE_STORE, &attention->gates);
    const struct pointwise_args args = {.out = flow_own_memory(flow, &attention->attended),
                                        .a = flow_memory(flow, &attention->gates),
                                        .out_stride = queries->total,
                                        .a_stride = queries->own.count,
                                        .rows = flow->rows.count,
                                        .width = queries->own.count,
                                        .kind = POINTWISE_GATE};
    flow->device->ops->pointwise(flow->device->backend, &args);
}

/* From `queries` and the cache to `attended`. */
static void attend(const struct flow *flow, const struct attention *attention)
{
    const struct attention_args args = {
        .out = flow_own_memory(flow, &attention->attended),
        .out_stride = attention->split.queries.total,
        .queries = flow_memory(flow, &attention->queries),
        .cache = kv_cache_layer(flow->cache, attention->kv_layer),
        .heads = attention->split.heads,
        .scale = attention->scale,
        .sinks = attention->sinks,
        .window = attention->kept.window,
        .first_key = attention->first_key,
        .batch = batch_for(flow, attention),
    };
    flow->device->ops->attention(flow->device->backend, &args);
    if (attention->spec->gated) gate_attended(flow, attention);
    flow_gather(flow, &attention->attended);
}

void attention_run(struct flow *flow, const struct attention *attention, struct share wanted)
{
    fused_project(flow, &attention->qkv, NULL, EPILOGUE_STORE, &attention->projected);
    store_keys_and_values(flow, attention);
    if (wanted.count) attend(flow, attention);
    flow->rows = wanted;
    if (wanted.count)
        flow_project(flow, &attention->output, flow_first_row(flow, &attention->attended), EPILOGUE_STORE,
                     &flow->stream->output);
}
