/* The router's part in a masked step, for a rule in which a token decides which may follow it. */
#pragma once

#include "tests/unit/worker/support.h"

enum { MOST_MASKED_ROWS = 64, TINY_MASK_WORDS = DIVIDE_UP(TINY_VOCABULARY, MASK_WORD_IDS) };
enum { LATE_MASKS_NANOSECONDS = 20000000 };

static inline bool rule_applies(uint32_t previous)
{
    return previous % 7 != 0;
}

static inline bool rule_allows(uint32_t previous, uint32_t token)
{
    return (previous + token) % 3 != 0;
}

struct masked_sequence {
    const uint32_t *tokens;
    uint32_t prompt_tokens;
};

/* A zeroed one is ready for use. */
struct mask_router {
    bool is_late;
    uint32_t replays_at_drafts, replays_at_masks; /* What tiny_replays was in the last step, or 0. */

    /* The rest is private. */
    struct mask_source source;
    const struct step_limits *limits;
    const struct plan *plan;
    const struct masked_sequence *sequences;
    struct drafts drafts;
    uint32_t held[MOST_MASKED_ROWS]; /* For each place, the token that its mask follows. */
    uint32_t written[MOST_MASKED_ROWS], places[MOST_MASKED_ROWS], words[MOST_MASKED_ROWS][TINY_MASK_WORDS];
};

/* Becomes the plan's source of masks. There is a sequence for each work. It takes a plan that opens one for
 * the first of a new worker. */
void mask_router_attach(struct mask_router *router, const struct step_limits *limits, struct plan *plan,
                        const struct masked_sequence *sequences);
