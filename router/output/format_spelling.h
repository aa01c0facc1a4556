/* Writes xgrammar's structural tags for the markers of a format: control tokens by id, the rest as text. */
#pragma once

#include "router/output/format_parts.h"

struct speller {
    const struct output_format *format;
    const struct turn_rules *rules;
    struct buffer *out;
    const struct schema_token *clash; /* The first that it had to write although it ends an output. */
};

/* Each of the others appends one element of the list that is open. A list must get at least one. */

void spell_begin(struct speller *speller, const char *type); /* "sequence" or "or". */
void spell_end(struct speller *speller);

/* Calls that follow each other. Its elements make up one call. */
void spell_begin_repeats(struct speller *speller, struct span separator);
void spell_end_repeats(struct speller *speller);

void spell_text(struct speller *speller, struct span text);        /* Holds no token. */
void spell_json(struct speller *speller, struct json_object *tag); /* One that is complete already. */

/* A spelling of a definition. NULL stands for the empty text. */
void spell(struct speller *speller, struct json_object *spelling);

/* Whether a spelling's last token is one of those that end an output. */
bool spelling_ends_output(const struct speller *speller, struct json_object *spelling);

/* For the end of the grammar, which leaves such a token out. */
void spell_last(struct speller *speller, struct json_object *spelling);

/* Any text in which neither a call nor reasoning opens. */
void spell_free_text(struct speller *speller);

/* Anything up to the first of these markers, and that marker. `markers` is a string or a list of them. */
void spell_until(struct speller *speller, struct json_object *markers);
