/* Assembles a rank's matrices and vectors from tensors, a few megabytes at a time. It keeps its first
 * failure and does nothing after it, so a model's loading reads as a list. */
#pragma once

#include "common/buffer.h"
#include "worker/device.h"
#include "worker/group/split.h"
#include "worker/model/tensors.h"

enum { MAX_SLICES = 3 };

/* Some outputs of a module. */
struct slice {
    const char *module; /* Without ".weight" or ".bias". */
    uint32_t outputs;   /* All that the module has. */
    struct share taken;
};

/* A matrix whose outputs are those of its slices. */
struct recipe {
    struct slice slices[MAX_SLICES];
    uint32_t slice_count;
    bool interleaved; /* The slices, which are equally long, take turns. Otherwise they follow one another. */
    bool transposed;  /* The tensors are [inputs, outputs]. */
    uint32_t inputs;
    struct share columns; /* The inputs to keep. All of them if its count is 0. */
};

struct loader {
    struct device *device;
    struct tensor_source *source;
    struct error failure;
    struct buffer piece, stored; /* A piece of the result, and the numbers for it as they are stored. */
};

/* Makes the matrix at full precision, in low bits, or both, from one reading. Either may be NULL. */
void loader_load_matrix(struct loader *loader, const struct recipe *recipe, struct matrix **exact,
                        struct matrix **low_bit);

/* Floats on the device: each slice's vector named `suffix`, in the order of the matrix's outputs. */
const float *loader_load_vector(struct loader *loader, const struct recipe *recipe, const char *suffix);

/* Frees the buffers, and reports the first failure. */
bool loader_finish(struct loader *loader, struct error *err);

/* ---- Loading again */

/* A matrix or vector that has been loaded, and what it takes to fill it from another source. */
struct destination {
    struct destination *next;
    struct recipe recipe;
    const char *suffix;
    struct matrix_shape shape;
    struct matrix *matrices[2]; /* Either precision may be NULL. */
    float *vector;              /* NULL for a matrix. */
};

size_t destination_bytes(const struct destination *destination);

/* Assembles its numbers on the host, from a source that gives the served types. Refuses NaN and infinity. Any
 * thread. */
bool destination_read(const struct destination *destination, struct tensor_source *source, void *to,
                      struct error *err);

/* The device keeps any failure. */
void destination_fill(const struct destination *destination, struct device *device, const void *numbers);
