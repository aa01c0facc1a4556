/* Fetches the four planes of a matrix ahead of a kernel that works through their blocks of codes. */
#pragma once

#include "kernels/cpu/ops/tile.h"

struct plane_fetch {
    const char *next; /* In the first plane. It need not be mapped. */
    size_t plane_bytes, step_bytes, step_lines;
};

/* Of `shares` that cover a panel between them, with a step for each block. The scales come first in a panel
 * but are used all along it, so the steps are a little longer than blocks, and start after the scales. */
INLINE struct plane_fetch plane_fetch_for(const struct matrix *weights, const char *panel, size_t block,
                                          size_t ahead_bytes, uint32_t shares)
{
    const uint32_t blocks = DIVIDE_UP(weights->shape.inputs, CODE_BLOCK_INPUTS);
    const size_t block_bytes = DIVIDE_UP(weights->panel_bytes, blocks),
                 step_bytes = DIVIDE_UP(block_bytes, shares);
    return (struct plane_fetch){panel + weights->blocks_offset + block * block_bytes + ahead_bytes,
                                weights->plane_bytes, step_bytes, DIVIDE_UP(step_bytes, CACHE_LINE_BYTES)};
}

INLINE void plane_fetch_step(struct plane_fetch *fetch)
{
#pragma GCC unroll 1
    for (size_t line = 0; line < fetch->step_lines; line++)
        FOR_UNROLLED(c, GROUP_PANELS)
            __builtin_prefetch(fetch->next + c * fetch->plane_bytes + line * CACHE_LINE_BYTES);
    fetch->next += fetch->step_bytes;
}
