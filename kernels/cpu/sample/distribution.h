/* A distribution over the vocabulary, and the passes that the sampler makes over it. The raw one and
 * the processed one go through the same code, so with neutral settings they have the same bits. */
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/math/logits.h"
#include "kernels/math/noise.h"

struct distribution {
    const float *logits; /* Minus infinity for an id that has been removed. */
    uint32_t vocabulary;
    float temperature;
    uint32_t top_id;
    float top_logit;
    uint64_t cut; /* A token is kept if its logit_key is at least this. */
};

/* Keeps every finite logit. */
#define CUT_OF_FINITE logit_key(-FLT_MAX, UINT32_MAX)

static inline bool distribution_is_greedy(const struct distribution *distribution)
{
    return distribution->cut == logit_key(distribution->top_logit, distribution->top_id);
}

/* Sums of weights. None counts the top token. */
struct tails {
    float kept, removed;
    float moment; /* Of weight * scaled logit, kept or not. */
};

struct candidate {
    uint64_t key, mass;
};

/* ---- adjust.c */

/* Returns `logits` if the row has no bias, penalty or removal to apply, and otherwise `adjusted`,
 * filled. That and `counts` are scratch memory for the whole vocabulary. */
const float *ISA(logits_adjust)(const struct sample_args *args, const struct sample_row *row,
                                const float *logits, float *adjusted, uint32_t *counts);

/* ---- mask.c */

/* As in common/sampling.h, and not empty. */
struct mask {
    const uint32_t *words;
    uint32_t word_count;
};

static inline struct mask mask_in(const struct sample_args *args, struct list_range range)
{
    return (struct mask){args->lists + range.first, range.count};
}

/* Copies the logits, with minus infinity for each id that the mask forbids. `to` may be `from`. */
void ISA(mask_apply)(struct mask mask, float *to, const float *from, uint32_t vocabulary);
/* The sum of the weights of the ids that it forbids, the top token's too, in the order of the tails. */
float ISA(mask_forbidden_weight)(struct mask mask, const struct distribution *distribution);

/* ---- reduce.c */

/* Finds the top token, and keeps every finite logit at temperature 1. Returns whether all are finite;
 * the top token means nothing if one is NaN. */
bool ISA(distribution_start)(struct distribution *distribution, const float *logits, uint32_t vocabulary);
/* How many tokens have at least this key. */
uint32_t ISA(distribution_count)(const struct distribution *distribution, uint64_t key);
struct tails ISA(distribution_tails)(const struct distribution *distribution);

/* ---- select.c. `candidates` is scratch memory for the whole vocabulary. */

/* Raises the cut by top_k, top_p and min_p. */
void ISA(distribution_filter)(struct distribution *distribution, const struct sampling *sampling,
                              struct candidate *candidates);
/* Lists the first `count` tokens in order, kept or not. */
void ISA(distribution_list)(const struct distribution *distribution, uint32_t count, uint32_t *ids,
                            struct candidate *candidates);

/* ---- draw.c */

uint32_t ISA(distribution_draw)(const struct distribution *distribution, struct noise_source source);

/* ---- Sixteen ids from `first` on, which must be in the vocabulary. Lanes past its end are never kept. */

INLINE struct floats lanes_logits(const struct distribution *distribution, uint32_t first)
{
    return floats_load_first(distribution->logits + first, distribution->vocabulary - first, -INFINITY);
}

INLINE struct floats lanes_scaled(const struct distribution *distribution, struct floats logits)
{
    const struct floats shifted = floats_subtract(logits, floats_splat(distribution->top_logit));
    if (distribution->temperature == 1) return shifted;
    return floats_divide(shifted, floats_splat(distribution->temperature));
}

/* The mask of the lanes whose key is at least `key`, which is a finite logit's. */
INLINE struct words lanes_reaching(struct floats logits, uint32_t first, uint64_t key)
{
    const struct floats bound = floats_splat(key_logit(key));
    const struct words is_later = words_less(words_splat(key_id(key)), words_count_from(first));
    return words_select(is_later, floats_less(bound, logits), floats_at_most(bound, logits));
}

/* Removes the lowest lane from the result of mask_bits, and returns it. */
INLINE uint32_t take_lane(uint32_t *lanes)
{
    const uint32_t lane = (uint32_t)__builtin_ctz(*lanes);
    *lanes &= *lanes - 1;
    return lane;
}

/* ---- Stretches. A pass takes one step at a time over this many ids, which stay in the first-level cache:
 * all steps in one loop make a chain too long for the processor to overlap with the next. */

enum { STRETCH_IDS = 512 };

/* `count` is rounded up to whole vectors. */
INLINE void stretch_exp(float *weights, const float *scaled, uint32_t count)
{
    for (uint32_t i = 0; i < count; i += LANES)
        floats_store(weights + i, floats_exp_bounded(floats_load(scaled + i)));
}
