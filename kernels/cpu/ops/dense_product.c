/* Rows of floats or of bf16 times weights, as chains of fused multiply-adds.
 *
 * A few rows are bound by memory and many by arithmetic; in between, the two must overlap. So the
 * group's panels advance together, a stretch of inputs at a time. The tiles of rows take turns at a
 * stretch, and each fetches its share of the next one. Between stretches the sums rest in memory,
 * which breaks no chain. */
#include "kernels/cpu/ops/prepare.h"
#include "kernels/cpu/ops/product.h"

enum {
    MEMORY_BOUND_ROWS = 5, /* Up to here, a tile fetches for itself, a short way ahead. */
    BALANCED_ROWS = 8,
    CHUNK_PAIRS = CHUNK_INPUTS / 2,
    /* Newer CPUs read faster, and so need more on its way. Timed on Zen 5 and on Ice Lake. */
    FETCH_DISTANCE_BYTES = HAS_BF16_DOT ? 2048 : 1024,
};

/* One tile's turn at a stretch. */
struct turn {
    struct stretch stretch;
    float *sums;
    const float *in;
    size_t panels;
};

/* An odd input is added after the loops. Inside them, its branch makes GCC spill sums. */
INLINE void multiply_chunks(struct tile *tile, struct tile_shape shape, bool pairs,
                            struct tile_operands operands, size_t inputs, struct tile_ahead *ahead)
{
    operands.pair_stride = pairs ? 1 : 2;
    operands.row_stride = CHUNK_PAIRS * operands.pair_stride;
    for (size_t left = pairs ? DIVIDE_UP(inputs, 2) : inputs / 2, count; left > 0; left -= count) {
        count = MIN(left, CHUNK_PAIRS);
        const float *end = operands.in + count * operands.pair_stride;
#pragma GCC unroll 1
        do {
            tile_step_two(tile, shape, pairs, &operands);
            tile_fetch(shape, ahead);
            tile_advance(shape, &operands);
        } while (operands.in != end);
        if (count == CHUNK_PAIRS) operands.in += (shape.rows - 1) * operands.row_stride;
    }
    if (!pairs && inputs % 2) tile_step(tile, shape, &operands, 0);
}

INLINE void take_typed_turn(int rows, enum number_type type, bool pairs, const struct turn *turn)
{
    const struct tile_shape shape = tile_shape_for(rows, type);
    const struct stretch *stretch = &turn->stretch;
    struct tile_operands operands = {.in = turn->in};
    struct tile_ahead ahead = {.step_bytes = stretch->ahead_step_bytes};
#pragma GCC unroll 1
    for (size_t panel = 0; panel < turn->panels; panel += shape.panels) {
        FOR_UNROLLED(c, shape.panels) {
            operands.panels[c] = stretch->first_panel + (panel + c) * stretch->plane_bytes;
            ahead.lines[c] = operands.panels[c] + stretch->ahead_bytes;
        }
        struct tile tile;
        tile_load(&tile, shape, turn->sums + panel * LANES, GROUP_OUTPUTS);
        multiply_chunks(&tile, shape, pairs, operands, stretch->inputs, &ahead);
        tile_store(&tile, shape, turn->sums + panel * LANES, GROUP_OUTPUTS);
    }
}

static void take_turn(uint32_t rows, const struct matrix *weights, const struct turn *turn)
{
    if (takes_pairs(weights)) {
        WITH_TILE_ROWS(rows, take_typed_turn, NUMBER_BF16, true, turn)
        return;
    }
    switch (weights->type) {
    case NUMBER_F32: WITH_TILE_ROWS(rows, take_typed_turn, NUMBER_F32, false, turn) break;
    case NUMBER_BF16: WITH_TILE_ROWS(rows, take_typed_turn, NUMBER_BF16, false, turn) break;
    case NUMBER_F16: WITH_TILE_ROWS(rows, take_typed_turn, NUMBER_F16, false, turn) break;
    }
}

void ISA(cpu_multiply_stretch)(const struct product *product, struct stretch stretch)
{
    const struct matrix *weights = product->weights;
    const size_t row_bytes = prepared_row_bytes(weights),
                 skipped_bytes = stretch.first_input / CHUNK_INPUTS * chunk_bytes(weights);
    struct turn turn = {.stretch = stretch, .panels = product->outputs / PANEL_OUTPUTS};
    for (uint32_t row = 0, rows; row < product->rows; row += rows) {
        rows = prepared_tile_rows(weights, product->rows - row);
        turn.sums = product->sums[row];
        turn.in = (const float *)((const char *)product->in + row * row_bytes + rows * skipped_bytes);
        take_turn(rows, weights, &turn);
        turn.stretch.ahead_bytes += stretch.inputs / 2 * stretch.ahead_step_bytes;
    }
}

/* Short stretches keep four streams of memory flowing; long ones waste less arithmetic. */
static size_t stretch_inputs(uint32_t rows, enum number_type type)
{
    if (rows > BALANCED_ROWS) return 1024;
    if (rows > MEMORY_BOUND_ROWS) return 128;
    return tile_shape_for((int)rows, type).panels == GROUP_PANELS ? 1024 : 32;
}

void ISA(cpu_dense_product)(const struct product *product)
{
    const struct matrix *weights = product->weights;
    const size_t inputs = weights->shape.inputs, input_bytes = LANES * number_bytes(weights->type);
    const size_t length = stretch_inputs(product->rows, weights->type);
    struct stretch stretch = {
        .plane_bytes = weights->plane_bytes,
        .ahead_bytes = product->rows <= MEMORY_BOUND_ROWS ? FETCH_DISTANCE_BYTES : length * input_bytes,
        .ahead_step_bytes = DIVIDE_UP(2 * input_bytes, DIVIDE_UP(product->rows, TILE_ROWS))};
    for (; stretch.first_input < inputs; stretch.first_input += length) {
        stretch.first_panel =
            matrix_panel(weights, product->first_output) + stretch.first_input * input_bytes;
        stretch.inputs = MIN(inputs - stretch.first_input, length);
        ISA(cpu_multiply_stretch)(product, stretch);
    }
}

/* Fewer rows need all four streams of memory. Wide registers make tiles as wide as a group. */
bool ISA(cpu_product_may_halve)(const struct matrix *weights, uint32_t rows)
{
    return weights->shape.format == MATRIX_PLAIN && rows > BALANCED_ROWS &&
           tile_shape_for(BALANCED_ROWS / 2, NUMBER_F32).panels < GROUP_PANELS;
}
