/* What the blocks of a model are loaded with. Each block takes its weights and declares its activations, and
 * so the builder learns what a pass will need. It keeps the first failure, so loading reads as a list. */
#pragma once

#include "worker/lora/adapters.h"
#include "worker/model/loader.h"

enum precision { PRECISION_EXACT, PRECISION_LOW_BIT, PRECISIONS };

struct linear {
    struct matrix *weights[PRECISIONS]; /* NULL for one that was not loaded. */
    const float *bias;                  /* May be NULL. */
    const struct lora_matrix *lora;     /* NULL unless a builder has loaded it. */
};

/* Of kind NORM_NONE where the model has none. */
struct norm {
    enum norm_kind kind;
    float epsilon;
    uint32_t width;
    const float *weight, *bias;
};

/* Activations in a decoder's workspace, of which each rank computes some columns. */
struct columns {
    struct split split;
    size_t element_bytes;
    uint32_t repeats;    /* Its rows for each row of a batch. */
    size_t offset_bytes; /* Times the decoder's rows, where it begins. */
};

struct model_options {
    uint32_t context_tokens;   /* See spec_set_context. */
    bool exact, low_bit;       /* The precisions to load; at least one. */
    enum matrix_format format; /* Of the layers' exact matrices: plain, INT8 or INT4. */
    bool replicated;           /* Every rank holds all of it. */
};

/* What a pass takes for each row of its batch. */
struct pass_needs {
    size_t workspace_bytes, gathered_bytes;
    struct backend_demand demand; /* Without rows, and with the picks of one. */
};

struct builder {
    struct loader loader;
    const struct model_spec *spec;
    struct model_options options;
    struct rank rank;
    struct split hidden;
    const char *scope; /* What the names of the modules at hand begin with. */
    struct pass_needs needs;
    struct adapters *adapters;
    uint32_t expert_layers; /* So far. */

    /* The rest is private. */
    struct arena names;
    size_t declared_bytes, lasting_bytes;
};

static inline size_t operand_bytes(const struct device *device)
{
    return number_bytes(device->backend->operand_type);
}

/* ---- Weights */

void builder_enter_layer(struct builder *builder, uint32_t layer);

/* Some outputs of a module in the scope. */
struct weight_part builder_part(struct builder *builder, const char *module, uint32_t outputs,
                                struct share taken);
struct weight_mapping builder_whole(struct builder *builder, const char *module, uint32_t outputs,
                                    uint32_t inputs);
/* This rank's outputs of one module. */
struct weight_mapping builder_split(struct builder *builder, const char *module, const struct split *outputs,
                                    uint32_t inputs);

/* Outputs of a module that come in equal runs, one for each head, with those of others between them. */
struct output_runs {
    uint32_t first, length, stride;
    struct share taken; /* Counted as if the runs had no gaps. */
};

/* The taken outputs of each of `runs` in turn, from one module. */
struct weight_mapping builder_pick(struct builder *builder, const char *module, uint32_t outputs,
                                   uint32_t inputs, const struct output_runs *runs, size_t run_count);

/* Of the head and the embeddings, which lose too much in 4 bits. */
static inline enum matrix_format vocabulary_format(const struct builder *builder)
{
    return builder->options.format == MATRIX_PLAIN ? MATRIX_PLAIN : MATRIX_INT8;
}

/* At the precisions of the options, and in their format if the mapping's is plain. */
struct linear load_linear(struct builder *builder, struct weight_mapping mapping, bool biased);
/* For a matrix too small to be worth low bits. It serves every precision. */
struct linear load_exact_linear(struct builder *builder, struct weight_mapping mapping, bool biased);
/* The columns of a table of vocabulary_format. Weights that share a scale stay on one rank. */
struct split table_columns(const struct builder *builder, uint32_t width);
/* A table is split by its columns, so that every rank has a part of every entry. */
struct matrix *load_table(struct builder *builder, const char *module, uint32_t entries,
                          const struct split *columns, enum matrix_format format);
/* A vector, by its whole name within the scope. */
const float *load_tensor(struct builder *builder, const char *name, uint32_t size);

/* A norm of the model's kind, or with a NULL module none. */
struct norm load_norm(struct builder *builder, const char *module, uint32_t width);
/* The same, from the tensor `module` and `suffix`, with its weight multiplied. */
struct norm load_scaled_norm(struct builder *builder, const char *module, const char *suffix, uint32_t width,
                             float factor);

/* ---- Activations */

/* Those declared next take the place of the last block's. */
void builder_begin_block(struct builder *builder);
/* Those declared so far last for the whole pass. */
void builder_keep_declared(struct builder *builder);

struct columns declare_columns(struct builder *builder, struct split split, size_t element_bytes,
                               uint32_t repeats);
/* Columns that no other rank has a part in. */
struct columns declare_own(struct builder *builder, uint32_t width, size_t element_bytes, uint32_t repeats);

/* For a matrix whose sums go through an epilogue to `out`: with adapters they must be kept until then. */
void declare_epilogue(struct builder *builder, const struct linear *linear, const struct columns *out);

void builder_demand(struct builder *builder, struct backend_demand demand);

/* Frees what it holds, and reports the first failure. */
bool builder_finish(struct builder *builder, struct error *err);
