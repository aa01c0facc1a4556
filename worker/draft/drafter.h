/* Guesses the tokens that the target model will draw. A guess can change speed and nothing else, so a
 * drafter is free to be approximate. It must be deterministic, since all ranks have to guess alike. */
#pragma once

#include "worker/step/pass.h"

struct draft_request {
    uint32_t slot;
    uint32_t first,
        position;     /* The target runs these and those between in this step, and draws at the last. */
    uint32_t limit;   /* At least 1. The sequence has blocks for so many more positions. */
    uint32_t usual;   /* See work_row.draft_usual. */
    uint32_t drafted; /* The answer. It arrives as 0. */
};

/* The first member of each drafter's own state. The device owns it. */
struct drafter {
    const char *kind;  /* As Hello.drafter spells it. */
    struct pass *pass; /* The one that it runs. */

    /* Writes guesses into the token table, after each request's position. Returns the passes it ran. */
    uint32_t (*draft)(struct drafter *, const struct sequences *, struct draft_request *requests,
                      uint32_t count);

    /* A drafter with keys and values of its own keeps them in the full pages of the target's blocks, and so
     * they are shared and copied with those. For any other, the rest is zero. */
    struct kv_cache *cache;
    size_t feature_bytes; /* What else it keeps of each position; see paging.h. */
    /* Called once `cache` has its pages. */
    void (*open_cache)(struct drafter *, uint32_t page_count);
    /* Called for every page that is copied. */
    void (*follow_copy)(struct drafter *, struct block_copy);
    /* Called for every work before `draft`: the target is about to write positions from work.first up
     * to `end` at most. */
    void (*invalidate)(struct drafter *, const struct sequences *, const struct work *work, uint32_t end);
};
