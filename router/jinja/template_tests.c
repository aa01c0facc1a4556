/* What may follow `is`. */
#include "router/jinja/builtin.h"
#include "router/jinja/compare.h"
#include "router/jinja/letter_case.h"
#include "router/jinja/operators.h"
#include "router/jinja/print.h"

#define KIND(name) (1 << VALUE_##name)

/* Jinja's undefined value has a length and subscripts, and can be called, if only to fail. */
enum {
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN),
};

/* The variant is a set of kinds. */
static struct value test_kind(const struct call *call)
{
    return value_boolean(call->builtin->variant >> call->self.kind & 1);
}

static struct value test_truth(const struct call *call)
{
    return value_boolean(call->self.kind == VALUE_BOOLEAN && call->self.integer == call->builtin->variant);
}

static struct value test_operator(const struct call *call)
{
    return operator_apply(call->runtime, call->builtin->variant, call->self, call->at[0]);
}

static struct value leaves_remainder(const struct call *call, struct value divisor, int64_t remainder)
{
    const struct value rest = operator_apply(call->runtime, OPERATOR_REMAINDER, call->self, divisor);
    return value_boolean(values_equal(call->runtime, rest, value_integer(remainder)));
}

static struct value test_parity(const struct call *call)
{
    return leaves_remainder(call, value_integer(2), call->builtin->variant);
}

static struct value test_divisible(const struct call *call)
{
    return leaves_remainder(call, call->at[0], 0);
}

/* Templates use this for true, false and none, where identity is equality within a type. */
static struct value test_same(const struct call *call)
{
    const struct value a = call->self, b = call->at[0];
    if (a.kind != b.kind || a.kind == VALUE_UNDEFINED) return value_boolean(false);
    if (a.kind == VALUE_DICT) return value_boolean(a.dict == b.dict);
    return value_boolean(values_equal(call->runtime, a, b));
}

/* In one case already, and with a letter that the other case would change. */
static struct value test_case(const struct call *call)
{
    struct runtime *runtime = call->runtime;
    const struct value string = value_to_string(runtime, call->self);
    const enum letter_case own = call->builtin->variant, other = own == CASE_LOWER ? CASE_UPPER : CASE_LOWER;
    return value_boolean(values_equal(runtime, string, string_change_case(runtime, string.text, own)) &&
                         !values_equal(runtime, string, string_change_case(runtime, string.text, other)));
}

#define COMPARISON(name, operation)                                           \
    {                                                                         \
        name, test_operator, {"other"}, .required = 1, .variant = (operation) \
    }

const struct builtin template_tests[] = {
    {"boolean", test_kind, .variant = KIND(BOOLEAN)},
    {"callable", test_kind, .variant = CALLABLES},
    {"defined", test_kind, .variant = ~KIND(UNDEFINED) & INT32_MAX},
    {"divisibleby", test_divisible, {"num"}, .required = 1},
    {"even", test_parity, .variant = 0},
    {"false", test_truth, .variant = false},
    {"float", test_kind, .variant = KIND(FLOAT)},
    {"integer", test_kind, .variant = KIND(INTEGER) | KIND(LARGE_INTEGER)},
    {"iterable", test_kind, .variant = ITERABLES},
    {"lower", test_case, .variant = CASE_LOWER},
    {"mapping", test_kind, .variant = KIND(DICT)},
    {"none", test_kind, .variant = KIND(NONE)},
    {"number", test_kind, .variant = KIND(BOOLEAN) | KIND(INTEGER) | KIND(LARGE_INTEGER) | KIND(FLOAT)},
    {"odd", test_parity, .variant = 1},
    {"sameas", test_same, {"other"}, .required = 1},
    {"sequence", test_kind, .variant = SEQUENCES},
    {"string", test_kind, .variant = KIND(STRING)},
    {"true", test_truth, .variant = true},
    {"undefined", test_kind, .variant = KIND(UNDEFINED)},
    {"upper", test_case, .variant = CASE_UPPER},
    COMPARISON("==", OPERATOR_EQUAL),
    COMPARISON("eq", OPERATOR_EQUAL),
    COMPARISON("equalto", OPERATOR_EQUAL),
    COMPARISON("!=", OPERATOR_UNEQUAL),
    COMPARISON("ne", OPERATOR_UNEQUAL),
    COMPARISON("<", OPERATOR_LESS),
    COMPARISON("lt", OPERATOR_LESS),
    COMPARISON("lessthan", OPERATOR_LESS),
    COMPARISON("<=", OPERATOR_LESS_OR_EQUAL),
    COMPARISON("le", OPERATOR_LESS_OR_EQUAL),
    COMPARISON(">", OPERATOR_GREATER),
    COMPARISON("gt", OPERATOR_GREATER),
    COMPARISON("greaterthan", OPERATOR_GREATER),
    COMPARISON(">=", OPERATOR_GREATER_OR_EQUAL),
    COMPARISON("ge", OPERATOR_GREATER_OR_EQUAL),
    COMPARISON("in", OPERATOR_IN),
    {0},
};
