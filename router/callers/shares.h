/* Shares room, such as places in a queue or bytes, among callers without taking any back from them.
 *
 * Up to `alone`, whoever comes first is served. The room from there to `together` is for those who came
 * later: a caller may then hold only a multiple of what is still free, so some always stays free for the
 * next. The multiple goes by weight, and is such that it would give a lone caller just `alone`.
 *
 * Zeroed shares are empty, and empty ones hold no memory. One thread at a time. */
#pragma once

#include "router/callers/caller.h"
#include "router/callers/id_tree.h"

/* The same in every call for one `struct shares`. */
struct share_bounds {
    uint64_t alone;    /* The most for one caller. */
    uint64_t together; /* For all of them; more than `alone`. */
    uint64_t assured;  /* A caller may have this much of what is free, however light it is. */
};

struct shares {
    struct id_tree holders;
    uint64_t weights; /* The sum of theirs. */
    uint64_t counted; /* What they hold, each only up to `alone`: what one has beyond harms no other. */
};

uint64_t shares_held(const struct shares *shares, const struct caller *caller);

bool shares_have_room(const struct shares *shares, struct share_bounds bounds, const struct caller *caller,
                      uint64_t amount);

/* Takes, with room or without, or gives back. */
void shares_change(struct shares *shares, struct share_bounds bounds, const struct caller *caller,
                   int64_t change);
