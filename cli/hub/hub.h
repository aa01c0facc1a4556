/* Turns what a user calls a model into a folder, downloading what is missing. */
#pragma once

#include "common/error.h"

struct hub_request {
    const char *name;     /* A folder, or a model on the hub. */
    const char *revision; /* A branch, tag or commit on the hub. NULL: main. */
    bool draft;           /* It needs no tokenizer. */
    bool newest;          /* Asks the hub for its newest commit, even if the cache has a complete one. */
};

/* The caller frees the result. Errors begin with the name. */
char *hub_resolve(struct hub_request request, struct error *err);
