/* The inner loop of matmul and attention: a few rows times a few panels, with the sums in registers.
 *
 * Lanes run across outputs, and each output is one chain of fused multiply-adds with the inputs
 * ascending. So the shape of a tile changes the speed, and no bit.
 *
 * Everything here is inlined into callers whose tile_shape is a constant. */
#pragma once

#include "common/check.h"
#include "kernels/cpu/ops/panel.h"

enum { TILE_ROWS = 6, TILE_PANELS = GROUP_PANELS, CACHE_LINE_BYTES = 64 };

struct tile_shape {
    int rows, panels;
    enum number_type type; /* Of the panels. */
};

struct tile {
    struct floats sums[TILE_ROWS][TILE_PANELS];
};

struct tile_operands {
    const float *in;
    /* From a row to the next, and from two inputs to the next two. Both should be constants: an address
     * with an index register is an operation more, which slows a tile by up to a tenth. */
    size_t row_stride, pair_stride;
    const char *panels[TILE_PANELS];
};

/* Memory to fetch for later, while a tile is multiplied. It need not be mapped. */
struct tile_ahead {
    const char *lines[TILE_PANELS];
    size_t step_bytes; /* For each two inputs. At tile_pair_bytes, it keeps pace with the panels. */
};

INLINE size_t tile_pair_bytes(enum number_type type)
{
    return number_bytes(type) * 2 * LANES;
}

/* As many panels as the registers hold: few rows need several to keep the multipliers busy. */
INLINE struct tile_shape tile_shape_for(int rows, enum number_type type)
{
    const int room = SUM_PARTS / PARTS / rows;
    return (struct tile_shape){rows, room >= 4 ? 4 : room >= 3 ? 2 : 1, type};
}

/* Calls function(ROWS, ...), where ROWS is the constant that equals `rows`. */
#define WITH_TILE_ROWS(rows, function, ...)  \
    switch (rows) {                          \
    case 1: function(1, __VA_ARGS__); break; \
    case 2: function(2, __VA_ARGS__); break; \
    case 3: function(3, __VA_ARGS__); break; \
    case 4: function(4, __VA_ARGS__); break; \
    case 5: function(5, __VA_ARGS__); break; \
    case 6: function(6, __VA_ARGS__); break; \
    default: UNREACHABLE();                  \
    }

/* The rows of the next tile, when those that are left make as few and as even tiles as can be. */
INLINE uint32_t next_tile_rows(uint32_t rows_left)
{
    return rows_left / DIVIDE_UP(rows_left, TILE_ROWS);
}

INLINE void tile_clear(struct tile *tile, struct tile_shape shape)
{
    FOR_UNROLLED(r, shape.rows)
        FOR_UNROLLED(c, shape.panels) tile->sums[r][c] = floats_splat(0);
}

INLINE void tile_load(struct tile *tile, struct tile_shape shape, const float *from, size_t stride)
{
    FOR_UNROLLED(r, shape.rows)
        FOR_UNROLLED(c, shape.panels) tile->sums[r][c] = floats_load(from + r * stride + c * LANES);
}

INLINE void tile_store(const struct tile *tile, struct tile_shape shape, float *to, size_t stride)
{
    FOR_UNROLLED(r, shape.rows)
        FOR_UNROLLED(c, shape.panels) floats_store(to + r * stride + c * LANES, tile->sums[r][c]);
}

INLINE void tile_add(struct floats *sums, float in, struct floats weights)
{
    FOR_UNROLLED(p, PARTS) sums->part[p] = part_accumulate(sums->part[p], part_splat(in), weights.part[p]);
}

/* Adds the products of the first input, or the second. Registers hold the rows' numbers or the panels',
 * whichever are fewer, since the sums leave no room for the others. */
INLINE void tile_step(struct tile *tile, struct tile_shape shape, const struct tile_operands *operands,
                      int input)
{
    const float *in = operands->in + input;
    struct floats weights[TILE_PANELS];
    if (shape.rows > shape.panels * PARTS) {
        FOR_UNROLLED(c, shape.panels) weights[c] = panel_vector(operands->panels[c], shape.type, input);
        FOR_UNROLLED(r, shape.rows)
            FOR_UNROLLED(c, shape.panels)
                tile_add(&tile->sums[r][c], in[r * operands->row_stride], weights[c]);
        return;
    }
    FOR_UNROLLED(c, shape.panels) {
        weights[c] = panel_vector(operands->panels[c], shape.type, input);
        FOR_UNROLLED(r, shape.rows) tile_add(&tile->sums[r][c], in[r * operands->row_stride], weights[c]);
    }
}

/* Adds the products of both inputs. With `pairs`, `in` has one word for the two, for part_dot_pairs. */
INLINE void tile_step_two(struct tile *tile, struct tile_shape shape, bool pairs,
                          const struct tile_operands *operands)
{
    if (!pairs) {
        FOR_UNROLLED(input, 2) tile_step(tile, shape, operands, input);
        return;
    }
    word_part weights[TILE_PANELS];
    FOR_UNROLLED(c, shape.panels) weights[c] = (word_part)part_load(operands->panels[c]);
    FOR_UNROLLED(r, shape.rows) {
        const word_part pair = part_splat_word(operands->in + r * operands->row_stride);
        FOR_UNROLLED(c, shape.panels)
            tile->sums[r][c].part[0] = part_dot_pairs(tile->sums[r][c].part[0], pair, weights[c]);
    }
}

/* Moves on by two inputs. */
INLINE void tile_advance(struct tile_shape shape, struct tile_operands *operands)
{
    operands->in += operands->pair_stride;
    FOR_UNROLLED(c, shape.panels) operands->panels[c] += tile_pair_bytes(shape.type);
}

/* Into the second-level cache only. */
INLINE void fetch_far(const char *line)
{
    __builtin_prefetch(line, 0, 2);
}

/* A tile as wide as a group needs its lines at once. A narrower one would push out those of the others. */
INLINE void tile_fetch(struct tile_shape shape, struct tile_ahead *ahead)
{
    FOR_UNROLLED(c, shape.panels) {
        FOR_UNROLLED(i, tile_pair_bytes(shape.type) / CACHE_LINE_BYTES) {
            const char *line = ahead->lines[c] + i * CACHE_LINE_BYTES;
            if (shape.panels == TILE_PANELS)
                __builtin_prefetch(line);
            else
                fetch_far(line);
        }
        ahead->lines[c] += ahead->step_bytes;
    }
}
