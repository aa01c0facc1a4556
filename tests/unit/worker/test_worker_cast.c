#include "common/numbers.h"
#include "kernels/math/numbers.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/model/cast.h"

static const struct stored_tensor floats = {.usable = true, .type = NUMBER_F32};
static const struct stored_tensor doubles = {.usable = true, .doubles = true, .type = NUMBER_F32};

START_TEST(nan_and_infinity_stay_and_are_not_counted)
{
    /* All of this NaN's fraction lies in the bits that are dropped. */
    const float from[] = {float_from_bits(FLOAT_INFINITY_BITS + 1), -INFINITY, -0.0F, 1.5F, 0.1F};
    const enum number_type type = _i ? NUMBER_F16 : NUMBER_BF16;
    uint16_t to[COUNT_OF(from)];
    uint64_t rounded = 0;
    struct error err;
    ck_assert(
        cast_numbers(&(struct cast_args){from, &floats, to, type, COUNT_OF(from), &rounded, false}, &err));
    ck_assert(isnan(number_read(to, type, 0)) && number_read(to, type, 1) == -INFINITY && to[2] == 0x8000);
    ck_assert_uint_eq(rounded, 1);
}

START_TEST(a_double_beyond_every_float_is_refused)
{
    const double from[] = {1, 1e39};
    float to[COUNT_OF(from)];
    struct error err;
    ck_assert(!cast_numbers(&(struct cast_args){from, &doubles, to, NUMBER_F32, 2, NULL, false}, &err));
    assert_error(&err, "holds 1e+39, which is too large for F32");
}

START_TEST(a_double_is_rounded_once)
{
    /* As floats, all three would be ties. */
    const double from[] = {1 + 0x1p-8 + 0x1p-40, -(1 + 0x3p-8 - 0x1p-40), 1 + 0x1p-8};
    uint16_t to[COUNT_OF(from)];
    struct error err;
    ck_assert(cast_numbers(&(struct cast_args){from, &doubles, to, NUMBER_BF16, 3, NULL, false}, &err));
    ck_assert(to[0] == 0x3f81 && to[1] == 0xbf81 && to[2] == 0x3f80);
}

START_TEST(the_rounding_of_a_device_is_counted_and_left_to_it)
{
    float numbers[1000];
    for (size_t i = 0; i < COUNT_OF(numbers); i++) numbers[i] = i % 10 ? 1 : 0.1F;
    uint64_t rounded = 0;
    struct error err;
    ck_assert(cast_numbers(
        &(struct cast_args){numbers, &floats, numbers, NUMBER_F32, COUNT_OF(numbers), &rounded, true}, &err));
    ck_assert(rounded == 100 && numbers[990] == 0.1F);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, nan_and_infinity_stay_and_are_not_counted, 0, 2);
    tcase_add_test(tests, a_double_beyond_every_float_is_refused);
    tcase_add_test(tests, a_double_is_rounded_once);
    tcase_add_test(tests, the_rounding_of_a_device_is_counted_and_left_to_it);
}
