/* The functions that a request lets the model call, after validation. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/span.h"

enum tool_choice { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED };

struct tool {
    struct span name;
    struct span parameters_json; /* A JSON object, or empty for a function that takes nothing. */
    bool strict;
};

/* A zeroed one has no tool. */
struct tools {
    const struct tool *items;
    uint32_t count;
    enum tool_choice choice;
    const struct tool
        *named;          /* NULL, or with TOOLS_REQUIRED the only one that may be called, and just once. */
    const bool *allowed; /* NULL, or for each item whether it may be called. Not with `named`. */
    bool single_call;
};

static inline bool tools_may_be_called(const struct tools *tools)
{
    return tools->count > 0 && tools->choice != TOOLS_NONE;
}
