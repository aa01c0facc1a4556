#include "worker/model/layers/builder.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "worker/group/gather.h"

enum { ACTIVATION_ALIGNMENT = 256 };

/* ---- Names */

void builder_enter_layer(struct builder *builder, uint32_t layer)
{
    const struct tensor_names *names = &builder->spec->names;
    builder->scope = arena_format(&builder->names, "%s%s.%u.", names->prefix, names->layers, layer);
}

struct weight_part builder_part(struct builder *builder, const char *module, uint32_t outputs,
                                struct share taken)
{
    return (struct weight_part){arena_format(&builder->names, "%s%s", builder->scope, module), outputs,
                                taken};
}

struct weight_mapping builder_whole(struct builder *builder, const char *module, uint32_t outputs,
                                    uint32_t inputs)
{
    return whole_module(builder_part(builder, module, outputs, (struct share){0}).module, outputs, inputs);
}

struct weight_mapping builder_split(struct builder *builder, const char *module, const struct split *outputs,
                                    uint32_t inputs)
{
    struct weight_mapping mapping = builder_whole(builder, module, outputs->total, inputs);
    mapping.parts[0].taken = outputs->own;
    return mapping;
}

struct weight_mapping builder_pick(struct builder *builder, const char *module, uint32_t outputs,
                                   uint32_t inputs, const struct output_runs *runs, size_t run_count)
{
    struct weight_mapping mapping = builder_whole(builder, module, outputs, inputs);
    /* Sizes that no tensor has may be huge, in every layer. */
    if (loader_has_failed(&builder->loader)) return mapping;
    uint32_t count = 0;
    for (size_t i = 0; i < run_count; i++) count += runs[i].taken.count;
    uint32_t *picked = ARENA_ARRAY(&builder->loader.device->arena, uint32_t, count), *next = picked;
    for (const struct output_runs *run = runs; run < runs + run_count; run++)
        for (uint32_t i = run->taken.first; i < run->taken.first + run->taken.count; i++)
            *next++ = run->first + i / run->length * run->stride + i % run->length;
    mapping.parts[0].taken.count = count;
    mapping.picked = picked;
    return mapping;
}

/* ---- Weights */

void builder_demand(struct builder *builder, struct backend_demand demand)
{
    builder->needs.demand = greater_demand(&builder->needs.demand, &demand);
}

static const struct lora_matrix *list_for_adapters(struct builder *builder, struct weight_mapping mapping)
{
    /* An adapter on a tied head has the head's name, and leaves the embedding alone. */
    if (mapping.is_table) mapping.parts[0].module = builder->spec->names.head;
    return lora_targets_add(&builder->adapters->targets, &mapping, &builder->loader.device->arena);
}

static struct linear load_at(struct builder *builder, const struct weight_mapping *mapping, bool biased,
                             bool exact, bool low_bit)
{
    struct linear linear = {.lora = list_for_adapters(builder, *mapping)};
    loader_load_matrix(&builder->loader, mapping, exact ? &linear.weights[PRECISION_EXACT] : NULL,
                       low_bit ? &linear.weights[PRECISION_LOW_BIT] : NULL);
    if (biased) linear.bias = loader_load_vector(&builder->loader, mapping, ".bias");
    const uint32_t outputs = mapping_outputs(mapping);
    if (mapping->experts)
        builder_demand(builder, (struct backend_demand){.experts = mapping->experts,
                                                        .expert_inputs = mapping->inputs,
                                                        .expert_outputs = outputs});
    else
        builder_demand(builder,
                       (struct backend_demand){.matmul_inputs = mapping->inputs, .matmul_outputs = outputs});
    return linear;
}

struct linear load_linear(struct builder *builder, struct weight_mapping mapping, bool biased)
{
    if (mapping.format == MATRIX_PLAIN) mapping.format = builder->options.format;
    return load_at(builder, &mapping, biased, builder->options.exact, builder->options.low_bit);
}

struct linear load_exact_linear(struct builder *builder, struct weight_mapping mapping, bool biased)
{
    struct linear linear = load_at(builder, &mapping, biased, true, false);
    linear.weights[PRECISION_LOW_BIT] = linear.weights[PRECISION_EXACT];
    return linear;
}

struct split table_columns(const struct builder *builder, uint32_t width)
{
    if (vocabulary_format(builder) == MATRIX_PLAIN) return split_columns(width, builder->rank);
    return split_groups(width, CODE_BLOCK_INPUTS, builder->rank);
}

struct matrix *load_table(struct builder *builder, const char *module, uint32_t entries,
                          const struct split *columns, enum matrix_format format)
{
    struct weight_mapping mapping = builder_whole(builder, module, entries, columns->total);
    mapping.columns = columns->own;
    mapping.is_table = true;
    mapping.format = format;
    struct matrix *table = NULL;
    loader_load_matrix(&builder->loader, &mapping, &table, NULL);
    return table;
}

const float *load_tensor(struct builder *builder, const char *name, uint32_t size)
{
    const struct weight_mapping mapping = builder_whole(builder, name, size, 0);
    return loader_load_vector(&builder->loader, &mapping, "");
}

struct norm load_scaled_norm(struct builder *builder, const char *module, const char *suffix, uint32_t width,
                             float factor)
{
    if (!module) return (struct norm){.kind = NORM_NONE, .width = width};
    const struct norm_spec *spec = &builder->spec->norm;
    const struct weight_mapping stored = builder_whole(builder, module, width, 0);
    struct weight_mapping weight = stored;
    if (spec->plus_one || factor != 1) weight.factor = factor;
    if (spec->plus_one) weight.addend = factor;
    struct norm norm = {spec->kind, spec->epsilon, width,
                        .weight = loader_load_vector(&builder->loader, &weight, suffix)};
    if (spec->kind == NORM_LAYER) norm.bias = loader_load_vector(&builder->loader, &stored, ".bias");
    return norm;
}

struct norm load_norm(struct builder *builder, const char *module, uint32_t width)
{
    return load_scaled_norm(builder, module, ".weight", width, 1);
}

/* ---- Activations */

void builder_begin_block(struct builder *builder)
{
    builder->declared_bytes = builder->lasting_bytes;
}

void builder_keep_declared(struct builder *builder)
{
    builder->lasting_bytes = builder->declared_bytes;
}

struct columns declare_columns(struct builder *builder, struct split split, size_t element_bytes,
                               uint32_t repeats)
{
    const struct columns columns = {split, element_bytes, repeats, builder->declared_bytes};
    struct pass_needs *needs = &builder->needs;
    builder->declared_bytes += ROUND_UP(element_bytes * split.total * repeats, ACTIVATION_ALIGNMENT);
    needs->workspace_bytes = MAX(needs->workspace_bytes, builder->declared_bytes);
    needs->gathered_bytes = MAX(needs->gathered_bytes,
                                gather_scratch_bytes(builder->loader.device, &split, repeats, element_bytes));
    return columns;
}

struct columns declare_own(struct builder *builder, uint32_t width, size_t element_bytes, uint32_t repeats)
{
    return declare_columns(builder, split_columns(width, (struct rank){0, 1}), element_bytes, repeats);
}

void declare_epilogue(struct builder *builder, const struct linear *linear, const struct columns *out)
{
    struct adapters *adapters = builder->adapters;
    adapters->most_sums = MAX(adapters->most_sums, (size_t)lora_outputs(linear->lora) * out->repeats);
}

bool builder_finish(struct builder *builder, struct error *err)
{
    arena_free(&builder->names);
    return loader_finish(&builder->loader, err);
}
