/* The drafts that need no tensors: a request's prediction, and look-up in the prompt and the output.
 * Each comes with the chance that it is accepted. The guesses are checked against every token, sent
 * as a draft or not, so those chances are measured for free. */
#pragma once

#include "common/bounds.h"
#include "router/draft/lookup.h"

/* What the choices of one request share. */
struct guess_sources {
    const struct request *request;
    bool in_context; /* Whether to look in the prompt and the output. */
    struct text_index prompt;
};

/* Takes time in proportion to the prompt. */
void guess_sources_init(struct guess_sources *sources, const struct request *request, bool in_context);
void guess_sources_free(struct guess_sources *sources);

struct guess {
    uint32_t ids[MAX_DRAFT_TOKENS];
    float chances[MAX_DRAFT_TOKENS]; /* That the target accepts this token and all before it. */
    uint32_t count;
    bool predicted; /* It comes from the request's prediction. */
    bool forced;    /* It spells text that the request's grammar forces. */
};

/* One choice's. */
struct proposer;

struct proposer *proposer_create(const struct guess_sources *sources);
void proposer_destroy(struct proposer *proposer);

/* Both only ask for memory that proposer_propose will read: the first before the new tokens are known, and
 * the second once `history` has them. */
void proposer_prefetch(const struct proposer *proposer, struct ids history);
void proposer_prefetch_search(const struct proposer *proposer, struct ids history);

/* Guesses up to `most` tokens after `history`: the prompt and the output, which only grows. */
void proposer_propose(struct proposer *proposer, struct ids history, uint32_t most, struct guess *guess);
