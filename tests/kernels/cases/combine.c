#include <math.h>

#include "tests/kernels/cases/cases.h"
#include "tests/kernels/picks.h"

enum { EXPERTS = MAX_TOP_K + 2 };

struct combine_shape {
    uint32_t rows, top_k, width;
};

/* Padding's rows come back as zeros. */
static float *combine(struct trial *trial, const struct picks *picks, const float *in, uint32_t width,
                      uint32_t margin)
{
    const struct grid out =
        grid_create(trial, (struct grid){NUMBER_F32, picks->rows, width, .margin = margin}, NULL);
    const struct combine_args args = {
        .out = out.first,
        .out_stride = out.stride,
        .in = device_floats(trial, in, (size_t)picks->rows * picks->top_k * width),
        .width = width,
        .picks = picks_upload(trial, picks, EXPERTS)};
    trial->backend->ops->combine(trial->backend, &args);
    float *sums = grid_read(trial, out);
    for (size_t i = 0; i < (size_t)picks->rows * width; i++)
        if (picks_pad(picks, i / width)) sums[i] = 0;
    return sums;
}

/* The order of the sum is stated, so every back end must give the reference's bits. */
static void check_combine(struct trial *trial, const void *argument)
{
    const struct combine_shape *shape = argument;
    const size_t width = shape->width, row_floats = shape->top_k * width;
    device_demand(trial, (struct backend_demand){
                             .rows = shape->rows, .picks = shape->rows * shape->top_k, .experts = EXPERTS});
    const struct picks picks = picks_random(trial, shape->rows, shape->top_k, EXPERTS);
    float *in = random_floats(trial, shape->rows * row_floats, 5);
    for (size_t i = 0; i < shape->rows * row_floats; i++)
        if (picks_pad(&picks, i / row_floats)) in[i] = NAN;
    in[0] = INFINITY;
    picks.weights[shape->top_k] = NAN;
    const float *all = combine(trial, &picks, in, shape->width, 0);
    expect_close_or_nan(trial, "sums", all, shape->rows * width, (struct tolerance){0, 0});

    for (uint32_t row = 2; row < shape->rows; row *= 3) {
        const struct picks alone = picks_of_rows(trial, &picks, &row, 1, EXPERTS);
        expect_same(trial, "a row alone",
                    combine(trial, &alone, in + row * row_floats, shape->width, 1 + row % 3),
                    all + row * width, width);
    }
    expect_close_or_nan(trial, "sums into a rank's columns", combine(trial, &picks, in, shape->width, 3),
                        shape->rows * width, (struct tolerance){0, 0});
}

#define COMBINE(size, rows, top_k, width)                            \
    {                                                                \
        "combine/" #rows "x" #top_k "x" #width, size, check_combine, \
            &(const struct combine_shape){rows, top_k, width},       \
    }

const struct kernel_case combine_cases[] = {
    COMBINE(SIZE_SMALL, 20, 8, 256), COMBINE(SIZE_SMALL, 9, 3, 1061),    COMBINE(SIZE_SMALL, 7, 1, 1),
    COMBINE(SIZE_SMALL, 6, 32, 37),  COMBINE(SIZE_MEDIUM, 140, 4, 2880), {0},
};
