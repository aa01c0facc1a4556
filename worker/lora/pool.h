/* The adapters on a device: one stretch of memory, of which each takes what it needs, and the table of places
 * that the kernel reads. Adapters can be moved, so one fits exactly if enough bytes are free. */
#pragma once

#include "worker/lora/layout.h"

struct lora_pool_size {
    size_t bytes;
    uint32_t places, max_rank;
};

struct byte_range {
    size_t first_bytes, bytes;
};

struct lora_pool {
    const struct lora_targets *targets;
    struct lora_pool_size size;
    char *memory;
    const struct lora_term **table; /* Device memory: lora_args.adapters. */
    bool *holds_adapter;            /* From place 1 on, as are the tenants. */
    size_t free_bytes;

    /* The rest is private. */
    struct device *device;
    struct tenant *tenants;
    struct lora_term *terms; /* On their way to the device. */
};

/* The device owns the result, and keeps any failure. Empty the pool before the device is destroyed. */
struct lora_pool *lora_pool_create(struct device *device, const struct lora_targets *targets,
                                   struct lora_pool_size size);

/* What an adapter of so many lora_bytes takes of the pool. Any thread. */
size_t lora_pool_charge(const struct lora_pool *pool, size_t bytes);

/* What the place's adapter takes; 0 if it is empty, or does not exist. */
size_t lora_pool_held_bytes(const struct lora_pool *pool, uint32_t place);

/* The free stretches in order, ended by one of no bytes. The caller frees them. */
struct byte_range *lora_pool_holes(const struct lora_pool *pool);

/* The start of the first of them that has so many bytes, or all zero. */
struct byte_range first_fit(const struct byte_range *holes, size_t bytes);

/* A free stretch of so many bytes, which are at most `free_bytes`. If there is none yet, it moves one adapter
 * towards making one, and gives all zero. Not during a step. */
struct byte_range lora_pool_make_room(struct lora_pool *pool, size_t bytes);

/* Gives an empty place the adapter whose factors have been written to a free extent of its charge. Takes over
 * the layout. Not during a step. */
void lora_pool_admit(struct lora_pool *pool, uint32_t place, struct byte_range extent,
                     struct lora_layout *layout);

/* Empties a place, which may be empty already. */
void lora_pool_evict(struct lora_pool *pool, uint32_t place);
/* Empties all. Takes NULL. */
void lora_pool_empty(struct lora_pool *pool);

/* Sets `touched`, which has an entry for each matrix, for those that the place's adapter changes. */
void lora_pool_mark_matrices(const struct lora_pool *pool, uint32_t place, bool *touched);
