/* Splits one choice into text, reasoning and calls. It stands behind choice_text.h, which decides where the
 * choice ends, so parsing changes no token. Like that, what it releases depends on the tokens alone. */
#pragma once

#include "router/request/choice_text.h"

struct parsed_choice;

/* Fills `choices`, one for each branch, which the caller owns. Both of the others must outlive them. */
void parsed_choices_create(const struct request *request, const struct served_model *model,
                           struct parsed_choice **choices);
void parsed_choice_destroy(struct parsed_choice *choice); /* NULL is ignored. */

/* In place of choice_text_add. Sets the token's part, and adds what it releases to the chunk. */
enum finish_reason parsed_choice_add(struct parsed_choice *choice, struct choice_text *text,
                                     struct chunk_token *token, struct chunk *chunk);

/* So far, without those that are undecided. */
uint32_t parsed_choice_reasoning_tokens(const struct parsed_choice *choice);
