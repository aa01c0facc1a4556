/* Bounds the memory of one port's requests from their first byte until they have been parsed. Any thread. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "common/error.h"

/* A request up to this size needs no budget, so large ones cannot crowd it out. */
enum { SMALL_REQUEST_BYTES = 64 << 10 };

/* One up to this size may also use an eighth more than the budget, which a flood of others thus leaves free.
 */
enum { MEDIUM_REQUEST_BYTES = 2 << 20 };

struct budget {
    size_t most_bytes;
    /* The eighth is counted apart, or it would keep a large request that has its room from ending. */
    atomic_size_t used_bytes, used_extra_bytes;
};

/* One request's share, which one thread uses at a time. */
struct claim {
    struct budget *budget;
    size_t bytes;
    size_t extra_bytes; /* Those of them in the eighth. */
};

/* If there is no room, the claim stays as it was, and the error is that of budget_refuse. */
bool claim_grow(struct claim *claim, size_t more_bytes, struct error *err);

/* For a request that has arrived, and whose caller has `waiting_bytes` of others that wait to be parsed.
 * Fails likewise if that caller is what would use up the extra eighth. */
bool claim_may_wait(const struct claim *claim, size_t waiting_bytes, struct error *err);

/* To at most `bytes`. */
void claim_shrink(struct claim *claim, size_t bytes);

/* Hands all its bytes to the result. */
struct claim claim_move(struct claim *claim);

/* Fills `err` with ERROR_UNAVAILABLE, and returns false. */
bool budget_refuse(const struct budget *budget, struct error *err);
