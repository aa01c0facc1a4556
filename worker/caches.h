/* Shares out the memory that the weights leave: to recurrent states, to adapters, and then to the KV cache.
 * All ranks must make the same calls. */
#pragma once

#include "worker/sizing.h"
#include "worker/worker.h"

/* The least that any rank has, so that all choose alike. */
bool caches_measure(struct worker *worker, struct resources *resources, struct error *err);

/* Leaves the model runner ready for plans. `again` is the assignment's. */
bool caches_open(struct worker *worker, uint32_t context_tokens, bool again, struct error *err);
