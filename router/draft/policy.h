/* Decides, at each step, who drafts for each sequence and how many tokens: whatever is expected to give
 * the most tokens a second. It changes speed only. It does no I/O; it is told what steps cost. */
#pragma once

#include "common/sparsity.h"
#include "router/draft/pass_cost.h"
#include "router/draft/proposer.h"

/* A fading count of one drafter's tokens that were tried and accepted. */
struct acceptance {
    float accepted, tried;
};

struct draft_policy {
    uint32_t fixed_tokens;    /* 0 adapts. */
    bool worker_drafts;       /* The workers have a drafter. */
    bool worker_demanded;     /* The user named it, so it drafts at least one token. */
    struct sparsity sparsity; /* Of the served model. */
    bool drafts_with_self;    /* The drafter has those experts too. */

    struct pass_cost verify, draft;
    struct acceptance acceptance,
        forced_acceptance; /* Of all sequences: the worker's drafts, and forced text. */
};

/* One sequence that decodes in this step. */
struct draft_choice {
    /* Given: */
    uint32_t most_tokens;
    struct guess guess;
    struct acceptance *acceptance;
    /* Decided: */
    uint32_t tokens;
    uint32_t usual_tokens; /* See work_row.draft_usual. */
    bool by_worker;        /* Otherwise the first `tokens` of the guess. */
};

/* While a prompt waits for rows, `thrifty` keeps drafts to those that were asked for. */
void draft_policy_choose(struct draft_policy *policy, struct draft_choice *choices, uint32_t count,
                         bool thrifty);

struct step_timing {
    uint32_t rows, draft_rows, draft_passes;
    double seconds;
    double draft_seconds; /* 0 if the drafter's passes could not be timed apart, and are part of `seconds`. */
};

void draft_policy_measure(struct draft_policy *policy, struct step_timing step);

/* Records how a draft by the worker fared. */
void draft_policy_observe(struct draft_policy *policy, struct acceptance *sequence, uint32_t drafted,
                          uint32_t accepted);

/* Forced text is certain, but the model may split it otherwise. The first fills in the chances that it does
 * not, and the second records how such a draft fared. */
void draft_policy_rate_forced(const struct draft_policy *policy, struct acceptance *sequence,
                              struct guess *forced);
void draft_policy_observe_forced(struct draft_policy *policy, struct acceptance *sequence, uint32_t drafted,
                                 uint32_t accepted);
