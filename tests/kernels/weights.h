/* Matrices of any format, as the host holds them, and the operations that take them. */
#pragma once

#include "common/numbers.h"
#include "kernels/math/codes.h"
#include "tests/kernels/device.h"

struct weights {
    struct matrix_shape shape;
    uint8_t *outputs; /* What matrix_fill takes, for one expert after another. */
    uint32_t *orders; /* [experts, inputs]. They count up unless the coding is reordered. */
};

/* The format of a `struct matrix_shape`, for tables of cases: CODED(INT4, F16, 128, ZEROS). */
#define CODED(code, scale, ...) \
    .format = MATRIX_CODED, .coding = {CODE_##code, SCALE_##scale, .group_inputs = __VA_ARGS__}
#define ZEROS .has_zeros = true
#define ORDER .reordered = true
#define ROUNDED(to, from) .format = MATRIX_##to, .type = NUMBER_##from

enum grain {
    GRAIN_EXACT, /* Every weight is exact in bf16. With inputs from -1 to 1, sums are near 1. */
    /* Scales and numbers have all the bits of their type. Some outputs are far smaller or greater than the
     * rest, and some groups are 0. */
    GRAIN_ROUGH,
};

/* Codes take every value, and zeros the ends of their range too. A record's padding has all bits set. */
struct weights weights_random(struct trial *trial, struct matrix_shape shape, enum grain grain);

static inline size_t weights_output_count(const struct weights *weights)
{
    return (size_t)MAX(weights->shape.experts, 1) * weights->shape.outputs;
}

/* `output` counts on through the experts. */
static inline uint8_t *weights_output(const struct weights *weights, size_t output)
{
    return weights->outputs + output * matrix_output_bytes(&weights->shape);
}

/* Some outputs of every expert, as a rank holds them. */
struct weights weights_share(struct trial *trial, const struct weights *all, uint32_t first, uint32_t count);
/* The numbers, or what the codes stand for: [experts, outputs, inputs], in the codes' order. */
float *weights_as_given(struct trial *trial, const struct weights *weights);
/* The same, as `embed` reads them from a table on the device. */
float *weights_as_kept(struct trial *trial, const struct weights *weights);

struct matrix *weights_upload(struct trial *trial, const struct weights *weights);
void weights_refill(struct trial *trial, struct matrix *matrix, const struct weights *weights);

/* A matmul, or a grouped one if the weights are a stack. Its pointers are the host's, but for `matrix`. */
struct multiplication {
    struct weights weights;
    struct matrix *matrix;
    const float *in; /* A row of inputs for each row, or for each pick. */
    bool in_by_pick;
    const float *bias;  /* [experts, outputs], or NULL. */
    struct picks picks; /* Without a stack, each row has one pick, of expert 0. */
    enum epilogue epilogue;
};

/* Has random picks, and no inputs yet. Reserves what it needs. */
struct multiplication multiplication_create(struct trial *trial, struct weights weights, uint32_t rows,
                                            uint32_t top_k);
/* Returns a row of results for each pick. Those of padding are 0. */
float *multiplication_run(struct trial *trial, const struct multiplication *job);
