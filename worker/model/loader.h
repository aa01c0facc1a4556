/* Assembles a rank's matrices and vectors from tensors, a few megabytes at a time. It keeps its first
 * failure and does nothing after it, so a model's loading reads as a list. */
#pragma once

#include "common/buffer.h"
#include "worker/device.h"
#include "worker/group/split.h"
#include "worker/model/tensors.h"

enum { MAX_PARTS = 3 };

/* Some outputs of a module. */
struct weight_part {
    const char *module; /* Without a suffix. In a stack, its last "*" stands for the expert's number. */
    uint32_t outputs;   /* All that the module has. */
    struct share taken;
};

/* A matrix or a vector whose outputs are those of its parts, or a stack of such. */
struct weight_mapping {
    struct weight_part parts[MAX_PARTS];
    uint32_t part_count;
    /* If not NULL, the outputs that the first part takes, in place of those from its `taken.first` on. It
     * must live as long as the device. */
    const uint32_t *picked;
    bool interleaved; /* The parts, which are equally long, take turns. Otherwise they follow one another. */
    bool stops_short; /* One more part follows those counted, which cannot share their matrix. */
    bool is_table;    /* `embed` will read it. */
    bool transposed;  /* The tensors are [inputs, outputs]. */
    uint32_t inputs;
    struct share columns;      /* The inputs to keep. All of them if its count is 0. */
    uint32_t whole_outputs;    /* See matrix_shape. 0 stands for those of the first part's module. */
    enum matrix_format format; /* What the exact matrix makes of numbers: plain, INT8 or INT4. */
    uint32_t experts;          /* 0 unless it is a stack. */
    float factor, addend;      /* Unless `factor` is 0, a vector is stored * factor + addend. */
    uint32_t taps;             /* See struct tensor. */
};

/* All of one module. A vector has no inputs. */
static inline struct weight_mapping whole_module(const char *module, uint32_t outputs, uint32_t inputs)
{
    return (struct weight_mapping){
        .parts = {{module, outputs, {0, outputs}}}, .part_count = 1, .inputs = inputs};
}

static inline uint32_t mapping_outputs(const struct weight_mapping *mapping)
{
    uint32_t outputs = 0;
    for (uint32_t i = 0; i < mapping->part_count; i++) outputs += mapping->parts[i].taken.count;
    return outputs;
}

struct loader {
    struct device *device; /* NULL if it only reads. */
    struct tensor_source *source;
    struct error failure;
    struct buffer piece, stored; /* A piece of the result, and the numbers for it as they are stored. */
    struct buffer order, floats; /* Of quantised weights. */
};

static inline bool loader_has_failed(const struct loader *loader)
{
    return loader->failure.kind != ERROR_NONE;
}

/* How many of the first parts can be one matrix: at least one. A checkpoint may quantise each in its own way.
 * The answer is the same on every rank. */
uint32_t loader_fusible_parts(struct loader *loader, const struct weight_mapping *mapping);

/* Makes the matrix as it is served, in low bits, or both, from one reading. Either may be NULL. They are
 * one matrix if the exact one has 4 bits. */
void loader_load_matrix(struct loader *loader, const struct weight_mapping *mapping, struct matrix **exact,
                        struct matrix **low_bit);

/* Floats on the device: each part's vector, in the order of the matrix's outputs. `suffix`, such as ".bias",
 * completes its name. */
const float *loader_load_vector(struct loader *loader, const struct weight_mapping *mapping,
                                const char *suffix);

/* Frees the buffers, and reports the first failure. */
bool loader_finish(struct loader *loader, struct error *err);
