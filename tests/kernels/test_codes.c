/* kernels/math/codes.h against the formats' definitions, and records that are spelled out. */
#include "kernels/math/codes.h"
#include "tests/unit/unit.h"

/* A sign, four bits of exponent with a bias of 7, and three of fraction. */
START_TEST(fp8_is_e4m3)
{
    for (int code = 0; code < 127; code++) {
        const int exponent = code / 8, fraction = code % 8;
        const float value =
            exponent ? ldexpf(1 + (float)fraction / 8, exponent - 7) : ldexpf((float)fraction / 8, -6);
        ck_assert_uint_eq(float_to_bits(code_value(CODE_FP8, code)), float_to_bits(value));
        ck_assert_uint_eq(float_to_bits(code_value(CODE_FP8, code + 128)), float_to_bits(-value));
    }
    ck_assert(code_value(CODE_FP8, 126) == 448);
}
END_TEST

START_TEST(fp4_is_e2m1)
{
    static const float values[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    for (uint32_t code = 0; code < COUNT_OF(values); code++) {
        ck_assert_uint_eq(float_to_bits(code_value(CODE_FP4, code)), float_to_bits(values[code]));
        ck_assert_uint_eq(float_to_bits(code_value(CODE_FP4, code + 8)), float_to_bits(-values[code]));
    }
}
END_TEST

START_TEST(e8m0_is_a_power_of_two)
{
    for (int bits = 0; bits < 255; bits++) {
        const float scale = ldexpf(1, bits - 127);
        ck_assert(scale_from_bits(SCALE_E8M0, bits) == scale);
        ck_assert_uint_eq(scale_to_bits(SCALE_E8M0, scale), bits);
    }
    ck_assert_uint_eq(scale_bytes(SCALE_E8M0), 1);
}
END_TEST

static const struct {
    enum scale_type type;
    float scale;
    uint32_t bits, bytes;
} scales[] = {
    {SCALE_F32, -0x1.000002p0F, 0xbf800001, 4},
    {SCALE_BF16, -0x1.02p0F, 0xbf81, 2},
    {SCALE_BF16, 0x1p-133F, 1, 2},
    {SCALE_F16, -0x1.004p0F, 0xbc01, 2},
    {SCALE_F16, 0x1p-24F, 1, 2},
    {SCALE_F16, 65504, 0x7bff, 2},
};

START_TEST(scales_keep_their_bits)
{
    ck_assert_uint_eq(scale_to_bits(scales[_i].type, scales[_i].scale), scales[_i].bits);
    ck_assert(scale_from_bits(scales[_i].type, scales[_i].bits) == scales[_i].scale);
    ck_assert_uint_eq(scale_bytes(scales[_i].type), scales[_i].bytes);
}
END_TEST

START_TEST(the_earlier_nibble_is_the_low_one)
{
    uint8_t codes[] = {0xff, 0xff};
    code_write(codes, CODE_INT4, 0, 1);
    code_write(codes, CODE_FP4, 3, 2);
    ck_assert(codes[0] == 0xf1 && codes[1] == 0x2f);
    ck_assert(code_read(codes, CODE_INT4, 0) == 1 && code_read(codes, CODE_INT4, 1) == 15);
    code_write(codes, CODE_INT8, 1, 200);
    ck_assert(codes[0] == 0xf1 && code_read(codes, CODE_FP8, 1) == 200);
}
END_TEST

/* Each has 35 inputs, so two groups of 32. Its scales are 2 and -0.5. */
#define SCALES 0, 0, 0, 0x40, 0, 0, 0, 0xbf

static const struct record {
    enum code_type code;
    bool has_zeros;
    size_t size;
    uint8_t bytes[48];
    float first, second, last;
} records[] = {
    {CODE_INT8, false, 44, {SCALES, 0, 255, [42] = 130}, -256, 254, -1},
    {CODE_INT8, true, 48, {SCALES, 255, 0, 9, 9, 0, 255, [46] = 130}, -510, 0, -65},
    {CODE_INT4, false, 28, {SCALES, 0xf0, [25] = 0xf3}, -16, 14, 2.5F},
    {CODE_INT4, true, 32, {SCALES, 1, 15, 9, 9, 0xf0, [29] = 0xf3}, -2, 28, 6},
    {CODE_FP8, false, 44, {SCALES, 0x38, 0xfe, [42] = 1}, 2, -896, -0x1p-10F},
    {CODE_FP4, false, 28, {SCALES, 0xf1, [25] = 0xf5}, 1, -12, -1.5F},
};

START_TEST(a_record_has_scales_then_zeros_then_codes)
{
    const struct record *record = &records[_i];
    const struct matrix_shape shape = {
        .inputs = 35,
        .format = MATRIX_CODED,
        .coding = {record->code, SCALE_F32, 32, .has_zeros = record->has_zeros}};
    const struct record_layout layout = record_layout_for(&shape.coding, shape.inputs);
    ck_assert_uint_eq(matrix_output_bytes(&shape), record->size);
    ck_assert(record_weight(record->bytes, &shape.coding, layout, 0) == record->first);
    ck_assert(record_weight(record->bytes, &shape.coding, layout, 1) == record->second);
    ck_assert(record_weight(record->bytes, &shape.coding, layout, 34) == record->last);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, fp8_is_e4m3);
    tcase_add_test(tests, fp4_is_e2m1);
    tcase_add_test(tests, e8m0_is_a_power_of_two);
    tcase_add_loop_test(tests, scales_keep_their_bits, 0, COUNT_OF(scales));
    tcase_add_test(tests, the_earlier_nibble_is_the_low_one);
    tcase_add_loop_test(tests, a_record_has_scales_then_zeros_then_codes, 0, COUNT_OF(records));
}
