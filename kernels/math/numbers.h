/* Arrays whose number type is known only at run time. For host code that need not be fast. */
#pragma once

#include "kernels/backend.h"
#include "kernels/math/formats.h"

static inline float number_read(const void *numbers, enum number_type type, size_t index)
{
    if (type == NUMBER_F32) return ((const float *)numbers)[index];
    const uint16_t half = ((const uint16_t *)numbers)[index];
    return type == NUMBER_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

static inline void number_write(void *numbers, enum number_type type, size_t index, float value)
{
    if (type == NUMBER_F32)
        ((float *)numbers)[index] = value;
    else
        ((uint16_t *)numbers)[index] = type == NUMBER_BF16 ? bf16_from_float(value) : f16_from_float(value);
}

static inline float number_rounded(enum number_type type, float value)
{
    if (type == NUMBER_F32) return value;
    return type == NUMBER_BF16 ? bf16_to_float(bf16_from_float(value)) : f16_to_float(f16_from_float(value));
}
