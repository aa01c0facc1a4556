/* Keys and values for every layer, in one allocation. All layers of a block lie together, so that a
 * block is copied in one piece, and on a CPU only the blocks in use cost memory. */
#pragma once

#include "worker/device.h"

/* What one layer of a model keeps. */
struct cache_layer {
    struct head_shape heads; /* This rank's. With no key heads, it keeps nothing. */
    uint32_t window;         /* No row reads further back, as in attention_args. */
};

struct kv_cache {
    char *blocks; /* NULL until it is opened. */
    size_t *layer_offsets, block_stride_bytes;
};

/* Works out the sizes, and allocates nothing. */
bool kv_cache_lay_out(struct kv_cache *cache, struct device *device, const struct cache_layer *layers,
                      uint32_t count, struct error *err);
void kv_cache_open(struct kv_cache *cache, struct device *device, uint32_t block_count);

struct kv_layer kv_cache_layer(const struct kv_cache *cache, uint32_t layer);
/* `tables`, with the blocks that hold this layer. */
struct sequence_tables kv_cache_tables(const struct kv_cache *cache, uint32_t layer,
                                       struct sequence_tables tables);
void kv_cache_copy_block(const struct kv_cache *cache, struct device *device, uint32_t from, uint32_t to);
