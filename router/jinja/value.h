/* The values of a template, which behave as Python's do. They live in a runtime's arena or in the
 * template, and only a namespace ever changes. */
#pragma once

#include "router/jinja/runtime.h"

enum value_kind {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_LARGE_INTEGER, /* From JSON, and 2^63 or more. It can be printed, but not computed with. */
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,      /* Of a dict's keys, values or items: it has a length, but no subscripts. */
    VALUE_GENERATOR, /* What map and select give: it has no length, and is true even if empty. */
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_BUILTIN,
};

/* A zeroed one is empty and ready for use. */
struct items {
    struct value *at;
    size_t count, capacity;
};

/* A zeroed one is empty and ready for use. It keeps the order of insertion. */
struct dict {
    struct items keys, values;
};

/* A zeroed one is undefined. */
struct value {
    enum value_kind kind;
    bool is_markup; /* A string that `safe` has passed: + escapes the HTML in its other operand. */
    union {
        struct span missing_name; /* Of an undefined value, for the error when it is used. */
        int64_t integer;          /* Of a boolean too. */
        uint64_t large_integer;
        double real;
        struct marked text; /* Valid UTF-8. */
        struct items items;
        struct dict *dict; /* Of a namespace too. */
        struct loop *loop;
        struct {
            const struct node *definition;
            struct scope *scope;
        } macro;
        struct {
            const struct builtin *function;
            const struct value *self; /* NULL unless it is a method. */
        } builtin;
    };
};

#define UNDEFINED ((struct value){.kind = VALUE_UNDEFINED})
#define NONE ((struct value){.kind = VALUE_NONE})

struct value value_missing(struct span name);
struct value value_boolean(bool truth);
struct value value_integer(int64_t integer);
struct value value_float(double real);
struct value value_string(struct marked text); /* Borrows the text. */
struct value value_word(const char *text);     /* Borrows the text, which is not marked. */
struct value value_sequence(enum value_kind kind, struct items items);
struct value value_dict(struct runtime *runtime, struct dict dict);

/* Copies the text, and marks all of it or none. */
struct value value_copy_string(struct runtime *runtime, struct span text, bool is_marked);

/* Moves the text into the runtime's arena, and frees the buffer. */
struct value value_take_string(struct runtime *runtime, struct marked_buffer *buffer);

bool value_is_integral(struct value value); /* An integer or a boolean. */
bool value_is_number(struct value value);
bool value_has_items(struct value value);
bool value_is_given(struct value value); /* Neither undefined nor none. */
bool value_is_true(struct value value);
double value_real(struct value number);
const char *value_type_name(struct value value);

/* Fails the rendering because `action` cannot take this value. Returns an undefined one. */
struct value value_refuse(struct runtime *runtime, struct value value, const char *action);

/* What a loop over the value visits. */
struct items value_iterate(struct runtime *runtime, struct value value);

void items_push(struct runtime *runtime, struct items *items, struct value value);
struct items items_reversed(struct runtime *runtime, struct items items);

/* NULL if there is no such key. */
struct value *dict_find(struct runtime *runtime, const struct dict *dict, struct value key);
void dict_set(struct runtime *runtime, struct dict *dict, struct value key, struct value value);
/* For a key that the dict is known to lack. */
void dict_add(struct runtime *runtime, struct dict *dict, struct value key, struct value value);
/* Tuples of key and value. */
struct items dict_pairs(struct runtime *runtime, const struct dict *dict);
