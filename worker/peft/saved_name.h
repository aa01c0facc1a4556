/* What the name of a tensor in an adapter's file says. */
#pragma once

#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

enum saved_role {
    SAVED_A,
    SAVED_B,
    SAVED_WEIGHT,    /* A module's own. */
    SAVED_ELSEWHERE, /* Of a part that text does not pass through. */
};

struct saved_name {
    enum saved_role role;
    const char *key;    /* The module's, as in config.h. */
    const char *module; /* The same in the text model alone. */
    uint32_t depth;     /* How many of PEFT's wrappers of the same module lie around this one. */
};

/* Refuses any other kind of tensor. The caller names it. The result lives in `arena`. */
bool saved_name_parse(const char *name, struct arena *arena, struct saved_name *saved, struct error *err);
