/* From a row's sums to its results. */
#pragma once

#include "kernels/cpu/vector_math.h"
#include "kernels/math/epilogue.h"

INLINE struct floats gated(enum epilogue epilogue, struct floats gate, struct floats up)
{
    if (epilogue == EPILOGUE_CLAMPED_SWIGLU) return floats_clamped_swiglu(gate, up);
    return floats_multiply(epilogue == EPILOGUE_GEGLU ? floats_gelu(gate) : floats_silu(gate), up);
}

INLINE void store_gated(enum epilogue epilogue, float *out, const float *sums, uint32_t count)
{
    for (size_t i = 0; i < count; i += LANES) {
        struct floats gates, ups;
        floats_load_pairs(sums + 2 * i, &gates, &ups);
        floats_store_first(out + i, count - (uint32_t)i, gated(epilogue, gates, ups));
    }
}

/* `sums` are `count` outputs from `first_output` on, and may be read in whole pairs of vectors. */
INLINE void store_results(enum epilogue epilogue, float *out_row, uint32_t first_output, const float *sums,
                          uint32_t count)
{
    if (epilogue_is_gated(epilogue)) {
        store_gated(epilogue, out_row + first_output / 2, sums, count / 2);
        return;
    }
    for (uint32_t i = 0; i < count; i += LANES) {
        const struct floats y = floats_load(sums + i);
        floats_store_first(out_row + first_output + i, count - i,
                           epilogue == EPILOGUE_GELU ? floats_gelu(y) : y);
    }
}
