#include "worker/model/model.h"

static struct norm load_optional_norm(struct builder *builder, bool present, const char *module)
{
    return load_norm(builder, present ? module : NULL, builder->spec->hidden);
}

static void load_layer(struct builder *builder, struct model *model, uint32_t index)
{
    const struct tensor_names *names = &model->spec.names;
    const struct layer_spec *spec = &model->spec.layers[index];
    struct layer *layer = &model->layers[index];
    builder_enter_layer(builder, index);

    layer->before_mixer = load_optional_norm(builder, spec->norms.before_mixer, names->before_mixer);
    if (layer_is_recurrent(spec))
        layer->delta_net = delta_net_load(builder, index);
    else
        attention_load(builder, index, model->ropes, &layer->attention);
    layer->after_mixer = load_optional_norm(builder, spec->norms.after_mixer, names->after_mixer);
    model->cache_layers[index] = layer->delta_net ? layer->delta_net->kept : layer->attention.kept;

    layer->before_feed_forward =
        load_optional_norm(builder, spec->norms.before_feed_forward, names->before_feed_forward);
    feed_forward_load(builder, &spec->feed_forward, &layer->feed_forward);
    layer->after_feed_forward =
        load_optional_norm(builder, spec->norms.after_feed_forward, names->after_feed_forward);

    if (model->layer_inputs) input_gate_load(builder, model->layer_inputs, index, &layer->input_gate);
    if (spec->scalar) layer->scalar = load_tensor(builder, names->layer_scalar, 1);
}

static void load_embedding_and_head(struct builder *builder, struct model *model)
{
    const struct model_spec *spec = &model->spec;
    struct weight_mapping head =
        builder_split(builder, spec->names.embedding, &model->vocabulary, spec->hidden);
    if (!spec->tied_head) head.parts[0].module = spec->names.head;
    head.is_table = spec->tied_head;
    head.format = vocabulary_format(builder);
    const bool one_matrix = spec->tied_head && builder->rank.count == 1;
    builder->options.exact |= one_matrix;
    model->head = load_linear(builder, head, false);
    model->embedding = one_matrix ? model->head.weights[PRECISION_EXACT]
                                  : load_table(builder, spec->names.embedding, spec->vocabulary,
                                               &model->stream.residual.split, head.format);
}

/* It may have fewer outputs than there are ranks, so each holds all. */
static void load_classifier(struct builder *builder, struct model *model)
{
    const struct model_spec *spec = &model->spec;
    model->vocabulary = split_columns(spec->classifier.labels, (struct rank){0, 1});
    model->head = load_exact_linear(
        builder, whole_module(spec->names.head, spec->classifier.labels, spec->hidden), false);
}

/* In the order of use, which is then their order in memory. */
static void load_weights(struct builder *builder, struct model *model)
{
    const struct model_spec *spec = &model->spec;
    const struct tensor_names *names = &spec->names;
    builder->scope = names->prefix;
    if (spec->layer_inputs.width) model->layer_inputs = layer_inputs_load(builder);
    for (uint32_t layer = 0; layer < spec->layer_count; layer++) load_layer(builder, model, layer);
    builder->scope = names->prefix;
    model->final_norm = load_norm(builder, names->final_norm, spec->hidden);
    if (spec->classifier.labels) load_classifier(builder, model);
    if (names->head && !spec->classifier.labels)
        load_embedding_and_head(builder, model);
    else if (names->embedding)
        model->embedding = load_table(builder, names->embedding, spec->vocabulary,
                                      &model->stream.residual.split, vocabulary_format(builder));
    if (names->positions)
        model->positions = load_table(builder, names->positions, spec->positions,
                                      &model->stream.residual.split, MATRIX_PLAIN);
}

static void declare_stream(struct builder *builder, struct stream_columns *stream)
{
    stream->residual =
        declare_columns(builder, table_columns(builder, builder->hidden.total), sizeof(float), 1);
    stream->output = declare_columns(builder, builder->hidden, sizeof(float), 1);
    stream->normed = declare_own(builder, builder->hidden.total, operand_bytes(builder->loader.device), 1);
    builder_keep_declared(builder);
}

/* Heads that the kernels lack are refused before the long wait for the weights. */
static bool check_heads(struct device *device, const struct model_spec *spec, struct rank rank,
                        struct error *err)
{
    for (const struct layer_spec *layer = spec->layers; layer < spec->layers + spec->layer_count; layer++) {
        const size_t kept = layer_is_recurrent(layer)
                                ? device->ops->delta_state_floats(
                                      device->backend, split_delta(layer->delta_net.shape, rank).shape, err)
                                : device->ops->kv_block_bytes(
                                      device->backend, split_heads(layer->attention.heads, rank).heads, err);
        if (!kept) return false;
    }
    return true;
}

const struct model *model_load(struct device *device, const struct model_spec *spec,
                               struct tensor_source *source, struct model_options options, struct error *err)
{
    const struct rank rank =
        options.replicated ? (struct rank){0, 1} : (struct rank){device->rank, device->ranks};
    if (!split_check_ranks(spec, rank.count, err) || !check_heads(device, spec, rank, err)) return NULL;
    struct model *model = ARENA_NEW(&device->arena, struct model);
    model->spec = *spec;
    model->sparsity = spec_sparsity(spec);
    model->context_tokens = options.context_tokens;
    model->layers = ARENA_ARRAY(&device->arena, struct layer, spec->layer_count);
    model->cache_layers = ARENA_ARRAY(&device->arena, struct cache_layer, spec->layer_count);
    model->adapters = ARENA_NEW(&device->arena, struct adapters);
    model->vocabulary = split_columns(spec->vocabulary, rank);
    for (size_t i = 0; i < MAX_ROPES; i++)
        if (spec->ropes[i].kind != ROPE_NONE)
            model->ropes[i] = rope_cache_create(device, &spec->ropes[i], options.context_tokens);

    struct builder builder = {.loader = {.device = device, .source = source},
                              .spec = &model->spec,
                              .options = options,
                              .rank = rank,
                              .adapters = model->adapters,
                              .hidden = split_columns(spec->hidden, rank)};
    declare_stream(&builder, &model->stream);
    load_weights(&builder, model);
    model->needs = builder.needs;
    return builder_finish(&builder, err) ? model : NULL;
}
