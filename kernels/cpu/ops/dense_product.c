/* Rows times weights that keep their full precision.
 *
 * A few rows are bound by memory and many by arithmetic; in between, the two must overlap. So the
 * group's panels advance together, a stretch of inputs at a time. The tiles of rows take turns at a
 * stretch, and each fetches its share of the next one. Between stretches the sums rest in memory,
 * which breaks no chain. */
#include "kernels/cpu/ops/product.h"
#include "kernels/cpu/ops/tile.h"

/* Measured on Zen 3. */
enum {
    MEMORY_BOUND_ROWS = 5, /* Up to here, a tile fetches for itself, a short way ahead. */
    BALANCED_ROWS = 8,
    FETCH_DISTANCE_BYTES = 1024,
};

/* One tile's turn at a stretch. */
struct turn {
    float *sums;
    const float *in;
    const char *first_panel;
    size_t panels, plane_bytes, inputs;
    size_t ahead_bytes, ahead_step_bytes;
};

INLINE void take_typed_turn(int rows, enum number_type type, const struct turn *turn)
{
    const struct tile_shape shape = tile_shape_for(rows, type);
    struct tile_operands operands = packed_operands(rows, turn->in);
    struct tile_ahead ahead = {.step_bytes = turn->ahead_step_bytes};
#pragma GCC unroll 1
    for (size_t panel = 0; panel < turn->panels; panel += shape.panels) {
        FOR_UNROLLED(c, shape.panels) {
            operands.panels[c] = turn->first_panel + (panel + c) * turn->plane_bytes;
            ahead.lines[c] = operands.panels[c] + turn->ahead_bytes;
        }
        struct tile tile;
        tile_load(&tile, shape, turn->sums + panel * LANES, GROUP_OUTPUTS);
        tile_multiply(&tile, shape, operands, turn->inputs, &ahead);
        tile_store(&tile, shape, turn->sums + panel * LANES, GROUP_OUTPUTS);
    }
}

static void take_turn(uint32_t rows, enum number_type type, const struct turn *turn)
{
    switch (type) {
    case NUMBER_F32: WITH_TILE_ROWS(rows, take_typed_turn, NUMBER_F32, turn) break;
    case NUMBER_BF16: WITH_TILE_ROWS(rows, take_typed_turn, NUMBER_BF16, turn) break;
    case NUMBER_F16: WITH_TILE_ROWS(rows, take_typed_turn, NUMBER_F16, turn) break;
    }
}

/* Short stretches keep four streams of memory flowing; long ones waste less arithmetic. */
static size_t stretch_inputs(uint32_t rows, enum number_type type)
{
    if (rows > BALANCED_ROWS) return 1024;
    if (rows > MEMORY_BOUND_ROWS) return 128;
    return tile_shape_for((int)rows, type).panels == GROUP_PANELS ? 1024 : 32;
}

INLINE void pack_tile(int rows, float *restrict out, const float *const *from, size_t inputs)
{
    const float *in[TILE_ROWS];
    FOR_UNROLLED(r, rows) in[r] = from[r];
    for (size_t i = 0; i + 2 <= inputs; i += 2)
        FOR_UNROLLED(r, rows) memcpy(out + packed_place(rows, r, i), in[r] + i, sizeof(float[2]));
    if (inputs % 2)
        FOR_UNROLLED(r, rows) out[packed_place(rows, r, inputs - 1)] = in[r][inputs - 1];
}

void ISA(cpu_pack_rows)(float *out, const float *const *in, uint32_t count, size_t inputs)
{
    for (uint32_t row = 0; row < count;) {
        const uint32_t rows = next_tile_rows(count - row);
        WITH_TILE_ROWS(rows, pack_tile, out + row * ROUND_UP(inputs, 2), in + row, inputs)
        row += rows;
    }
}

/* Fewer rows need all four streams of memory. Wide registers make tiles as wide as a group. */
bool ISA(cpu_dense_product_may_halve)(uint32_t rows)
{
    return rows > BALANCED_ROWS && tile_shape_for(BALANCED_ROWS / 2, NUMBER_F32).panels < GROUP_PANELS;
}

void ISA(cpu_dense_product)(const struct product *product)
{
    const struct matrix *weights = product->weights;
    const size_t inputs = weights->shape.inputs, input_bytes = LANES * number_bytes(weights->shape.type);
    const uint32_t tiles = DIVIDE_UP(product->rows, TILE_ROWS);
    const size_t stretch = stretch_inputs(product->rows, weights->shape.type);
    const size_t distance = product->rows <= MEMORY_BOUND_ROWS ? FETCH_DISTANCE_BYTES : stretch * input_bytes;
    struct turn turn = {.panels = product->outputs / PANEL_OUTPUTS,
                        .plane_bytes = weights->plane_bytes,
                        .ahead_step_bytes = DIVIDE_UP(2 * input_bytes, tiles)};
    for (size_t first = 0; first < inputs; first += stretch) {
        turn.first_panel = matrix_panel(weights, product->first_output) + first * input_bytes;
        turn.inputs = MIN(inputs - first, stretch);
        for (uint32_t i = 0, row = 0; i < tiles; i++) {
            const uint32_t rows = next_tile_rows(product->rows - row);
            turn.sums = product->sums[row];
            turn.in = (const float *)product->in + row * ROUND_UP(inputs, 2) + packed_place(rows, 0, first);
            turn.ahead_bytes = distance + turn.inputs / 2 * turn.ahead_step_bytes * i;
            take_turn(rows, weights->shape.type, &turn);
            row += rows;
        }
    }
}
