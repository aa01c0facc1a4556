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
 * terms must not be explored again.
 *
 * Adds to the terms' breadth, which foretells the time to compile: 1 for a new state that most words may
 * follow, and 4 if a space may too. Each unit has taken about a millisecond over 100,000 tokens. */
struct state *automaton_explore(struct terms *terms, struct term *term);

/* Whether the last of all characters, and so nearly any, leads back to the state. */
bool automaton_loops_on_most(const struct state *state);

/* The characters that a JSON string must escape. */
static inline ascii_set json_escaped(void)
{
    return ascii_range(0, 0x1f) | ascii_range('"', '"') | ascii_range('\\', '\\');
}
