/* The scalars of the gated delta rule, and what every back end asks of a span. */
#pragma once

#include "kernels/math/elementary.h"

/* log(1 + exp(x)), within 3 ulp. 0 below EXP_LOWEST, and no finite x overflows. */
MATH_INLINE float math_softplus(float x)
{
    return x > 0.0F ? x + math_log1p(math_exp(-x)) : math_log1p(math_exp(x));
}

/* What a step multiplies its matrix by: from 0 to 1. */
MATH_INLINE float delta_decay(float log_rate, float rate_bias, float a)
{
    return math_exp(-math_exp(log_rate) * math_softplus(a + rate_bias));
}

/* What makes `k` of a key whose squares have this sum. */
MATH_INLINE float delta_key_scale(float squares)
{
    return 1.0F / sqrtf(squares + DELTA_NORM_EPSILON);
}

MATH_INLINE float delta_query_scale(float squares, uint32_t key_size)
{
    return delta_key_scale(squares) / sqrtf((float)key_size);
}

MATH_INLINE uint32_t span_steps(const struct state_span *span)
{
    return span->replayed + span->row_count;
}

/* The state that gets a snapshot after this step of the span, or STATE_NONE. */
MATH_INLINE uint32_t span_snapshot(const struct state_span *span, const uint32_t *snapshots, uint32_t step)
{
    return step < span->replayed ? STATE_NONE : snapshots[span->first_row + step - span->replayed];
}

MATH_INLINE float *state_at(struct state_memory memory, uint32_t index)
{
    return memory.first + index * memory.stride;
}
