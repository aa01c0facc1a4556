/* Masks, a vector of ids at a time. */
#include "common/numbers.h"
#include "kernels/cpu/sample/distribution.h"

enum { ALL_LANES = (1 << LANES) - 1 };

/* A bit for each of the sixteen ids from `first` on, which is a multiple of that. */
INLINE uint32_t allowed_bits(struct mask mask, uint32_t first)
{
    const uint32_t word = first / MASK_WORD_IDS;
    return word < mask.word_count ? mask.words[word] >> first % MASK_WORD_IDS & ALL_LANES : 0;
}

INLINE struct words lanes_forbidden(uint32_t allowed)
{
    static const uint32_t lane_bits[LANES] = {1 << 0,  1 << 1,  1 << 2,  1 << 3, 1 << 4,  1 << 5,
                                              1 << 6,  1 << 7,  1 << 8,  1 << 9, 1 << 10, 1 << 11,
                                              1 << 12, 1 << 13, 1 << 14, 1 << 15};
    return words_equal(words_and(words_splat(allowed), words_load(lane_bits)), words_splat(0));
}

void ISA(mask_apply)(struct mask mask, float *to, const float *from, uint32_t vocabulary)
{
    for (uint32_t first = 0; first < vocabulary; first += LANES) {
        const struct floats logits = floats_load_first(from + first, vocabulary - first, 0);
        const struct words forbidden = lanes_forbidden(allowed_bits(mask, first));
        floats_store_first(to + first, vocabulary - first,
                           floats_select(forbidden, floats_splat(-INFINITY), logits));
    }
}

/* A vector of allowed ids would add zeros, so it is left out. Within a string, nearly all are such. */
INLINE struct floats stretch_forbidden_weight(struct mask mask, const struct distribution *distribution,
                                              uint32_t start, uint32_t end)
{
    float weights[STRETCH_IDS];
    uint32_t count = 0;
    for (uint32_t first = start; first < end; first += LANES) {
        const uint32_t allowed = allowed_bits(mask, first);
        if (allowed == ALL_LANES) continue;
        const struct floats scaled = lanes_scaled(distribution, lanes_logits(distribution, first));
        floats_store(weights + count,
                     floats_select(lanes_forbidden(allowed), scaled, floats_splat(-INFINITY)));
        count += LANES;
    }
    stretch_exp(weights, weights, count);
    struct floats sums = floats_splat(0);
    for (uint32_t i = 0; i < count; i += LANES) sums = floats_add(sums, floats_load(weights + i));
    return sums;
}

float ISA(mask_forbidden_weight)(struct mask mask, const struct distribution *distribution)
{
    struct floats sums = floats_splat(0);
    for (uint32_t start = 0; start < distribution->vocabulary; start += STRETCH_IDS) {
        const uint32_t end = MIN(start + STRETCH_IDS, distribution->vocabulary);
        sums = floats_add(sums, stretch_forbidden_weight(mask, distribution, start, end));
    }
    return floats_sum(sums);
}
