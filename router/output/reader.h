/* A response_template's content parser with its arguments: it makes a value of a region's text. It lives in
 * an arena. */
#pragma once

#include "common/json.h"
#include "router/output/notation.h"
#include "router/output/regex.h"

enum reader_kind {
    READ_TEXT,
    READ_INT,
    READ_FLOAT,
    READ_BOOL,
    READ_JSON,
    READ_XML_INLINE,
    READ_KV_LINES,
    READ_PYTHON_CALL_LIST,
    READER_KINDS,
};

struct reader {
    enum reader_kind kind;
    bool strips, allows_non_json, merges_duplicates;
    struct notation notation;
    const struct regex *tags;
    struct span line_separator, key_separator;
    const struct reader *values; /* NULL if they are strings. */
    struct span
        choosing_group; /* Unless it is empty, what it captures may choose another reader for a value. */
    struct reader_choice {
        struct span captured;
        const struct reader *values;
    } * choices;
    size_t choice_count;
};

/* Reads the members of `spec` that have these keys. */
const struct reader *reader_load(struct json_object *spec, const char *name_key, const char *arguments_key,
                                 struct arena *arena, struct error *err);

/* `text` is part of a transcript. False if it is malformed, or if the value would leave words of it out. */
bool reader_read(const struct reader *reader, struct span text, struct arena *arena, struct datum *out);

/* Whether its notation tells strings from other values. */
static inline bool reader_is_typed(const struct reader *reader)
{
    return reader->kind == READ_JSON || reader->kind == READ_PYTHON_CALL_LIST;
}
