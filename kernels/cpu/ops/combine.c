/* Sums the results of each row's experts. */
#include "common/numbers.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/vector.h"

static void combine_row(const void *job, uint32_t row, uint32_t thread)
{
    (void)thread;
    const struct combine_args *args = job;
    const size_t top_k = args->picks.top_k, first_pick = row * top_k;
    if (args->picks.experts[first_pick] == EXPERT_NONE) return;
    const uint32_t width = args->width;
    const float *in = args->in + first_pick * width, *weights = args->picks.weights + first_pick;
    float *out = args->out + (size_t)row * args->out_stride;
    for (uint32_t i = 0; i < width; i += LANES) {
        struct floats sum = floats_splat(0);
        for (size_t rank = 0; rank < top_k; rank++)
            sum = floats_fma(floats_load_first(in + rank * width + i, width - i, 0),
                             floats_splat(weights[rank]), sum);
        floats_store_first(out + i, width - i, sum);
    }
}

void ISA(cpu_combine)(const struct cpu_context *cpu, const struct combine_args *args)
{
    pool_run(cpu->pool, args->picks.rows, combine_row, args);
}
