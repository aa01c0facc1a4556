/* Reads a pickle as inert data. Where Python would import a name or call it, this only notes the fact, and
 * it refuses every name and opcode that a saved state dict does not need. */
#pragma once

#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

/* An opcode makes at most one value, so this bounds time and memory too. */
enum { PICKLE_MAX_BYTES = 1 << 20 };

enum pickled_kind {
    PICKLED_NONE,
    PICKLED_INTEGER,   /* Booleans too. */
    PICKLED_FLOAT,     /* Whose value is not kept. */
    PICKLED_STRING,    /* `text` */
    PICKLED_GLOBAL,    /* `text` is "module.name". */
    PICKLED_TUPLE,     /* `items` */
    PICKLED_LIST,      /* `entries`, without keys */
    PICKLED_DICT,      /* `entries` */
    PICKLED_CALL,      /* Of the global `text`, with the arguments `items`. */
    PICKLED_REFERENCE, /* To data outside the pickle, which `items` describe. */
};

/* Values may be shared, and a dict may hold itself. */
struct pickled {
    enum pickled_kind kind;
    int64_t integer;
    struct span text;
    struct pickled **items;
    size_t count;                  /* Of items or entries. */
    struct pickled_entry *entries; /* The last first. */
};

struct pickled_entry {
    const struct pickled *key, *value;
    struct pickled_entry *next;
};

/* Takes one pickle from the front of `code`, which has at most PICKLE_MAX_BYTES. The result lives in `arena`,
 * and points into those bytes. */
const struct pickled *pickle_parse(struct span *code, struct arena *arena, struct error *err);
