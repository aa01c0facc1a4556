/* Turns what a user calls a model into a folder, downloading what is missing. */
#pragma once

#include "common/error.h"

enum hub_kind {
    HUB_MODEL,   /* Or an adapter in its place, with whatever else of a model lies beside it. */
    HUB_DRAFT,   /* It needs no tokenizer. */
    HUB_ADAPTER, /* Its own two files alone. */
};

struct hub_request {
    const char *name;     /* A folder, or a model on the hub. */
    const char *revision; /* A branch, tag or commit on the hub. NULL: main. */
    enum hub_kind kind;
    bool newest; /* Asks the hub for its newest commit, even if the cache has a complete one. */
};

/* The caller frees the result. Errors begin with the name. */
char *hub_resolve(struct hub_request request, struct error *err);
