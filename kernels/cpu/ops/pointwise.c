/* Operations on each element by itself. A task is a stretch of elements, so one long row is shared too. */
#include "common/check.h"
#include "common/numbers.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/vector_math.h"

enum { TASK_ELEMENTS = 16384 };

INLINE struct floats second_operand(const struct pointwise_args *args, size_t row, uint32_t column,
                                    uint32_t count)
{
    return floats_load_first(args->b + row * args->b_stride + column, count, 0);
}

INLINE struct floats apply(const struct pointwise_args *args, size_t row, uint32_t column, uint32_t count)
{
    const struct floats a = floats_load_first(args->a + row * args->a_stride + column, count, 0);
    switch (args->kind) {
    case POINTWISE_SCALE: return floats_scale(a, args->factor);
    case POINTWISE_SCALE_BY: return floats_scale(a, args->b[0]);
    case POINTWISE_ADD:
        return floats_add(a, floats_scale(second_operand(args, row, column, count), args->factor));
    case POINTWISE_SOFTCAP: return floats_softcap(a, args->factor);
    case POINTWISE_SWIGLU: return floats_multiply(floats_silu(a), second_operand(args, row, column, count));
    case POINTWISE_GEGLU: return floats_multiply(floats_gelu(a), second_operand(args, row, column, count));
    case POINTWISE_GATE:
        return floats_multiply(
            floats_load_first((float *)args->out + row * args->out_stride + column, count, 0),
            floats_sigmoid(a));
    case POINTWISE_GATE_ROW:
        return floats_multiply(a, floats_sigmoid(floats_splat(args->b[row * args->b_stride])));
    }
    UNREACHABLE();
}

static void apply_to_columns(const struct pointwise_args *args, size_t row, uint32_t first, uint32_t end)
{
    float *out = (float *)args->out + row * args->out_stride;
    for (uint32_t i = first; i < end; i += LANES)
        floats_store_first(out + i, end - i, apply(args, row, i, end - i));
}

static void pointwise_task(const void *job, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct pointwise_args args = *(const struct pointwise_args *)job; /* Which no store can change. */
    const size_t first = (size_t)task * TASK_ELEMENTS, width = args.width;
    const size_t end = MIN(first + TASK_ELEMENTS, args.rows * width);
    for (size_t row = first / width; row * width < end; row++)
        apply_to_columns(&args, row, (uint32_t)(MAX(first, row * width) - row * width),
                         (uint32_t)MIN(end - row * width, width));
}

void ISA(cpu_pointwise)(const struct cpu_context *cpu, const struct pointwise_args *args)
{
    pool_run(cpu->pool, (uint32_t)DIVIDE_UP((size_t)args->rows * args->width, TASK_ELEMENTS), pointwise_task,
             args);
}
