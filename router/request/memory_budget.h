/* Bounds the memory of the server's open requests and of its replies, until their last byte has been sent.
 * One caller may take all of it, so a quarter more is kept for the others. Any thread. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"
#include "router/callers/shares.h"

struct memory_budget {
    size_t most_bytes;
    atomic_size_t used_bytes, reply_bytes; /* The second is part of the first. */
    _Atomic double refused_seconds;        /* When it last had no room for someone. */
    pthread_mutex_t mutex;
    struct shares shares; /* Under the mutex. */
};

#define MEMORY_BUDGET(bytes)                                      \
    {                                                             \
        .most_bytes = (bytes), .mutex = PTHREAD_MUTEX_INITIALIZER \
    }

/* Both ways of taking fail with ERROR_UNAVAILABLE, or with ERROR_INVALID if an empty server would too. */

bool memory_budget_take_request(struct memory_budget *budget, const struct caller *caller, size_t bytes,
                                struct error *err);
void memory_budget_return_request(struct memory_budget *budget, const struct caller *caller, size_t bytes);

/* Replies leave an eighth of the budget, so that those which nobody reads shut out no small request. */
size_t memory_budget_most_reply_bytes(const struct memory_budget *budget);

/* For a refusal by another limit that unread replies count against. */
void memory_budget_note_refusal(struct memory_budget *budget);

/* Whether a reply that has not been read since `stalled_seconds` must be dropped: someone has been refused
 * after `patience_seconds` of that. Until then a client may pause for as long as it likes. */
bool memory_budget_reclaims(const struct memory_budget *budget, double stalled_seconds,
                            uint32_t patience_seconds);

/* One reply's part, which one thread uses at a time. */
struct reply_share {
    struct memory_budget *budget;
    const struct caller *caller;
    size_t assured_bytes; /* It is never refused this much. */
    size_t bytes;
};

/* If there is no room, the share stays as it was. */
bool reply_share_ask(struct reply_share *share, size_t bytes, struct error *err);

/* For less than before, or for memory that another limit bounds. */
void reply_share_set(struct reply_share *share, size_t bytes);
