#include <float.h>
#include <math.h>
#include <stdio.h>

#include "common/json.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"

static const char *const refusals[][2] = {
    {"", "ends too early"},
    {"{\"a\": 1", "ends too early"},
    {"{\"a\": 1}\n x", "line 2"},
    {"[1]", "not a JSON object"},
    {"{\"a\": NaN}", "NaN"},
    {"{\"a\": [-Infinity]}", "Infinity"},
    {"{\"a\": 18446744073709551616}", "64 bits"},
    {"{\"a\": -9223372036854775809}", "64 bits"},
    {"{\"a\\u0000b\" : 1}", "NUL"},
    {"{'a': 1}", "not valid JSON"},
    {"{\"a\": \"\xff\"}", "UTF-8"},
};

START_TEST(what_json_c_would_alter_is_refused)
{
    struct error err;
    ck_assert_ptr_null(json_parse_object(span_of(refusals[_i][0]), &err));
    ck_assert_msg(strstr(err.message, refusals[_i][1]), "%s", err.message);
}
END_TEST

START_TEST(values_keep_nul_and_all_64_bits)
{
    struct error err;
    struct json_object *root = json_parse_object(
        span_of("{\"a\": \"NaN\\u0000\\\"\", \"b\": 18446744073709551615, \"c\": null} \n"), &err);
    ck_assert_ptr_nonnull(root);
    ck_assert(span_equal(json_span(json_member(root, "a")), (struct span){"NaN\0\"", 5}));
    ck_assert_uint_eq(json_object_get_uint64(json_member(root, "b")), UINT64_MAX);
    uint32_t count = 7;
    ck_assert(json_get_u32(root, "c", &count, &err) && count == 7);
    ck_assert(!json_get_u32(root, "b", &count, &err));
    ck_assert(span_starts_with(span_of(err.message), span_of("b: ")));
    json_object_put(root);
}
END_TEST

START_TEST(nesting_has_a_limit)
{
    struct buffer text = {0};
    for (int i = 0; i < 10 * JSON_MAX_DEPTH; i++) buffer_append_string(&text, "{\"a\":");
    struct error err;
    ck_assert_ptr_null(json_parse_object(buffer_span(&text), &err));
    ck_assert_ptr_nonnull(strstr(err.message, "deeper"));
    buffer_free(&text);
}
END_TEST

START_TEST(floats_are_written_as_numpy_writes_them)
{
    static const float values[] = {0.0F, -9999.0F, 0.1F, -3e-9F, 1.0F / 3, FLT_MAX};
    struct buffer text = {0};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        json_write_float(&text, values[i]);
        buffer_append_byte(&text, ' ');
    }
    ck_assert_str_eq(text.data, "0.0 -9999.0 0.1 -3e-09 0.33333334 3.4028235e+38 ");
    buffer_free(&text);
}
END_TEST

static void require_digits_of_printf(float value, struct buffer *text)
{
    char digits[32], expected[40];
    for (int precision = 6; precision <= 9; precision++) {
        snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtof(digits, NULL) == value && (float)strtod(digits, NULL) == value) break;
    }
    snprintf(expected, sizeof expected, "%s%s", digits, strpbrk(digits, ".e") ? "" : ".0");
    buffer_truncate(text, 0);
    json_write_float(text, value);
    if (strcmp(text->data, expected) != 0) ck_abort_msg("%s is written as %s", expected, text->data);
}

START_TEST(floats_have_the_fewest_digits_of_printf_that_read_back)
{
    struct buffer text = {0};
    for (int exponent = -14; exponent <= 20; exponent++) {
        const float edges[] = {ldexpf(1, exponent), powf(10, (float)(exponent % 7))};
        for (size_t i = 0; i < COUNT_OF(edges); i++) {
            require_digits_of_printf(edges[i], &text);
            require_digits_of_printf(nextafterf(edges[i], 0), &text);
            require_digits_of_printf(nextafterf(edges[i], FLT_MAX), &text);
        }
        for (int step = 0; step < 1024; step++) {
            require_digits_of_printf(ldexpf((float)(1024 + step), exponent - 10), &text); /* Ties. */
            require_digits_of_printf(-ldexpf((float)((1 << 23) + 8191 * step), exponent - 23), &text);
        }
    }
    buffer_free(&text);
}
END_TEST

START_TEST(strings_are_escaped_and_repaired)
{
    struct buffer text = {0};
    json_write_string(&text, (struct span){"\"\\\n\0\x1b\xff\xc3\xa9", 8});
    ck_assert_str_eq(text.data, "\"\\\"\\\\\\n\\u0000\\u001b\xef\xbf\xbd\xc3\xa9\"");
    buffer_free(&text);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, what_json_c_would_alter_is_refused, 0, COUNT_OF(refusals));
    tcase_add_test(tests, values_keep_nul_and_all_64_bits);
    tcase_add_test(tests, nesting_has_a_limit);
    tcase_add_test(tests, floats_are_written_as_numpy_writes_them);
    tcase_add_test(tests, floats_have_the_fewest_digits_of_printf_that_read_back);
    tcase_add_test(tests, strings_are_escaped_and_repaired);
}
