/* Sums in double precision, which the kernels of the reference share. */
#pragma once

#include "kernels/math/numbers.h"

static inline double dot(const void *a, const void *b, enum number_type type, uint32_t count)
{
    double sum = 0;
    for (uint32_t i = 0; i < count; i++) sum += (double)number_read(a, type, i) * number_read(b, type, i);
    return sum;
}

static inline double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

/* As with strchr, the result may be written through if `numbers` may. */
static inline void *number_at(const void *numbers, enum number_type type, size_t index)
{
    return (char *)numbers + index * number_bytes(type);
}

static inline double spread_around(double centre, const float *in, uint32_t width, double epsilon)
{
    double sum = 0;
    for (uint32_t i = 0; i < width; i++) sum += (in[i] - centre) * (in[i] - centre);
    return sqrt(sum / width + epsilon);
}
