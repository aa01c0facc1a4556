/* One sequence's part in a step, as it travels in a Plan; see step.proto. The device waits while a plan is
 * packed and unpacked, and a message for each of hundreds of sequences would be most of that time.
 *
 * It runs `count` positions of a sequence from `first` on, then any draft tokens, and reports rows. The row
 * at position p describes the token at p + 1. Prefill, decode, verify and score are all this. */
#pragma once

#include <stdint.h>

enum work_flag {
    /* The slot takes on a new sequence, which has no tokens or blocks yet: the next of Plan.opened. */
    WORK_OPENS = 1,
    /* Each reported row takes the next of Plan.selected_ids, which replaces Sequence.selected_ids there. */
    WORK_SELECTS = 2,
    /* It has a row that describes a token of the output, and each such row takes its mask from Masks. */
    WORK_MASKED = 4,
};

/* In Masks.places. */
#define NO_MASK UINT32_MAX

struct work_row {
    uint32_t slot;
    uint32_t first;
    uint32_t count; /* At least 1. */
    /* How many of the last of these positions have their row reported. If the last position holds the
     * sequence's last token, its row draws the next one; any other row describes a known token. */
    uint32_t reported;

    /* The next three count what it takes from Plan.ids, in this order. */

    /* Appended to the sequence. The tokens that a Result draws are appended without being sent back. */
    uint32_t token_count;
    /* The pages of the blocks that are appended to the sequence's, which must then cover every position run,
     * drafts too. Each block has its full pages, and then its sliding ones unless `first` has passed it. */
    uint32_t page_count;
    /* The router's guess at what follows. Only for work that draws. */
    uint8_t draft_count;

    /* How many tokens the worker's drafter may guess, if the router does not. Only for work that draws. */
    uint8_t draft_limit;
    /* How many it should guess if it is as sure of them as it usually is. Where it can tell without waiting
     * for the device, it stops sooner or goes on up to draft_limit. 0 asks for draft_limit. */
    uint8_t draft_usual;
    uint8_t flags; /* enum work_flag */
};

_Static_assert(sizeof(struct work_row) == 28, "padding would be sent uninitialised");
