/* The memory of a model's recurrent layers: its states, and a journal for each slot. See operations.h. */
#pragma once

#include "worker/device.h"

struct state_cache;

/* What one layer gives to `convolve` and `delta_rule`. */
struct state_layer {
    struct state_memory windows, matrices, journals;
    float *steps; /* Room for the steps of any batch. All layers share it. */
};

struct state_layer state_cache_layer(const struct state_cache *cache, uint32_t layer);
