/* The forward pass of every family, and the activations that it needs. It only gives work to the
 * device, so that it can be recorded and replayed. */
#pragma once

#include "worker/model/model.h"

/* Lists on the device, with an entry for each row of a batch. A position's place is its block's first
 * page times cache_pages.places_per_page, plus its index within the block. */
struct row_places {
    const uint32_t *own;      /* UINT32_MAX for padding. */
    const uint32_t *sampled;  /* The same, but UINT32_MAX for every row that is not sampled. */
    const uint32_t *previous; /* Of the position before; 0 if there is none. */
};

/* What a pass calls in place of decoder_run and decoder_compute_logits, where it is not NULL. */
struct forward {
    const void *context;
    void (*run)(const void *context, const struct batch *, struct row_places);
    void (*compute_logits)(const void *context, const uint32_t *batch_rows, uint32_t count);
    /* Called by decoder_run when `residual` holds what enters a layer. */
    void (*tap)(const void *context, uint32_t layer, uint32_t rows);
};

struct decoder {
    struct device *device;
    const struct model *model;
    enum precision precision;
    const struct kv_cache *cache;
    uint32_t rows;       /* The most in a batch. */
    uint32_t logit_rows; /* The most whose logits exist at once. */

    struct forward forward; /* Set, if at all, before the first pass. */

    /* Device memory, with the columns of every rank. A model without a head gets no `logits`. */
    float *residual, *logits;
    void *normed;
    /* [the model's layers with experts, rows, top_k]: what the last batch's wanted rows picked. */
    uint32_t *routed_experts;

    struct flow flow; /* Without a batch. */
};

/* The device owns the result, and keeps any failure. `cache` need not be open yet. */
struct decoder *decoder_create(struct device *device, const struct model *model, enum precision precision,
                               const struct kv_cache *cache, uint32_t rows);

/* Gives its model memory for adapters. No other decoder of that model may have more rows. The device keeps
 * any failure. */
void decoder_open_adapters(const struct decoder *decoder, struct lora_pool_size size);
/* About what that takes beside the pool. */
size_t decoder_adapter_overhead_bytes(const struct decoder *decoder, uint32_t max_rank);

static inline struct share all_rows(const struct batch *batch)
{
    return (struct share){0, batch->row_count};
}

/* Makes the RoPE caches hold every position below the limit. Not while recording. */
void decoder_cover(const struct decoder *decoder, uint32_t position_limit);

/* Runs the layers, which stores the rows' keys and values. Their positions must be covered. Only the
 * `wanted` rows go through the rest of the last layer, so only they can have logits. */
void decoder_run(const struct decoder *decoder, const struct batch *batch, struct share wanted);

/* Fills `logits` for at most `logit_rows` rows of the last batch, which device memory lists. */
void decoder_compute_logits(const struct decoder *decoder, const uint32_t *batch_rows, uint32_t count);

/* ---- The parts of those two, for a `forward` of one's own */

struct flow decoder_flow(const struct decoder *decoder, const struct batch *batch);
/* From the rows' tokens to `residual`. */
void decoder_embed(struct flow *flow, const struct model *model);
/* A layer from its mixer on, which reads the flow's input. */
void decoder_finish_layer(struct flow *flow, const struct layer *layer, struct share wanted);
/* From `normed` to `logits`. */
void decoder_apply_head(const struct decoder *decoder, uint32_t count);
