/* A value head's matrix lies as [strips, key_size, STRIP_COLUMNS] on every instruction set. A column moves on
 * without the others, so a kernel takes a few strips through many steps while they stay in its cache. */
#pragma once

#include "common/numbers.h"
#include "kernels/operations.h"

enum { STRIP_COLUMNS = 16 };

static inline uint32_t delta_strips(struct delta_shape shape)
{
    return DIVIDE_UP(shape.value_size, STRIP_COLUMNS);
}

static inline size_t delta_strip_floats(struct delta_shape shape)
{
    return (size_t)shape.key_size * STRIP_COLUMNS;
}

static inline size_t delta_head_floats(struct delta_shape shape)
{
    return delta_strips(shape) * delta_strip_floats(shape);
}
