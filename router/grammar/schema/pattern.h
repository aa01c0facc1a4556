/* Reads regular expressions. Python and JavaScript disagree on \d, \w, \s, the dot and $, and a caller may
 * validate with either, so a pattern has two terms: what both accept, and what at least one may. */
#pragma once

#include "common/error.h"
#include "router/grammar/schema/term.h"

enum pattern_use {
    PATTERN_SEARCHED, /* A schema's: it may match any part of a string. */
    PATTERN_WHOLE,    /* Python's re.fullmatch. */
};

/* `text` is valid UTF-8. The error names the construct and its offset. */
bool pattern_read(struct terms *terms, struct span text, enum pattern_use use, struct pattern *out,
                  struct error *err);

/* The term of a pattern in static memory, which matches whole texts. */
struct term *pattern_term(struct terms *terms, const char *text);
