/* What is known of a completion's size before it runs, and what to say of one that is too large. */
#pragma once

#include "router/http/choice_json.h"

/* Of JSON that cannot be sent yet: a whole plain reply, or a stream's first event for a prompt. docs/api.md
 * lists it. */
enum { MAX_HELD_BYTES = 512 << 20 };

/* An admitted request's reply gets this much of a full budget, so that small ones do not fail midway. */
enum { ASSURED_BYTES = 1 << 20 };

/* At least what the rows of the request's prompt will be spelled in, once. */
uint64_t least_prompt_row_bytes(const struct presentation *shown, const struct request *request);

/* The same for the experts of its prompt, which every choice holds. */
uint64_t least_prompt_expert_bytes(const struct writer *writer, const struct request *request);

/* The same for the tokens of one of its choices. */
uint64_t least_output_bytes(const struct writer *writer, const struct request *request);

/* `prompt_bytes` is what one prompt's JSON takes, which streaming does not cut up. Returns false. */
bool refuse_reply_size(const struct presentation *shown, uint64_t prompt_bytes, struct error *err);
