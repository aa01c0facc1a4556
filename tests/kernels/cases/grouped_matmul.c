#include <math.h>

#include "common/numbers.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/picks.h"
#include "tests/kernels/products.h"

enum { UNTOUCHED = 512 }; /* Exact in every number type, and beyond any result. */

struct stack_shape {
    uint32_t rows, top_k, experts, inputs, outputs;
    enum number_type type;
    enum epilogue epilogue;
    bool in_by_pick, bias, low_bit;
};

/* Some outputs of every expert, as a rank holds them. */
struct share {
    const struct stack_shape *shape;
    uint32_t outputs;
    const float *weights, *bias; /* On the host. */
    const struct matrix *stack;
};

static size_t in_floats_per_row(const struct stack_shape *shape)
{
    return (size_t)shape->inputs * (shape->in_by_pick ? shape->top_k : 1);
}

static struct matrix_shape matrix_shape_of(const struct share *share, uint32_t experts)
{
    const struct stack_shape *shape = share->shape;
    return (struct matrix_shape){share->outputs,
                                 shape->inputs,
                                 shape->outputs,
                                 shape->type,
                                 shape->low_bit ? MATRIX_DRAFT : MATRIX_PLAIN,
                                 .experts = experts};
}

static struct grid out_grid(struct trial *trial, const struct share *share, uint32_t rows)
{
    const struct grid shape = {product_type(trial, share->shape->epilogue), rows,
                               product_columns(share->shape->epilogue, share->outputs),
                               .margin = random_below(trial, 4)};
    float *floats = TRIAL_ARRAY(trial, float, (size_t)rows *shape.width);
    for (size_t i = 0; i < (size_t)rows * shape.width; i++) floats[i] = UNTOUCHED;
    return grid_create(trial, shape, floats);
}

static float *multiply(struct trial *trial, const struct share *share, const struct picks *picks,
                       const float *in)
{
    const struct stack_shape *shape = share->shape;
    const struct grid out = out_grid(trial, share, picks->rows * picks->top_k);
    const struct grouped_matmul_args args = {
        .out = out.first,
        .out_stride = out.stride,
        .in = device_operands(trial, in, picks->rows * in_floats_per_row(shape)),
        .in_by_pick = shape->in_by_pick,
        .weights = share->stack,
        .bias =
            shape->bias ? device_floats(trial, share->bias, (size_t)shape->experts * share->outputs) : NULL,
        .picks = picks_upload(trial, picks, shape->experts),
        .epilogue = shape->epilogue};
    trial->backend->ops->grouped_matmul(trial->backend, &args);
    return grid_read(trial, out);
}

/* An expert's picks have the bits of a matmul with that expert alone. */
static void check_expert_alone(struct trial *trial, const struct share *share, const struct picks *picks,
                               const float *in, const float *whole, uint32_t expert)
{
    const struct stack_shape *shape = share->shape;
    const uint32_t *numbers = picks->by_expert + picks->starts[expert];
    const uint32_t count = picks->starts[expert + 1] - picks->starts[expert];
    if (count == 0) return;
    uint32_t *rows = TRIAL_ARRAY(trial, uint32_t, count);
    for (uint32_t i = 0; i < count; i++) rows[i] = shape->in_by_pick ? numbers[i] : numbers[i] / shape->top_k;
    const size_t first_output = (size_t)expert * share->outputs;
    const struct grid out = out_grid(trial, share, count);
    const struct matmul_args args = {
        .out = out.first,
        .out_stride = out.stride,
        .in = device_operands(trial, chosen_rows(trial, in, shape->inputs, rows, count),
                              (size_t)count * shape->inputs),
        .weights =
            device_matrix(trial, matrix_shape_of(share, 0), share->weights + first_output * shape->inputs),
        .bias = shape->bias ? device_floats(trial, share->bias + first_output, share->outputs) : NULL,
        .rows = count,
        .epilogue = shape->epilogue};
    trial->backend->ops->matmul(trial->backend, &args);
    expect_same(trial, "an expert alone", grid_read(trial, out),
                chosen_rows(trial, whole, out.width, numbers, count), (size_t)count * out.width);
}

static void check_rows(struct trial *trial, const struct share *share, const struct picks *picks,
                       const float *in, const float *whole, const uint32_t *rows, uint32_t count)
{
    const struct stack_shape *shape = share->shape;
    const size_t row_floats = (size_t)shape->top_k * product_columns(shape->epilogue, share->outputs);
    const struct picks some = picks_of_rows(trial, picks, rows, count, shape->experts);
    expect_same(trial, "fewer rows",
                multiply(trial, share, &some, chosen_rows(trial, in, in_floats_per_row(shape), rows, count)),
                chosen_rows(trial, whole, row_floats, rows, count), count * row_floats);
}

static void check_fewer_rows(struct trial *trial, const struct share *share, const struct picks *picks,
                             const float *in, const float *whole)
{
    static const uint32_t counts[] = {1, 2, 5, 9, 20, 39, 77, 151};
    for (size_t i = 0; i < COUNT_OF(counts) && counts[i] < picks->rows; i++)
        check_rows(trial, share, picks, in, whole, random_permutation(trial, picks->rows), counts[i]);
    uint32_t padding = 0;
    while (padding < picks->rows && !picks_pad(picks, padding)) padding++;
    if (padding < picks->rows) check_rows(trial, share, picks, in, whole, &padding, 1);
}

static void check_share(struct trial *trial, const struct share *all, const struct picks *picks,
                        const float *in, const float *whole)
{
    const struct stack_shape *shape = all->shape;
    const uint32_t first = shape->outputs / 14 * 2, count = shape->outputs / 10 * 6;
    const size_t inputs = shape->inputs, pick_count = (size_t)picks->rows * picks->top_k;
    struct share share = {shape, count,
                          .weights = columns_from(trial, all->weights, shape->experts,
                                                  shape->outputs * inputs, first * inputs, count * inputs),
                          .bias =
                              columns_from(trial, all->bias, shape->experts, shape->outputs, first, count)};
    share.stack = device_matrix(trial, matrix_shape_of(&share, shape->experts), share.weights);
    expect_same(trial, "a share of the outputs", multiply(trial, &share, picks, in),
                columns_from(trial, whole, pick_count, product_columns(shape->epilogue, shape->outputs),
                             product_columns(shape->epilogue, first),
                             product_columns(shape->epilogue, count)),
                pick_count * product_columns(shape->epilogue, count));
}

static void check_nan_neighbour(struct trial *trial, const struct share *share, const struct picks *picks,
                                const float *in, const float *whole)
{
    const struct stack_shape *shape = share->shape;
    const size_t in_floats = in_floats_per_row(shape),
                 out_floats = (size_t)shape->top_k * product_columns(shape->epilogue, share->outputs);
    const uint32_t twice[] = {0, 0};
    const struct picks pair = picks_of_rows(trial, picks, twice, 2, shape->experts);
    float *spoiled = chosen_rows(trial, in, in_floats, twice, 2);
    for (size_t i = 0; i < in_floats; i += shape->inputs) spoiled[i] = NAN;
    const float *out = multiply(trial, share, &pair, spoiled);
    for (size_t i = 0; i < out_floats; i++) REQUIRE(trial, isnan(out[i]));
    expect_same(trial, "a row after a row of NaN", out + out_floats, whole, out_floats);
}

static void reserve_for(struct trial *trial, const struct stack_shape *shape)
{
    const uint32_t rows = MAX(shape->rows, 2);
    device_demand(trial, (struct backend_demand){.rows = rows,
                                                 .picks = rows * shape->top_k,
                                                 .experts = shape->experts,
                                                 .expert_inputs = shape->inputs,
                                                 .expert_outputs = shape->outputs});
}

static void check_stack(struct trial *trial, const void *argument)
{
    const struct stack_shape *shape = argument;
    const size_t outputs = (size_t)shape->experts * shape->outputs, in_floats = in_floats_per_row(shape);
    reserve_for(trial, shape);
    const struct picks picks = picks_random(trial, shape->rows, shape->top_k, shape->experts);
    float *in = random_factors(trial, shape->rows * in_floats, 1);
    for (size_t i = 0; i < shape->rows * in_floats; i++)
        if (picks_pad(&picks, i / in_floats)) in[i] = NAN;
    struct share all = {.shape = shape, .outputs = shape->outputs};
    all.weights = random_weights(trial, outputs, shape->inputs);
    all.bias = random_bias(trial, outputs, shape->epilogue);
    all.stack = device_matrix(trial, matrix_shape_of(&all, shape->experts), all.weights);

    const float *whole = multiply(trial, &all, &picks, in);
    expect_close(trial, "products", whole,
                 (size_t)shape->rows * shape->top_k * product_columns(shape->epilogue, shape->outputs),
                 product_tolerance(trial, shape->epilogue, shape->inputs, shape->low_bit));
    if (!trial->reference) return;
    if (!shape->low_bit) {
        check_fewer_rows(trial, &all, &picks, in, whole);
        check_share(trial, &all, &picks, in, whole);
        check_nan_neighbour(trial, &all, &picks, in, whole);
    }
    /* Only now, so that the demand of a matmul hides no lack of scratch memory above. */
    device_demand(trial,
                  (struct backend_demand){.matmul_inputs = shape->inputs, .matmul_outputs = shape->outputs});
    check_expert_alone(trial, &all, &picks, in, whole, picks.experts[0]);
    check_expert_alone(trial, &all, &picks, in, whole, shape->experts - 1);
}

#define STACK(name, size, rows, top_k, experts, inputs, outputs, weight_type, ...)                      \
    {                                                                                                   \
        "grouped/" name "/" #rows "x" #top_k "of" #experts "x" #inputs "x" #outputs, size, check_stack, \
            &(const struct stack_shape){                                                                \
                rows, top_k, experts, inputs, outputs, weight_type, .epilogue = __VA_ARGS__},           \
    }

const struct kernel_case grouped_matmul_cases[] = {
    STACK("store", SIZE_SMALL, 1, 4, 9, 64, 70, NUMBER_BF16, EPILOGUE_STORE, .in_by_pick = true),
    STACK("store", SIZE_SMALL, 21, 3, 6, 96, 131, NUMBER_F16, EPILOGUE_STORE, .in_by_pick = true,
          .bias = true),
    STACK("store-one-expert", SIZE_SMALL, 10, 1, 1, 64, 20, NUMBER_F32, EPILOGUE_STORE),
    STACK("store-every-expert", SIZE_SMALL, 6, 3, 3, 64, 64, NUMBER_BF16, EPILOGUE_STORE, .bias = true),
    STACK("store-many-experts", SIZE_SMALL, 3, 32, 300, 32, 16, NUMBER_BF16, EPILOGUE_STORE),
    STACK("store-ragged", SIZE_SMALL, 9, 2, 5, 37, 50, NUMBER_BF16, EPILOGUE_STORE, .in_by_pick = true),
    STACK("store-deep", SIZE_SMALL, 6, 2, 4, 2080, 20, NUMBER_BF16, EPILOGUE_STORE, .in_by_pick = true),
    STACK("swiglu", SIZE_SMALL, 19, 2, 8, 128, 150, NUMBER_BF16, EPILOGUE_SWIGLU),
    STACK("swiglu-tall", SIZE_SMALL, 160, 2, 5, 64, 36, NUMBER_BF16, EPILOGUE_SWIGLU),
    STACK("geglu", SIZE_SMALL, 8, 1, 4, 64, 66, NUMBER_F32, EPILOGUE_GEGLU),
    STACK("clamped", SIZE_SMALL, 12, 2, 4, 96, 80, NUMBER_BF16, EPILOGUE_CLAMPED_SWIGLU, .bias = true),
    STACK("low-bit", SIZE_SMALL, 1, 3, 7, 256, 150, NUMBER_BF16, EPILOGUE_STORE, .low_bit = true),
    STACK("low-bit", SIZE_SMALL, 23, 2, 5, 160, 70, NUMBER_F32, EPILOGUE_STORE, .in_by_pick = true,
          .bias = true, .low_bit = true),
    STACK("low-bit-swiglu", SIZE_SMALL, 6, 2, 4, 128, 72, NUMBER_BF16, EPILOGUE_SWIGLU, .low_bit = true),
    STACK("swiglu", SIZE_MEDIUM, 300, 4, 16, 128, 132, NUMBER_BF16, EPILOGUE_SWIGLU),
    STACK("swiglu", SIZE_LARGE, 200, 8, 32, 1024, 1024, NUMBER_BF16, EPILOGUE_SWIGLU),
    STACK("store", SIZE_LARGE, 70, 8, 64, 768, 2048, NUMBER_BF16, EPILOGUE_STORE, .in_by_pick = true),
    STACK("clamped", SIZE_LARGE, 20, 4, 6, 2880, 5760, NUMBER_BF16, EPILOGUE_CLAMPED_SWIGLU, .bias = true),
    {0},
};
