/* The memory of a model's recurrent layers: its states, and a journal for each slot. See operations.h. */
#pragma once

#include "worker/device.h"

struct cache_layer;
struct state_cache;

/* What one layer gives to `convolve` and `delta_rule`. */
struct state_layer {
    struct state_memory windows, matrices, journals;
    float *steps;             /* Room for the steps of any batch. All layers share it. */
    struct state_batch batch; /* See state_cache_set_batch. */
};

/* With all layers. */
struct state_costs {
    size_t state_bytes, journal_bytes;
};

struct state_counts {
    uint32_t states, slots;
};

/* Works out the sizes, and allocates no state. The device owns the result, which is NULL if no layer is
 * recurrent. */
bool state_cache_create(struct device *device, const struct cache_layer *layers, uint32_t count,
                        struct state_cache **cache, struct error *err);

/* Zeros for NULL. */
struct state_costs state_cache_costs(const struct state_cache *cache);

/* For batches of up to `rows`. The device keeps any failure. */
void state_cache_open(struct state_cache *cache, struct state_counts counts, uint32_t rows);
/* Zeros until then. */
struct state_counts state_cache_counts(const struct state_cache *cache);

struct state_layer state_cache_layer(const struct state_cache *cache, uint32_t layer);

void state_cache_copy(const struct state_cache *cache, uint32_t from, uint32_t to);

/* A pass leaves its spans here for the decoder that it is about to run. */
void state_cache_set_batch(struct state_cache *cache, struct state_batch batch);
