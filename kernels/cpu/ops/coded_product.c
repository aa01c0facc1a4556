/* Rows of floats or of bf16 times codes. The codes are turned into the numbers that they stand for, which
 * then multiply as those of a plain matrix do, with the same bits. One row takes them straight from the
 * registers. More share a stretch of them, which stays in a cache. */
#include <stdalign.h>

#include "kernels/cpu/ops/code_block.h"
#include "kernels/cpu/ops/fetch.h"
#include "kernels/cpu/ops/prepare.h"
#include "kernels/cpu/ops/product.h"

enum { FETCH_DISTANCE_BYTES = 2048, FEW_ROWS_PANEL_BYTES = 4096, MOST_PANEL_BYTES = 16384 };

/* One block of one panel. */
struct scaled_block {
    const char *codes;
    struct floats scales, zeros;
};

INLINE struct scaled_block scaled_block_at(const struct matrix *matrix, const char *panel,
                                           uint32_t first_input)
{
    const uint32_t group = first_input / matrix->coding.group_inputs;
    return (struct scaled_block){
        panel + matrix->blocks_offset + first_input / CODE_BLOCK_INPUTS * matrix->block_bytes,
        group_scales(matrix, panel, group), floats_from_integers(group_zeros(matrix, panel, group))};
}

/* The value of the code in one byte of block_four's result, less the zero. All of this is exact. */
INLINE float_part byte_value(enum code_type type, word_part four, int byte, float_part zero)
{
    if (type == CODE_FP8) {
        /* Its exponent and fraction go to the low end of a float's, and the product corrects the bias. */
        const word_part widened = (word_part)((integer_part)(four << (24 - 8 * byte)) >> 4) & 0x87f00000;
        return (float_part)widened * 0x1p120F;
    }
    const word_part code = (type == CODE_INT4 ? four : four ^ code_flips(CODE_INT8)) >> 8 * byte & 0xff;
    const float_part value = __builtin_convertvector((integer_part)code, float_part);
    return type == CODE_FP4 ? part_fma(value, part_splat(0.5F), part_splat(-64)) : value - zero;
}

INLINE void four_weights(enum code_type type, struct floats weights[4], const struct scaled_block *block,
                         int four)
{
    FOR_UNROLLED(p, PARTS) {
        const word_part codes = block_four(type, block->codes, four, p);
        FOR_UNROLLED(i, 4)
            weights[i].part[p] = byte_value(type, codes, i, block->zeros.part[p]) * block->scales.part[p];
    }
}

INLINE void expand_block(enum code_type type, void *out, enum number_type out_type,
                         const struct scaled_block *block)
{
#pragma GCC unroll 2
    for (int four = 0; four < BLOCK_FOURS; four++) {
        struct floats weights[4];
        four_weights(type, weights, block, four);
        FOR_UNROLLED(i, 2)
            panel_store_two(out, out_type, 4 * four + 2 * i, weights[2 * i], weights[2 * i + 1]);
    }
}

/* The last pair of an odd count of inputs has a code that pads it, which may stand for infinity. */
static void clear_padding(char *expanded, const struct stretch *stretch)
{
    for (size_t c = 0; c < GROUP_PANELS; c++) {
        uint32_t *pairs = (uint32_t *)(expanded + c * stretch->plane_bytes) + stretch->inputs / 2 * LANES;
        words_store(pairs, words_and(words_load(pairs), words_splat(0xffff0000)));
    }
}

static void multiply_rows(const struct product *product)
{
    alignas(CACHE_LINE_BYTES) char expanded[GROUP_PANELS * (MOST_PANEL_BYTES + CACHE_LINE_BYTES)];
    const struct matrix *weights = product->weights;
    const size_t inputs = weights->shape.inputs, input_bytes = LANES * number_bytes(weights->type);
    const size_t panel_bytes = product->rows <= 3 * TILE_ROWS ? FEW_ROWS_PANEL_BYTES : MOST_PANEL_BYTES;
    const char *panel = matrix_panel(weights, product->first_output);
    struct plane_fetch fetch = plane_fetch_for(weights, panel, 0, FETCH_DISTANCE_BYTES, 1);
    struct stretch stretch = {.first_panel = expanded, .plane_bytes = panel_bytes + CACHE_LINE_BYTES};
    for (; stretch.first_input < inputs; stretch.first_input += stretch.inputs) {
        stretch.inputs = MIN(inputs - stretch.first_input, panel_bytes / input_bytes);
        for (size_t i = 0; i < stretch.inputs; i += CODE_BLOCK_INPUTS) {
            plane_fetch_step(&fetch);
#pragma GCC unroll 1
            for (size_t c = 0; c < GROUP_PANELS; c++) {
                const struct scaled_block block = scaled_block_at(weights, panel + c * weights->plane_bytes,
                                                                  (uint32_t)(stretch.first_input + i));
                WITH_CODE_TYPE(weights->coding.code, expand_block,
                               expanded + c * stretch.plane_bytes + i * input_bytes, weights->type, &block)
            }
        }
        if (takes_pairs(weights) && stretch.inputs % 2) clear_padding(expanded, &stretch);
        ISA(cpu_multiply_stretch)(product, stretch);
    }
}

/* Adds the products of four inputs, from a prepared chunk. */
INLINE struct floats add_four(struct floats sums, const struct floats weights[4], bool rounds,
                              const char *chunk, int four)
{
    if (HAS_BF16_DOT && rounds) {
        FOR_UNROLLED(i, 2) {
            const word_part pair = part_splat_word((const uint32_t *)chunk + 2 * four + i);
            sums.part[0] =
                part_dot_pairs(sums.part[0], pair, words_pair(weights[2 * i], weights[2 * i + 1]).part[0]);
        }
        return sums;
    }
    const float *in = (const float *)chunk + 4 * four;
    FOR_UNROLLED(i, 4)
        sums = floats_fma(floats_splat(in[i]), rounds ? floats_operand(weights[i]) : weights[i], sums);
    return sums;
}

INLINE void multiply_row(enum code_type type, const struct product *product)
{
    const struct matrix *weights = product->weights;
    const bool rounds = weights->activations == ACTIVATIONS_BF16;
    const char *panel = matrix_panel(weights, product->first_output), *chunk = product->in;
    struct plane_fetch fetch = plane_fetch_for(weights, panel, 0, FETCH_DISTANCE_BYTES, 1);
    struct floats sums[GROUP_PANELS];
    FOR_UNROLLED(c, GROUP_PANELS) sums[c] = floats_load(product->sums[0] + c * LANES);
    for (uint32_t first = 0; first < weights->shape.inputs;
         first += CODE_BLOCK_INPUTS, chunk += chunk_bytes(weights)) {
        plane_fetch_step(&fetch);
        struct scaled_block blocks[GROUP_PANELS];
        FOR_UNROLLED(c, GROUP_PANELS)
            blocks[c] = scaled_block_at(weights, panel + c * weights->plane_bytes, first);
#pragma GCC unroll 1
        for (int four = 0; four < BLOCK_FOURS; four++)
            FOR_UNROLLED(c, GROUP_PANELS) {
                struct floats numbers[4];
                four_weights(type, numbers, &blocks[c], four);
                sums[c] = add_four(sums[c], numbers, rounds, chunk, four);
            }
    }
    FOR_UNROLLED(c, GROUP_PANELS) floats_store(product->sums[0] + c * LANES, sums[c]);
}

void ISA(cpu_coded_product)(const struct product *product)
{
    /* multiply_row takes whole blocks, and a code that pads one may stand for infinity. */
    if (product->rows > 1 || product->weights->shape.inputs % CODE_BLOCK_INPUTS != 0)
        multiply_rows(product);
    else
        WITH_CODE_TYPE(product->weights->coding.code, multiply_row, product)
}
