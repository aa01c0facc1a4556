/* What the router needs to know of a model's experts. All is zero for a dense model. */
#pragma once

#include <stdint.h>

struct sparsity {
    uint32_t layers; /* Those that have experts. */
    uint32_t experts, top_k;
    float routed_share; /* Of the weights that one token is multiplied by, those of its routed experts. */
};

/* For report_shape.routed. */
static inline uint32_t sparsity_report_words(struct sparsity sparsity)
{
    return (sparsity.layers * sparsity.top_k + 1) / 2;
}
