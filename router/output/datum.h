/* A value that a model wrote. Unlike json-c's, it keeps a number's digits and NUL in a key. It lives in an
 * arena, and may point into the text that it was read from. */
#pragma once

#include "common/arena.h"
#include "common/buffer.h"

enum datum_kind { DATUM_NULL, DATUM_BOOLEAN, DATUM_NUMBER, DATUM_STRING, DATUM_LIST, DATUM_OBJECT };

/* A zeroed one is null. */
struct datum {
    enum datum_kind kind;
    struct span text; /* The JSON of a boolean or a number. A string's UTF-8, which may hold surrogates. */
    struct span key;  /* As a member of an object. */
    /* Where only its look gave it a type: the string that it stands for otherwise. Else `data` is NULL. */
    struct span as_string;
    const struct datum *items;
    const struct datum **by_key; /* An object's items, sorted. */
    size_t count;
};

static inline struct datum datum_string(struct span text)
{
    return (struct datum){.kind = DATUM_STRING, .text = text};
}

static inline struct datum datum_boolean(bool value)
{
    return (struct datum){.kind = DATUM_BOOLEAN, .text = span_of(value ? "true" : "false")};
}

/* The items of a list or object that is being read. A zeroed one is empty. */
struct datum_items {
    struct datum *at;
    size_t count, capacity;
};

void datum_items_push(struct datum_items *items, struct span key, struct datum item);

/* Both free `items`. A repeated key stays in its first place, with its last value or a list of them all. */
struct datum datum_list(struct datum_items *items, struct arena *arena);
struct datum datum_object(struct datum_items *items, bool lists_repeats, struct arena *arena);

/* NULL if there is none, or if `object` is NULL or no object. */
const struct datum *datum_find(const struct datum *object, struct span key);
const struct datum *datum_member(const struct datum *object, const char *key);

/* Appends JSON, spaced as Python spaces it. */
void datum_write(const struct datum *datum, struct buffer *out);

/* Reads what Python's int or float reads, but for infinity and NaN, and loses no digit. */
enum number_form { NUMBER_ANY, NUMBER_WHOLE /* As 3.0 is. */, NUMBER_DIGITS };
bool datum_read_number(struct span text, enum number_form form, struct arena *arena, struct datum *out);
