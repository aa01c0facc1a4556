/* Follows one output through a grammar. All that it answers depends on the tokens accepted, and on nothing
 * else. One thread at a time. */
#pragma once

#include "router/grammar/grammar.h"

struct matcher;

/* The ending ids are allowed exactly where the grammar is complete, even those that are ordinary text. They
 * and the grammar must outlive the result, which the caller owns. */
struct matcher *matcher_create(const struct grammar *grammar, const uint32_t *ending_ids,
                               uint32_t ending_count);
void matcher_destroy(struct matcher *matcher); /* NULL is ignored. */

/* Takes exactly the ids that the mask allows, and none after an ending id. A refusal changes nothing.
 * Once an id has passed a limit it takes any, and masks fail until that id is rolled back. */
bool matcher_accept(struct matcher *matcher, uint32_t id);

/* Forgets the last `count` ids that it accepted. */
void matcher_roll_back(struct matcher *matcher, uint32_t count);

/* Fills a word for every 32 ids of the vocabulary, as in common/sampling.h. Fails if no id is allowed, or if
 * following the grammar has passed a limit; the error is then the request's, unless the last id was only a
 * draft. Not after an ending id. */
bool matcher_fill_mask(struct matcher *matcher, uint32_t *words, struct error *err);

/* The parser's steps so far, for ids and masks. It depends on drafts and caches, so it may only change speed.
 */
uint64_t matcher_work(const struct matcher *matcher);

/* Writes up to `most` ids that spell text which must come next, and returns their count. The model may split
 * that text otherwise, so they are only a draft. */
uint32_t matcher_forced_tokens(struct matcher *matcher, uint32_t *ids, uint32_t most);
