/* RMS and layer norms. A sum along a row gives element i to lane i % 16, and ends with the fixed tree. */
#include <math.h>

#include "common/numbers.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/vector.h"

enum { TASK_ROWS = 8 };

static float mean_of(const float *in, uint32_t width)
{
    struct floats sums = floats_splat(0);
    for (uint32_t i = 0; i < width; i += LANES)
        sums = floats_add(sums, floats_load_first(in + i, width - i, 0));
    return floats_sum(sums) / (float)width;
}

/* out = (in - centre) / sqrt(mean((in - centre)^2) + epsilon) * weight */
static void normalize(float *out, const float *in, const float *weight, uint32_t width, float centre,
                      float epsilon)
{
    struct floats squares = floats_splat(0);
    for (uint32_t i = 0; i < width; i += LANES) {
        const struct floats x =
            floats_subtract(floats_load_first(in + i, width - i, centre), floats_splat(centre));
        squares = floats_fma(x, x, squares);
    }
    const float factor = 1 / sqrtf(floats_sum(squares) / (float)width + epsilon);
    for (size_t i = 0; i < width; i++) out[i] = (in[i] - centre) * factor * weight[i];
}

void ISA(cpu_rms_norm_row)(float *out, const float *in, const float *weight, uint32_t width, float epsilon)
{
    normalize(out, in, weight, width, 0, epsilon);
}

static const float *add_to_residual(const struct norm_args *args, size_t row, const float *in)
{
    float *residual = args->residual + row * args->width;
    const float factor = args->in_factor;
    for (size_t i = 0; i < args->width; i++) residual[i] += in[i] * factor;
    return residual;
}

static void norm_row(const struct norm_args *args, size_t row)
{
    const float *in = args->in + (args->in_rows ? args->in_rows[row] : row) * args->in_stride;
    if (args->residual) in = add_to_residual(args, row, in);
    float *out = (float *)args->out + row * args->out_stride;
    switch (args->kind) {
    case NORM_NONE: memmove(out, in, args->width * sizeof *out); break;
    case NORM_RMS: normalize(out, in, args->weight, args->width, 0, args->epsilon); break;
    case NORM_LAYER:
        normalize(out, in, args->weight, args->width, mean_of(in, args->width), args->epsilon);
        if (args->bias)
            for (size_t i = 0; i < args->width; i++) out[i] += args->bias[i];
        break;
    }
}

static void norm_task(const void *job, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct norm_args *args = job;
    for (uint32_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, args->rows); row++)
        norm_row(args, row);
}

void ISA(cpu_norm)(const struct cpu_context *cpu, const struct norm_args *args)
{
    pool_run(cpu->pool, DIVIDE_UP(args->rows, TASK_ROWS), norm_task, args);
}
