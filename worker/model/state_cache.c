/* A state holds all layers side by side, as a journal does. So a copy is one run of bytes, and on a CPU only
 * those in use cost memory. */
#include "worker/model/state_cache.h"

#include "common/numbers.h"
#include "worker/model/kv_cache.h"

enum { PART_FLOATS = 64 };

/* In floats, from the start of a state or a journal. */
struct layer_offsets {
    size_t window, matrices, journal;
};

struct state_cache {
    struct device *device;
    struct layer_offsets *offsets;
    size_t state_floats, journal_floats;
    uint32_t step_width; /* The widest. */
    struct state_counts counts;
    float *states, *journals, *steps;
    struct state_batch batch;
};

/* Returns where the part begins. */
static size_t add_part(size_t *used_floats, size_t floats)
{
    const size_t offset = *used_floats;
    *used_floats += ROUND_UP(floats, PART_FLOATS);
    return offset;
}

/* With a stride of a large power of two, all states of a layer would compete for the same cache sets. */
static size_t odd_stride(size_t floats)
{
    return (floats / PART_FLOATS | 1) * PART_FLOATS;
}

bool state_cache_create(struct device *device, const struct cache_layer *layers, uint32_t count,
                        struct state_cache **cache, struct error *err)
{
    struct state_cache made = {.device = device,
                               .offsets = ARENA_ARRAY(&device->arena, struct layer_offsets, count)};
    *cache = NULL;
    for (uint32_t layer = 0; layer < count; layer++) {
        const struct delta_shape shape = layers[layer].delta;
        if (shape.value_heads == 0) continue;
        const size_t matrix_floats = device->ops->delta_state_floats(device->backend, shape, err);
        if (matrix_floats == 0) return false;
        struct layer_offsets *offsets = &made.offsets[layer];
        offsets->window =
            add_part(&made.state_floats, (size_t)(layers[layer].taps - 1) * delta_channels(shape));
        offsets->matrices = add_part(&made.state_floats, matrix_floats);
        offsets->journal = add_part(&made.journal_floats, (size_t)JOURNAL_STEPS * delta_step_width(shape));
        made.step_width = MAX(made.step_width, delta_step_width(shape));
    }
    if (made.state_floats == 0) return true;
    made.state_floats = odd_stride(made.state_floats);
    made.journal_floats = odd_stride(made.journal_floats);
    *cache = ARENA_NEW(&device->arena, struct state_cache);
    **cache = made;
    return true;
}

struct state_costs state_cache_costs(const struct state_cache *cache)
{
    if (!cache) return (struct state_costs){0};
    return (struct state_costs){cache->state_floats * sizeof(float), cache->journal_floats * sizeof(float)};
}

void state_cache_open(struct state_cache *cache, struct state_counts counts, uint32_t rows)
{
    const struct state_costs costs = state_cache_costs(cache);
    const size_t steps = rows + (size_t)MIN(counts.slots, rows) * JOURNAL_STEPS;
    cache->counts = counts;
    cache->states = device_allocate(cache->device, counts.states, costs.state_bytes);
    cache->journals = device_allocate(cache->device, counts.slots, costs.journal_bytes);
    cache->steps = device_allocate(cache->device, steps, cache->step_width * sizeof(float));
}

struct state_counts state_cache_counts(const struct state_cache *cache)
{
    return cache->counts;
}

struct state_layer state_cache_layer(const struct state_cache *cache, uint32_t layer)
{
    const struct layer_offsets offsets = cache->offsets[layer];
    return (struct state_layer){
        .windows = {cache->states + offsets.window, cache->state_floats},
        .matrices = {cache->states + offsets.matrices, cache->state_floats},
        .journals = {cache->journals + offsets.journal, cache->journal_floats},
        .steps = cache->steps,
        .batch = cache->batch,
    };
}

void state_cache_copy(const struct state_cache *cache, uint32_t from, uint32_t to)
{
    const size_t floats = cache->state_floats;
    device_copy(cache->device, cache->states + to * floats, cache->states + from * floats,
                floats * sizeof(float));
}

void state_cache_set_batch(struct state_cache *cache, struct state_batch batch)
{
    cache->batch = batch;
}
