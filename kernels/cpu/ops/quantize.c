/* Rounds weights to integers of 8 or 4 bits, with the bf16 scale that leaves the least squared error. */
#include "kernels/cpu/ops/code_block.h"
#include "kernels/math/elementary.h"

enum { TRIALS = 7 };

/* The levels that a block's largest weight is tried at. The scale's sign puts it on the negative side, which
 * has one level more. With 4 bits it may be clipped, to the gain of all the others. With 8, the gain comes
 * from a scale whose multiples happen to lie near the weights. */
static const float extreme_levels[][TRIALS] = {
    [CODE_INT8] = {-128.0F, -127.1F, -126.2F, -125.3F, -124.4F, -123.5F, -122.6F},
    [CODE_INT4] = {-8.0F, -7.0F, -7.4F, -7.7F, -8.3F, -8.6F, -9.0F},
};

struct trial {
    struct floats scale, error;
    struct floats fitted; /* The scale that suits the same levels best. */
};

/* A NaN, as a scale of zero makes, becomes the lowest level. */
INLINE struct floats nearest_levels(struct floats weights, struct floats inverse_scale, float zero)
{
    const struct floats raised = floats_max(floats_multiply(weights, inverse_scale), floats_splat(-zero));
    const struct floats shifted =
        floats_add(floats_min(raised, floats_splat(zero - 1)), floats_splat(ROUNDING_SHIFT));
    return floats_subtract(shifted, floats_splat(ROUNDING_SHIFT));
}

/* The weight of greatest magnitude, with its sign. */
static struct floats extreme_weight(const struct floats *weights)
{
    struct floats highest = weights[0], lowest = weights[0];
    for (int i = 1; i < CODE_BLOCK_INPUTS; i++) {
        highest = floats_max(highest, weights[i]);
        lowest = floats_min(lowest, weights[i]);
    }
    return floats_select(floats_less(floats_abs(lowest), highest), highest, lowest);
}

static struct trial try_scale(const struct floats *weights, struct floats wanted, float zero)
{
    const struct floats scale = floats_operand(wanted), inverse_scale = floats_divide(floats_splat(1), scale);
    const struct floats negated = floats_scale(scale, -1);
    struct floats error = floats_splat(0), products = floats_splat(0), squares = floats_splat(0);
    for (int i = 0; i < CODE_BLOCK_INPUTS; i++) {
        const struct floats levels = nearest_levels(weights[i], inverse_scale, zero);
        const struct floats miss = floats_fma(levels, negated, weights[i]);
        error = floats_fma(miss, miss, error);
        products = floats_fma(weights[i], levels, products);
        squares = floats_fma(levels, levels, squares);
    }
    return (struct trial){scale, error, floats_divide(products, squares)};
}

static struct trial better_trial(struct trial best, struct trial other)
{
    const struct words wins = floats_less(other.error, best.error);
    return (struct trial){floats_select(wins, other.scale, best.scale),
                          floats_select(wins, other.error, best.error),
                          floats_select(wins, other.fitted, best.fitted)};
}

/* NaN for a block with a weight that is not finite, so that the codes do not hide it. */
static struct floats best_scale(const struct floats *weights, enum code_type type)
{
    const float zero = (float)usual_zero(type), *levels = extreme_levels[type];
    const struct floats extreme = extreme_weight(weights);
    struct trial best = try_scale(weights, floats_scale(extreme, 1 / levels[0]), zero);
    for (size_t i = 1; i < TRIALS; i++)
        best = better_trial(best, try_scale(weights, floats_scale(extreme, 1 / levels[i]), zero));
    best = better_trial(best, try_scale(weights, best.fitted, zero));
    return floats_select(floats_equal(best.error, best.error), best.scale, floats_splat(NAN));
}

INLINE void store_codes(enum code_type type, uint32_t *block, const struct floats *weights,
                        struct floats scale)
{
    const struct floats inverse_scale = floats_divide(floats_splat(1), scale);
    const uint32_t word_inputs = 32 / code_bits(type), zero = usual_zero(type);
    for (uint32_t first = 0; first < CODE_BLOCK_INPUTS; first += word_inputs) {
        struct words word = words_splat(code_flips(type));
        FOR_UNROLLED(i, word_inputs) {
            const struct words levels =
                floats_truncate(nearest_levels(weights[first + i], inverse_scale, (float)zero));
            word =
                words_xor(word, words_shift_left(words_add(levels, words_splat(zero)), code_shift(type, i)));
        }
        words_store(block + (size_t)code_vector(type, first) * LANES, word);
    }
}

void ISA(cpu_quantize_block)(const struct matrix *matrix, char *panel, size_t block,
                             const struct floats weights[CODE_BLOCK_INPUTS])
{
    const struct floats scale = best_scale(weights, matrix->coding.code);
    uint32_t bits[LANES];
    words_store(bits, floats_bits(scale));
    for (size_t i = 0; i < LANES; i++) ((uint16_t *)panel)[block * LANES + i] = (uint16_t)(bits[i] >> 16);
    uint32_t *codes = (uint32_t *)(panel + matrix->blocks_offset + block * matrix->block_bytes);
    if (matrix->coding.code == CODE_INT8)
        store_codes(CODE_INT8, codes, weights, scale);
    else
        store_codes(CODE_INT4, codes, weights, scale);
}
