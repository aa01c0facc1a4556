#include "worker/model/kv_cache.h"

#include "common/numbers.h"

enum { LAYER_ALIGNMENT = 256, STRIDE_UNIT_BYTES = 8 << 10 };

bool kv_cache_lay_out(struct kv_cache *cache, struct device *device, const struct cache_layer *layers,
                      uint32_t count, struct error *err)
{
    cache->layer_offsets = ARENA_ARRAY(&device->arena, size_t, count);
    size_t total_bytes = 0;
    for (uint32_t layer = 0; layer < count; layer++) {
        if (layers[layer].heads.keys == 0) continue;
        const size_t bytes = device->ops->kv_block_bytes(device->backend, layers[layer].heads, err);
        if (bytes == 0) return false;
        cache->layer_offsets[layer] = total_bytes;
        total_bytes += ROUND_UP(bytes, LAYER_ALIGNMENT);
    }
    /* With a stride of a large power of two, all blocks of a layer would compete for the same cache sets. */
    const size_t odd_units = DIVIDE_UP(total_bytes, STRIDE_UNIT_BYTES) | 1;
    cache->block_stride_bytes = odd_units * STRIDE_UNIT_BYTES;
    return true;
}

void kv_cache_open(struct kv_cache *cache, struct device *device, uint32_t block_count)
{
    cache->blocks = device_allocate(device, block_count, cache->block_stride_bytes);
}

struct kv_layer kv_cache_layer(const struct kv_cache *cache, uint32_t layer)
{
    return (struct kv_layer){cache->blocks + cache->layer_offsets[layer], cache->block_stride_bytes};
}

struct sequence_tables kv_cache_tables(const struct kv_cache *cache, uint32_t layer,
                                       struct sequence_tables tables)
{
    (void)cache, (void)layer;
    return tables;
}

void kv_cache_copy_block(const struct kv_cache *cache, struct device *device, uint32_t from, uint32_t to)
{
    const size_t stride_bytes = cache->block_stride_bytes;
    const struct copy_args copy = {
        .to = cache->blocks + to * stride_bytes,
        .from = cache->blocks + from * stride_bytes,
        .to_stride_bytes = STRIDE_UNIT_BYTES,
        .from_stride_bytes = STRIDE_UNIT_BYTES,
        .row_bytes = STRIDE_UNIT_BYTES,
        .rows = (uint32_t)(stride_bytes / STRIDE_UNIT_BYTES),
    };
    device->ops->copy(device->backend, &copy, 1);
}
