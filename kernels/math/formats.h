/* The bits of floats, and the 16-bit formats.
 *
 * Everything in this folder compiles as C11 and as CUDA device code, and uses only operations that
 * IEEE 754 rounds exactly. With contraction off, it gives the same bits on every device and libm. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define MATH_INLINE static inline __host__ __device__
#else
#define MATH_INLINE static inline
#endif

#define FLOAT_SIGN_BIT 0x80000000U
#define FLOAT_INFINITY_BITS 0x7f800000U

MATH_INLINE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

MATH_INLINE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

MATH_INLINE bool float_is_finite(float value)
{
    return (float_to_bits(value) & ~FLOAT_SIGN_BIT) < FLOAT_INFINITY_BITS;
}

/* Drops the low `count` bits, rounding to nearest with ties to even. */
MATH_INLINE uint32_t shift_right_rounding(uint32_t bits, uint32_t count)
{
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

MATH_INLINE float bf16_to_float(uint16_t half)
{
    return float_from_bits((uint32_t)half << 16);
}

/* Rounds to nearest, with ties to even. NaN stays NaN. */
MATH_INLINE uint16_t bf16_from_float(float value)
{
    const uint32_t bits = float_to_bits(value);
    if ((bits & ~FLOAT_SIGN_BIT) > FLOAT_INFINITY_BITS) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)shift_right_rounding(bits, 16);
}

/* The bits of 2^-56. Products of bf16 numbers from there on are multiples of 2^-126, and so are their sums.
 */
#define LEAST_OPERAND_BITS 0x23800000U

/* Rounds to bf16, and what is below 2^-56 to +0. So no sum of products is subnormal, and an instruction that
 * flushes those gives the bits of fused multiply-adds. */
MATH_INLINE float bf16_operand(float value)
{
    return (float_to_bits(value) & ~FLOAT_SIGN_BIT) < LEAST_OPERAND_BITS
               ? 0.0F
               : bf16_to_float(bf16_from_float(value));
}

enum {
    F16_SIGN_BIT = 0x8000,
    F16_INFINITY_BITS = 0x7c00,
    F16_NAN_BITS = 0x7e00,
    F16_SMALLEST_NORMAL_BITS = 0x0400,
    F16_DROPPED_BITS = 13,        /* Of a float's fraction. */
    F16_REBIAS = (127 - 15) << 23 /* Between the two formats' exponents. */
};

MATH_INLINE float f16_to_float(uint16_t half)
{
    const uint32_t sign = (uint32_t)(half & F16_SIGN_BIT) << 16, magnitude = half & (F16_SIGN_BIT - 1);
    if (magnitude < F16_SMALLEST_NORMAL_BITS)
        return float_from_bits(sign | float_to_bits((float)magnitude * 0x1p-24F));
    const uint32_t widened = magnitude << F16_DROPPED_BITS;
    if (magnitude >= F16_INFINITY_BITS) return float_from_bits(sign | FLOAT_INFINITY_BITS | widened);
    return float_from_bits(sign | (widened + F16_REBIAS));
}

/* Rounds to nearest, with ties to even. NaN stays NaN. */
MATH_INLINE uint16_t f16_from_float(float value)
{
    const uint32_t sign = float_to_bits(value) >> 16 & F16_SIGN_BIT;
    const uint32_t bits = float_to_bits(value) & ~FLOAT_SIGN_BIT;
    const float magnitude = float_from_bits(bits);
    if (bits > FLOAT_INFINITY_BITS) return (uint16_t)(sign | F16_NAN_BITS);
    if (magnitude >= 0x1p16F) return (uint16_t)(sign | F16_INFINITY_BITS);
    /* Just above one half, floats are as far apart as subnormal halves, so the sum does the rounding. */
    if (magnitude < 0x1p-14F)
        return (uint16_t)(sign | (float_to_bits(magnitude + 0.5F) - float_to_bits(0.5F)));
    return (uint16_t)(sign | shift_right_rounding(bits - F16_REBIAS, F16_DROPPED_BITS));
}
