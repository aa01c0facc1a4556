#include "common/numbers.h"
#include "tests/unit/unit.h"
#include "worker/mode.h"

#define PLAIN             \
    {                     \
        .number_bytes = 4 \
    }
#define CODED(type)                                                    \
    {                                                                  \
        2, .coded_dense = 1, .coded_experts = 1, .codes = 1U << (type) \
    }
#define MXFP4                                          \
    {                                                  \
        2, .coded_experts = 1, .codes = 1U << CODE_FP4 \
    }
#define INT8_FLAGS "--quantize int8 --activations int8; --quantize int4 --activations int8"

enum { F32 = CHOOSE_ACTIVATIONS_F32, BF16 = CHOOSE_ACTIVATIONS_BF16, INT8 = CHOOSE_ACTIVATIONS_INT8 };

static const struct {
    uint32_t quantize, activations;
    struct stored_weights stored;
    struct weight_bits bits;
    const char *faster; /* With bf16 dot products, and a 16-bit cache. */
} modes[] = {
    {QUANTIZE_NONE, CHOOSE_ACTIVATIONS_AUTO, PLAIN, {32, 32, 32}, "--activations bf16; " INT8_FLAGS},
    {QUANTIZE_NONE, BF16, PLAIN, {16, 16, 16}, INT8_FLAGS},
    {QUANTIZE_INT8, BF16, PLAIN, {8.5, 8.5, 8.5}, "--activations int8; --quantize int4 --activations int8"},
    {QUANTIZE_INT8, INT8, PLAIN, {8.5, 8.5, 8.5}, "--quantize int4"},
    {QUANTIZE_INT4, INT8, PLAIN, {4.5, 4.5, 8.5}, ""},
    {QUANTIZE_NONE, F32, CODED(CODE_FP8), {8.5, 8.5, 16}, "--activations bf16"},
    {QUANTIZE_NONE, BF16, CODED(CODE_INT4), {4.5, 4.5, 16}, "--activations int8"},
    {QUANTIZE_NONE, INT8, CODED(CODE_INT8), {8.5, 8.5, 16}, ""},
    {QUANTIZE_NONE, INT8, MXFP4, {16, 4.5, 16}, ""},
    {QUANTIZE_NONE, BF16, {2, 1U << CODE_FP8, .coded_dense = 0.5}, {12.25, 16, 16}, ""},
};

static struct mode mode_of(int index)
{
    const struct settings settings = {.quantize = modes[index].quantize,
                                      .activations = modes[index].activations};
    struct mode mode;
    struct error err;
    ck_assert_msg(mode_choose(&settings, true, modes[index].stored, &mode, &err), "%s", err.message);
    return mode;
}

static void assert_faster(struct mode mode, enum kv_cache_type type, struct cpu_abilities cpu,
                          const char *expected)
{
    struct buffer flags = {0};
    mode_list_faster_flags(&mode, type, cpu, &flags);
    ck_assert_str_eq(flags.size ? flags.data : "", expected);
    buffer_free(&flags);
}

START_TEST(a_mode_has_its_bits_and_its_faster_flags)
{
    const struct mode mode = mode_of(_i);
    const struct weight_bits bits = mode_weight_bits(&mode);
    ck_assert_mem_eq(&bits, &modes[_i].bits, sizeof bits);
    assert_faster(mode, KV_CACHE_F16, (struct cpu_abilities){true, true}, modes[_i].faster);
}

START_TEST(faster_flags_are_those_that_the_cpu_has_instructions_for)
{
    assert_faster(mode_of(0), KV_CACHE_AUTO, (struct cpu_abilities){.vectors = true},
                  INT8_FLAGS "; --kv-cache-type f16, at long contexts");
    assert_faster(mode_of(0), KV_CACHE_AUTO, (struct cpu_abilities){0}, "");
}

START_TEST(int8_activations_need_integer_weights)
{
    const struct settings settings = {.activations = INT8};
    struct mode mode;
    struct error err;
    ck_assert(!mode_choose(&settings, true, (struct stored_weights)PLAIN, &mode, &err));
    ck_assert_ptr_nonnull(strstr(err.message, "add --quantize int8 or int4"));
    ck_assert(!mode_choose(&settings, true, (struct stored_weights)CODED(CODE_FP8), &mode, &err));
    ck_assert_ptr_nonnull(strstr(err.message, "FP8; use --activations bf16"));
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_mode_has_its_bits_and_its_faster_flags, 0, COUNT_OF(modes));
    tcase_add_test(tests, faster_flags_are_those_that_the_cpu_has_instructions_for);
    tcase_add_test(tests, int8_activations_need_integer_weights);
}
