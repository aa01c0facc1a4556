/* Weights as the kernels read them: panels of 16 outputs, in groups of four. Zeros pad the last group.
 * ops/panel.h and struct low_bit_block say what is inside a panel.
 *
 * A core reads memory fastest as a few long streams. So a matrix is four planes, of which the first
 * holds each group's first panel, and so on: going from group to group reads each plane in order.
 * The experts of a stack follow one another in each plane, in whole groups. */
#pragma once

#include "common/numbers.h"
#include "kernels/backend.h"

enum {
    PANEL_OUTPUTS = 16,
    GROUP_OUTPUTS = MATRIX_FILL_UNIT, /* What one task fills or multiplies. */
    GROUP_PANELS = GROUP_OUTPUTS / PANEL_OUTPUTS,
    LOW_BIT_INPUTS = 32, /* That share a scale. */
    NIBBLES_PER_WORD = 8,
};

/* A stretch of a low-bit panel. A weight is (nibble - 8) * its output's scale. Byte j of word w holds
 * input 8w + j in its low half, and input 8w + 4 + j in its high half. */
struct low_bit_block {
    uint32_t words[LOW_BIT_INPUTS / NIBBLES_PER_WORD][PANEL_OUTPUTS];
    uint16_t scales[PANEL_OUTPUTS]; /* f16 */
};

struct matrix {
    struct matrix_shape shape;
    char *panels;
    size_t panel_bytes, plane_bytes;
};

static inline size_t matrix_panel_bytes(const struct matrix_shape *shape)
{
    const size_t inputs = shape->inputs;
    if (shape->format == MATRIX_DRAFT)
        return DIVIDE_UP(inputs, LOW_BIT_INPUTS) * sizeof(struct low_bit_block);
    return ROUND_UP(inputs, 2) * PANEL_OUTPUTS * number_bytes(shape->type);
}

/* One expert of a stack, as a matrix that borrows its panels. */
static inline struct matrix matrix_expert(const struct matrix *stack, uint32_t expert)
{
    struct matrix matrix = *stack;
    matrix.shape.experts = 0;
    matrix.panels += (size_t)expert * DIVIDE_UP(stack->shape.outputs, GROUP_OUTPUTS) * stack->panel_bytes;
    return matrix;
}

/* The panel that holds an output. */
static inline char *matrix_panel(const struct matrix *matrix, uint32_t output)
{
    return matrix->panels + output / PANEL_OUTPUTS % GROUP_PANELS * matrix->plane_bytes +
           output / GROUP_OUTPUTS * matrix->panel_bytes;
}
