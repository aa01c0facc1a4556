/* Matrices that keep codes, in matmuls, grouped matmuls and embeddings.
 *
 * A back end may round weights to bf16 and inputs to bf16 or bytes, which can move a sum further than a wrong
 * zero does. So a product is first taken of numbers that none of this changes, and held to fp32's tolerance.
 * The matrix is then refilled with rough numbers. Those show a lost bit of a scale or another order of sums.
 */
#include <float.h>

#include "tests/kernels/batches.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/picks.h"
#include "tests/kernels/products.h"
#include "tests/kernels/weights.h"

#define BF16_ERROR 0x1p-8 /* The greatest relative error of one rounding. */
#define BYTE_ERROR \
    (1.0 / 253) /* Half a step, for inputs up to 1, and a little for the step's own rounding. */

struct quantized_shape {
    uint32_t rows, top_k;
    struct matrix_shape matrix;
    enum epilogue epilogue;
    bool bias;
};

static bool keeps_bf16(const struct trial *trial)
{
    return trial->rounds_factors || trial->backend->operand_type != NUMBER_F32;
}

static size_t result_count(const struct multiplication *job)
{
    return (size_t)job->picks.rows * job->picks.top_k *
           product_columns(job->epilogue, job->weights.shape.outputs);
}

/* ---- Inputs */

/* Bytes times a power of two, with 127 or -127 in each block of each expert's order. */
static void draw_exact_row(struct trial *trial, float *row, const struct weights *weights)
{
    const uint32_t inputs = weights->shape.inputs;
    for (uint32_t i = 0; i < inputs; i++) row[i] = (float)random_below(trial, 255) - 127;
    const size_t orders = weights->shape.coding.reordered ? MAX(weights->shape.experts, 1) : 1;
    for (size_t expert = 0; expert < orders; expert++)
        for (uint32_t first = 0; first < inputs; first += CODE_BLOCK_INPUTS) {
            const uint32_t place = first + random_below(trial, MIN(inputs - first, CODE_BLOCK_INPUTS));
            float *input = row + weights->orders[expert * inputs + place];
            *input = copysignf(127, *input);
        }
    float step = 0;
    for (uint32_t i = 0; i < inputs; i++) {
        if (i == 0 || (i % CODE_BLOCK_INPUTS == 0 && !weights->shape.coding.reordered))
            step = ldexpf(1, -7 - (int)random_below(trial, 3));
        row[i] *= step;
    }
}

/* From -1 to 1. Every third row is 0 but for a single 1, so that its results are single weights. */
static float *rough_rows(struct trial *trial, uint32_t rows, uint32_t inputs)
{
    float *in = random_floats(trial, (size_t)rows * inputs, 0.99F);
    for (size_t row = 2; row < rows; row += 3) {
        memset(in + row * inputs, 0, inputs * sizeof *in);
        in[row * inputs + (row == 2 ? inputs - 1 : random_below(trial, inputs))] = 1;
    }
    return in;
}

/* ---- Errors */

struct bounded {
    double sum, error;
};

/* The worst that the roundings of the factors can do, and those of the additions that have a term. */
static struct bounded bounded_dot(const float *weights, const float *in, const uint32_t *order,
                                  uint32_t count, bool coarse)
{
    struct bounded dot = {0};
    double magnitude = 0, roundings = 4; /* Those of the scales. */
    for (uint32_t i = 0; i < count; i++) {
        const double weight = weights[i], input = in[order[i]];
        dot.sum += weight * input;
        magnitude += fabs(weight * input);
        roundings += input != 0;
        if (coarse && input != 0 && input != 1) dot.error += fabs(weight) * (1 + BF16_ERROR) * BYTE_ERROR;
    }
    dot.error += magnitude * (roundings * FLT_EPSILON + (coarse ? BF16_ERROR : 0));
    return dot;
}

static void check_sums(struct trial *trial, struct multiplication job, const float *weights)
{
    const struct matrix_shape *shape = &job.weights.shape;
    job.epilogue = EPILOGUE_STORE, job.bias = NULL;
    const float *results = multiplication_run(trial, &job);
    for (size_t i = 0; i < result_count(&job); i++) {
        const size_t pick = i / shape->outputs, output = i % shape->outputs, expert = job.picks.experts[pick];
        if (expert == EXPERT_NONE) continue;
        const struct bounded dot = bounded_dot(weights + (expert * shape->outputs + output) * shape->inputs,
                                               job.in + pick / job.picks.top_k * shape->inputs,
                                               job.weights.orders + expert * shape->inputs, shape->inputs,
                                               keeps_bf16(trial) || shape->format == MATRIX_DRAFT);
        if (!(fabs(results[i] - dot.sum) <= dot.error))
            trial_fail(trial, "rough product: output %zu of row %zu is %.9g, not within %.3g of %.9g", output,
                       pick, results[i], dot.error, dot.sum);
    }
}

/* Squared errors, in units of the step that puts a group's greatest weight at the last level. */
struct rounding_errors {
    double actual, plain;
};

static struct rounding_errors group_errors(struct trial *trial, const float *given, const float *kept,
                                           uint32_t count, int last_level)
{
    struct rounding_errors errors = {0};
    float greatest = 0;
    for (uint32_t i = 0; i < count; i++) greatest = fmaxf(greatest, fabsf(given[i]));
    const double step = bf16_to_float(bf16_from_float(greatest / (float)last_level));
    for (uint32_t i = 0; i < count; i++) {
        if (step == 0) {
            REQUIRE(trial, kept[i] == 0);
            continue;
        }
        const double level = given[i] / step;
        errors.actual += pow(kept[i] / step - level, 2);
        errors.plain += pow(fmax(fmin(rint(level), last_level), -last_level) - level, 2);
        /* The variance of rounding to bf16, which a back end may do both before and after. */
        if (keeps_bf16(trial)) errors.plain += 2 * pow(level * BF16_ERROR, 2) / 3;
    }
    return errors;
}

/* No group is worse than half a step off everywhere. Together they are as good as plain rounding, within five
 * standard deviations of the difference between two such sums. */
static void check_rounding(struct trial *trial, const struct weights *weights, const float *kept)
{
    const uint32_t inputs = weights->shape.inputs;
    const size_t count = weights_output_count(weights) * inputs;
    const float *given = weights_as_given(trial, weights);
    struct rounding_errors total = {0};
    for (size_t first = 0; first < count;) {
        const uint32_t length = (uint32_t)MIN(inputs - first % inputs, CODE_BLOCK_INPUTS);
        const struct rounding_errors group = group_errors(trial, given + first, kept + first, length,
                                                          weights->shape.format == MATRIX_INT8 ? 127 : 7);
        REQUIRE(trial, group.actual <= group.plain + CODE_BLOCK_INPUTS * 0.25);
        total.actual += group.actual, total.plain += group.plain;
        first += length;
    }
    if (!(total.actual <= total.plain * (1 + 6.4 / sqrt((double)count))))
        trial_fail(trial, "the squared error is %.3f times plain rounding's", total.actual / total.plain);
}

/* Reads a matrix back, and checks that against what it was given. */
static const float *checked_weights(struct trial *trial, const struct weights *weights)
{
    const size_t count = weights_output_count(weights) * weights->shape.inputs;
    const float *kept = weights_as_kept(trial, weights);
    expect_as_peer(trial, "weights", kept, count);
    if (weights->shape.format != MATRIX_CODED && weights->shape.format != MATRIX_PLAIN) {
        check_rounding(trial, weights, kept);
        return kept;
    }
    const float *given = weights_as_given(trial, weights);
    for (size_t i = 0; i < count; i++)
        if (kept[i] != given[i] && !(keeps_bf16(trial) && kept[i] == bf16_operand(given[i])))
            trial_fail(trial, "embed: weight %zu of %zu is %.9g, not %.9g", i, count, kept[i], given[i]);
    return given;
}

/* ---- The same bits */

static void check_rows(struct trial *trial, const struct multiplication *all, const float *whole,
                       uint32_t count)
{
    const uint32_t *rows = random_permutation(trial, all->picks.rows);
    struct multiplication some = *all;
    some.picks = picks_of_rows(trial, &all->picks, rows, count, all->weights.shape.experts);
    some.in = chosen_rows(trial, all->in, all->weights.shape.inputs, rows, count);
    expect_same(trial, "fewer rows", multiplication_run(trial, &some),
                chosen_rows(trial, whole, result_count(all) / all->picks.rows, rows, count),
                result_count(&some));
}

/* Kernels choose their tiles by the row count, so these lie on both sides of the usual edges. */
static void check_fewer_rows(struct trial *trial, const struct multiplication *job, const float *whole)
{
    static const uint32_t counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 32, 33, 64, 65, 128, 129, 257};
    for (size_t i = 0; i < COUNT_OF(counts) && counts[i] < job->picks.rows; i++)
        check_rows(trial, job, whole, counts[i]);
}

static void check_share(struct trial *trial, const struct multiplication *all, const float *whole)
{
    const struct matrix_shape *shape = &all->weights.shape;
    const uint32_t first = shape->outputs / 14 * 2, count = shape->outputs / 10 * 6;
    struct multiplication share = *all;
    share.weights = weights_share(trial, &all->weights, first, count);
    share.matrix = weights_upload(trial, &share.weights);
    if (all->bias)
        share.bias = columns_from(trial, all->bias, MAX(shape->experts, 1), shape->outputs, first, count);
    const float *expected =
        columns_from(trial, whole, (size_t)all->picks.rows * all->picks.top_k,
                     product_columns(all->epilogue, shape->outputs), product_columns(all->epilogue, first),
                     product_columns(all->epilogue, count));
    expect_same(trial, "a share of the outputs", multiplication_run(trial, &share), expected,
                result_count(&share));
    check_rows(trial, &share, expected, 1);
}

/* The second row is huge, and the third has one NaN. */
static void check_neighbours(struct trial *trial, struct multiplication job, const float *whole)
{
    static const uint32_t rows[] = {0, 0, 0, 1};
    const size_t inputs = job.weights.shape.inputs, row_results = result_count(&job) / job.picks.rows;
    float *in = chosen_rows(trial, job.in, inputs, rows, COUNT_OF(rows));
    for (size_t i = 0; i < inputs; i++) in[inputs + i] *= 0x1p100F;
    in[2 * inputs + random_below(trial, (uint32_t)inputs)] = NAN;
    job.in = in;
    job.picks = picks_of_rows(trial, &job.picks, rows, COUNT_OF(rows), job.weights.shape.experts);
    const float *results = multiplication_run(trial, &job);
    expect_same(trial, "a row before a huge one", results, whole, row_results);
    for (size_t i = 0; i < row_results; i++) REQUIRE(trial, isnan(results[2 * row_results + i]));
    expect_same(trial, "a row after a NaN", results + 3 * row_results, whole + row_results, row_results);
}

/* Each pick is multiplied as a row of a matmul is, and with `in_by_pick` as without. */
static void check_picks_as_rows(struct trial *trial, const struct multiplication *job, const float *whole)
{
    const struct matrix_shape *shape = &job->weights.shape;
    const uint32_t expert = job->picks.experts[0], top_k = job->picks.top_k, count = job->picks.rows * top_k;
    uint32_t *rows = TRIAL_ARRAY(trial, uint32_t, count);
    for (uint32_t i = 0; i < count; i++) rows[i] = i / top_k;
    struct multiplication by_pick = *job;
    by_pick.in = chosen_rows(trial, job->in, shape->inputs, rows, count);
    by_pick.in_by_pick = true;
    expect_same(trial, "inputs by pick", multiplication_run(trial, &by_pick), whole, result_count(job));

    struct weights one = {*shape, weights_output(&job->weights, (size_t)expert * shape->outputs),
                          job->weights.orders + (size_t)expert * shape->inputs};
    one.shape.experts = 0;
    struct multiplication alone = multiplication_create(trial, one, 1, 1);
    alone.in = job->in, alone.epilogue = job->epilogue;
    if (job->bias) alone.bias = job->bias + (size_t)expert * shape->outputs;
    expect_same(trial, "an expert alone", multiplication_run(trial, &alone), whole, result_count(&alone));
}

/* ---- Cases */

static void check_exact_product(struct trial *trial, struct multiplication job)
{
    const uint32_t inputs = job.weights.shape.inputs;
    float *in = TRIAL_ARRAY(trial, float, (size_t)job.picks.rows *inputs);
    for (size_t row = 0; row < job.picks.rows; row++) draw_exact_row(trial, in + row * inputs, &job.weights);
    job.in = in;
    expect_close(trial, "exact product", multiplication_run(trial, &job), result_count(&job),
                 product_tolerance(trial, job.epilogue, inputs, false));
}

static void check_product(struct trial *trial, const void *argument)
{
    const struct quantized_shape *shape = argument;
    const enum matrix_format format = shape->matrix.format;
    struct multiplication job = multiplication_create(
        trial, weights_random(trial, shape->matrix, GRAIN_EXACT), shape->rows, shape->top_k);
    job.epilogue = shape->epilogue;
    if (shape->bias) job.bias = random_bias(trial, weights_output_count(&job.weights), shape->epilogue);
    if (format == MATRIX_CODED || format == MATRIX_PLAIN) check_exact_product(trial, job);
    if (!trial->reference) return;

    job.weights = weights_random(trial, shape->matrix, GRAIN_ROUGH);
    weights_refill(trial, job.matrix, &job.weights);
    job.in = rough_rows(trial, shape->rows, shape->matrix.inputs);
    check_sums(trial, job, checked_weights(trial, &job.weights));
    const float *whole = multiplication_run(trial, &job);
    expect_as_peer(trial, "rough product", whole, result_count(&job));
    if (format == MATRIX_DRAFT) return; /* Whose bits may depend on anything. */
    check_fewer_rows(trial, &job, whole);
    check_share(trial, &job, whole);
    check_neighbours(trial, job, whole);
    if (shape->matrix.experts) check_picks_as_rows(trial, &job, whole);
}

/* With a plain table of positions, tokens past the table, and padding. */
static void check_embed(struct trial *trial, const void *argument)
{
    enum { ROWS = 40 };
    const struct matrix_shape *shape = argument, positions = {ROWS, shape->inputs, ROWS, .type = NUMBER_BF16};
    const struct weights table = weights_random(trial, *shape, GRAIN_EXACT);
    const struct sequence_tables tables = tables_create(trial, 1, ROWS, shape->outputs * 5 / 4);
    const struct grid out =
        grid_create(trial, (struct grid){NUMBER_F32, ROWS + PADDING_ROWS, shape->inputs, .margin = 3}, NULL);
    struct embed_args args = {
        .out = out.first, .out_stride = out.stride, .table = weights_upload(trial, &table)};
    args.positions = device_matrix(trial, positions, random_weights(trial, ROWS, shape->inputs));
    args.batch =
        batch_create(trial, tables, &(struct piece){0, 0, ROWS}, 1, (struct batch_style){.padded = true});
    trial->backend->ops->embed(trial->backend, &args);
    expect_close(trial, "embeddings", grid_read(trial, out), (size_t)ROWS * shape->inputs,
                 (struct tolerance){0, 0});
}

enum { WHOLE_ROW = 1 << 20 };

#define CASE(name, size, rows, top_k, stack, inputs, outputs, weights, ...)            \
    {                                                                                  \
        name, SIZE_##size, check_product, &(const struct quantized_shape)              \
        {                                                                              \
            rows, top_k, {outputs, inputs, outputs, .experts = stack, UNWRAP weights}, \
                .epilogue = __VA_ARGS__                                                \
        }                                                                              \
    }
#define UNWRAP(...) __VA_ARGS__
#define PRODUCT(name, size, rows, inputs, outputs, weights, ...)                                         \
    CASE("quantized/matmul/" name "/" #rows "x" #inputs "x" #outputs, size, rows, 1, 0, inputs, outputs, \
         (weights), __VA_ARGS__)
#define STACK(name, size, rows, top_k, experts, inputs, outputs, weights, ...)                              \
    CASE("quantized/grouped/" name "/" #rows "x" #top_k "of" #experts "x" #inputs "x" #outputs, size, rows, \
         top_k, experts, inputs, outputs, (weights), __VA_ARGS__)
#define EMBED(name, inputs, outputs, weights)                                          \
    {                                                                                  \
        "quantized/embed/" name, SIZE_SMALL, check_embed, &(const struct matrix_shape) \
        {                                                                              \
            outputs, inputs, outputs, weights                                          \
        }                                                                              \
    }
#define BIAS .bias = true

const struct kernel_case quantized_cases[] = {
    PRODUCT("int8", SMALL, 18, 128, 83, CODED(INT8, BF16, 32), EPILOGUE_STORE),
    PRODUCT("int8-zeros", SMALL, 6, 288, 42, CODED(INT8, F16, 128, ZEROS), EPILOGUE_GELU, BIAS),
    PRODUCT("int8-row", SMALL, 70, 96, 34, CODED(INT8, F32, WHOLE_ROW, ZEROS), EPILOGUE_SWIGLU),
    PRODUCT("int8-ragged", SMALL, 5, 72, 21, CODED(INT8, E8M0, 64, ZEROS, ORDER), EPILOGUE_STORE),
    PRODUCT("int4", SMALL, 10, 256, 70, CODED(INT4, F16, 128), EPILOGUE_GEGLU),
    PRODUCT("int4-zeros", SMALL, 35, 160, 67, CODED(INT4, F16, 64, ZEROS), EPILOGUE_STORE, BIAS),
    PRODUCT("int4-order", SMALL, 9, 192, 50, CODED(INT4, BF16, 32, ZEROS, ORDER), EPILOGUE_SWIGLU),
    PRODUCT("int4-deep", SMALL, 5, 2144, 18, CODED(INT4, F32, 96, ZEROS), EPILOGUE_STORE),
    PRODUCT("int8-deep", SMALL, 4, 2144, 18, CODED(INT8, F32, 96, ZEROS), EPILOGUE_STORE),
    PRODUCT("int4-ragged", SMALL, 4, 80, 33, CODED(INT4, F16, 32, ZEROS), EPILOGUE_STORE),
    PRODUCT("int4-odd", SMALL, 4, 37, 33, CODED(INT4, F32, 64), EPILOGUE_STORE),
    PRODUCT("fp8", SMALL, 18, 320, 38, CODED(FP8, F32, 128), EPILOGUE_STORE),
    PRODUCT("fp8-row", SMALL, 7, 96, 132, CODED(FP8, BF16, 96), EPILOGUE_SWIGLU),
    PRODUCT("fp8-ragged", SMALL, 70, 56, 19, CODED(FP8, E8M0, 32, ORDER), EPILOGUE_STORE),
    PRODUCT("fp4", SMALL, 18, 160, 72, CODED(FP4, E8M0, 32), EPILOGUE_CLAMPED_SWIGLU, BIAS),
    PRODUCT("fp4-ragged", SMALL, 70, 104, 17, CODED(FP4, F16, 64), EPILOGUE_STORE),
    PRODUCT("to-int8", SMALL, 10, 160, 70, ROUNDED(INT8, BF16), EPILOGUE_SWIGLU),
    PRODUCT("to-int8-ragged", SMALL, 4, 88, 67, ROUNDED(INT8, F32), EPILOGUE_STORE),
    PRODUCT("to-int4", SMALL, 10, 160, 70, ROUNDED(INT4, F16), EPILOGUE_STORE, BIAS),
    PRODUCT("to-draft", SMALL, 6, 128, 70, ROUNDED(DRAFT, F32), EPILOGUE_STORE),
    PRODUCT("refilled-plain", SMALL, 4, 96, 70, ROUNDED(PLAIN, F32), EPILOGUE_STORE),
    STACK("int8-order", SMALL, 6, 2, 4, 96, 22, CODED(INT8, F16, 64, ZEROS, ORDER), EPILOGUE_STORE),
    STACK("int4-order", SMALL, 10, 2, 5, 160, 36, CODED(INT4, F16, 32, ZEROS, ORDER), EPILOGUE_SWIGLU),
    STACK("fp8", SMALL, 6, 2, 3, 192, 21, CODED(FP8, F32, 128), EPILOGUE_STORE, BIAS),
    STACK("fp4", SMALL, 6, 2, 4, 160, 40, CODED(FP4, E8M0, 32), EPILOGUE_CLAMPED_SWIGLU, BIAS),
    STACK("to-int4", SMALL, 5, 2, 3, 64, 66, ROUNDED(INT4, BF16), EPILOGUE_GEGLU),
    STACK("to-draft", SMALL, 5, 2, 3, 96, 35, ROUNDED(DRAFT, BF16), EPILOGUE_STORE),
    EMBED("int8", 96, 70, CODED(INT8, F32, 64, ZEROS)),
    EMBED("fp4", 64, 19, CODED(FP4, E8M0, 32)),

    PRODUCT("int8", MEDIUM, 270, 192, 132, CODED(INT8, F16, 64, ZEROS), EPILOGUE_GEGLU),
    PRODUCT("int8-deep", MEDIUM, 20, 2080, 40, CODED(INT8, F32, WHOLE_ROW), EPILOGUE_STORE),
    PRODUCT("int4", MEDIUM, 270, 288, 131, CODED(INT4, BF16, 128, ZEROS, ORDER), EPILOGUE_STORE, BIAS),
    PRODUCT("int4-row", MEDIUM, 20, 1120, 66, CODED(INT4, E8M0, 1120, ZEROS), EPILOGUE_CLAMPED_SWIGLU, BIAS),
    PRODUCT("fp8", MEDIUM, 140, 1088, 34, CODED(FP8, F16, 64), EPILOGUE_GELU, BIAS),
    PRODUCT("fp4", MEDIUM, 140, 160, 132, CODED(FP4, F32, 128, ORDER), EPILOGUE_SWIGLU),
    PRODUCT("fp4-deep", MEDIUM, 10, 2880, 20, CODED(FP4, BF16, 32), EPILOGUE_STORE),
    PRODUCT("to-int8", MEDIUM, 140, 96, 150, ROUNDED(INT8, F16), EPILOGUE_STORE),
    PRODUCT("to-int4", MEDIUM, 140, 101, 150, ROUNDED(INT4, F32), EPILOGUE_SWIGLU),
    STACK("int4-order", MEDIUM, 160, 2, 5, 128, 68, CODED(INT4, F32, 64, ZEROS, ORDER), EPILOGUE_GELU, BIAS),
    STACK("fp4", MEDIUM, 160, 2, 5, 96, 68, CODED(FP4, E8M0, 32), EPILOGUE_STORE, BIAS),
    STACK("to-int8-ragged", MEDIUM, 70, 3, 6, 75, 36, ROUNDED(INT8, BF16), EPILOGUE_SWIGLU),

    PRODUCT("int4-order", LARGE, 300, 4096, 1024, CODED(INT4, F16, 128, ZEROS, ORDER), EPILOGUE_STORE),
    PRODUCT("fp8", LARGE, 70, 2048, 6144, CODED(FP8, F32, 128), EPILOGUE_SWIGLU),
    PRODUCT("to-int8", LARGE, 18, 576, 49152, ROUNDED(INT8, BF16), EPILOGUE_STORE),
    PRODUCT("to-int4", LARGE, 140, 14336, 512, ROUNDED(INT4, BF16), EPILOGUE_STORE),
    STACK("fp4", LARGE, 20, 4, 6, 2880, 1440, CODED(FP4, E8M0, 32), EPILOGUE_CLAMPED_SWIGLU, BIAS),
    {0},
};
