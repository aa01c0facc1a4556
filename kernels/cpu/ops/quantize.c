/* Rounds weights to four bits, and inputs to eight. */
#include <float.h>

#include "kernels/cpu/ops/low_bit.h"
#include "kernels/cpu/ops/panel.h"
#include "kernels/math/elementary.h"

/* The levels that a stretch's largest weight is tried at. The scale's sign puts it on the negative
 * side, which has one level more; beyond -8 it is clipped, to the gain of all the others. */
static const float extreme_levels[] = {-8.0F, -7.0F, -7.4F, -7.7F, -8.3F, -8.6F, -9.0F};

INLINE struct floats nearest_integers(struct floats v)
{
    return floats_subtract(floats_add(v, floats_splat(ROUNDING_SHIFT)), floats_splat(ROUNDING_SHIFT));
}

/* A NaN, as a scale of zero makes, becomes the lowest level. */
INLINE struct floats nearest_levels(struct floats weights, struct floats inverse_scale)
{
    const struct floats raised =
        floats_max(floats_multiply(weights, inverse_scale), floats_splat(-NIBBLE_ZERO));
    return nearest_integers(floats_min(raised, floats_splat(NIBBLE_MAX - NIBBLE_ZERO)));
}

/* The weight of greatest magnitude, with its sign. */
static struct floats extreme_weight(const struct floats *weights)
{
    struct floats highest = weights[0], lowest = weights[0];
    for (int i = 1; i < LOW_BIT_INPUTS; i++) {
        highest = floats_max(highest, weights[i]);
        lowest = floats_min(lowest, weights[i]);
    }
    return floats_select(floats_less(floats_abs(lowest), highest), highest, lowest);
}

/* Each trial rounds the weights, and fits a scale to those levels by least squares. The best
 * leaves the least squared error, which is sum(weight^2) - scale * sum(weight * level). */
static struct floats best_scale(const struct floats *weights)
{
    const struct floats extreme = extreme_weight(weights);
    struct floats best = floats_splat(0), best_gain = floats_splat(0);
    for (size_t trial = 0; trial < COUNT_OF(extreme_levels); trial++) {
        const struct floats inverse_scale = floats_divide(floats_splat(extreme_levels[trial]), extreme);
        struct floats products = floats_splat(0), squares = floats_splat(0);
        for (int i = 0; i < LOW_BIT_INPUTS; i++) {
            const struct floats levels = nearest_levels(weights[i], inverse_scale);
            products = floats_fma(weights[i], levels, products);
            squares = floats_fma(levels, levels, squares);
        }
        const struct floats scale = floats_divide(products, squares), gain = floats_multiply(scale, products);
        const struct words better = floats_less(best_gain, gain);
        best = floats_select(better, scale, best);
        best_gain = floats_select(better, gain, best_gain);
    }
    return best;
}

void ISA(cpu_quantize_weights)(struct low_bit_block *block, const struct floats weights[LOW_BIT_INPUTS])
{
    panel_store(block->scales, NUMBER_F16, 0, best_scale(weights));
    const struct floats inverse_scale =
        floats_divide(floats_splat(1), panel_vector(block->scales, NUMBER_F16, 0));
    for (size_t w = 0; w < COUNT_OF(block->words); w++) {
        struct words word = words_splat(0);
        FOR_UNROLLED(i, NIBBLES_PER_WORD) {
            const struct floats levels = nearest_levels(weights[w * NIBBLES_PER_WORD + i], inverse_scale);
            const struct words nibbles = words_add(floats_truncate(levels), words_splat(NIBBLE_ZERO));
            word = words_or(word, words_shift_left(nibbles, nibble_shift(i)));
        }
        words_store(block->words[w], word);
    }
}

/* Writes 16 bytes, and returns them as floats. */
INLINE struct floats round_to_bytes(int8_t *bytes, struct floats scaled)
{
    const struct floats rounded = nearest_integers(floats_max(scaled, floats_splat(-INT8_MAX)));
    uint32_t words[LANES];
    words_store(words, floats_truncate(rounded));
    for (int i = 0; i < LANES; i++) bytes[i] = (int8_t)words[i];
    return rounded;
}

INLINE void quantize_stretch(struct low_bit_inputs *out, struct floats low, struct floats high)
{
    const float largest = floats_greatest(floats_max(floats_abs(low), floats_abs(high)));
    const float inverse_scale = largest > INT8_MAX * FLT_MIN ? INT8_MAX / largest : 0;
    const struct floats sums =
        floats_add(round_to_bytes(out->bytes, floats_scale(low, inverse_scale)),
                   round_to_bytes(out->bytes + LANES, floats_scale(high, inverse_scale)));
    out->scale = largest / INT8_MAX;
    out->offset = -NIBBLE_ZERO * (int32_t)floats_sum(sums);
}

static void quantize_row(struct low_bit_inputs *out, const float *in, uint32_t count)
{
    for (uint32_t i = 0; i < count; i += LOW_BIT_INPUTS) {
        const uint32_t left = count - i;
        quantize_stretch(out++, floats_load_first(in + i, left, 0),
                         left > LANES ? floats_load_first(in + i + LANES, left - LANES, 0) : floats_splat(0));
    }
}

void ISA(cpu_quantize_rows)(struct low_bit_inputs *out, const float *const *in, uint32_t count,
                            uint32_t inputs)
{
    for (size_t row = 0; row < count; row++)
        quantize_row(out + row * DIVIDE_UP(inputs, LOW_BIT_INPUTS), in[row], inputs);
}
