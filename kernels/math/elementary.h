/* Exponentials, logarithms and activations in fp32. A vector version must repeat these operations in
 * this order, and may share the constants. */
#pragma once

#include "kernels/math/formats.h"
#include "kernels/operations.h"

/* Between these, neither a result nor a step towards it is subnormal or infinite. */
#define EXP_LOWEST (-87.0F)
#define EXP_HIGHEST 88.0F

#define LOG2_OF_E 0x1.715476p+0F
/* ln 2 in two parts, the first so short that its product with an exponent is exact. */
#define LN2_HIGH 0x1.62e4p-1F
#define LN2_LOW 0x1.7f7d1cp-20F
/* Adding this rounds a small number to an integer, and leaves that in the sum's low bits. */
#define ROUNDING_SHIFT 0x1.8p+23F

/* The Taylor series of exp(r), for Horner's rule: FIRST(c) starts a sum, and NEXT(c) makes it sum * r + c. */
#define EXP_SERIES(FIRST, NEXT) \
    FIRST(1.0F / 5040)          \
    NEXT(1.0F / 720) NEXT(1.0F / 120) NEXT(1.0F / 24) NEXT(1.0F / 6) NEXT(0.5F) NEXT(1.0F) NEXT(1.0F)

/* Within 1 ulp. 0 below EXP_LOWEST, infinity above EXP_HIGHEST, exactly 1 at 0, and NaN for NaN. */
MATH_INLINE float math_exp(float x)
{
    if (x < EXP_LOWEST) return 0.0F;
    if (x > EXP_HIGHEST) return INFINITY;
    /* exp(x) = 2^n * exp(r), with |r| at most ln 2 / 2. */
    const float shifted = fmaf(x, LOG2_OF_E, ROUNDING_SHIFT);
    const float n = shifted - ROUNDING_SHIFT;
    const float r = fmaf(n, -LN2_LOW, fmaf(n, -LN2_HIGH, x));
#define FIRST(coefficient) float sum = (coefficient);
#define NEXT(coefficient) sum = fmaf(sum, r, coefficient);
    EXP_SERIES(FIRST, NEXT)
#undef FIRST
#undef NEXT
    return sum * float_from_bits((float_to_bits(shifted) << 23) + float_to_bits(1.0F));
}

/* log(1 + f) for 1 + f within a factor of sqrt 2 of 1, as 2 atanh(s). Since 2s = f - sf, the leading
 * term is f itself, which is exact. */
MATH_INLINE float log_near_one(float f)
{
    const float s = f / (2.0F + f), square = s * s;
    float sum = 2.0F / 9;
    sum = fmaf(sum, square, 2.0F / 7);
    sum = fmaf(sum, square, 2.0F / 5);
    sum = fmaf(sum, square, 2.0F / 3);
    return fmaf(s, fmaf(sum, square, -f), f);
}

/* Within 2 ulp. Minus infinity at 0, exactly +0 at 1, and NaN for NaN or a negative number. */
MATH_INLINE float math_log(float x)
{
    const uint32_t smallest_normal_bits = 0x00800000, root_half_bits = 0x3f3504f3;
    uint32_t bits = float_to_bits(x);
    if ((bits & ~FLOAT_SIGN_BIT) == 0) return -INFINITY;
    if (bits >= FLOAT_INFINITY_BITS) return bits == FLOAT_INFINITY_BITS ? x : NAN;

    int32_t exponent = -127;
    if (bits < smallest_normal_bits) { /* Its bits count units of 2^-149, whatever the flush-to-zero mode. */
        bits = float_to_bits((float)bits);
        exponent -= 149;
    }
    /* x = 2^n * m, with m from sqrt(1/2) to sqrt 2. */
    bits += float_to_bits(1.0F) - root_half_bits;
    const float n = (float)(exponent + (int32_t)(bits >> 23));
    const float m = float_from_bits(bits % smallest_normal_bits + root_half_bits);
    return fmaf(n, LN2_HIGH, fmaf(n, LN2_LOW, log_near_one(m - 1.0F)));
}

/* log(1 + x), within 2 ulp however small x is. */
MATH_INLINE float math_log1p(float x)
{
    const float sum = 1.0F + x;
    if (sum == 0.0F || !float_is_finite(sum)) return math_log(sum);
    const float rounded_away = x - (sum - 1.0F);
    return math_log(sum) + rounded_away / sum;
}

MATH_INLINE float math_silu(float x)
{
    return x / (1.0F + math_exp(-x));
}

/* -2 sqrt(2 / pi), and that times 0.044715. */
#define GELU_LINEAR (-1.5957691216057308F)
#define GELU_CUBIC (-0.07135481627260025F)

/* The tanh form. (1 + tanh y) / 2 is computed as 1 / (1 + exp(-2y)), which does not cancel. */
MATH_INLINE float math_gelu(float x)
{
    return x / (1.0F + math_exp(x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR)));
}

MATH_INLINE float math_sigmoid(float x)
{
    return 1.0F / (1.0F + math_exp(-x));
}

/* Below this, a quotient of exponentials would cancel. */
#define TANH_SERIES_BELOW 0.5F

/* The Taylor series of (tanh(x) / x - 1) / x^2, in powers of x^2; as EXP_SERIES. */
#define TANH_SERIES(FIRST, NEXT)     \
    FIRST(-929569.0F / 638512875.0F) \
    NEXT(21844.0F / 6081075)         \
    NEXT(-1382.0F / 155925) NEXT(62.0F / 2835) NEXT(-17.0F / 315) NEXT(2.0F / 15) NEXT(-1.0F / 3)

/* Within 3 ulp, and never beyond 1. */
MATH_INLINE float math_tanh(float x)
{
    const uint32_t sign = float_to_bits(x) & FLOAT_SIGN_BIT;
    const float size = float_from_bits(float_to_bits(x) ^ sign), square = size * size;
#define FIRST(coefficient) float sum = (coefficient);
#define NEXT(coefficient) sum = fmaf(sum, square, coefficient);
    TANH_SERIES(FIRST, NEXT)
#undef FIRST
#undef NEXT
    const float result = size < TANH_SERIES_BELOW ? fmaf(sum * square, size, size)
                                                  : 1.0F - 2.0F / (math_exp(size + size) + 1.0F);
    return float_from_bits(float_to_bits(result) | sign);
}

/* What is not finite gives NaN, so that the cap hides no overflow. */
MATH_INLINE float math_softcap(float x, float cap)
{
    return float_is_finite(x) ? math_tanh(x / cap) * cap : NAN;
}

/* EPILOGUE_CLAMPED_SWIGLU. The comparisons let NaN through. */
MATH_INLINE float math_clamped_swiglu(float gate, float up)
{
    const float g = GLU_LIMIT < gate ? GLU_LIMIT : gate;
    const float capped = GLU_LIMIT < up ? GLU_LIMIT : up, u = -GLU_LIMIT > capped ? -GLU_LIMIT : capped;
    return g / (1.0F + math_exp(g * -GLU_SLOPE)) * (u + 1.0F);
}
