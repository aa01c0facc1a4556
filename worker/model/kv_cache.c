#include "worker/model/kv_cache.h"

bool kv_cache_init(struct kv_cache *cache, struct device *device, const struct cache_layer *layers,
                   uint32_t count, struct error *err)
{
    cache->parts = ARENA_ARRAY(&device->arena, struct cache_part, count);
    cache->part_count = count;
    for (uint32_t layer = 0; layer < count; layer++) {
        if (layers[layer].heads.keys == 0) continue;
        const size_t bytes = device->ops->kv_block_bytes(device->backend, layers[layer].heads, err);
        if (bytes == 0) return false;
        cache->parts[layer] = (struct cache_part){.bytes = bytes, .window = layers[layer].window};
    }
    return state_cache_create(device, layers, count, &cache->states, err);
}

struct kv_layer kv_cache_layer(const struct kv_cache *cache, uint32_t layer)
{
    return (struct kv_layer){cache->pages.memory + cache->parts[layer].offset_bytes, cache->pages.page_bytes};
}

struct sequence_tables kv_cache_tables(const struct kv_cache *cache, uint32_t layer,
                                       struct sequence_tables tables)
{
    /* A slot's tables follow one another. */
    tables.blocks += (size_t)cache->parts[layer].table * (tables.block_stride / cache->pages.tables);
    return tables;
}

void cache_copy_page(const struct cache_pages *pages, struct device *device, uint32_t from, uint32_t to)
{
    const size_t bytes = pages->page_bytes;
    device_copy(device, pages->memory + to * bytes, pages->memory + from * bytes, bytes);
}
