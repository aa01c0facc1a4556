/* Holds callers to their requests and tokens a minute. Each has a minute's allowance, which refills steadily.
 * A request is taken while any is left, and may run into debt, since nobody knows its output's length. Any
 * thread; it is told the time. */
#pragma once

#include "common/error.h"
#include "router/callers/caller.h"

/* Whose allowance is not full. Past that, one of them starts afresh. docs/callers.md lists it. */
enum { MAX_RATED_CALLERS = 1 << 16 };

struct rates;

struct rates *rates_create(void);
void rates_destroy(struct rates *rates);

/* Charges both, or fails with ERROR_EXHAUSTED and charges neither. */
bool rates_admit(struct rates *rates, const struct caller *caller, uint32_t requests, uint64_t tokens,
                 double now_seconds, struct error *err);

void rates_charge_tokens(struct rates *rates, const struct caller *caller, uint32_t tokens,
                         double now_seconds);

/* Until rates_admit would take a request, if no more tokens came. At least 1. */
uint32_t rates_retry_seconds(struct rates *rates, const struct caller *caller, double now_seconds);
