/* Four-bit weights times eight-bit inputs, for drafters. Each stretch of 32 has its own scale on both
 * sides, and is summed exactly in integers. */
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/matrix.h"
#include "kernels/cpu/vector.h"

enum { NIBBLE_ZERO = 8, NIBBLE_MAX = 15 };

/* A stretch of one row. An input is its byte * scale. */
struct low_bit_inputs {
    int8_t bytes[LOW_BIT_INPUTS];
    float scale;
    int32_t offset; /* -NIBBLE_ZERO * the sum of the bytes, which takes the nibbles' bias out of a product. */
};

/* Where an input's nibble lies in its word. */
INLINE int nibble_shift(uint32_t input)
{
    return (int)(input % 4 * 8 + input / 4 % 2 * 4);
}

/* `weights` has a vector for each input. */
void ISA(cpu_quantize_weights)(struct low_bit_block *block, const struct floats weights[LOW_BIT_INPUTS]);
/* From `count` rows to [count, stretches]. Zeros pad each row's last stretch. */
void ISA(cpu_quantize_rows)(struct low_bit_inputs *out, const float *const *in, uint32_t count,
                            uint32_t inputs);
