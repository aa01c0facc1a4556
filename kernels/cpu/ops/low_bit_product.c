/* Rows times low-bit weights. As with full precision, lanes run across outputs and the stretches of
 * inputs are added in ascending order, so a row depends on no other. */
#include "kernels/cpu/ops/low_bit.h"
#include "kernels/cpu/ops/product.h"
#include "kernels/cpu/ops/tile.h"

enum { LOW_BIT_TILE_ROWS = 4, FETCH_DISTANCE_BYTES = 2 * sizeof(struct low_bit_block) };

INLINE word_part splat_four_bytes(const int8_t *bytes)
{
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word + (word_part){0};
}

/* One stretch of each row, `stride` apart, times one block. */
INLINE void dot_block(int rows, struct words *dots, const struct low_bit_block *block,
                      const struct low_bit_inputs *in, size_t stride)
{
    FOR_UNROLLED(r, rows) dots[r] = words_splat(0);
    FOR_UNROLLED(four, LOW_BIT_INPUTS / 4) {
        const struct words word = words_load(block->words[four / 2]);
        const struct words nibbles =
            words_and(words_shift_right(word, nibble_shift((uint32_t)four * 4)), words_splat(0x0f0f0f0f));
        FOR_UNROLLED(r, rows) {
            const word_part bytes = splat_four_bytes(in[r * stride].bytes + 4 * four);
            FOR_UNROLLED(p, PARTS)
                dots[r].part[p] = part_dot_nibbles(dots[r].part[p], nibbles.part[p], bytes);
        }
    }
}

INLINE struct words finish_dots(struct words dots, int32_t offset)
{
    RETURN_PARTS(words, part_nibbles_end(dots.part[p], (word_part){0}) + (uint32_t)offset);
}

/* Adds the products of one stretch of some rows, for every panel of the group. */
INLINE void multiply_stretch(int rows, const struct product *product, uint32_t first_row, size_t stretch)
{
    const struct matrix *weights = product->weights;
    const size_t stride = DIVIDE_UP(weights->shape.inputs, LOW_BIT_INPUTS),
                 plane_bytes = weights->plane_bytes;
    const struct low_bit_inputs *in =
        (const struct low_bit_inputs *)product->in + first_row * stride + stretch;
    const char *at = matrix_panel(weights, product->first_output) + stretch * sizeof(struct low_bit_block);
    float(*sums)[GROUP_OUTPUTS] = product->sums + first_row;
    for (size_t output = 0; output < GROUP_OUTPUTS; output += LANES, at += plane_bytes) {
        const struct low_bit_block *block = (const void *)at;
        FOR_UNROLLED(line, DIVIDE_UP(sizeof *block, CACHE_LINE_BYTES))
            __builtin_prefetch(at + FETCH_DISTANCE_BYTES + line * CACHE_LINE_BYTES);
        struct words dots[TILE_ROWS];
        dot_block(rows, dots, block, in, stride);
        const struct floats scales = panel_vector(block->scales, NUMBER_F16, 0);
        FOR_UNROLLED(r, rows) {
            const struct floats products = floats_from_integers(finish_dots(dots[r], in[r * stride].offset));
            float *sum = &sums[r][output];
            floats_store(sum,
                         floats_fma(products, floats_scale(scales, in[r * stride].scale), floats_load(sum)));
        }
    }
}

void ISA(cpu_low_bit_product)(const struct product *product)
{
    const struct product copy = *product; /* Which the stores of sums cannot be taken to change. */
    const size_t stretches = DIVIDE_UP(copy.weights->shape.inputs, LOW_BIT_INPUTS);
    for (size_t stretch = 0; stretch < stretches; stretch++)
        for (uint32_t row = 0; row < copy.rows; row += LOW_BIT_TILE_ROWS)
            WITH_TILE_ROWS(MIN(copy.rows - row, LOW_BIT_TILE_ROWS), multiply_stretch, &copy, row, stretch)
}
