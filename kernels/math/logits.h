/* What sampling does to one logit, shared by the samplers of all devices.
 *
 * A row's logits are adjusted: the bias is added, logit_penalised applies to ids in the history, and
 * ids that min_tokens, the mask or a bad word removes become minus infinity. So do, last, those that the
 * constraint forbids. Each filter then keeps a prefix of the adjusted logits in the order of logit_key, so
 * together they come down to the key of the last token kept. */
#pragma once

#include <float.h>

#include "common/sampling.h"
#include "kernels/math/elementary.h"

/* ---- Adjusting */

MATH_INLINE bool sampling_has_penalties(const struct sampling *sampling)
{
    return sampling->repetition_penalty != 1.0F || sampling->presence_penalty != 0.0F ||
           sampling->frequency_penalty != 0.0F;
}

/* For a biased logit whose id is in the prompt or the output, and `output_count` times in the output.
 * The result stays finite. */
MATH_INLINE float logit_penalised(float logit, uint32_t output_count, const struct sampling *sampling)
{
    logit = logit > 0.0F ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    if (output_count > 0) {
        logit -= sampling->presence_penalty;
        logit -= sampling->frequency_penalty * (float)output_count;
    }
    return float_is_finite(logit) ? logit : copysignf(FLT_MAX, logit);
}

/* Whether min_tokens removes the ending ids from the token that follows `position`. */
MATH_INLINE bool sampling_forbids_ending(const struct sampling *sampling, uint32_t position,
                                         uint32_t prompt_tokens)
{
    return sampling->min_tokens > 0 && position + 1 < (uint64_t)prompt_tokens + sampling->min_tokens;
}

/* Whether words[at] is the id that would complete a bad word after `position` of the history. */
MATH_INLINE bool sampling_forbids_word(const uint32_t *words, uint32_t at, const uint32_t *history,
                                       uint32_t position, uint32_t prompt_tokens)
{
    const uint32_t first = prompt_tokens <= position ? prompt_tokens : position + 1;
    return bad_word_is_due(words, at, history + first, position + 1 - first);
}

/* ---- Ordering */

/* Turns -0 into +0. Every reported number passes through it. */
MATH_INLINE float positive_zero(float value)
{
    return value + 0.0F;
}

/* Distinct for distinct ids, and greater for the token that ranks first: the greater logit, or else the
 * lower id. Never 0. */
MATH_INLINE uint64_t logit_key(float logit, uint32_t id)
{
    const uint32_t bits = float_to_bits(positive_zero(logit));
    const uint32_t ordered = bits & FLOAT_SIGN_BIT ? ~bits : bits | FLOAT_SIGN_BIT;
    return (uint64_t)ordered << 32 | (UINT32_MAX - id);
}

MATH_INLINE uint32_t key_id(uint64_t key)
{
    return UINT32_MAX - (uint32_t)key;
}

MATH_INLINE float key_logit(uint64_t key)
{
    const uint32_t ordered = (uint32_t)(key >> 32);
    return float_from_bits(ordered & FLOAT_SIGN_BIT ? ordered & ~FLOAT_SIGN_BIT : ~ordered);
}

/* ---- Filtering */

/* At most 0. Its math_exp is the token's weight: its probability over that of the top token. */
MATH_INLINE float logit_scaled(float logit, float top_logit, float temperature)
{
    return (logit - top_logit) / temperature;
}

/* A weight as an integer, whose sums are exact in any order. MAX_VOCABULARY of them fit in 61 bits. */
MATH_INLINE uint64_t weight_mass(float weight)
{
    return (uint64_t)(int64_t)(weight * 0x1p40F);
}

/* A top_p below 1 keeps the shortest prefix with at least this mass. `total_mass` is what top_k kept. */
MATH_INLINE uint64_t top_p_mass(uint64_t total_mass, float top_p)
{
    const uint64_t mass = (uint64_t)ceil((double)total_mass * (double)top_p);
    return mass > 0 ? mass : 1;
}

/* min_p keeps the tokens whose scaled logit is at least this. Weights are not compared, since math_exp
 * does not promise to keep their order. */
MATH_INLINE float min_p_scaled(float min_p)
{
    return math_log(min_p);
}

/* ---- Reporting
 *
 * A "tail" is a sum of weights without the top token's, which is 1 and would round a small tail away. */

/* `log_total` is math_log1p of the tail. */
MATH_INLINE float scaled_logprob(float scaled, float log_total)
{
    return positive_zero(scaled - log_total);
}

/* `moment` is the sum of weight * scaled over the tokens whose weight is not 0. */
MATH_INLINE float tail_entropy(float tail, float moment)
{
    return positive_zero(math_log1p(tail) - moment / (1.0F + tail));
}

/* The logarithm of the share that the filters kept, given the weight that they removed. */
MATH_INLINE float tail_kept_log_mass(float kept_tail, float removed)
{
    return positive_zero(-math_log1p(removed / (1.0F + kept_tail)));
}

/* The logarithm of the share that a constraint allowed. Either side may be too small to show beside the
 * other, so each has its own unit: `allowed` is a sum of weights against the top allowed token, and
 * `forbidden` against the top of all tokens, whose scaled logit is greater by `lead`. */
MATH_INLINE float allowed_log_mass(float allowed, float forbidden, float lead)
{
    const float ratio = forbidden / allowed;
    const float overwhelming_lead = 40.0F; /* The odds then pass 2^24, for any vocabulary. */
    if (lead > overwhelming_lead) return -(lead + math_log(ratio));
    return positive_zero(-math_log1p(ratio * math_exp(lead)));
}
