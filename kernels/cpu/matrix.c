#include "kernels/cpu/matrix.h"

#include "kernels/math/codes.h"

enum { BLOCK_ALIGNMENT_BYTES = 64 };

static enum activations activations_for(const struct matrix_shape *shape, enum activations chosen)
{
    if (shape->format == MATRIX_DRAFT) return ACTIVATIONS_INT8;
    const bool has_integers = shape->format != MATRIX_PLAIN && matrix_coding(shape).code != CODE_FP8;
    return chosen == ACTIVATIONS_INT8 && !has_integers ? ACTIVATIONS_BF16 : chosen;
}

static void lay_out_codes(struct matrix *matrix)
{
    const struct coding coding = matrix->coding = matrix_coding(&matrix->shape);
    const size_t inputs = matrix->shape.inputs,
                 scales = DIVIDE_UP(inputs, coding.group_inputs) * PANEL_OUTPUTS;
    matrix->zeros_offset = scales * scale_bytes(coding.scale);
    matrix->blocks_offset =
        ROUND_UP(matrix->zeros_offset + (coding.has_zeros ? scales : 0), BLOCK_ALIGNMENT_BYTES);
    matrix->block_bytes = CODE_BLOCK_INPUTS * PANEL_OUTPUTS * code_bits(coding.code) / 8;
    matrix->panel_bytes = matrix->blocks_offset + DIVIDE_UP(inputs, CODE_BLOCK_INPUTS) * matrix->block_bytes;
}

struct matrix matrix_lay_out(const struct matrix_shape *shape, enum activations activations)
{
    struct matrix matrix = {.shape = *shape, .activations = activations_for(shape, activations)};
    const bool plain = shape->format == MATRIX_PLAIN;
    matrix.type = matrix.activations == ACTIVATIONS_BF16 ? NUMBER_BF16 : plain ? shape->type : NUMBER_F32;
    if (plain)
        matrix.panel_bytes = ROUND_UP((size_t)shape->inputs, 2) * PANEL_OUTPUTS * number_bytes(matrix.type);
    else
        lay_out_codes(&matrix);
    return matrix;
}
