/* What the router needs to know of a model's experts. All is zero for a dense model. A worker's Hello carries
 * every member. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { SPARSITY_MAX_LAYERS = 1024 };

struct sparsity {
    uint32_t layers; /* Those that have experts. */
    uint32_t experts, top_k;
    float routed_share;  /* Of the weights that one token reads, those of its routed experts. Hello has it by
                            bytes. */
    uint32_t all_layers; /* The dense ones too. */
    uint8_t layer_bits[SPARSITY_MAX_LAYERS / 8]; /* Which of those have experts. */
};

/* Marks one of the model's layers as having experts, and counts it in `layers`. */
static inline void sparsity_add_layer(struct sparsity *sparsity, uint32_t layer)
{
    sparsity->layer_bits[layer / 8] |= (uint8_t)(1U << layer % 8);
    sparsity->layers++;
}

static inline bool sparsity_has_layer(const struct sparsity *sparsity, uint32_t layer)
{
    return sparsity->layer_bits[layer / 8] >> layer % 8 & 1;
}

/* For report_shape.routed. */
static inline uint32_t sparsity_report_words(struct sparsity sparsity)
{
    return (sparsity.layers * sparsity.top_k + 1) / 2;
}
