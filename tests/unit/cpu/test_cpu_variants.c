/* The two kinds of rounding that only the CPU offers: low-bit weights and the 16-bit cache. */
#include "common/bounds.h"
#include "common/numbers.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/matrix.h"
#include "kernels/math/formats.h"
#include "tests/kernels/batches.h"
#include "tests/kernels/picks.h"
#include "tests/unit/unit.h"

static const char *const sets[] = {"auto", "portable"};

/* The result holds what `run` allocated until it is released. */
static struct trial run_on(struct cpu_options options, void (*run)(struct trial *, const void *),
                           const void *argument)
{
    struct trial trial = {0};
    trial.backend = cpu_backend_create(&options, &trial.reason);
    ck_assert_ptr_nonnull(trial.backend);
    trial_run(&trial, &(struct kernel_case){.name = "variant", .run = run, .shape = argument});
    trial.backend->ops->destroy(trial.backend);
    ck_assert_msg(trial.verdict == VERDICT_PASSED, "%s", trial.reason.message);
    return trial;
}

static void check_on(const char *set, void (*run)(struct trial *, const void *))
{
    struct trial trial = run_on((struct cpu_options){.kernels = set, .threads = 3}, run, NULL);
    trial_release(&trial);
}

/* ---- Low-bit weights */

enum { OUTPUTS = 150, INPUTS = 9 * LOW_BIT_INPUTS + 5, WEIGHTS = OUTPUTS * INPUTS };

static float *multiply(struct trial *trial, const float *weights, const float *in, uint32_t rows)
{
    device_reserve(trial,
                   (struct backend_demand){.rows = rows, .matmul_inputs = INPUTS, .matmul_outputs = OUTPUTS});
    const struct matrix_shape shape = {OUTPUTS, INPUTS, OUTPUTS, NUMBER_F32, .format = MATRIX_DRAFT};
    const struct grid out = grid_create(trial, (struct grid){.rows = rows, .width = OUTPUTS}, NULL);
    const struct matmul_args args = {.out = out.first,
                                     .out_stride = out.stride,
                                     .in = device_floats(trial, in, rows * INPUTS),
                                     .weights = device_matrix(trial, shape, weights),
                                     .rows = rows};
    trial->backend->ops->matmul(trial->backend, &args);
    return grid_read(trial, out);
}

/* Reads the weights back, as [inputs, outputs], by multiplying with the identity. */
static float *rounded_weights(struct trial *trial, const float *weights)
{
    float *identity = TRIAL_ARRAY(trial, float, INPUTS *INPUTS);
    for (size_t i = 0; i < INPUTS; i++) identity[i * INPUTS + i] = 1;
    return multiply(trial, weights, identity, INPUTS);
}

/* Plain rounding to 16 levels, with the largest weight of each stretch at level -8. */
static double plain_error(const float *row, size_t input)
{
    const size_t first = input - input % LOW_BIT_INPUTS;
    double extreme = 0;
    for (size_t i = first; i < MIN(first + LOW_BIT_INPUTS, INPUTS); i++)
        if (fabsf(row[i]) > fabs(extreme)) extreme = row[i];
    return fmin(round(row[input] / extreme * -8), 7) * extreme / -8 - row[input];
}

static void compare_with_plain_rounding(struct trial *trial, const void *unused)
{
    (void)unused;
    float *weights = TRIAL_ARRAY(trial, float, WEIGHTS);
    for (size_t i = 0; i < 12 * WEIGHTS; i++)
        weights[i / 12] += random_float(trial, 0.02F); /* Near normal. */
    const float *rounded = rounded_weights(trial, weights);
    double squares = 0, plain_squares = 0;
    for (size_t output = 0; output < OUTPUTS; output++)
        for (size_t input = 0; input < INPUTS; input++) {
            squares += pow(rounded[input * OUTPUTS + output] - weights[output * INPUTS + input], 2);
            plain_squares += pow(plain_error(weights + output * INPUTS, input), 2);
        }
    REQUIRE(trial, squares < 0.92 * plain_squares);
}

START_TEST(low_bit_weights_beat_plain_rounding)
{
    check_on(sets[_i], compare_with_plain_rounding);
}
END_TEST

/* The greatest nibbles times the greatest bytes fill the 16-bit sums. Zeros have no scale. */
static void multiply_extremes(struct trial *trial, const void *unused)
{
    (void)unused;
    float *weights = TRIAL_ARRAY(trial, float, WEIGHTS), *in = TRIAL_ARRAY(trial, float, 3 * INPUTS);
    float total = 0;
    for (size_t i = 0; i < INPUTS; i++) {
        weights[i] = i % LOW_BIT_INPUTS ? 7 : -8;
        total += weights[i];
        in[i] = -127;
        in[2 * INPUTS + i] = 127;
    }
    const float *out = multiply(trial, weights, in, 3);
    for (size_t row = 0; row < 3; row++) {
        REQUIRE(trial, out[row * OUTPUTS] == total * in[row * INPUTS]);
        for (size_t i = 1; i < OUTPUTS; i++) REQUIRE(trial, out[row * OUTPUTS + i] == 0);
    }
}

START_TEST(low_bit_sums_are_exact_at_the_extremes)
{
    check_on(sets[_i], multiply_extremes);
}
END_TEST

static void look_up_rows(struct trial *trial, const void *unused)
{
    (void)unused;
    enum { ROWS = 40 };
    const float *weights = random_floats(trial, WEIGHTS, 1), *rounded = rounded_weights(trial, weights);
    const struct sequence_tables tables = tables_create(trial, 1, ROWS, OUTPUTS);
    const struct grid out = grid_create(trial, (struct grid){.rows = ROWS, .width = INPUTS}, NULL);
    const struct embed_args args = {
        .out = out.first,
        .out_stride = out.stride,
        .table = device_matrix(
            trial, (struct matrix_shape){OUTPUTS, INPUTS, OUTPUTS, NUMBER_F32, .format = MATRIX_DRAFT},
            weights),
        .batch = batch_create(trial, tables, &(struct piece){0, 0, ROWS}, 1, (struct batch_style){0})};
    trial->backend->ops->embed(trial->backend, &args);
    const float *rows = grid_read(trial, out);
    for (size_t i = 0; i < ROWS * INPUTS; i++)
        REQUIRE(trial, fabsf(rows[i] - rounded[i % INPUTS * OUTPUTS + tables.tokens[i / INPUTS]]) < 1e-6F);
}

START_TEST(a_low_bit_table_gives_the_weights_that_it_multiplies_by)
{
    check_on(sets[_i], look_up_rows);
}
END_TEST

/* A stack's experts are rounded each by itself, wherever in a group of panels the one before ends. */
static void multiply_by_a_stack(struct trial *trial, const void *unused)
{
    (void)unused;
    enum { EXPERTS = 3, ROWS = 4 };
    const float *weights = random_floats(trial, EXPERTS * WEIGHTS, 1),
                *in = random_floats(trial, ROWS * INPUTS, 1);
    device_reserve(
        trial, (struct backend_demand){.picks = ROWS * EXPERTS, .experts = EXPERTS, .expert_inputs = INPUTS});
    const struct matrix_shape shape = {OUTPUTS, INPUTS, OUTPUTS, NUMBER_F32, MATRIX_DRAFT, EXPERTS};
    const struct grid out = grid_create(trial, (struct grid){.rows = ROWS * EXPERTS, .width = OUTPUTS}, NULL);
    const struct grouped_matmul_args args = {.out = out.first,
                                             .out_stride = out.stride,
                                             .in = in,
                                             .weights = device_matrix(trial, shape, weights),
                                             .picks = picks_random(trial, ROWS, EXPERTS, EXPERTS)};
    trial->backend->ops->grouped_matmul(trial->backend, &args);
    const float *results = grid_read(trial, out);
    for (size_t pick = 0; pick < ROWS * EXPERTS; pick++)
        expect_same(
            trial, "a pick", results + pick * OUTPUTS,
            multiply(trial, weights + args.picks.experts[pick] * WEIGHTS, in + pick / EXPERTS * INPUTS, 1),
            OUTPUTS);
}

START_TEST(a_low_bit_stack_gives_the_bits_of_each_expert_alone)
{
    check_on(sets[_i], multiply_by_a_stack);
}
END_TEST

/* ---- The 16-bit cache */

enum { POSITIONS = 300 };

static const struct attention_shape {
    struct head_shape heads;
    uint32_t window, first_row;
} attention_shapes[] = {
    {{6, 2, 64}, 0, 250}, {{1, 1, 22}, 37, 0}, {{7, 1, 80}, 0, 270}, {{2, 2, 256}, 0, 299}};

struct attention_run {
    struct attention_shape shape;
    bool rounds_first; /* Keys and values, before the back end sees them. */
    const float **results;
};

static void attend(struct trial *trial, const void *argument)
{
    const struct attention_run *run = argument;
    const struct head_shape heads = run->shape.heads;
    const uint32_t width = heads.queries * heads.size, qkv_width = width + 2 * heads.keys * heads.size;
    float *qkv = random_floats(trial, POSITIONS * qkv_width, 2);
    for (size_t i = 0; i < POSITIONS * qkv_width; i++)
        if (run->rounds_first && i % qkv_width >= width) qkv[i] = f16_to_float(f16_from_float(qkv[i]));

    struct backend *backend = trial->backend;
    device_reserve(trial, (struct backend_demand){.rows = POSITIONS});
    const struct sequence_tables tables = tables_create(trial, 1, POSITIONS, 1);
    const size_t block_bytes = backend->ops->kv_block_bytes(backend, heads, &trial->reason);
    const struct kv_layer cache = {device_output(trial, NULL, tables.block_stride * block_bytes),
                                   block_bytes};
    float *queries = device_output(trial, NULL, sizeof(float) * POSITIONS * width);
    const struct store_kv_args store = {
        .queries = queries,
        .qkv = qkv,
        .cache = cache,
        .heads = heads,
        .batch = batch_create(trial, tables, &(struct piece){0, 0, POSITIONS}, 1, (struct batch_style){0})};
    backend->ops->store_kv(backend, &store);

    const struct piece last = {0, run->shape.first_row, POSITIONS - run->shape.first_row};
    const struct grid out = grid_create(trial, (struct grid){.rows = last.count, .width = width}, NULL);
    const struct attention_args attention = {
        .out = out.first,
        .out_stride = out.stride,
        .queries = queries + last.first * width,
        .cache = cache,
        .heads = heads,
        .scale = 0.2F,
        .window = run->shape.window,
        .batch = batch_create(trial, tables, &last, 1, (struct batch_style){0})};
    backend->ops->attention(backend, &attention);
    *run->results = grid_read(trial, out);
}

START_TEST(a_16_bit_cache_only_rounds_keys_and_values)
{
    const struct attention_shape shape = attention_shapes[_i / COUNT_OF(sets)];
    const float *expected, *actual;
    struct trial wide =
        run_on((struct cpu_options){.threads = 1}, attend, &(struct attention_run){shape, true, &expected});
    struct trial narrow =
        run_on((struct cpu_options){.kernels = sets[_i % COUNT_OF(sets)], .threads = 3, .kv_16_bit = true},
               attend, &(struct attention_run){shape, false, &actual});
    size_t differences = 0;
    for (size_t i = 0; i < (POSITIONS - shape.first_row) * shape.heads.queries * shape.heads.size; i++)
        differences += isnan(actual[i]) || float_to_bits(actual[i]) != float_to_bits(expected[i]);
    ck_assert_uint_eq(differences, 0);
    trial_release(&wide);
    trial_release(&narrow);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, low_bit_weights_beat_plain_rounding, 0, COUNT_OF(sets));
    tcase_add_loop_test(tests, low_bit_sums_are_exact_at_the_extremes, 0, COUNT_OF(sets));
    tcase_add_loop_test(tests, a_low_bit_table_gives_the_weights_that_it_multiplies_by, 0, COUNT_OF(sets));
    tcase_add_loop_test(tests, a_low_bit_stack_gives_the_bits_of_each_expert_alone, 0, COUNT_OF(sets));
    tcase_add_loop_test(tests, a_16_bit_cache_only_rounds_keys_and_values, 0,
                        COUNT_OF(sets) * COUNT_OF(attention_shapes));
}
