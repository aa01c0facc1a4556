#include "tests/kernels/cases/cases.h"
#include "tests/kernels/device.h"

enum { ROWS = 21, MARGIN = 8 };

struct norm_shape {
    uint32_t width;
    enum norm_kind kind;
    bool float_out;
};

static enum number_type out_type(const struct trial *trial, bool float_out)
{
    return float_out ? NUMBER_F32 : trial->backend->operand_type;
}

static float *normalise(struct trial *trial, struct norm_args args, const uint32_t *in_rows, uint32_t rows)
{
    const struct grid out = grid_create(
        trial, (struct grid){out_type(trial, args.float_out), rows, args.width, .margin = MARGIN}, NULL);
    args.out = out.first;
    args.out_stride = out.stride;
    args.in_rows = in_rows ? device_words(trial, in_rows, rows) : NULL;
    args.rows = rows;
    trial->backend->ops->norm(trial->backend, &args);
    return grid_read(trial, out);
}

/* Row 0 is zero and row 1 is small, so that epsilon matters. Row 2 lies far from zero, where a variance
 * taken from the mean square would cancel. Row 3 has an outlier, as real activations do. */
static float *random_rows(struct trial *trial, size_t width)
{
    float *in = random_floats(trial, ROWS * width, 2);
    for (size_t i = 0; i < width; i++) {
        in[i] = 0;
        in[width + i] *= 1e-3F;
        in[2 * width + i] += 30;
    }
    in[3 * width + width / 2] = 3000;
    return in;
}

/* The sum has the bits of two rounded operations, and the norm those of a norm of that sum alone. */
static void check_residual(struct trial *trial, struct norm_args args, const float *in, uint32_t rows,
                           float factor)
{
    const size_t count = (size_t)rows * args.width;
    float *sums = random_floats(trial, count, 4);
    struct norm_args adding = args;
    adding.residual = device_output(trial, sums, count * sizeof *sums);
    adding.in_factor = factor;
    const float *out = normalise(trial, adding, NULL, rows);
    for (size_t i = 0; i < count; i++) sums[i] += in[i] * factor;
    expect_same(trial, "the residual", device_read(trial, adding.residual, count * sizeof *sums), sums,
                count);

    args.in = device_floats(trial, sums, count);
    args.in_stride = args.width;
    expect_same(trial, "the norm of the residual", out, normalise(trial, args, NULL, rows), count);
}

static void check_in_place(struct trial *trial, struct norm_args args, struct grid in, const float *expected)
{
    args.out = in.first;
    args.out_stride = in.stride;
    args.rows = in.rows;
    trial->backend->ops->norm(trial->backend, &args);
    expect_same(trial, "in place", grid_read(trial, in), expected, (size_t)in.rows * in.width);
}

static void check_norm(struct trial *trial, const void *argument)
{
    const struct norm_shape *shape = argument;
    const size_t width = shape->width;
    device_demand(trial, (struct backend_demand){.rows = ROWS});
    const struct grid in = grid_create(trial, (struct grid){NUMBER_F32, ROWS, shape->width, .margin = MARGIN},
                                       random_rows(trial, width));
    struct norm_args args = {.float_out = shape->float_out,
                             .in = in.first,
                             .in_stride = in.stride,
                             .width = shape->width,
                             .kind = shape->kind,
                             .epsilon = 1e-5F};
    if (shape->kind != NORM_NONE) args.weight = device_floats(trial, random_floats(trial, width, 2), width);
    if (shape->kind == NORM_LAYER) args.bias = device_floats(trial, random_floats(trial, width, 1), width);

    const float *all = normalise(trial, args, NULL, ROWS);
    const struct tolerance exact = {0, 0};
    expect_close(trial, "norm", all, ROWS * width,
                 shape->kind == NORM_NONE ? exact : tolerance_of(out_type(trial, shape->float_out)));

    const uint32_t *order = random_permutation(trial, ROWS);
    for (uint32_t rows = 1; rows <= ROWS; rows *= 4) {
        const float *some = normalise(trial, args, order, rows);
        for (uint32_t row = 0; row < rows; row++)
            expect_same(trial, "a chosen row", some + row * width, all + order[row] * width, width);
    }
    const float *floats = grid_read(trial, in);
    check_residual(trial, args, floats, ROWS, 1);
    check_residual(trial, args, floats, 4, 0.22F);
    if (shape->float_out) check_in_place(trial, args, in, all);
}

#define NORM(name, size, width, kind, float_out)                                                       \
    {                                                                                                  \
        "norm/" name "/" #width, size, check_norm, &(const struct norm_shape){width, kind, float_out}, \
    }

const struct kernel_case norm_cases[] = {
    NORM("rms", SIZE_SMALL, 576, NORM_RMS, false),
    NORM("rms-floats", SIZE_SMALL, 40, NORM_RMS, true),
    NORM("rms-ragged", SIZE_SMALL, 37, NORM_RMS, false),
    NORM("layer", SIZE_SMALL, 768, NORM_LAYER, false),
    NORM("layer-floats", SIZE_SMALL, 1000, NORM_LAYER, true),
    NORM("layer-ragged", SIZE_SMALL, 53, NORM_LAYER, false),
    NORM("none", SIZE_SMALL, 72, NORM_NONE, false),
    NORM("none-floats", SIZE_SMALL, 136, NORM_NONE, true),
    NORM("rms", SIZE_MEDIUM, 16384, NORM_RMS, false),
    {0},
};
