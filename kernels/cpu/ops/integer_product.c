/* Rows of bytes times codes. A block's dot product is an exact integer, so its order is free. The blocks are
 * then scaled and added in ascending order, with lanes across outputs, so a row depends on no other.
 *
 * As in a dense product, tiles of rows take turns at a stretch of inputs, and each fetches its share of the
 * next. */
#include "kernels/cpu/ops/code_block.h"
#include "kernels/cpu/ops/fetch.h"
#include "kernels/cpu/ops/prepare.h"
#include "kernels/cpu/ops/product.h"

enum {
    STRETCH_BLOCKS = 16,
    BALANCED_ROWS = 12, /* Up to here, tiles that take turns wait less for memory with half a stretch. */
    FETCH_DISTANCE_BYTES = 1024, /* For a single tile that is as wide as a group. */
};

struct dots {
    struct words of[INTEGER_TILE_ROWS][TILE_PANELS];
};

struct turn {
    const struct matrix *weights;
    const char *panel; /* The group's first. */
    const struct byte_chunk *in;
    float *sums;
    uint32_t first_block, end_block;
    struct plane_fetch fetch;
};

/* Half of the registers hold sums, and half a block's dot products. */
INLINE struct tile_shape integer_tile_for(int rows)
{
    return (struct tile_shape){rows,
                               PARTS > 1               ? 1
                               : rows <= TILE_ROWS / 2 ? TILE_PANELS
                                                       : TILE_PANELS / 2,
                               NUMBER_F32};
}

#define FOR_EACH_DOT(shape)             \
    FOR_UNROLLED(r, (shape).rows)       \
        FOR_UNROLLED(c, (shape).panels) \
            FOR_UNROLLED(p, PARTS)

INLINE void dot_block(enum code_type type, struct tile_shape shape, struct dots *dots, const char *block,
                      size_t plane_bytes, const struct byte_chunk *in)
{
    const bool nibbles = type == CODE_INT4;
    FOR_EACH_DOT(shape) {
        const word_part offset = part_splat_word(&in[r].offset);
        dots->of[r][c].part[p] = nibbles ? part_nibbles_begin(offset) : offset;
    }
    FOR_UNROLLED(four, BLOCK_FOURS) {
        struct words codes[TILE_PANELS];
        FOR_UNROLLED(c, shape.panels)
            FOR_UNROLLED(p, PARTS) codes[c].part[p] = block_four(type, block + c * plane_bytes, four, p);
        FOR_EACH_DOT(shape) {
            word_part *dot = &dots->of[r][c].part[p];
            const word_part bytes = part_splat_word(in[r].bytes + WORD_BYTES * four);
            *dot = nibbles ? part_dot_nibbles(*dot, codes[c].part[p], bytes)
                           : part_dot_bytes(*dot, codes[c].part[p], bytes);
        }
    }
    if (!nibbles) return;
    FOR_EACH_DOT(shape)
        dots->of[r][c].part[p] = part_nibbles_end(dots->of[r][c].part[p], part_splat_word(&in[r].offset));
}

/* The offsets took out the usual zero, and this takes out the rest. */
INLINE struct words less_zeros(struct words dots, enum code_type type, struct words zeros,
                               const struct byte_chunk *in)
{
    const struct words excess = words_subtract(zeros, words_splat(usual_zero(type)));
    return words_subtract(dots, words_multiply(excess, words_splat((uint32_t)in->sum)));
}

INLINE void multiply_block(enum code_type type, struct tile_shape shape, struct tile *tile,
                           const struct matrix *weights, const char *panel, uint32_t block,
                           const struct byte_chunk *in)
{
    const uint32_t group = block * CODE_BLOCK_INPUTS / weights->coding.group_inputs;
    const size_t plane_bytes = weights->plane_bytes;
    struct dots dots;
    dot_block(type, shape, &dots, panel + weights->blocks_offset + block * weights->block_bytes, plane_bytes,
              in);
    if (type != CODE_FP4 && weights->coding.has_zeros)
        FOR_UNROLLED(c, shape.panels) {
            const struct words zeros = group_zeros(weights, panel + c * plane_bytes, group);
            FOR_UNROLLED(r, shape.rows) dots.of[r][c] = less_zeros(dots.of[r][c], type, zeros, &in[r]);
        }
    FOR_UNROLLED(c, shape.panels) {
        struct floats scales = group_scales(weights, panel + c * plane_bytes, group);
        if (type == CODE_FP4) scales = floats_scale(scales, 0.5F);
        FOR_UNROLLED(r, shape.rows)
            tile->sums[r][c] = floats_fma(floats_from_integers(dots.of[r][c]),
                                          floats_scale(scales, in[r].scale), tile->sums[r][c]);
    }
}

INLINE void take_typed_turn(int rows, enum code_type type, struct turn *turn)
{
    if (rows > INTEGER_TILE_ROWS) UNREACHABLE();
    const struct tile_shape shape = integer_tile_for(rows);
    struct plane_fetch fetch = turn->fetch;
#pragma GCC unroll 1
    for (size_t c = 0; c < GROUP_PANELS; c += shape.panels) {
        const char *panel = turn->panel + c * turn->weights->plane_bytes;
        const struct byte_chunk *in = turn->in;
        struct tile tile;
        tile_load(&tile, shape, turn->sums + c * LANES, GROUP_OUTPUTS);
        for (uint32_t block = turn->first_block; block < turn->end_block; block++, in += rows) {
            plane_fetch_step(&fetch);
            multiply_block(type, shape, &tile, turn->weights, panel, block, in);
        }
        tile_store(&tile, shape, turn->sums + c * LANES, GROUP_OUTPUTS);
    }
    turn->fetch.next = fetch.next;
}

static void take_turn(uint32_t rows, struct turn *turn)
{
    switch (turn->weights->coding.code) {
    case CODE_INT8: WITH_TILE_ROWS(rows, take_typed_turn, CODE_INT8, turn) break;
    case CODE_INT4: WITH_TILE_ROWS(rows, take_typed_turn, CODE_INT4, turn) break;
    case CODE_FP4: WITH_TILE_ROWS(rows, take_typed_turn, CODE_FP4, turn) break;
    case CODE_FP8: UNREACHABLE();
    }
}

void ISA(cpu_integer_product)(const struct product *product)
{
    const struct matrix *weights = product->weights;
    const uint32_t blocks = DIVIDE_UP(weights->shape.inputs, CODE_BLOCK_INPUTS);
    const uint32_t tiles = DIVIDE_UP(product->rows, INTEGER_TILE_ROWS);
    const uint32_t passes = tiles * GROUP_PANELS / integer_tile_for((int)(product->rows / tiles)).panels;
    const uint32_t length =
        passes != 1 && product->rows <= BALANCED_ROWS ? STRETCH_BLOCKS / 2 : STRETCH_BLOCKS;
    const size_t distance = passes == 1 ? FETCH_DISTANCE_BYTES : length * weights->block_bytes;
    struct turn turn = {.weights = weights, .panel = matrix_panel(weights, product->first_output)};
    for (; turn.first_block < blocks; turn.first_block = turn.end_block) {
        turn.end_block = MIN(turn.first_block + length, blocks);
        turn.fetch = plane_fetch_for(weights, turn.panel, turn.first_block, distance, passes);
        for (uint32_t row = 0, rows; row < product->rows; row += rows) {
            rows = prepared_tile_rows(weights, product->rows - row);
            turn.sums = product->sums[row];
            turn.in = (const struct byte_chunk *)product->in + (size_t)row * blocks +
                      (size_t)turn.first_block * rows;
            take_turn(rows, &turn);
        }
    }
}
