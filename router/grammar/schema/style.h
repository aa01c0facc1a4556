/* The ways in which models write the arguments of a call. */
#pragma once

#include "router/grammar/schema.h"

/* With a `key_start`, each argument is key_start, its name, key_end, string_start or value_start, its value,
 * and value_end. A string stands there as it is, and any other value as JSON. Without one, the arguments are
 * an object whose keys are bare, and whose strings stand as they are between string_start and value_end. */
struct style {
    const char *name;
    const char *key_start, *key_end, *string_start, *value_start, *value_end;
    bool has_optional_newlines; /* After key_end and value_end. */
    const char *forbidden[2];   /* A string that held one would end early. Each begins with "<". */
    bool has_python_words;      /* An argument may also be True, False or None. */
};

/* NULL if there is none. */
const struct style *style_named(const char *name);

/* Whether only the schema tells a reader which values are strings. */
bool style_is_untyped(const struct style *style);

/* Appends a marker in EBNF, after a space. */
void style_write_marker(struct buffer *out, const struct schema_options *options, const char *marker);
