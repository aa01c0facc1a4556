/* Turns a JSON Schema or a regular expression into a format for grammars_compile that admits only valid
 * texts, or refuses it by the keyword or construct that cannot be enforced. Any thread.
 *
 * The format is EBNF. xgrammar's own converter passes over keywords that it does not know and some that it
 * does, and admits dates and numbers that a validator rejects. docs/structured-output.md lists the keywords.
 */
#pragma once

#include "common/json.h"

enum {
    SCHEMA_MAX_BYTES = 2 << 20,
    SCHEMA_MAX_PARTS = 64,        /* That apply to one value, through $ref, allOf, anyOf and oneOf. */
    SCHEMA_MAX_STATES = 4096,     /* Of the automaton for a regex, or for one string or number. */
    SCHEMA_MAX_STEPS = 1 << 22,   /* Of work in all. */
    SCHEMA_MAX_MEMORY = 64 << 20, /* In bytes, for that work. */
    SCHEMA_MAX_BREADTH = 8192,    /* Of all its strings, as automaton.h counts it. */
    SCHEMA_MAX_OPTIONAL = 2048,   /* Properties in a row. The squares of several rows add up. */
    PATTERN_MAX_BYTES = 16 << 10,
    PATTERN_MAX_DEPTH = 64,
};

/* A token that counts in a style's markers only as itself. */
struct schema_token {
    struct span text;
    uint32_t id;
};

struct schema_options {
    /* NULL for JSON, or another way to write a call's arguments, which needs `is_object`: "qwen_xml",
     * "glm_xml", "deepseek_xml" or "gemma". The first three end each argument with its newline. */
    const char *style;
    const struct schema_token *tokens; /* Wherever a marker holds the text of one, its id is required. */
    size_t token_count;
    bool fixed_whitespace; /* As in the API's Constraint. */
    bool is_object;        /* The document must be an object, whether or not the schema says so. */
    uint64_t *steps;       /* Unless it is NULL, the work is added to it, even if it fails. */
};

/* `schema` is its JSON text; with `is_object` it may be empty, for any object. The caller owns the result.
 * The error names no field of the request. */
struct json_object *schema_format(struct span schema, struct schema_options options, struct error *err);

/* For texts that Python's re.fullmatch accepts. Ownership and errors are the same. */
struct json_object *regex_format(struct span pattern, struct error *err);
