/* Turns a JSON Schema into a format for grammars_compile that admits only valid documents, or refuses it by
 * the keyword that cannot be enforced. Any thread. */
#pragma once

#include "common/json.h"

struct schema_options {
    /* NULL for JSON, or xgrammar's name for another way to write a call's arguments, such as "qwen_xml". */
    const char *style;
    bool fixed_whitespace; /* As in the API's Constraint. */
    bool is_object;        /* The document must be an object, whether or not the schema says so. */
};

/* `schema` is its JSON text. The caller owns the result. The error names no field of the request. */
struct json_object *schema_format(struct span schema, struct schema_options options, struct error *err);
