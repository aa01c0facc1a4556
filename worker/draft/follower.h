/* A drafter with keys and values of its own, whose cache follows the target's block by block. For each block
 * it counts the leading places that it has filled from the same tokens as the target, so a prefix that is
 * shared or cached is shared or cached here too, and the router need not know. */
#pragma once

#include "worker/draft/own_states.h"

struct follower {
    struct drafter drafter;
    struct proposer proposer;
    const struct model *model;
    struct kv_cache cache;
    uint8_t *filled_places;    /* For each block, by its first page. */
    uint32_t *full_blocks;     /* For each slot: so many of its first blocks are known to be full. */
    struct own_states *states; /* NULL for a model without recurrent layers. */
};

/* `decoder` was made with this follower's `cache`. The caller then sets the drafter's `kind` and `draft`. */
bool follower_init(struct follower *follower, const struct decoder *decoder, const struct step_limits *limits,
                   struct error *err);

/* Gives the proposer the rows before `end` that the cache lacks. */
void follower_catch_up(struct follower *follower, const struct sequences *sequences, uint32_t slot,
                       uint32_t end);

/* Counts the rows that made the request's first `count` guesses as filled. */
void follower_keep_guesses(struct follower *follower, const struct sequences *sequences,
                           const struct draft_request *request, uint32_t count);

/* The drafter's own, for one that keeps more beside each block. */
void follower_open_cache(struct drafter *drafter, uint32_t page_count);
