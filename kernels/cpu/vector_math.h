/* The functions of kernels/math on sixteen lanes, with the same bits. */
#pragma once

#include "kernels/cpu/vector.h"
#include "kernels/math/elementary.h"

/* math_exp for lanes that are NaN or at most EXP_HIGHEST, as in a softmax. */
INLINE struct floats floats_exp_bounded(struct floats x)
{
    const struct floats shifted = floats_fma(x, floats_splat(LOG2_OF_E), floats_splat(ROUNDING_SHIFT));
    const struct floats n = floats_subtract(shifted, floats_splat(ROUNDING_SHIFT));
    const struct floats r = floats_fma(n, floats_splat(-LN2_LOW), floats_fma(n, floats_splat(-LN2_HIGH), x));
#define FIRST(coefficient) struct floats sum = floats_splat(coefficient);
#define NEXT(coefficient) sum = floats_fma(sum, r, floats_splat(coefficient));
    EXP_SERIES(FIRST, NEXT)
#undef FIRST
#undef NEXT
    const struct words power =
        words_add(words_shift_left(floats_bits(shifted), 23), floats_bits(floats_splat(1)));
    const struct floats result = floats_multiply(sum, floats_from_bits(power));
    return floats_select(floats_less(x, floats_splat(EXP_LOWEST)), floats_splat(0), result);
}

INLINE struct floats floats_exp(struct floats x)
{
    const struct words overflows = floats_less(floats_splat(EXP_HIGHEST), x);
    return floats_select(overflows, floats_splat(INFINITY), floats_exp_bounded(x));
}

INLINE struct floats floats_silu(struct floats x)
{
    return floats_divide(x, floats_add(floats_splat(1), floats_exp(floats_scale(x, -1))));
}

INLINE struct floats floats_sigmoid(struct floats x)
{
    return floats_divide(floats_splat(1), floats_add(floats_splat(1), floats_exp(floats_scale(x, -1))));
}

INLINE struct floats floats_gelu(struct floats x)
{
    const struct floats slope =
        floats_fma(floats_multiply(x, x), floats_splat(GELU_CUBIC), floats_splat(GELU_LINEAR));
    return floats_divide(x, floats_add(floats_splat(1), floats_exp(floats_multiply(x, slope))));
}

INLINE struct floats floats_tanh(struct floats x)
{
    const struct floats size = floats_abs(x), square = floats_multiply(size, size), one = floats_splat(1);
#define FIRST(coefficient) struct floats sum = floats_splat(coefficient);
#define NEXT(coefficient) sum = floats_fma(sum, square, floats_splat(coefficient));
    TANH_SERIES(FIRST, NEXT)
#undef FIRST
#undef NEXT
    const struct floats near = floats_fma(floats_multiply(sum, square), size, size);
    const struct floats far = floats_subtract(
        one, floats_divide(floats_splat(2), floats_add(floats_exp(floats_add(size, size)), one)));
    const struct floats result = floats_select(floats_less(size, floats_splat(TANH_SERIES_BELOW)), near, far);
    return floats_from_bits(
        words_or(floats_bits(result), words_and(floats_bits(x), words_splat(FLOAT_SIGN_BIT))));
}

INLINE struct floats floats_softcap(struct floats x, float cap)
{
    const struct floats capped = floats_scale(floats_tanh(floats_divide(x, floats_splat(cap))), cap);
    return floats_select(floats_less(floats_abs(x), floats_splat(INFINITY)), capped, floats_splat(NAN));
}

INLINE struct floats floats_clamped_swiglu(struct floats gate, struct floats up)
{
    const struct floats limit = floats_splat(GLU_LIMIT), one = floats_splat(1), g = floats_min(limit, gate);
    const struct floats u = floats_max(floats_splat(-GLU_LIMIT), floats_min(limit, up));
    return floats_multiply(floats_divide(g, floats_add(one, floats_exp(floats_scale(g, -GLU_SLOPE)))),
                           floats_add(u, one));
}
