#include "tests/kernels/trial.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/check.h"
#include "common/memory.h"
#include "kernels/math/numbers.h"
#include "tests/kernels/device.h"

struct observation {
    const void *words;
    size_t count;
};

void trial_run(struct trial *trial, const struct kernel_case *kernel_case)
{
    for (const char *letter = kernel_case->name; *letter; letter++)
        trial->random_state = trial->random_state * 131 + (uint8_t)*letter;
    if (setjmp(trial->end) == 0) {
        kernel_case->run(trial, kernel_case->shape);
        device_check_untouched(trial);
    }
    device_release_all(trial);
}

void trial_release(struct trial *trial)
{
    arena_free(&trial->arena);
    free(trial->observations);
}

/* ---- Verdicts */

void trial_fail(struct trial *trial, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(trial->reason.message, sizeof trial->reason.message, format, arguments);
    va_end(arguments);
    trial->verdict = VERDICT_FAILED;
    longjmp(trial->end, 1);
}

void trial_skip(struct trial *trial)
{
    trial->verdict = VERDICT_SKIPPED;
    longjmp(trial->end, 1);
}

struct tolerance tolerance_of(enum number_type type)
{
    /* A 16-bit result may fall on the other side of a rounding, which is one unit in its last place. */
    const float last_place = type == NUMBER_BF16 ? 0x1p-7F : type == NUMBER_F16 ? 0x1p-10F : 0;
    return (struct tolerance){.absolute = 2e-5F, .relative = 1e-5F + last_place};
}

static uint32_t word_at(const void *words, size_t index)
{
    uint32_t word;
    memcpy(&word, (const char *)words + index * sizeof word, sizeof word);
    return word;
}

static void compare_words(struct trial *trial, const char *what, const char *other, const void *actual,
                          const void *expected, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const uint32_t a = word_at(actual, i), b = word_at(expected, i);
        if (a == b) continue;
        trial_fail(trial, "%s: word %zu of %zu is %#x (%.9g), but %s has %#x (%.9g)", what, i, count, a,
                   float_from_bits(a), other, b, float_from_bits(b));
    }
}

void expect_same(struct trial *trial, const char *what, const void *actual, const void *expected,
                 size_t count)
{
    compare_words(trial, what, "the first result", actual, expected, count);
}

static const void *observed_by(const struct trial *other, size_t index, size_t count)
{
    CHECK(index < other->observation_count && other->observations[index].count == count);
    return other->observations[index].words;
}

void expect_as_peer(struct trial *trial, const char *what, const void *words, size_t count)
{
    const size_t index = trial->observation_count++;
    RESERVE(trial->observations, trial->observation_capacity, trial->observation_count);
    void *copy = memcpy(TRIAL_ARRAY(trial, uint32_t, count), words, count * sizeof(uint32_t));
    trial->observations[index] = (struct observation){copy, count};
    if (trial->peer)
        compare_words(trial, what, "the first subject", words, observed_by(trial->peer, index, count), count);
}

/* Records the words, and returns what the reference recorded at this point. */
static const void *observe(struct trial *trial, const char *what, const void *words, size_t count)
{
    expect_as_peer(trial, what, words, count);
    return observed_by(trial->reference ? trial->reference : trial, trial->observation_count - 1, count);
}

void expect_words(struct trial *trial, const char *what, const uint32_t *words, size_t count)
{
    compare_words(trial, what, "the reference", words, observe(trial, what, words, count), count);
}

void expect_close(struct trial *trial, const char *what, const float *values, size_t count,
                  struct tolerance tolerance)
{
    const float *expected = observe(trial, what, values, count);
    for (size_t i = 0; i < count; i++) {
        const float allowed = tolerance.absolute + tolerance.relative * fabsf(expected[i]);
        if (isinf(expected[i]) ? values[i] == expected[i] : fabsf(values[i] - expected[i]) <= allowed)
            continue;
        trial_fail(trial, "%s: number %zu of %zu is %.9g, but the reference has %.9g", what, i, count,
                   values[i], expected[i]);
    }
}

void expect_close_or_nan(struct trial *trial, const char *what, const float *values, size_t count,
                         struct tolerance tolerance)
{
    uint32_t *is_nan = TRIAL_ARRAY(trial, uint32_t, count);
    float *numbers = TRIAL_ARRAY(trial, float, count);
    for (size_t i = 0; i < count; i++) {
        is_nan[i] = isnan(values[i]) != 0;
        numbers[i] = is_nan[i] ? 0 : values[i];
    }
    expect_words(trial, "whether it is NaN", is_nan, count);
    expect_close(trial, what, numbers, count, tolerance);
}

/* ---- Host memory and random numbers */

/* The high half of Knuth's 64-bit linear congruential generator. */
uint32_t random_word(struct trial *trial)
{
    trial->random_state = trial->random_state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(trial->random_state >> 32);
}

uint32_t random_below(struct trial *trial, uint32_t limit)
{
    return (uint32_t)((uint64_t)random_word(trial) * limit >> 32);
}

float random_float(struct trial *trial, float scale)
{
    return (float)(int32_t)random_word(trial) * 0x1p-31F * scale;
}

float *random_floats(struct trial *trial, size_t count, float scale)
{
    float *floats = TRIAL_ARRAY(trial, float, count);
    for (size_t i = 0; i < count; i++) floats[i] = random_float(trial, scale);
    return floats;
}

float *random_factors(struct trial *trial, size_t count, float scale)
{
    float *floats = random_floats(trial, count, scale);
    for (size_t i = 0; trial->rounds_factors && i < count; i++) floats[i] = bf16_operand(floats[i]);
    return floats;
}

uint32_t *random_permutation(struct trial *trial, uint32_t count)
{
    uint32_t *items = TRIAL_ARRAY(trial, uint32_t, count);
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t place = random_below(trial, i + 1);
        items[i] = items[place];
        items[place] = i;
    }
    return items;
}

void *chosen_rows(struct trial *trial, const void *words, size_t width, const uint32_t *rows, uint32_t count)
{
    uint32_t *chosen = TRIAL_ARRAY(trial, uint32_t, width * count);
    for (size_t i = 0; i < count; i++)
        memcpy(chosen + i * width, (const uint32_t *)words + rows[i] * width, width * sizeof *chosen);
    return chosen;
}

void *numbers_from_floats(struct trial *trial, enum number_type type, const float *floats, size_t count)
{
    void *numbers = arena_allocate(&trial->arena, count, number_bytes(type));
    for (size_t i = 0; i < count; i++) number_write(numbers, type, i, floats[i]);
    return numbers;
}
