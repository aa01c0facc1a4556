/* Turns one choice's tokens into text, and decides where the choice ends. What it releases depends on
 * the tokens alone, not on how steps grouped them, which is what lets a stream be resumed. */
#pragma once

#include "router/request/chunk.h"
#include "router/request/served_model.h"

/* A zeroed one is at the start of a choice. */
struct choice_text {
    uint32_t token_count;
    size_t characters, bytes;                 /* Released or held. */
    struct buffer partial;                    /* Bytes that may begin a character. */
    struct buffer held;                       /* Whole characters that may begin a stop string. */
    uint16_t matched_bytes[MAX_STOP_STRINGS]; /* How much of each string the text ends with. */
    struct searched_bytes *searched;          /* For each string, once any has been shown a skipped token. */
};

/* Takes the next token, and appends what that releases. */
enum finish_reason choice_text_add(struct choice_text *choice, const struct stop_rules *rules, uint32_t id,
                                   struct token_text text, struct buffer *released);

/* False only if choice_text_add would not end a choice at this token, its `count`th, whatever came before. */
bool choice_may_end(const struct stop_rules *rules, uint32_t count, uint32_t id,
                    const struct token_text *token_texts);

/* Takes the tokens of an earlier stream, up to the one that ends the choice, and drops their text. */
enum finish_reason choice_text_resume(struct choice_text *choice, const struct stop_rules *rules,
                                      struct ids tokens, const struct token_text *token_texts);

void choice_text_free(struct choice_text *choice);

/* Copies `text`, of 1 to MAX_STOP_STRING_BYTES bytes, and prepares it for matching. */
struct stop_string stop_string_create(struct span text, struct arena *arena);
