#include <math.h>

#include "common/numbers.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/device.h"

struct pointwise_shape {
    uint32_t rows, width;
    enum pointwise_kind kind;
    float factor;
};

static bool gives_operands(enum pointwise_kind kind)
{
    return kind == POINTWISE_SWIGLU || kind == POINTWISE_GEGLU || kind == POINTWISE_GATE;
}

static enum number_type out_type(const struct trial *trial, enum pointwise_kind kind)
{
    return gives_operands(kind) ? trial->backend->operand_type : NUMBER_F32;
}

/* Each array gets a stride and an alignment of its own, and `b` is there only if it is needed. For
 * POINTWISE_GATE it is what `out` holds before. */
static float *apply(struct trial *trial, const struct pointwise_shape *shape, const float *a, const float *b,
                    bool in_place)
{
    const struct grid in =
        grid_create(trial, (struct grid){NUMBER_F32, shape->rows, shape->width, .margin = 1}, a);
    const struct grid out =
        in_place
            ? in
            : grid_create(trial,
                          (struct grid){out_type(trial, shape->kind), shape->rows, shape->width, .margin = 3},
                          shape->kind == POINTWISE_GATE ? b : NULL);
    struct pointwise_args args = {.out = out.first,
                                  .a = in.first,
                                  .out_stride = out.stride,
                                  .a_stride = in.stride,
                                  .rows = shape->rows,
                                  .width = shape->width,
                                  .kind = shape->kind,
                                  .factor = shape->factor};
    if (shape->kind == POINTWISE_SCALE_BY) args.b = device_floats(trial, b, 1);
    if (shape->kind == POINTWISE_ADD || shape->kind == POINTWISE_SWIGLU || shape->kind == POINTWISE_GEGLU ||
        shape->kind == POINTWISE_GATE_ROW) {
        const uint32_t width = shape->kind == POINTWISE_GATE_ROW ? 1 : shape->width;
        const struct grid second =
            grid_create(trial, (struct grid){NUMBER_F32, shape->rows, width, .margin = 2}, b);
        args.b = second.first;
        args.b_stride = second.stride;
    }
    trial->backend->ops->pointwise(trial->backend, &args);
    if (!in_place)
        expect_same(trial, "the input", grid_read(trial, in), a, (size_t)shape->rows * shape->width);
    return grid_read(trial, out);
}

static struct tolerance pointwise_tolerance(const struct trial *trial, enum pointwise_kind kind)
{
    if (gives_operands(kind)) return tolerance_of(trial->backend->operand_type);
    return (struct tolerance){.relative =
                                  kind == POINTWISE_SOFTCAP || kind == POINTWISE_GATE_ROW ? 1e-6F : 0};
}

/* The first row begins with what is not finite. The last holds every magnitude from 2^-20 on. */
static float *random_input(struct trial *trial, const struct pointwise_shape *shape)
{
    static const float rare[] = {NAN, INFINITY, -INFINITY, 0.0F, -0.0F, 1e30F, -1e30F};
    const size_t count = (size_t)shape->rows * shape->width;
    float *a = random_floats(trial, count, shape->kind == POINTWISE_SOFTCAP ? 3 * shape->factor : 6);
    for (size_t i = 0; i < shape->width; i++)
        a[count - 1 - i] = ldexpf(random_float(trial, 1), (int)(i % 32) - 20);
    for (size_t i = 0; i < MIN(COUNT_OF(rare), shape->width); i++) a[i] = rare[i];
    return a;
}

static void check_pointwise(struct trial *trial, const void *argument)
{
    const struct pointwise_shape *shape = argument;
    const size_t count = (size_t)shape->rows * shape->width, last = count - shape->width;
    const struct tolerance tolerance = pointwise_tolerance(trial, shape->kind);
    device_demand(trial, (struct backend_demand){.rows = shape->rows});
    const float *a = random_input(trial, shape), *b = random_floats(trial, count, 2);
    const float *all = apply(trial, shape, a, b, false);
    expect_close_or_nan(trial, "results", all, count, tolerance);
    if (!gives_operands(shape->kind))
        expect_same(trial, "in place", apply(trial, shape, a, b, true), all, count);

    const uint32_t skipped = shape->width / 3;
    const struct pointwise_shape part = {1, shape->width - skipped, shape->kind, shape->factor};
    const size_t first = last + skipped;
    const size_t first_b = shape->kind == POINTWISE_SCALE_BY   ? 0
                           : shape->kind == POINTWISE_GATE_ROW ? shape->rows - 1
                                                               : first;
    expect_same(trial, "a share of one row", apply(trial, &part, a + first, b + first_b, false), all + first,
                part.width);
}

#define POINTWISE(name, size, rows, width, kind, factor)                \
    {                                                                   \
        "pointwise/" name "/" #rows "x" #width, size, check_pointwise,  \
            &(const struct pointwise_shape){rows, width, kind, factor}, \
    }

const struct kernel_case pointwise_cases[] = {
    POINTWISE("scale", SIZE_SMALL, 5, 203, POINTWISE_SCALE, 0.22F),
    POINTWISE("scale", SIZE_SMALL, 3, 1, POINTWISE_SCALE, 12),
    POINTWISE("scale-by", SIZE_SMALL, 19, 64, POINTWISE_SCALE_BY, 0),
    POINTWISE("add", SIZE_SMALL, 18, 1001, POINTWISE_ADD, 0.7071F),
    POINTWISE("softcap", SIZE_SMALL, 3, 2053, POINTWISE_SOFTCAP, 30),
    POINTWISE("swiglu", SIZE_SMALL, 7, 150, POINTWISE_SWIGLU, 0),
    POINTWISE("geglu", SIZE_SMALL, 9, 77, POINTWISE_GEGLU, 0),
    POINTWISE("gate", SIZE_SMALL, 6, 171, POINTWISE_GATE, 0),
    POINTWISE("gate-row", SIZE_SMALL, 21, 83, POINTWISE_GATE_ROW, 0),
    POINTWISE("softcap", SIZE_MEDIUM, 2, 262147, POINTWISE_SOFTCAP, 30),
    {0},
};
