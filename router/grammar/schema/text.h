/* Writes automata as rules of xgrammar's EBNF, a rule for each state.
 *
 * xgrammar settles in advance which tokens a position in a rule allows, but must try again at every step each
 * token that may run past the rule's end. So the rules of a string include what closes it. */
#pragma once

#include "common/buffer.h"
#include "router/grammar/schema/automaton.h"

enum spelling {
    SPELLED_BARE,   /* As it stands. */
    SPELLED_JSON,   /* With escapes, and then the closing quote. */
    SPELLED_MARKED, /* As it stands, and then a style's marker. */
};

/* Zeroed, but for the first four. */
struct text_writer {
    struct terms *terms;
    const char *marker;     /* In EBNF. */
    bool marker_opens_line; /* Whether it begins with a newline. */
    /* The rules of a JSON string stand only last in others. Else xgrammar might take this to be exact. */
    const char *lookahead; /* Empty, or EBNF's assertion of what follows every JSON string. */

    struct buffer rules, shared_rules;
    struct table shared;
    struct pending *pending;
    size_t pending_count;
};

/* The name of the rule for a live state. Writes all that it needs. */
const char *text_rule(struct text_writer *writer, struct state *state, enum spelling spelling);

/* The same for a JSON string with both of its quotes. */
const char *text_quoted_rule(struct text_writer *writer, struct state *state);

/* Appends all rules, and frees the writer's buffers. */
void text_finish(struct text_writer *writer, struct buffer *out);

/* Appends `text` as a string of EBNF, after a space. */
void text_write_literal(struct buffer *out, struct span text);

/* Appends the bar, unless a rule has just begun. */
void text_begin_alternative(struct buffer *out);
