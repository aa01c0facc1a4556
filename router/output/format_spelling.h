/* Writes the markers of a format in xgrammar's EBNF: control tokens by id, and the rest as text. */
#pragma once

#include "router/output/format_parts.h"

/* Zeroed, but for the first two. */
struct speller {
    const struct output_format *format;
    const struct turn_rules *rules;
    const struct schema_token *clash; /* The first that it had to write although it ends an output. */

    struct buffer root; /* The body of that rule. */
    struct buffer other_rules;
    bool has_free_text;
};

/* Each of these appends to the root. */

void spell_syntax(struct speller *speller, const char *ebnf);
void spell_text(struct speller *speller, struct span text); /* It holds no token. */

/* A spelling of a definition. NULL stands for the empty text. */
void spell(struct speller *speller, struct json_object *spelling);

/* The same for the end of the grammar, which leaves out a last token that ends an output. */
void spell_last(struct speller *speller, struct json_object *spelling);
bool spelling_ends_output(const struct speller *speller, struct json_object *spelling);

/* Any text in which neither a call nor reasoning opens. */
void spell_free_text(struct speller *speller);

/* Anything up to the first of these markers, and that marker. `markers` is a string or a list of them. Once
 * in a grammar. */
void spell_until(struct speller *speller, struct json_object *markers);

/* Appends the grammar as one of xgrammar's formats, and frees it. The speller can then write another. */
void spell_finish(struct speller *speller, struct buffer *out);
