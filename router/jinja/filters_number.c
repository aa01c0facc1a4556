/* The filters that make numbers. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "router/jinja/builtin.h"
#include "router/jinja/operators.h"
#include "router/jinja/strings.h"

/* The number that a string spells, as an integer if it is one in `base`; otherwise none. */
static struct value parse_number(const struct call *call, struct marked text, int base)
{
    const struct span digits = marked_span(string_trim(text, SIDE_BOTH));
    struct buffer copy = {0};
    buffer_append(&copy, digits);
    char *end;
    errno = 0;
    struct value number = value_integer(strtoll(copy.data, &end, base));
    if (end != copy.data + copy.size || errno) {
        /* strtod also reads hexadecimal, and "nan(...)", which Python does not. */
        number = strpbrk(copy.data, "xX(") ? NONE : value_float(strtod(copy.data, &end));
    }
    if (copy.size == 0 || end != copy.data + copy.size || call->runtime->failed) number = NONE;
    buffer_free(&copy);
    return number;
}

static struct value read_number(const struct call *call, int base)
{
    if (call->self.kind == VALUE_UNDEFINED)
        return value_refuse(call->runtime, call->self, call->builtin->name);
    return call->self.kind == VALUE_STRING ? parse_number(call, call_text(call, call->self), base)
                                           : call->self;
}

static struct value default_or(const struct call *call, struct value usual)
{
    return call->at[0].kind == VALUE_UNDEFINED ? usual : call->at[0];
}

static struct value filter_int(const struct call *call)
{
    const int64_t base = call_integer(call, call->at[1], 10);
    const struct value number = read_number(call, base >= 2 && base <= 36 ? (int)base : 10);
    if (value_is_integral(number)) return value_integer(number.integer);
    if (number.kind == VALUE_LARGE_INTEGER) return number;
    if (number.kind != VALUE_FLOAT || !isfinite(number.real)) return default_or(call, value_integer(0));
    if (fabs(number.real) < 0x1p63) return value_integer((int64_t)number.real);
    runtime_fail(call->runtime, "int: the number does not fit in 64 bits");
    return UNDEFINED;
}

static struct value filter_float(const struct call *call)
{
    const struct value number = read_number(call, 10);
    if (number.kind == VALUE_LARGE_INTEGER) return value_float((double)number.large_integer);
    return value_is_number(number) ? value_float(value_real(number)) : default_or(call, value_float(0));
}

static struct value filter_abs(const struct call *call)
{
    if (call->self.kind == VALUE_FLOAT) return value_float(fabs(call->self.real));
    if (!value_is_integral(call->self)) return value_refuse(call->runtime, call->self, "abs");
    return operator_apply(call->runtime, OPERATOR_MULTIPLY, call->self,
                          value_integer(call->self.integer < 0 ? -1 : 1));
}

/* printf rounds the exact binary value to the nearest decimal, as Python does. */
static double round_to_decimals(double real, int decimals)
{
    char digits[64];
    if (!(fabs(real) < 0x1p53)) return real;
    snprintf(digits, sizeof digits, "%.*f", decimals, real);
    return strtod(digits, NULL);
}

static struct value filter_round(const struct call *call)
{
    enum { MAX_DECIMALS = 20 };
    if (!value_is_number(call->self)) return value_refuse(call->runtime, call->self, "round");
    const int64_t decimals = call_integer(call, call->at[0], 0);
    const struct span method =
        value_is_given(call->at[1]) ? marked_span(call_text(call, call->at[1])) : span_of("common");
    if (decimals < 0 || decimals > MAX_DECIMALS) {
        runtime_fail(call->runtime, "round: the precision must be from 0 to %d", MAX_DECIMALS);
        return UNDEFINED;
    }
    const double real = value_real(call->self), scale = pow(10, (double)decimals);
    if (span_is(method, "ceil")) return value_float(ceil(real * scale) / scale + 0.0);
    if (span_is(method, "floor")) return value_float(floor(real * scale) / scale + 0.0);
    if (!span_is(method, "common"))
        runtime_fail(call->runtime, "round: the method must be common, ceil or floor");
    return call->self.kind == VALUE_FLOAT ? value_float(round_to_decimals(real, (int)decimals))
                                          : value_integer(call->self.integer);
}

const struct builtin number_filters[] = {
    {"abs", .run = filter_abs},
    {"float", filter_float, .parameters = {"default"}},
    {"int", filter_int, .parameters = {"default", "base"}},
    {"round", filter_round, .parameters = {"precision", "method"}},
    {0},
};
