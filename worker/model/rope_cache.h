/* The table of rotary position embeddings. It is filled as positions come into use, so that a long
 * context costs no time at the start and no memory before it is reached. */
#pragma once

#include "worker/device.h"
#include "worker/model/spec.h"

struct rope_cache;

/* For any kind but ROPE_NONE. The device owns the result. */
struct rope_cache *rope_cache_create(struct device *device, const struct rope_spec *rope, uint32_t positions);

/* Makes sure that the table holds every position below `position_limit`. */
void rope_cache_cover(struct rope_cache *cache, uint32_t position_limit);

/* Device memory, as store_kv_args.rope_cache. */
const float *rope_cache_table(const struct rope_cache *cache);
