/* The states that a term passes through, without those from which no text can be completed. A grammar made of
 * them therefore never leads a model to where no token is allowed. */
#pragma once

#include "router/grammar/schema/term.h"

struct state {
    struct term *term;
    /* NULL, or a long run that the term begins with. xgrammar counts its characters at no cost per position.
     * The next two then tell what follows it. */
    struct term *run;
    bool accepts;
    struct edges edges; /* To live states only; those to one state are adjacent, and ascend. */
    bool is_live;
};

/* Gives each term that it reaches its state. NULL if more than SCHEMA_MAX_STATES are new, after which the
 * terms must not be explored again. */
struct state *automaton_explore(struct terms *terms, struct term *term);

/* The characters that a JSON string must escape. */
static inline ascii_set json_escaped(void)
{
    return ascii_range(0, 0x1f) | ascii_range('"', '"') | ascii_range('\\', '\\');
}
