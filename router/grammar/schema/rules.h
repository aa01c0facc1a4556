/* Writes shapes as a grammar in xgrammar's EBNF. */
#pragma once

#include "router/grammar/schema/shape.h"
#include "router/grammar/schema/style.h"
#include "router/grammar/schema/text.h"

/* `style` is NULL for JSON. Fails as the functions of shapes do. */
bool rules_write(struct shapes *shapes, struct shape *root, const struct style *style,
                 const struct schema_options *options, struct buffer *out);

/* ---- For the files that write rules. */

/* A name that needs no quotes in any style. */
#define PLAIN_NAME "[0-9A-Za-z_][0-9A-Za-z_.-]*"

/* Where a value stands. All but the first are for a style that has a key_start. */
enum setting {
    IN_DOCUMENT,
    AS_ARGUMENTS,           /* The object of a call. */
    AS_ARGUMENT,            /* One of its values, with the markers around it. */
    AS_UNDECLARED_ARGUMENT, /* The same, where a reader finds no type and so takes it for a string. */
    WITHOUT_STRINGS,        /* The values of an argument that are written as JSON. Not for a choice. */
    SETTINGS,
};

struct unwritten {
    struct shape *shape;
    enum setting setting;
};

struct writer {
    struct shapes *shapes;
    struct work *work;
    const struct style *style;
    const struct schema_options *options;
    struct buffer *out;
    struct text_writer texts;
    bool has_bare_keys;
    const char *pad, *comma, *colon; /* In EBNF, each after a space. */

    const char **names; /* [shapes, SETTINGS] */
    struct unwritten *unwritten;
    size_t unwritten_count;
    uint64_t skips; /* The ways to come to a member past optional ones, in all objects. */
};

/* Appends the name of a live shape's rule, which is written later. */
void write_value(struct writer *writer, struct shape *shape, enum setting setting);

/* These append one or more elements of a sequence. `term` is live. */
void write_string(struct writer *writer, struct term *term);
void write_constant(struct writer *writer, struct json_object *value);
void write_key(struct writer *writer, const char *name);

void write_text(struct writer *writer, const char *text);
void write_alternative(struct writer *writer, const char *text);
void write_marker(struct writer *writer, const char *marker);

/* Appends the repetition of what stands last. */
void write_repeats(struct writer *writer, uint32_t min, uint32_t max);

/* Both append alternatives to the rule that has begun and end it. The first adds rules named after it. */
bool write_object(struct writer *writer, const struct shape *shape, bool as_arguments, const char *name);
bool write_argument(struct writer *writer, struct shape *shape, enum setting setting);
