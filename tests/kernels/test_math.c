/* kernels/math against libm's doubles and Random123. */
#include <Random123/philox.h>

#include "common/bounds.h"
#include "common/numbers.h"
#include "kernels/math/logits.h"
#include "kernels/math/noise.h"
#include "kernels/math/recurrence.h"
#include "kernels/math/rotation.h"
#include "kernels/math/routing.h"
#include "tests/unit/unit.h"

/* A prime, so that a sweep of all bit patterns meets every exponent with many fractions. */
enum { SWEEP_STEP = 4093 };

/* check's assertions are too slow for millions of passes. */
#define EXPECT(condition, input) \
    ((condition) ? (void)0 : ck_abort_msg("%s fails at %a", #condition, (double)(input)))

static double ulps_apart(float actual, double expected)
{
    int exponent;
    frexp(expected, &exponent);
    return fabs(actual - expected) / ldexp(1, MAX(exponent, FLT_MIN_EXP) - FLT_MANT_DIG);
}

static void sweep(float (*ours)(float), double (*exact)(double), float lowest, float highest,
                  double most_ulps)
{
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += SWEEP_STEP) {
        const float x = float_from_bits((uint32_t)bits);
        if (x >= lowest && x <= highest) EXPECT(ulps_apart(ours(x), exact(x)) <= most_ulps, x);
    }
}

START_TEST(exp_is_accurate)
{
    sweep(math_exp, exp, EXP_LOWEST, EXP_HIGHEST, 1);
    ck_assert(math_exp(0) == 1 && math_exp(-0.0F) == 1);
    ck_assert(isnormal(math_exp(EXP_LOWEST)) && isnormal(math_exp(EXP_HIGHEST)));
    ck_assert(math_exp(-87.01F) == 0 && math_exp(-INFINITY) == 0);
    ck_assert(math_exp(88.01F) == INFINITY && isnan(math_exp(NAN)));
}
END_TEST

START_TEST(logarithms_are_accurate)
{
    sweep(math_log, log, FLT_TRUE_MIN, FLT_MAX, 2);
    sweep(math_log1p, log1p, -1 + 0x1p-24F, FLT_MAX, 2);
    ck_assert_uint_eq(float_to_bits(math_log(1)), 0);
    ck_assert_uint_eq(float_to_bits(math_log1p(0)), 0);
    ck_assert(math_log(0) == -INFINITY && math_log(-0.0F) == -INFINITY && math_log1p(-1) == -INFINITY);
    ck_assert(math_log(INFINITY) == INFINITY && math_log1p(INFINITY) == INFINITY);
    ck_assert(isnan(math_log(-1)) && isnan(math_log(NAN)) && isnan(math_log1p(-2)) && isnan(math_log1p(NAN)));
}
END_TEST

START_TEST(activations_are_accurate)
{
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += SWEEP_STEP) {
        const float x = float_from_bits((uint32_t)bits);
        if (!isfinite(x)) continue;
        const double silu = x / (1 + exp(-(double)x));
        const double gelu = 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
        EXPECT(fabs(math_silu(x) - silu) <= 3e-7 * fabs(silu) + 1e-35, x);
        EXPECT(fabs(math_gelu(x) - gelu) <= 3e-7 * fabs(gelu) + 3e-8, x);
    }
    ck_assert(isnan(math_silu(NAN)) && isnan(math_gelu(NAN)));
}
END_TEST

static double softplus(double x)
{
    return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

START_TEST(recurrent_gates_are_accurate)
{
    sweep(math_softplus, softplus, EXP_LOWEST, FLT_MAX, 3);
    sweep(math_sigmoid, sigmoid, EXP_LOWEST, FLT_MAX, 3);
    ck_assert(math_softplus(-FLT_MAX) == 0 && math_softplus(INFINITY) == INFINITY &&
              isnan(math_softplus(NAN)));
    ck_assert(math_sigmoid(-FLT_MAX) == 0 && math_sigmoid(INFINITY) == 1 && isnan(math_sigmoid(NAN)));
    ck_assert(delta_decay(3, 0, FLT_MAX) == 0 && delta_decay(3, 0, -FLT_MAX) == 1);
    ck_assert(delta_decay(-100, 0, FLT_MAX) == 1 && isnan(delta_decay(0, 0, NAN)));
}
END_TEST

START_TEST(tanh_is_accurate)
{
    sweep(math_tanh, tanh, -FLT_MAX, FLT_MAX, 3);
    ck_assert(math_tanh(INFINITY) == 1 && math_tanh(-INFINITY) == -1 && isnan(math_tanh(NAN)));
    ck_assert(math_softcap(FLT_MAX, 0.5F) == 0.5F && isnan(math_softcap(-INFINITY, 30)));
}
END_TEST

START_TEST(the_clamped_gate_is_accurate)
{
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += SWEEP_STEP) {
        const float x = float_from_bits((uint32_t)bits);
        if (!isfinite(x)) continue;
        const double gate = fmin(x, 7) / (1 + exp(-1.702 * fmin(x, 7))), up = fmax(fmin(x, 7), -7) + 1;
        EXPECT(fabs(math_clamped_swiglu(x, 0) - gate) <= 3e-7 * fabs(gate) + 3e-8, x);
        EXPECT(fabs(math_clamped_swiglu(1, x) - up / (1 + exp(-1.702))) <= 3e-7 * fabs(up), x);
    }
    ck_assert(isnan(math_clamped_swiglu(NAN, 1)) && isnan(math_clamped_swiglu(1, NAN)));
}
END_TEST

START_TEST(routing_keys_order_by_merit_then_by_index)
{
    static const float rising[] = {NAN, -INFINITY, -1, -FLT_TRUE_MIN, 0, FLT_TRUE_MIN, 1, INFINITY};
    for (size_t i = 0; i < COUNT_OF(rising); i++) {
        const uint64_t key = routing_key(rising[i], MAX_EXPERTS - 1);
        ck_assert(key > 0 && routing_key_index(key) == MAX_EXPERTS - 1 && routing_key(rising[i], 0) > key);
        if (i > 0) ck_assert(key > routing_key(rising[i - 1], 0));
    }
    ck_assert(routing_key(-0.0F, 5) == routing_key(0, 5) && routing_key(-NAN, 5) == routing_key(NAN, 5));
}
END_TEST

static float sine(float angle)
{
    return math_rotation(angle).sine;
}

static float cosine(float angle)
{
    return math_rotation(angle).cosine;
}

START_TEST(rotations_are_accurate)
{
    sweep(sine, sin, -0x1p24F, 0x1p24F, 1);
    sweep(cosine, cos, -0x1p24F, 0x1p24F, 1);
    for (int quarter_turns = 1; quarter_turns < 10000000;
         quarter_turns += 97) { /* Where reduction cancels most. */
        const float angle = (float)(quarter_turns * M_PI_2);
        EXPECT(ulps_apart(sine(angle), sin((double)angle)) <= 1 &&
                   ulps_apart(cosine(angle), cos((double)angle)) <= 1,
               angle);
    }
}
END_TEST

struct format {
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
    int fraction_bits, exponent_bias;
};

static const struct format formats[] = {{bf16_to_float, bf16_from_float, 7, 127},
                                        {f16_to_float, f16_from_float, 10, 15}};

/* By the definition, for a positive pattern. That of infinity gives the next power of two. */
static double value_of(const struct format *format, int bits)
{
    const int unit = 1 << format->fraction_bits, exponent = bits / unit;
    return ldexp(bits % unit + (exponent > 0 ? unit : 0),
                 MAX(exponent, 1) - format->exponent_bias - format->fraction_bits);
}

START_TEST(halves_convert_exactly_and_round_to_even)
{
    const struct format *format = &formats[_i];
    const uint16_t infinity = (uint16_t)((2 * format->exponent_bias + 1) << format->fraction_bits);
    for (uint16_t bits = 0; bits < infinity; bits++) {
        const float value = (float)value_of(format, bits);
        const float middle = (float)((value + value_of(format, bits + 1)) / 2);
        EXPECT(format->widen(bits) == value && format->narrow(value) == bits, value);
        EXPECT(format->widen(bits | 0x8000) == -value && format->narrow(-value) == (bits | 0x8000), value);
        EXPECT(format->narrow(nextafterf(middle, 0)) == bits, middle);
        EXPECT(format->narrow(middle) == bits + bits % 2, middle);
        EXPECT(format->narrow(nextafterf(middle, INFINITY)) == bits + 1, middle);
    }
    ck_assert(format->widen(infinity) == INFINITY && format->narrow(INFINITY) == infinity);
    ck_assert(format->narrow(FLT_MAX) == infinity && isnan(format->widen(infinity + 1)));
    ck_assert(isnan(format->widen(format->narrow(float_from_bits(FLOAT_INFINITY_BITS + 1)))));
    ck_assert(isnan(format->widen(format->narrow(float_from_bits(UINT32_MAX)))));
}
END_TEST

START_TEST(operands_are_bf16_from_two_to_the_minus_56_on)
{
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += SWEEP_STEP) {
        const float x = float_from_bits((uint32_t)bits);
        if (!isfinite(x)) continue;
        const double step = x == 0 ? 1 : ldexp(1, ilogbf(x) - 7), rounded = rint(x / step) * step;
        const float expected = fabsf(x) < 0x1p-56F       ? 0
                               : fabs(rounded) > FLT_MAX ? copysignf(INFINITY, x)
                                                         : (float)rounded;
        EXPECT(float_to_bits(bf16_operand(x)) == float_to_bits(expected), x);
    }
    ck_assert(bf16_operand(-0x1p-56F) == -0x1p-56F && bf16_operand(nextafterf(0x1p-56F, 0)) == 0);
    ck_assert(bf16_operand(0x1.01p0F) == 1 && bf16_operand(0x1.03p0F) == 0x1.04p0F);
    ck_assert(!signbit(bf16_operand(-0.0F)) && bf16_operand(-INFINITY) == -INFINITY);
    ck_assert(isnan(bf16_operand(float_from_bits(FLOAT_INFINITY_BITS + 1))));
}
END_TEST

START_TEST(noise_is_philox_with_the_specified_counter)
{
    philox4x32_ctr_t random = {{0}};
    for (uint32_t i = 0; i < 10000; i++) {
        const struct noise_source source = {.seed_low = random.v[0],
                                            .seed_high = random.v[1],
                                            .choice = random.v[2],
                                            .position = random.v[3]};
        const philox4x32_ctr_t counter = {{i, source.position, source.choice, 0}};
        random = philox4x32_R(10, counter, (philox4x32_key_t){{source.seed_low, source.seed_high}});
        const struct philox_block ours = noise_words(source, i);
        EXPECT(memcmp(ours.words, random.v, sizeof ours.words) == 0, i);
    }
}
END_TEST

START_TEST(bounds_of_the_draw_never_hide_a_winner)
{
    ck_assert(noise_uniform(0) == 0x1p-33F && noise_uniform(UINT32_MAX) == 1 - 0x1p-24F);
    for (uint64_t word = 0; word <= UINT32_MAX; word += word / 3000 + 1) {
        const float uniform = noise_uniform((uint32_t)word);
        EXPECT(fabs(draw_score(0, uniform) + log(-log1p(-(double)uniform))) < 2e-6, uniform);
        EXPECT(draw_score(0, uniform) < DRAW_GREATEST_NOISE, uniform);
        for (int step = 0; step < 9; step++) { /* Even against a leader that it only ties. */
            const float scaled = -3.1F * (float)step;
            EXPECT(uniform <= math_exp(scaled) * draw_bound_factor(draw_score(scaled, uniform)), uniform);
        }
    }
}
END_TEST

START_TEST(keys_order_by_logit_then_by_id)
{
    static const float rising[] = {-INFINITY, -FLT_MAX, -1, -FLT_TRUE_MIN, 0, FLT_TRUE_MIN, 1, 1.5F, FLT_MAX};
    for (size_t i = 0; i < COUNT_OF(rising); i++) {
        const uint64_t key = logit_key(rising[i], MAX_VOCABULARY - 1);
        ck_assert(key > 0 && key_logit(key) == rising[i] && key_id(key) == MAX_VOCABULARY - 1);
        ck_assert(logit_key(rising[i], 0) > key);
        if (i > 0) ck_assert(key > logit_key(rising[i - 1], 0));
    }
    ck_assert_uint_eq(logit_key(-0.0F, 5), logit_key(0, 5));
}
END_TEST

START_TEST(top_p_always_keeps_something_and_never_asks_for_too_much)
{
    const uint64_t totals[] = {weight_mass(1), MAX_VOCABULARY * weight_mass(1) - 1};
    for (size_t i = 0; i < COUNT_OF(totals); i++) {
        ck_assert_uint_eq(top_p_mass(totals[i], FLT_TRUE_MIN), 1);
        ck_assert_uint_lt(top_p_mass(totals[i], 1 - 0x1p-24F), totals[i]);
    }
    ck_assert_uint_eq(top_p_mass(4 * weight_mass(1), 0.5F), 2 * weight_mass(1));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, exp_is_accurate);
    tcase_add_test(tests, logarithms_are_accurate);
    tcase_add_test(tests, activations_are_accurate);
    tcase_add_test(tests, recurrent_gates_are_accurate);
    tcase_add_test(tests, tanh_is_accurate);
    tcase_add_test(tests, the_clamped_gate_is_accurate);
    tcase_add_test(tests, routing_keys_order_by_merit_then_by_index);
    tcase_add_test(tests, rotations_are_accurate);
    tcase_add_loop_test(tests, halves_convert_exactly_and_round_to_even, 0, COUNT_OF(formats));
    tcase_add_test(tests, operands_are_bf16_from_two_to_the_minus_56_on);
    tcase_add_test(tests, noise_is_philox_with_the_specified_counter);
    tcase_add_test(tests, bounds_of_the_draw_never_hide_a_winner);
    tcase_add_test(tests, keys_order_by_logit_then_by_id);
    tcase_add_test(tests, top_p_always_keeps_something_and_never_asks_for_too_much);
}
