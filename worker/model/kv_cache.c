#include "worker/model/kv_cache.h"

#include "common/numbers.h"

enum { LAYER_ALIGNMENT = 256, STRIDE_UNIT_BYTES = 8 << 10 };

bool kv_cache_lay_out(struct kv_cache *cache, struct device *device, struct head_shape heads, uint32_t layers,
                      struct error *err)
{
    const size_t bytes = device->ops->kv_block_bytes(device->backend, heads, err);
    if (bytes == 0) return false;
    cache->layer_bytes = ROUND_UP(bytes, LAYER_ALIGNMENT);
    /* With a stride of a large power of two, all blocks of a layer would compete for the same cache sets. */
    const size_t odd_units = DIVIDE_UP(cache->layer_bytes * layers, STRIDE_UNIT_BYTES) | 1;
    cache->block_stride_bytes = odd_units * STRIDE_UNIT_BYTES;
    return true;
}

void kv_cache_open(struct kv_cache *cache, struct device *device, uint32_t block_count)
{
    cache->blocks = device_allocate(device, block_count, cache->block_stride_bytes);
}

struct kv_layer kv_cache_layer(const struct kv_cache *cache, uint32_t layer)
{
    return (struct kv_layer){cache->blocks + layer * cache->layer_bytes, cache->block_stride_bytes};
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
