#include "router/grammar/schema/number.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "router/grammar/schema/pattern.h"

/* Each digit of a bound costs states, so one beyond these moves inward. */
static const double largest = 1e30, smallest = 1e-30;

enum { MAX_DIGITS = 64, MAX_STEP_DIGITS = 9 };

struct range range_of_all(void)
{
    return (struct range){{-INFINITY, false}, {INFINITY, false}};
}

struct range range_intersect(struct range a, struct range b)
{
    if (b.lower.value > a.lower.value || (b.lower.value == a.lower.value && b.lower.is_exclusive))
        a.lower = b.lower;
    if (b.upper.value < a.upper.value || (b.upper.value == a.upper.value && b.upper.is_exclusive))
        a.upper = b.upper;
    return a;
}

bool range_is_empty(struct range range)
{
    if (range.lower.value != range.upper.value) return range.lower.value > range.upper.value;
    return range.lower.is_exclusive || range.upper.is_exclusive;
}

bool range_holds(struct range range, long double value)
{
    return !range_is_empty(range_intersect(range, (struct range){{value, false}, {value, false}}));
}

bool number_read(const struct json_object *json, long double *value)
{
    if (json_object_is_type(json, json_type_double))
        *value = json_object_get_double(json);
    else if (!json_object_is_type(json, json_type_int))
        return false;
    else if (json_object_get_int64(json) < 0)
        *value = json_object_get_int64(json);
    else
        *value = json_object_get_uint64(json);
    return isfinite(*value);
}

/* The fewest digits that read back as `magnitude`, which is 0 or lies between `smallest` and `largest`. */
static void write_decimal(char text[MAX_DIGITS], long double magnitude)
{
    snprintf(text, MAX_DIGITS, "%.0Lf", fabsl(magnitude)); /* Zero may be negative. */
    if (magnitude == floorl(magnitude)) return;
    const double value = (double)magnitude;
    for (int places = 1; strtod(text, NULL) != value; places++)
        snprintf(text, MAX_DIGITS, "%.*f", places, value);
}

static bool can_be_written(long double magnitude)
{
    return magnitude == 0 || (magnitude >= smallest && magnitude <= largest);
}

static struct term *digits(struct terms *terms, size_t count)
{
    return term_repeat(terms, term_range(terms, '0', '9'), (uint32_t)count, (uint32_t)count);
}

struct term *number_multiples(struct terms *terms, const struct json_object *step)
{
    long double value;
    char text[MAX_DIGITS];
    if (!number_read(step, &value) || !can_be_written(value)) return NULL;
    write_decimal(text, value);
    char *point = strchr(text, '.');
    const uint32_t places = point ? (uint32_t)strlen(point + 1) : 0;
    if (point) memmove(point, point + 1, places + 1);
    uint32_t zeros = 0;
    for (size_t size = strlen(text); text[size - 1] == '0'; zeros++) text[--size] = '\0';
    if (strlen(text + strspn(text, "0")) > MAX_STEP_DIGITS) return NULL;

    struct term *term = term_multiple(terms, (uint32_t)strtoul(text, NULL, 10), places);
    if (!point) {
        struct term *zero = term_range(terms, '0', '0');
        term = term_and(terms, term, pattern_term(terms, "[0-9]*"));
        term = term_or(terms, zero, term_then(terms, term, term_repeat(terms, zero, zeros, zeros)));
    }
    /* A validator divides by such a step in doubles, which hold 15 digits. */
    if (json_object_is_type(step, json_type_double))
        term = term_and(terms, term, pattern_term(terms, "[0-9]{1,12}(\\.[0-9]+)?"));
    return term;
}

bool number_is_among(struct terms *terms, struct term *multiples, long double value)
{
    char text[MAX_DIGITS];
    if (multiples == terms->anything) return true;
    if (!can_be_written(fabsl(value))) return false;
    write_decimal(text, fabsl(value));
    return term_matches(terms, multiples, span_of(text));
}

/* Of texts that are magnitudes without an exponent, those above `bound`; with `or_equal`, also the bound. */
static struct term *above(struct terms *terms, long double bound, bool or_equal)
{
    char text[MAX_DIGITS];
    write_decimal(text, bound);
    const size_t whole = strcspn(text, ".");
    struct term *term = or_equal ? terms->anything : pattern_term(terms, "[.0]*[1-9][.0-9]*");
    for (size_t at = strlen(text); at-- > 0;) {
        term = term_then(terms, term_range(terms, text[at], text[at]), term);
        if (at == whole) continue;
        struct term *rest = term_then(terms, digits(terms, at < whole ? whole - at - 1 : 0), terms->anything);
        term = term_or(terms, term, term_then(terms, term_range(terms, text[at] + 1, '9'), rest));
    }
    return term_or(terms, term, term_then(terms, digits(terms, whole + 1), terms->anything));
}

static struct term *magnitudes(struct terms *terms, struct term *term, long double least, long double most)
{
    if (least > most || most < 0) return terms->nothing;
    if (least > 0) term = term_and(terms, term, above(terms, least, true));
    return isinf(most) ? term : term_and(terms, term, term_not(terms, above(terms, most, false)));
}

/* The least value to admit. Rounding to a double never passes a double, so for fractions it is one. */
static long double least_value(struct bound lower, bool is_integer)
{
    if (isinf(lower.value)) return lower.value;
    if (lower.value < -largest) return -largest;
    if (is_integer && fabsl(lower.value) < 0x1p64L)
        return lower.is_exclusive ? floorl(lower.value) + 1 : ceill(lower.value);
    double least = (double)lower.value;
    if (least < lower.value || (least == lower.value && lower.is_exclusive))
        least = nextafter(least, INFINITY);
    if (fabs(least) >= smallest) return least;
    return least > 0 ? smallest : 0;
}

static bool is_zero_or_absent(struct bound bound)
{
    return bound.value == 0 || isinf(bound.value);
}

struct term *number_term(struct terms *terms, struct range range, struct term *multiples, bool is_integer)
{
    const long double least = least_value(range.lower, is_integer);
    const long double most =
        -least_value((struct bound){-range.upper.value, range.upper.is_exclusive}, is_integer);
    if (least > largest || most < -largest) return terms->nothing;
    struct term *form = pattern_term(terms, is_integer ? "0|[1-9][0-9]*" : "(0|[1-9][0-9]*)(\\.[0-9]+)?");
    form = term_and(terms, form, multiples);
    struct term *term = magnitudes(terms, form, least, most);
    if (least < 0) {
        struct term *negative = magnitudes(terms, form, -most, -least);
        term = term_or(terms, term, term_then(terms, term_range(terms, '-', '-'), negative));
    }
    /* An exponent keeps only the sign. These few digits can make a number neither infinite nor zero. */
    if (is_integer || multiples != terms->anything || !is_zero_or_absent(range.lower) ||
        !is_zero_or_absent(range.upper))
        return term;
    return term_then(terms, term, pattern_term(terms, "([eE][+-]?([0-9]{1,2}|[0-2][0-9]{2}))?"));
}
