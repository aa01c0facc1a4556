/* The "added_tokens" section: tokens that are found by their spelling, before BPE sees the text.
 * They live in the tokenizer's arena. */
#pragma once

#include "router/text/normalizer.h"
#include "router/text/vocabulary.h"

struct added_token {
    struct span content, spelling; /* The second is normalized, if the token is. */
    uint32_t id;
    bool respelled; /* The normalizer changed it. */
    bool special, normalized, single_word, strips_left, strips_right;
};

struct added_set {
    struct added_token *tokens; /* Sorted by spelling. */
    size_t count;
    bool first_bytes[256];
};

struct added_tokens {
    struct added_set raw, normalized; /* Sought before and after the normalizer runs. */
    uint32_t id_end;                  /* One more than the highest id, the vocabulary's included. */
};

/* `list` may be NULL. */
bool added_tokens_load(struct added_tokens *added, const struct json_object *list,
                       const struct vocabulary *vocabulary, const struct normalizer *normalizer,
                       struct loading *loading);

/* Set the first four members, and zero the rest. */
struct added_search {
    const struct added_set *set;
    struct marked text;
    bool parse_special;
    const bool *control_tokens; /* As in encode_options. */
    size_t scanned, consumed, spaces_end;
};

/* Returns the next token, and in `*before` the text that leads up to it. At the end it returns NULL,
 * with the remaining text. */
const struct added_token *added_search_next(struct added_search *search, struct marked *before);
