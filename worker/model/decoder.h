/* The forward pass of every family, and the activations that it needs. It only gives work to the
 * device, so that it can be recorded and replayed. */
#pragma once

#include "worker/model/kv_cache.h"
#include "worker/model/model.h"

/* Lists on the device, with an entry for each row of a batch. A position's place is its block's id times
 * TOKENS_PER_BLOCK, plus its index within the block. */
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
};

struct decoder {
    struct device *device;
    const struct model *model;
    enum precision precision;
    const struct kv_cache *cache;
    uint32_t rows;       /* The most in a batch. */
    uint32_t logit_rows; /* The most whose logits exist at once. */

    struct forward forward; /* Set, if at all, before the first pass. */

    /* Device memory. All but `qkv` and `queries` have the columns of every rank. A model without a head
     * gets no `logits`. */
    float *residual, *qkv, *logits;
    void *normed, *queries, *attended, *activated, *parts;
    /* [the model's layers with experts, rows, top_k]: what the last batch's wanted rows picked. */
    uint32_t *routed_experts;
};

/* The device owns the result, and keeps any failure. `cache` need not be open yet. */
struct decoder *decoder_create(struct device *device, const struct model *model, enum precision precision,
                               const struct kv_cache *cache, uint32_t rows);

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

/* From the rows' tokens to `residual`. */
void decoder_embed(const struct decoder *decoder, const struct batch *batch);
/* Stores every row's keys and values, and brings the `wanted` rows of `residual` up to date. */
void decoder_run_layer(const struct decoder *decoder, uint32_t layer, const struct batch *batch,
                       struct share wanted);
/* A layer but for its first norm, in place of whose output attention reads the operands `input`. */
void decoder_finish_layer(const struct decoder *decoder, uint32_t layer, const void *input,
                          const struct batch *batch, struct share wanted);
/* From `normed` to `logits`. */
void decoder_apply_head(const struct decoder *decoder, uint32_t count);
/* Fills in the weights, at the decoder's precision, and the bias. */
void decoder_multiply(const struct decoder *decoder, const struct linear *linear, struct matmul_args args);
