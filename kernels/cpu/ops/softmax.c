#include "kernels/cpu/ops/softmax.h"

#include "common/numbers.h"
#include "kernels/math/elementary.h"

/* An exponential is one long chain, and a processor looks too few operations ahead to overlap enough of
 * them. So each step is taken on several vectors in turn. */
enum { TOGETHER = PARTS == 1 ? 4 : PARTS == 2 ? 2 : 1 };

/* Zero where x < lowest. Of this loop GCC makes one masked operation, and of floats_select three. */
INLINE struct floats unless_below(struct floats v, struct floats x, float lowest)
{
    FOR_UNROLLED(p, PARTS) {
        float_part part = v.part[p];
        const float_part compared = x.part[p];
        FOR_LANES(i, PART_LANES) part[i] = compared[i] < lowest ? 0 : part[i];
        v.part[p] = part;
    }
    return v;
}

/* math_exp, in place, for lanes that are NaN or at most 0. */
INLINE void exp_exactly(struct floats *x, int count)
{
    const struct floats shift = floats_splat(ROUNDING_SHIFT);
    struct floats shifted[TOGETHER], n[TOGETHER], r[TOGETHER], sum[TOGETHER];
    FOR_UNROLLED(i, count) shifted[i] = floats_fma(x[i], floats_splat(LOG2_OF_E), shift);
    FOR_UNROLLED(i, count) n[i] = floats_subtract(shifted[i], shift);
    FOR_UNROLLED(i, count) r[i] = floats_fma(n[i], floats_splat(-LN2_HIGH), x[i]);
    FOR_UNROLLED(i, count) r[i] = floats_fma(n[i], floats_splat(-LN2_LOW), r[i]);
#define FIRST(coefficient) \
    FOR_UNROLLED(i, count) sum[i] = floats_splat(coefficient);
#define NEXT(coefficient) \
    FOR_UNROLLED(i, count) sum[i] = floats_fma(sum[i], r[i], floats_splat(coefficient));
    EXP_SERIES(FIRST, NEXT)
#undef FIRST
#undef NEXT
    FOR_UNROLLED(i, count) {
        const struct words power =
            words_add(words_shift_left(floats_bits(shifted[i]), 23), floats_bits(floats_splat(1)));
        x[i] = unless_below(floats_multiply(sum[i], floats_from_bits(power)), x[i], EXP_LOWEST);
    }
}

/* The same as a result of bf16_operand: within 1.1e-4 before it is rounded, exactly 1 at 0, and 0 below -38.
 * NaN stays NaN, since one that comes of bf16 numbers has no low bits to add to its exponent. */
INLINE void exp_to_bf16(struct floats *x, int count)
{
    const struct floats log2_of_e = floats_splat(LOG2_OF_E), shift = floats_splat(ROUNDING_SHIFT);
    struct floats shifted[TOGETHER], r[TOGETHER], sum[TOGETHER];
    FOR_UNROLLED(i, count) shifted[i] = floats_fma(x[i], log2_of_e, shift);
    FOR_UNROLLED(i, count) r[i] = floats_subtract(shift, shifted[i]);
    FOR_UNROLLED(i, count) r[i] = floats_fma(x[i], log2_of_e, r[i]);
    /* 2^r from -1/2 to 1/2, with the least relative error. */
    static const float series[] = {0.05500903F, 0.24221125F, 0.69328295F, 1};
    FOR_UNROLLED(i, count) sum[i] = floats_splat(series[0]);
    FOR_UNROLLED(term, COUNT_OF(series) - 1)
        FOR_UNROLLED(i, count) sum[i] = floats_fma(sum[i], r[i], floats_splat(series[term + 1]));
    FOR_UNROLLED(i, count) {
        const struct words exponent = words_shift_left(floats_bits(shifted[i]), 23);
        const struct words bits = words_add(floats_bits(sum[i]), words_add(exponent, words_splat(0x8000)));
        x[i] = unless_below(floats_from_bits(words_and(bits, words_splat(0xffff0000))), x[i], -38);
    }
}

/* Turns `count` vectors of scores into weights, and adds those to `totals`. */
INLINE void weigh_vectors(float *scores, int count, float highest, bool to_bf16, struct floats *totals)
{
    struct floats x[TOGETHER];
    FOR_UNROLLED(i, count) x[i] = floats_subtract(floats_load(scores + i * LANES), floats_splat(highest));
    if (to_bf16)
        exp_to_bf16(x, count);
    else
        exp_exactly(x, count);
    FOR_UNROLLED(i, count) {
        factors_store(scores + i * LANES, x[i], to_bf16);
        *totals = floats_add(*totals, x[i]);
    }
}

/* In the block of `key`, gives the keys that the query does not see the lowest score. */
INLINE void mask_block(float *scores, struct key_range keys, uint32_t key)
{
    const uint32_t first = block_start(key);
    const struct words seen =
        words_less(words_count_from(first - keys.first), words_splat(keys.end - keys.first));
    floats_store(scores + first, floats_select(seen, floats_load(scores + first), floats_splat(-INFINITY)));
}

/* Passes over NaN, so the order does not matter. */
INLINE float highest_score(const float *scores, struct key_range keys)
{
    struct floats highest[2] = {floats_splat(-INFINITY), floats_splat(-INFINITY)};
    size_t key = block_start(keys.first);
    for (; key + LANES < keys.end; key += 2 * LANES)
        FOR_UNROLLED(i, 2) highest[i] = floats_max(floats_load(scores + key + i * LANES), highest[i]);
    if (key < keys.end) highest[0] = floats_max(floats_load(scores + key), highest[0]);
    return floats_greatest(floats_max(highest[0], highest[1]));
}

INLINE float weigh_keys(float *scores, struct key_range keys, float highest, bool to_bf16)
{
    struct floats totals = floats_splat(0);
    size_t key = block_start(keys.first);
    for (; key + (TOGETHER - 1) * LANES < keys.end; key += TOGETHER * LANES)
        weigh_vectors(scores + key, TOGETHER, highest, to_bf16, &totals);
    for (; key < keys.end; key += LANES) weigh_vectors(scores + key, 1, highest, to_bf16, &totals);
    return floats_sum(totals);
}

void ISA(cpu_weigh_scores)(struct tile_scores *tile, uint32_t rows, bool to_bf16)
{
    /* All the highest scores come first, so that none is waited for. */
    for (uint32_t q = 0; q < rows; q++) {
        const struct key_range keys = tile->visible[q];
        if (keys.first % LANES) mask_block(tile->scores[q], keys, keys.first);
        if (keys.end % LANES) mask_block(tile->scores[q], keys, keys.end);
        tile->highest[q] = highest_score(tile->scores[q], keys);
    }
    for (uint32_t q = 0; q < rows; q++)
        tile->total[q] = to_bf16 ? weigh_keys(tile->scores[q], tile->visible[q], tile->highest[q], true)
                                 : weigh_keys(tile->scores[q], tile->visible[q], tile->highest[q], false);
}
