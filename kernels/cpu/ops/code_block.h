/* The inside of a panel of codes: a vector of scales for each group, then one of zeros if it has any, then a
 * block for each CODE_BLOCK_INPUTS inputs.
 *
 * A block is vectors of words, with a lane for each output. A word holds four neighbouring codes of 8 bits,
 * as the dot products of bytes take them. Or it holds eight of 4 bits: four in its bytes' low halves, and the
 * next four in their high halves. */
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/ops/panel.h"
#include "kernels/math/codes.h"

enum {
    WORD_BYTES = 4,
    BLOCK_FOURS = CODE_BLOCK_INPUTS / WORD_BYTES,
    /* Integers of 8 bits are kept as part_dot_bytes takes them: less this, which flips their top bit. */
    BYTE_BIAS = SIGNED_CODES ? 128 : 0,
};

/* Calls function(CODE, ...), where CODE is the constant that equals `code`. */
#define WITH_CODE_TYPE(code, function, ...)                  \
    switch (code) {                                          \
    case CODE_INT8: function(CODE_INT8, __VA_ARGS__); break; \
    case CODE_INT4: function(CODE_INT4, __VA_ARGS__); break; \
    case CODE_FP8: function(CODE_FP8, __VA_ARGS__); break;   \
    case CODE_FP4: function(CODE_FP4, __VA_ARGS__); break;   \
    }

/* What a word's codes are combined with by exclusive or, on their way into a block and out of it. */
INLINE uint32_t code_flips(enum code_type type)
{
    return type == CODE_INT8 ? BYTE_BIAS * 0x01010101U : 0;
}

/* These two give the vector of a block that holds an input, and its place in a word. */

INLINE uint32_t code_vector(enum code_type type, uint32_t input)
{
    return input * code_bits(type) / 32;
}

INLINE int code_shift(enum code_type type, uint32_t input)
{
    return (int)(input % 4 * 8 + (code_bits(type) == 4 ? input / 4 % 2 * 4 : 0));
}

/* The codes of inputs 4 * four and the next three, one to a byte. FP4's become integers of 8 bits, of twice
 * their value. */
INLINE word_part block_four(enum code_type type, const char *block, int four, int p)
{
    const uint32_t input = (uint32_t)four * 4;
    const word_part word =
        (word_part)part_load((const uint32_t *)block + code_vector(type, input) * LANES + p * PART_LANES);
    if (code_bits(type) == 8) return word;
    const word_part nibbles = word >> code_shift(type, input) & 0x0f0f0f0f;
#define BYTE(twice) (uint8_t)(128 + (twice)-BYTE_BIAS)
    static const uint8_t fp4_bytes[16] = {
        BYTE(0), BYTE(1),  BYTE(2),  BYTE(3),  BYTE(4),  BYTE(6),  BYTE(8),  BYTE(12),
        BYTE(0), BYTE(-1), BYTE(-2), BYTE(-3), BYTE(-4), BYTE(-6), BYTE(-8), BYTE(-12),
    };
#undef BYTE
    return type == CODE_FP4 ? part_look_up(fp4_bytes, nibbles) : nibbles;
}

INLINE float_part group_scales_part(enum scale_type type, const char *panel, size_t group, int p)
{
    const size_t first = group * LANES + (size_t)p * PART_LANES;
    if (type == SCALE_BF16) return (float_part)(part_load_halves((const uint16_t *)panel + first) << 16);
    if (type == SCALE_F16) return part_load_f16((const uint16_t *)panel + first);
    if (type == SCALE_F32) return part_load((const float *)panel + first);
    const float_part powers = (float_part)(part_load_bytes((const uint8_t *)panel + first) << 23);
    return part_max(powers, part_splat(e8m0_to_float(0)));
}

INLINE struct floats group_scales(const struct matrix *matrix, const char *panel, size_t group)
{
    RETURN_PARTS(floats, group_scales_part(matrix->coding.scale, panel, group, p));
}

INLINE struct words group_zeros(const struct matrix *matrix, const char *panel, size_t group)
{
    if (!matrix->coding.has_zeros) return words_splat(usual_zero(matrix->coding.code));
    const uint8_t *zeros = (const uint8_t *)panel + matrix->zeros_offset + group * LANES;
    RETURN_PARTS(words, part_load_bytes(zeros + p * PART_LANES));
}

/* Rounds a block's weights, which have a vector for each input, to a matrix's own coding. */
void ISA(cpu_quantize_block)(const struct matrix *matrix, char *panel, size_t block,
                             const struct floats weights[CODE_BLOCK_INPUTS]);
