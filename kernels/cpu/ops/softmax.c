#include "kernels/cpu/ops/softmax.h"

#include "kernels/math/elementary.h"

/* An exponential is one long chain, and a processor looks too few operations ahead to overlap enough of
 * them. So each step is taken on several vectors in turn. */
enum { TOGETHER = PARTS == 1 ? 4 : PARTS == 2 ? 2 : 1 };

#define EACH(count) FOR_UNROLLED(i, count)
/* Left whole for the vectorizer. */
#define EACH_LANE(count) _Pragma("GCC unroll 1") for (int i = 0; i < (count); i++)

/* Zero where x < lowest. Of this loop GCC makes one masked operation, and of floats_select three. */
INLINE struct floats unless_below(struct floats v, struct floats x, float lowest)
{
    FOR_UNROLLED(p, PARTS) {
        float_part part = v.part[p];
        const float_part compared = x.part[p];
        EACH_LANE(PART_LANES) part[i] = compared[i] < lowest ? 0 : part[i];
        v.part[p] = part;
    }
    return v;
}

/* math_exp, in place, for lanes that are NaN or at most 0. */
INLINE void exp_exactly(struct floats *x, int count)
{
    const struct floats shift = floats_splat(ROUNDING_SHIFT);
    struct floats shifted[TOGETHER], n[TOGETHER], r[TOGETHER], sum[TOGETHER];
    EACH(count) shifted[i] = floats_fma(x[i], floats_splat(LOG2_OF_E), shift);
    EACH(count) n[i] = floats_subtract(shifted[i], shift);
    EACH(count) r[i] = floats_fma(n[i], floats_splat(-LN2_HIGH), x[i]);
    EACH(count) r[i] = floats_fma(n[i], floats_splat(-LN2_LOW), r[i]);
#define FIRST(coefficient) EACH(count) sum[i] = floats_splat(coefficient);
#define NEXT(coefficient) EACH(count) sum[i] = floats_fma(sum[i], r[i], floats_splat(coefficient));
    EXP_SERIES(FIRST, NEXT)
    EACH(count)
    {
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
    EACH(count) shifted[i] = floats_fma(x[i], log2_of_e, shift);
    EACH(count) r[i] = floats_subtract(shift, shifted[i]);
    EACH(count) r[i] = floats_fma(x[i], log2_of_e, r[i]);
    /* 2^r from -1/2 to 1/2, with the least relative error. */
    FIRST(0.05500903F)
    NEXT(0.24221125F)
    NEXT(0.69328295F)
    NEXT(1.0F)
#undef FIRST
#undef NEXT
        EACH(count)
    {
        const struct words exponent = words_shift_left(floats_bits(shifted[i]), 23);
        const struct words bits = words_add(floats_bits(sum[i]), words_add(exponent, words_splat(0x8000)));
        x[i] = unless_below(floats_from_bits(words_and(bits, words_splat(0xffff0000))), x[i], -38);
    }
}

/* Turns `count` vectors of scores into weights, and adds those to `totals`. */
INLINE void weigh_vectors(float *scores, int count, float highest, bool to_bf16, struct floats *totals)
{
    struct floats x[TOGETHER];
    EACH(count) x[i] = floats_subtract(floats_load(scores + i * LANES), floats_splat(highest));
    if (to_bf16)
        exp_to_bf16(x, count);
    else
        exp_exactly(x, count);
    EACH(count)
    {
        factors_store(scores + i * LANES, x[i], to_bf16);
        *totals = floats_add(*totals, x[i]);
    }
}

/* floats_sum and floats_greatest take their lanes one by one. These go by the same tree, four at a time. */

typedef float quarter __attribute__((vector_size(4 * sizeof(float))));

INLINE void split_quarters(quarter quarters[4], struct floats v)
{
    memcpy(quarters, &v, sizeof v);
}

INLINE float lanes_total(struct floats v)
{
    quarter q[4];
    split_quarters(q, v);
    const quarter sums = (q[0] + q[2]) + (q[1] + q[3]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

INLINE quarter quarter_max(quarter a, quarter b)
{
    EACH_LANE(4) a[i] = float_max(a[i], b[i]);
    return a;
}

INLINE float lanes_highest(struct floats v)
{
    quarter q[4];
    split_quarters(q, v);
    const quarter most = quarter_max(quarter_max(q[0], q[2]), quarter_max(q[1], q[3]));
    return float_max(float_max(most[0], most[2]), float_max(most[1], most[3]));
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
        EACH(2) highest[i] = floats_max(floats_load(scores + key + i * LANES), highest[i]);
    if (key < keys.end) highest[0] = floats_max(floats_load(scores + key), highest[0]);
    return lanes_highest(floats_max(highest[0], highest[1]));
}

INLINE float weigh_keys(float *scores, struct key_range keys, float highest, bool to_bf16)
{
    struct floats totals = floats_splat(0);
    size_t key = block_start(keys.first);
    for (; key + (TOGETHER - 1) * LANES < keys.end; key += TOGETHER * LANES)
        weigh_vectors(scores + key, TOGETHER, highest, to_bf16, &totals);
    for (; key < keys.end; key += LANES) weigh_vectors(scores + key, 1, highest, to_bf16, &totals);
    return lanes_total(totals);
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
