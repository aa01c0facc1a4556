/* The arithmetic of `route`, in pieces that one thread or many can put together. */
#pragma once

#include "kernels/math/elementary.h"
#include "kernels/operations.h"

#define SIGMOID_SUM_FLOOR 1e-20F

/* Orders experts or groups: the greater key ranks first. Distinct indices have distinct keys, all above 0.
 * The two zeros are equal, and NaN comes last. */
MATH_INLINE uint64_t routing_key(float merit, uint32_t index)
{
    const uint32_t bits = float_to_bits(merit), magnitude = bits & ~FLOAT_SIGN_BIT;
    const uint32_t order = bits & FLOAT_SIGN_BIT ? FLOAT_SIGN_BIT - magnitude : FLOAT_SIGN_BIT + magnitude;
    return (uint64_t)(magnitude > FLOAT_INFINITY_BITS ? 0 : order) << 32 | ~index;
}

MATH_INLINE uint32_t routing_key_index(uint64_t key)
{
    return ~(uint32_t)key;
}

/* What an expert of a row is ranked by. `choice_bias` may be NULL. */
MATH_INLINE float routing_merit(enum scoring scoring, const float *logits, const float *choice_bias,
                                uint32_t expert)
{
    if (scoring == SCORING_SOFTMAX) return logits[expert];
    const float score = math_sigmoid(logits[expert]);
    return choice_bias ? score + choice_bias[expert] : score;
}

MATH_INLINE bool routing_has_groups(const struct routing *routing)
{
    return routing->scoring == SCORING_SIGMOID && routing->groups >= 2;
}

/* What a group is ranked by: the sum of the two best of its experts' merits. */
MATH_INLINE float routing_group_merit(const float *merits, uint32_t count)
{
    float best = -INFINITY, second = -INFINITY;
    for (uint32_t i = 0; i < count; i++) {
        if (merits[i] > second) second = merits[i] > best ? best : merits[i];
        if (merits[i] > best) best = merits[i];
    }
    return best + second;
}

/* An expert's weight before the division. A softmax needs the row's greatest logit, which is its first
 * pick's. */
MATH_INLINE float routing_score(enum scoring scoring, float logit, float greatest_logit)
{
    return scoring == SCORING_SOFTMAX ? math_exp(logit - greatest_logit) : math_sigmoid(logit);
}

/* A softmax that is normalised again needs the scores of the picks alone. */
MATH_INLINE bool routing_sums_all(const struct routing *routing)
{
    return routing->scoring == SCORING_SOFTMAX && !routing->normalises;
}

/* `sum` is of all the row's scores if routing_sums_all, and else of its picks'. */
MATH_INLINE float routing_weight(const struct routing *routing, float score, float sum)
{
    if (routing->scoring == SCORING_SOFTMAX) return score / sum * routing->scale;
    return (routing->normalises ? score / (sum + SIGMOID_SUM_FLOOR) : score) * routing->scale;
}
