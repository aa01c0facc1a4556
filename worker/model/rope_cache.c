#include "worker/model/rope_cache.h"

#include "common/numbers.h"
#include "kernels/math/rotation.h"
#include "worker/model/rope_frequencies.h"

enum { POSITIONS_PER_FILL = 32 };

struct rope_cache {
    struct device *device;
    float *table;
    float *piece; /* [POSITIONS_PER_FILL, size], on the host. */
    float frequencies[MAX_HEAD_SIZE / 2], amplitude;
    uint32_t size, filled_positions;
};

struct rope_cache *rope_cache_create(struct device *device, const struct rope_spec *rope, uint32_t positions)
{
    const uint32_t size = rope->size;
    struct rope_cache *cache = ARENA_NEW(&device->arena, struct rope_cache);
    cache->device = device;
    cache->size = size;
    cache->amplitude = rope->amplitude != 0 ? rope->amplitude : 1;
    cache->table = device_allocate(device, ROUND_UP(positions, POSITIONS_PER_FILL), size * sizeof(float));
    cache->piece = ARENA_ARRAY(&device->arena, float, (size_t)size *POSITIONS_PER_FILL);
    for (uint32_t pair = 0; pair < size / 2; pair++) cache->frequencies[pair] = rope_frequency(rope, pair);
    return cache;
}

static void compute_position(const struct rope_cache *cache, uint32_t position, float *row)
{
    const uint32_t pairs = cache->size / 2;
    for (uint32_t pair = 0; pair < pairs; pair++) {
        const struct rotation rotation = math_rotation((float)position * cache->frequencies[pair]);
        row[pair] = rotation.cosine * cache->amplitude;
        row[pairs + pair] = rotation.sine * cache->amplitude;
    }
}

void rope_cache_cover(struct rope_cache *cache, uint32_t position_limit)
{
    const size_t size = cache->size;
    for (; cache->filled_positions < position_limit; cache->filled_positions += POSITIONS_PER_FILL) {
        const uint32_t first = cache->filled_positions;
        for (uint32_t i = 0; i < POSITIONS_PER_FILL; i++)
            compute_position(cache, first + i, cache->piece + i * size);
        device_send(cache->device, cache->table + first * size, cache->piece,
                    size * POSITIONS_PER_FILL * sizeof(float));
    }
}

const float *rope_cache_table(const struct rope_cache *cache)
{
    return cache->table;
}
