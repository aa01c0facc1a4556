/* The values of codes, and the records in which they travel to a back end.
 *
 * An output's record holds a float scale for each group, then a byte for each group's zero if it has them,
 * then its codes. Those of 4 bits lie two to a byte, the earlier in the low half. Each of the three parts is
 * padded to a multiple of 4 bytes, with anything. */
#pragma once

#include "common/numbers.h"
#include "kernels/backend.h"
#include "kernels/math/formats.h"

enum { FP8_SIGN_BIT = 0x80, FP8_NAN_BITS = 0x7f, FP4_SIGN_BIT = 0x8 };

MATH_INLINE uint32_t code_bits(enum code_type type)
{
    return type == CODE_INT8 || type == CODE_FP8 ? 8 : 4;
}

/* Of a coding that has no zeros of its own. It is also the code of a weight of 0. */
MATH_INLINE uint32_t usual_zero(enum code_type type)
{
    return type == CODE_INT8 ? 128 : type == CODE_INT4 ? 8 : 0;
}

/* Both small floats are an f16 with fewer bits and another bias. */
MATH_INLINE float code_value(enum code_type type, uint32_t code)
{
    if (type == CODE_FP8)
        return f16_to_float((uint16_t)((code & FP8_SIGN_BIT) << 8 | (code & 0x7f) << 7)) * 0x1p8F;
    if (type == CODE_FP4)
        return f16_to_float((uint16_t)((code & FP4_SIGN_BIT) << 12 | (code & 7) << 9)) * 0x1p14F;
    return (float)code;
}

MATH_INLINE uint32_t scale_bytes(enum scale_type type)
{
    return type == SCALE_F32 ? 4 : type == SCALE_E8M0 ? 1 : 2;
}

MATH_INLINE float e8m0_to_float(uint32_t exponent)
{
    return exponent ? float_from_bits(exponent << 23) : 0x1p-127F;
}

/* The bits of a scale that `type` holds exactly. */
MATH_INLINE uint32_t scale_to_bits(enum scale_type type, float scale)
{
    if (type == SCALE_F16) return f16_from_float(scale);
    return float_to_bits(scale) >> (type == SCALE_F32 ? 0 : type == SCALE_BF16 ? 16 : 23);
}

MATH_INLINE float scale_from_bits(enum scale_type type, uint32_t bits)
{
    if (type == SCALE_F32) return float_from_bits(bits);
    if (type == SCALE_E8M0) return e8m0_to_float(bits);
    return type == SCALE_BF16 ? bf16_to_float((uint16_t)bits) : f16_to_float((uint16_t)bits);
}

/* How a matrix that is not plain keeps its weights. */
MATH_INLINE struct coding matrix_coding(const struct matrix_shape *shape)
{
    if (shape->format == MATRIX_CODED) return shape->coding;
    const struct coding own = {shape->format == MATRIX_INT8 ? CODE_INT8 : CODE_INT4, SCALE_BF16,
                               CODE_BLOCK_INPUTS, false, false};
    return own;
}

/* ---- Records */

struct record_layout {
    uint32_t groups;
    size_t zeros_offset, codes_offset, bytes;
};

MATH_INLINE struct record_layout record_layout_for(const struct coding *coding, uint32_t inputs)
{
    struct record_layout layout;
    layout.groups = DIVIDE_UP(inputs, coding->group_inputs);
    layout.zeros_offset = layout.groups * sizeof(float);
    layout.codes_offset = layout.zeros_offset + (coding->has_zeros ? ROUND_UP(layout.groups, 4) : 0);
    layout.bytes = layout.codes_offset + DIVIDE_UP((size_t)inputs * code_bits(coding->code), 32) * 4;
    return layout;
}

/* What backend_ops.matrix_fill takes for each output: a record, or a row of numbers. */
MATH_INLINE size_t matrix_output_bytes(const struct matrix_shape *shape)
{
    if (shape->format == MATRIX_CODED) return record_layout_for(&shape->coding, shape->inputs).bytes;
    return (size_t)shape->inputs * (shape->type == NUMBER_F32 ? 4 : 2);
}

MATH_INLINE uint32_t code_read(const uint8_t *codes, enum code_type type, size_t index)
{
    return code_bits(type) == 8 ? codes[index] : codes[index / 2] >> index % 2 * 4 & 0xfU;
}

MATH_INLINE void code_write(uint8_t *codes, enum code_type type, size_t index, uint32_t code)
{
    if (code_bits(type) == 8)
        codes[index] = (uint8_t)code;
    else
        codes[index / 2] =
            (uint8_t)(index % 2 ? (codes[index / 2] & 0x0fU) | code << 4 : (codes[index / 2] & 0xf0U) | code);
}

MATH_INLINE float record_scale(const uint8_t *record, uint32_t group)
{
    float scale;
    memcpy(&scale, record + group * sizeof scale, sizeof scale);
    return scale;
}

MATH_INLINE uint32_t record_zero(const uint8_t *record, const struct coding *coding,
                                 struct record_layout layout, uint32_t group)
{
    return coding->has_zeros ? record[layout.zeros_offset + group] : usual_zero(coding->code);
}

/* The weight of the record's code number `place`. */
MATH_INLINE float record_weight(const uint8_t *record, const struct coding *coding,
                                struct record_layout layout, uint32_t place)
{
    const uint32_t group = place / coding->group_inputs;
    const float value =
        code_value(coding->code, code_read(record + layout.codes_offset, coding->code, place));
    return (value - (float)record_zero(record, coding, layout, group)) * record_scale(record, group);
}
