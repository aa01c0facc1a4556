/* Turns codes into the numbers that they stand for, which then multiply as any others do. */
#include "kernels/cpu/ops/code_block.h"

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

INLINE void expand_as(enum code_type type, enum number_type out_type, void *out, const char *block,
                      struct floats scales, struct floats zeros)
{
    FOR_UNROLLED(four, BLOCK_FOURS) {
        struct floats weights[4];
        FOR_UNROLLED(p, PARTS) {
            const word_part codes = block_four(type, block, four, p);
            FOR_UNROLLED(i, 4)
                weights[i].part[p] = byte_value(type, codes, i, zeros.part[p]) * scales.part[p];
        }
        FOR_UNROLLED(i, 2)
            panel_store_two(out, out_type, 4 * four + 2 * i, weights[2 * i], weights[2 * i + 1]);
    }
}

INLINE void expand(enum code_type type, void *out, const struct matrix *matrix, const char *panel,
                   size_t block)
{
    const uint32_t group = (uint32_t)block * CODE_BLOCK_INPUTS / matrix->coding.group_inputs;
    const struct floats scales = group_scales(matrix, panel, group);
    const struct floats zeros = floats_from_integers(group_zeros(matrix, panel, group));
    const char *codes = panel + matrix->blocks_offset + block * matrix->block_bytes;
    if (matrix->type == NUMBER_F32)
        expand_as(type, NUMBER_F32, out, codes, scales, zeros);
    else
        expand_as(type, NUMBER_BF16, out, codes, scales, zeros);
}

void ISA(cpu_expand_block)(void *out, const struct matrix *matrix, const char *panel, size_t block)
{
    WITH_CODE_TYPE(matrix->coding.code, expand, out, matrix, panel, block)
}
