/* Where a model's keys and values lie in the cache's pages; see common/cache_shape.h. A sequence has a table
 * for each page of a block, and each layer has one place in the pages of one table. */
#pragma once

#include "worker/device.h"
#include "worker/model/state_cache.h"

/* What one layer of a model keeps. */
struct cache_layer {
    struct head_shape heads;  /* This rank's. With no key heads, it keeps nothing. */
    uint32_t window;          /* No row reads further back, as in attention_args. */
    struct delta_shape delta; /* This rank's. With no value heads, it keeps no state. */
    uint32_t taps;            /* Of its convolution. */
};

/* A layer's part of each block. */
struct cache_part {
    size_t bytes;
    uint32_t window;
    /* worker/step/paging.h decides these: */
    uint32_t table;
    size_t offset_bytes;
};

/* The one allocation that a model and its drafter share. */
struct cache_pages {
    char *memory;
    size_t page_bytes;
    uint32_t tables;
    uint32_t places_per_page; /* An EAGLE head's features that would fill a page. See struct row_places. */
};

struct kv_cache {
    struct state_cache *states; /* NULL for a model without recurrent layers. */
    struct cache_part *parts;   /* One for each layer. */
    uint32_t part_count;
    struct cache_pages pages; /* All zero until the cache is opened. */
};

/* Works out the parts' sizes, and allocates no page or state. */
bool kv_cache_init(struct kv_cache *cache, struct device *device, const struct cache_layer *layers,
                   uint32_t count, struct error *err);

struct kv_layer kv_cache_layer(const struct kv_cache *cache, uint32_t layer);
/* `tables`, with the pages that hold this layer as its blocks. */
struct sequence_tables kv_cache_tables(const struct kv_cache *cache, uint32_t layer,
                                       struct sequence_tables tables);

void cache_copy_page(const struct cache_pages *pages, struct device *device, uint32_t from, uint32_t to);
