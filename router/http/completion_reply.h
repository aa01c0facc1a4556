/* Builds the reply to a completion or a chat completion from its prompts' streams, a turn at a time, and
 * keeps its size within the limits. One thread at a time. */
#pragma once

#include "router/http/exchange.h"
#include "router/http/prompts.h"

struct completion;

/* Fails at once if the reply is sure to pass a limit, or if the server has no room for that much. The caller
 * owns the result, which borrows the prompts' ids and counts its memory in the exchange's share. An empty
 * `id` gets a random one. */
struct completion *completion_create(struct exchange *exchange, struct presentation shown, struct span id,
                                     const struct prompts *prompts, struct error *err);

/* Takes over the stream. Every prompt needs one before the first turn. */
void completion_attach(struct completion *completion, uint32_t prompt, struct stream *stream);

/* As `build` of struct route. */
bool completion_build(struct completion *completion, struct turn *turn, struct error *err);

/* Cancels the requests that have not ended. */
void completion_destroy(struct completion *completion);
