/* One sequence's place in its request's grammar. It follows the output only when asked, so that this can wait
 * until the workers are busy. One thread at a time. */
#pragma once

#include "router/request/request.h"

struct cursor;

/* The request has a grammar, and must outlive the result, which the caller owns. */
struct cursor *cursor_create(const struct request *request);
void cursor_destroy(struct cursor *cursor); /* NULL is ignored. */

/* Moves to the end of `output`, which must agree with earlier ones as far as both go. Returns false if one of
 * its tokens breaks the grammar or ends an output. The calls below may only follow a success. */
bool cursor_seek(struct cursor *cursor, struct ids output);

/* Moves past a draft token, unless it is such a one. */
bool cursor_try(struct cursor *cursor, uint32_t id);

/* Forgets the draft tokens. */
void cursor_rewind(struct cursor *cursor);

/* As matcher_fill_mask and matcher_forced_tokens. */
bool cursor_fill_mask(struct cursor *cursor, uint32_t *words);
uint32_t cursor_forced_tokens(struct cursor *cursor, uint32_t *ids, uint32_t most);

/* The matcher's work since the last call. */
uint64_t cursor_take_work(struct cursor *cursor);

/* Why a row has no mask: what the last cursor_fill_mask has said, or else that a token was refused. */
struct error cursor_error(const struct cursor *cursor);
