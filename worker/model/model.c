#include "worker/model/model.h"

#include "common/memory.h"
#include "worker/model/loader.h"
#include "worker/model/rope_cache.h"

struct loading {
    struct loader loader;
    struct model *model;
    struct model_options options;
    struct arena names;
    const char *scope; /* What the names of the modules at hand begin with. */
};

static const char *keep_name(struct loading *loading, char *name)
{
    const char *kept = arena_copy(&loading->names, span_of(name)).data;
    free(name);
    return kept;
}

static struct slice slice_of(struct loading *loading, const char *module, uint32_t outputs,
                             struct share taken)
{
    return (struct slice){keep_name(loading, string_format("%s%s", loading->scope, module)), outputs, taken};
}

static struct slice own_slice(struct loading *loading, const char *module, const struct split *split)
{
    return slice_of(loading, module, split->total, split->own);
}

static struct recipe whole_module(struct loading *loading, const char *module, uint32_t outputs)
{
    return (struct recipe){.slices = {slice_of(loading, module, outputs, (struct share){0, outputs})},
                           .slice_count = 1};
}

static struct norm_weights load_norm(struct loading *loading, const char *module, uint32_t width)
{
    if (!module) return (struct norm_weights){0};
    const struct recipe recipe = whole_module(loading, module, width);
    struct norm_weights norm = {.weight = loader_load_vector(&loading->loader, &recipe, "weight")};
    if (loading->model->spec.norm == NORM_LAYER)
        norm.bias = loader_load_vector(&loading->loader, &recipe, "bias");
    return norm;
}

static struct linear load_linear(struct loading *loading, struct recipe recipe, struct model_options options,
                                 bool biased)
{
    struct linear linear = {0};
    loader_load_matrix(&loading->loader, &recipe, options.exact ? &linear.weights[PRECISION_EXACT] : NULL,
                       options.low_bit ? &linear.weights[PRECISION_LOW_BIT] : NULL);
    if (biased) linear.bias = loader_load_vector(&loading->loader, &recipe, "bias");
    return linear;
}

static struct recipe layer_recipe(const struct loading *loading, struct slice first, uint32_t inputs)
{
    return (struct recipe){.slices = {first},
                           .slice_count = 1,
                           .inputs = inputs,
                           .transposed = loading->model->spec.names->transposed};
}

static struct recipe qkv_recipe(struct loading *loading)
{
    const struct model_spec *spec = &loading->model->spec;
    const struct model_split *split = &loading->model->split;
    const uint32_t queries = split->queries.total, keys = spec->heads.keys * spec->heads.size;
    const uint32_t inputs = spec->joined_attention_input ? 2 * spec->hidden : spec->hidden;
    struct recipe recipe =
        layer_recipe(loading, own_slice(loading, spec->names->query, &split->queries), inputs);
    recipe.slice_count = 3;
    if (spec->names->key) {
        recipe.slices[1] = slice_of(loading, spec->names->key, keys, split->keys);
        recipe.slices[2] = slice_of(loading, spec->names->value, keys, split->keys);
        return recipe;
    }
    recipe.slices[0].outputs = queries + 2 * keys;
    recipe.slices[1] = recipe.slices[2] = recipe.slices[0];
    recipe.slices[1].taken = (struct share){queries + split->keys.first, split->keys.count};
    recipe.slices[2].taken = (struct share){queries + keys + split->keys.first, split->keys.count};
    return recipe;
}

static struct recipe up_recipe(struct loading *loading)
{
    const struct model_spec *spec = &loading->model->spec;
    const struct split *split = &loading->model->split.intermediate;
    struct recipe recipe = layer_recipe(loading, own_slice(loading, spec->names->up, split), spec->hidden);
    if (!spec->names->gate) return recipe;
    recipe.slices[1] = recipe.slices[0];
    recipe.slices[0] = own_slice(loading, spec->names->gate, split);
    recipe.slice_count = 2;
    recipe.interleaved = true;
    return recipe;
}

/* For a matrix that adds to the residual stream. */
static struct recipe residual_recipe(struct loading *loading, const char *module, uint32_t inputs)
{
    return layer_recipe(loading, own_slice(loading, module, &loading->model->split.hidden), inputs);
}

static void load_layer(struct loading *loading, struct layer_weights *layer)
{
    const struct model_spec *spec = &loading->model->spec;
    const struct tensor_names *names = spec->names;
    const struct model_options options = loading->options;
    const uint32_t attended = loading->model->split.queries.total;
    layer->attention_norm = load_norm(loading, names->attention_norm, spec->hidden);
    layer->qkv = load_linear(loading, qkv_recipe(loading), options, spec->qkv_bias);
    if (spec->head_norms) {
        layer->query_norm = load_norm(loading, names->query_norm, spec->heads.size).weight;
        layer->key_norm = load_norm(loading, names->key_norm, spec->heads.size).weight;
    }
    layer->output =
        load_linear(loading, residual_recipe(loading, names->output, attended), options, spec->output_bias);
    layer->mlp_norm = load_norm(loading, names->mlp_norm, spec->hidden);
    layer->up = load_linear(loading, up_recipe(loading), options, spec->mlp_bias);
    layer->down = load_linear(loading, residual_recipe(loading, names->down, spec->intermediate), options,
                              spec->mlp_bias);
}

/* A table is split by its columns, so that every rank has a part of every token. */
static struct matrix *load_table(struct loading *loading, const char *module, uint32_t rows)
{
    struct recipe recipe = whole_module(loading, module, rows);
    recipe.inputs = loading->model->spec.hidden;
    recipe.columns = loading->model->split.hidden.own;
    struct matrix *table = NULL;
    loader_load_matrix(&loading->loader, &recipe, &table, NULL);
    return table;
}

static void load_embedding_and_head(struct loading *loading)
{
    struct model *model = loading->model;
    const struct model_spec *spec = &model->spec;
    const struct split *vocabulary = &model->split.vocabulary;
    struct recipe head = {.slices = {{spec->names->head, spec->vocabulary, vocabulary->own}},
                          .slice_count = 1,
                          .inputs = spec->hidden};
    if (spec->tied_head) head.slices[0] = own_slice(loading, spec->names->embedding, vocabulary);

    const bool one_matrix = spec->tied_head && vocabulary->own.count == spec->vocabulary;
    struct model_options options = loading->options;
    options.exact |= one_matrix;
    model->head = load_linear(loading, head, options, false);
    model->embedding = one_matrix ? model->head.weights[PRECISION_EXACT]
                                  : load_table(loading, spec->names->embedding, spec->vocabulary);
}

/* In the order of use, which is then their order in memory. */
static void load_weights(struct loading *loading)
{
    struct model *model = loading->model;
    const struct model_spec *spec = &model->spec;
    const struct tensor_names *names = spec->names;

    for (uint32_t layer = 0; layer < spec->layers; layer++) {
        loading->scope = keep_name(loading, string_format("%s%s.%u.", names->prefix, names->layers, layer));
        load_layer(loading, &model->layers[layer]);
    }
    loading->scope = names->prefix;
    model->final_norm = load_norm(loading, names->final_norm, spec->hidden);
    if (names->head)
        load_embedding_and_head(loading);
    else if (names->embedding)
        model->embedding = load_table(loading, names->embedding, spec->vocabulary);
    if (names->positions) model->positions = load_table(loading, names->positions, spec->positions);
}

const struct model *model_load(struct device *device, const struct model_spec *spec,
                               struct tensor_source *source, struct model_options options, struct error *err)
{
    struct model *model = ARENA_NEW(&device->arena, struct model);
    model->spec = *spec;
    model->context_tokens = options.context_tokens;
    model->layers = ARENA_ARRAY(&device->arena, struct layer_weights, spec->layers);
    const uint32_t ranks = options.replicated ? 1 : device->ranks;
    if (!split_model(spec, device->rank % ranks, ranks, &model->split, err)) return NULL;
    model->layer_count = spec->layers;
    model->cache_layers = ARENA_ARRAY(&device->arena, struct cache_layer, spec->layers);
    for (uint32_t layer = 0; layer < spec->layers; layer++)
        model->cache_layers[layer] = (struct cache_layer){model->split.heads, spec_window(spec, layer)};
    /* Heads that the kernels lack are refused before the long wait for the weights. */
    if (!device->ops->kv_block_bytes(device->backend, model->split.heads, err)) return NULL;
    if (spec->rope.kind != ROPE_NONE)
        model->rope_cache = rope_cache_create(device, spec, options.context_tokens);

    struct loading loading = {
        .loader = {.device = device, .source = source}, .model = model, .options = options};
    load_weights(&loading);
    arena_free(&loading.names);
    return loader_finish(&loading.loader, err) ? model : NULL;
}
