/* The notations in which models write typed values: JSON, its dialects, and Python's calls. */
#pragma once

#include "router/output/datum.h"

enum { NOTATION_MAX_DEPTH = 128 };

/* The ends of a string that has no escapes. Neither is empty. */
struct delimiters {
    struct span open, close;
};

/* A zeroed one is JSON. */
struct notation {
    bool is_in_transcript; /* The text may have marks. */
    bool is_python;
    bool has_bare_keys;
    const struct delimiters *delimiters;
    size_t delimiter_count;
};

bool notation_read(const struct notation *notation, struct span text, struct arena *arena, struct datum *out);

/* Reads [f(x=1), g()] as a list of objects with a "name" and "arguments". */
bool notation_read_calls(const struct notation *notation, struct span text, struct arena *arena,
                         struct datum *out);

/* Follows the strings of a text that grows. A zeroed one is at its start. */
struct string_scan {
    size_t at;
    struct span closing; /* Empty outside a string. */
    bool has_escapes;
};

bool notation_ends_in_string(const struct notation *notation, struct span text, struct string_scan *scan);
