/* Weights as the kernels read them: panels of 16 outputs, in groups of four. Zeros pad the last group.
 * ops/panel.h says what is inside a panel of numbers, and ops/code_block.h what is inside one of codes.
 *
 * A core reads memory fastest as a few long streams. So a matrix is four planes, of which the first
 * holds each group's first panel, and so on: going from group to group reads each plane in order.
 * The experts of a stack follow one another in each plane, in whole groups. */
#pragma once

#include "common/numbers.h"
#include "kernels/cpu/cpu.h"

enum {
    PANEL_OUTPUTS = 16,
    GROUP_OUTPUTS = MATRIX_FILL_UNIT, /* What one task fills or multiplies. */
    GROUP_PANELS = GROUP_OUTPUTS / PANEL_OUTPUTS,
};

struct matrix {
    struct matrix_shape shape;
    enum activations activations; /* What its inputs are rounded to. */
    enum number_type type;        /* Of a plain matrix's panels, or of those that codes are expanded to. */
    char *panels;
    size_t panel_bytes, plane_bytes;

    /* Unless it is plain. A panel then has its scales, its zeros and its blocks, one after the other. */
    struct coding coding;
    size_t zeros_offset, blocks_offset, block_bytes;
    uint32_t *order; /* [experts, inputs], or NULL. See backend_ops.matrix_reorder. */
};

/* All but its memory, for a back end with these activations. */
struct matrix matrix_lay_out(const struct matrix_shape *shape, enum activations activations);

/* One expert of a stack, as a matrix that borrows its panels. */
static inline struct matrix matrix_expert(const struct matrix *stack, uint32_t expert)
{
    struct matrix matrix = *stack;
    matrix.shape.experts = 0;
    matrix.panels += (size_t)expert * DIVIDE_UP(stack->shape.outputs, GROUP_OUTPUTS) * stack->panel_bytes;
    if (matrix.order) matrix.order += (size_t)expert * stack->shape.inputs;
    return matrix;
}

/* The panel that holds an output. */
static inline char *matrix_panel(const struct matrix *matrix, uint32_t output)
{
    return matrix->panels + output / PANEL_OUTPUTS % GROUP_PANELS * matrix->plane_bytes +
           output / GROUP_OUTPUTS * matrix->panel_bytes;
}
