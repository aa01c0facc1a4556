/* What the CPU's coarser formats lose: weights that it rounds to codes, and the 16-bit cache. */
#include "kernels/cpu/cpu.h"
#include "tests/kernels/cpu/attention.h"
#include "tests/kernels/weights.h"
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

/* ---- Weights */

enum { OUTPUTS = 150, INPUTS = 9 * CODE_BLOCK_INPUTS + 5 };

/* Plain rounding to 16 levels, with the largest weight of each group at level -8. */
static double plain_error(const float *row, size_t input)
{
    const size_t first = input - input % CODE_BLOCK_INPUTS;
    double extreme = 0;
    for (size_t i = first; i < MIN(first + CODE_BLOCK_INPUTS, INPUTS); i++)
        if (fabsf(row[i]) > fabs(extreme)) extreme = row[i];
    return fmin(round(row[input] / extreme * -8), 7) * extreme / -8 - row[input];
}

static void compare_with_plain_rounding(struct trial *trial, const void *format)
{
    float *given = TRIAL_ARRAY(trial, float, OUTPUTS *INPUTS);
    for (size_t i = 0; i < 12 * OUTPUTS * INPUTS; i++)
        given[i / 12] += random_float(trial, 0.02F); /* Near normal. */
    const struct weights weights = {
        {OUTPUTS, INPUTS, OUTPUTS, NUMBER_F32, .format = *(const enum matrix_format *)format},
        .outputs = (uint8_t *)given};
    const float *kept = weights_as_kept(trial, &weights);
    double squares = 0, plain_squares = 0;
    for (size_t i = 0; i < OUTPUTS * INPUTS; i++) {
        squares += pow(kept[i] - given[i], 2);
        plain_squares += pow(plain_error(given + i - i % INPUTS, i % INPUTS), 2);
    }
    REQUIRE(trial, squares < 0.92 * plain_squares);
}

static const enum matrix_format four_bit_formats[] = {MATRIX_INT4, MATRIX_DRAFT};

START_TEST(four_bit_weights_beat_plain_rounding)
{
    struct trial trial =
        run_on((struct cpu_options){.threads = 3}, compare_with_plain_rounding, &four_bit_formats[_i]);
    trial_release(&trial);
}
END_TEST

/* The first two outputs each have one such weight. */
static void multiply_by_non_numbers(struct trial *trial, const void *format)
{
    const struct matrix_shape shape = {OUTPUTS, INPUTS, OUTPUTS, NUMBER_F32,
                                       .format = *(const enum matrix_format *)format};
    const struct weights weights = weights_random(trial, shape, GRAIN_EXACT);
    ((float *)weights_output(&weights, 0))[40] = NAN;
    ((float *)weights_output(&weights, 1))[INPUTS - 1] = -INFINITY;
    struct multiplication job = multiplication_create(trial, weights, 1, 1);
    job.in = random_floats(trial, INPUTS, 1);
    const float *results = multiplication_run(trial, &job);
    for (size_t i = 0; i < OUTPUTS; i++) REQUIRE(trial, (bool)isfinite(results[i]) == (i >= 2));
}

START_TEST(codes_do_not_hide_a_weight_that_is_not_finite)
{
    for (enum matrix_format format = MATRIX_INT8; format <= MATRIX_DRAFT; format++) {
        const struct cpu_options options = {.threads = 1, .activations = (enum activations)_i};
        struct trial trial = run_on(options, multiply_by_non_numbers, &format);
        trial_release(&trial);
    }
}
END_TEST

/* ---- The 16-bit cache */

static const struct sequence_shape attention_shapes[] = {
    {{6, 2, 64}, 0, 250, 2}, {{1, 1, 22}, 37, 0, 2}, {{7, 1, 80}, 0, 270, 2}, {{2, 2, 256}, 0, 299, 2}};

struct attention_run {
    const struct sequence_shape *shape;
    enum number_type type;
    const float **results;
};

static void attend(struct trial *trial, const void *argument)
{
    const struct attention_run *run = argument;
    *run->results = attend_to_sequence(trial, run->shape, run->type);
}

START_TEST(a_16_bit_cache_only_rounds_keys_and_values)
{
    const struct sequence_shape *shape = &attention_shapes[_i / COUNT_OF(sets)];
    const float *expected, *actual;
    struct trial wide = run_on((struct cpu_options){.threads = 1}, attend,
                               &(struct attention_run){shape, NUMBER_F16, &expected});
    struct trial narrow =
        run_on((struct cpu_options){.kernels = sets[_i % COUNT_OF(sets)], .threads = 3, .kv_16_bit = true},
               attend, &(struct attention_run){shape, NUMBER_F32, &actual});
    size_t differences = 0;
    for (size_t i = 0; i < sequence_result_count(shape); i++)
        differences += isnan(actual[i]) || float_to_bits(actual[i]) != float_to_bits(expected[i]);
    ck_assert_uint_eq(differences, 0);
    trial_release(&wide);
    trial_release(&narrow);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, four_bit_weights_beat_plain_rounding, 0, COUNT_OF(four_bit_formats));
    tcase_add_loop_test(tests, codes_do_not_hide_a_weight_that_is_not_finite, ACTIVATIONS_F32,
                        ACTIVATIONS_INT8 + 1);
    tcase_add_loop_test(tests, a_16_bit_cache_only_rounds_keys_and_values, 0,
                        COUNT_OF(sets) * COUNT_OF(attention_shapes));
}
