/* The texts of the numbers within bounds, and of multiples. */
#pragma once

#include "common/json.h"
#include "router/grammar/schema/term.h"

/* A long double holds every 64-bit integer and every double exactly. No bound is an infinite one. */
struct bound {
    long double value;
    bool is_exclusive;
};

struct range {
    struct bound lower, upper;
};

struct range range_of_all(void);
struct range range_intersect(struct range a, struct range b);
bool range_is_empty(struct range range);
bool range_holds(struct range range, long double value);

/* False if it is no number, or no finite one. */
bool number_read(const struct json_object *json, long double *value);

/* The magnitudes that are multiples of a positive `step`, as decimals. NULL if it has too many digits. */
struct term *number_multiples(struct terms *terms, const struct json_object *step);

/* `multiples` is one of those, several of them intersected, or anything. */
bool number_is_among(struct terms *terms, struct term *multiples, long double value);

/* Each text is within the range both as a decimal and as the double that it is read into. */
struct term *number_term(struct terms *terms, struct range range, struct term *multiples, bool is_integer);
