/* Guesses a sequence's next tokens by finding its last ones in a text, and reading on from there.
 * The cost of each token is bounded, however long the text or the sequence is. */
#pragma once

#include "router/request/request.h"

/* Where short runs of tokens last ended in a text. It forgets on a collision, which costs only a guess. */
struct text_index {
    uint32_t *ends;
    uint32_t mask, indexed;
};

void text_index_init(struct text_index *index, uint32_t expected_tokens);
void text_index_free(struct text_index *index);

/* The index of all of `text`, which the arena owns. */
const struct text_index *text_index_of(struct ids text, struct arena *arena);

/* Takes in the part of `text` that is new since the last call. */
void text_index_extend(struct text_index *index, struct ids text);

/* Only asks for the entries that a search for the end of `history` reads. */
void text_index_prefetch(const struct text_index *index, struct ids history);

/* A place in a text that a sequence seems to be copying. A zeroed one is at the start. */
struct follower {
    uint32_t next;     /* The token that it expects; may be past the text's end. */
    uint32_t matched;  /* How many tokens before that agree with the sequence. */
    uint32_t lost_at;  /* Where a long match last broke off. */
    uint32_t patience; /* How many more times it searches around there. */
};

/* Unless its match is long, looks for a place that agrees with more of the end of `history`. */
void follower_search(struct follower *follower, const struct text_index *index, struct ids text,
                     struct ids history);

/* Whether it has found its place again, just after where a long match broke off. */
bool follower_resumes_copy(const struct follower *follower);

/* Moves past a token of the sequence. After a miss it assumes that one token replaced another. */
void follower_advance(struct follower *follower, struct ids text, uint32_t token);

/* Only asks for the part of the text that it is likely to read next. */
void follower_prefetch(const struct follower *follower, struct ids text);
