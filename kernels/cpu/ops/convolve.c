/* The causal convolution. A task takes some columns through all steps of one span. No other task touches
 * those columns of its window or journal, so it may overwrite them once it has read them. */
#include "common/numbers.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/math/recurrence.h"

enum { TASK_CHANNELS = 512, FETCH_STEPS = 2 };

/* Some neighbouring columns of one span. Each pointer is to the first of them, in its first row. */
struct columns {
    struct state_span span;
    uint32_t first, count;
    size_t width, in_stride; /* `width` is the stride of `out` and of the journal. */
    const float *in;
    float *journal, *out;
};

static struct columns columns_of(const struct convolve_args *args, const struct state_span *span,
                                 uint32_t first, uint32_t count, const float *in, size_t in_stride)
{
    const size_t width = args->channels + args->carried;
    return (struct columns){.span = *span,
                            .first = first,
                            .count = count,
                            .width = width,
                            .in_stride = in_stride,
                            .in = in + span->first_row * in_stride,
                            .journal = state_at(args->journals, span->slot) + first,
                            .out = args->out + span->first_step * width + first};
}

static const float *step_input(const struct columns *columns, uint32_t step)
{
    const uint32_t replayed = columns->span.replayed;
    return step < replayed ? columns->journal + step * columns->width
                           : columns->in + (step - replayed) * columns->in_stride;
}

static void write_journal(const struct columns *columns)
{
    const struct state_span *span = &columns->span;
    for (uint32_t step = MAX(span->settled, span->replayed); step < span_steps(span); step++)
        memcpy(columns->journal + (step - span->settled) * columns->width, step_input(columns, step),
               columns->count * sizeof(float));
}

static float *window_row(const struct convolve_args *args, const struct columns *columns, uint32_t state,
                         size_t row)
{
    return state_at(args->windows, state) + row * args->channels + columns->first;
}

/* A row of the window followed by the steps. */
static const float *history(const struct convolve_args *args, const struct columns *columns, uint32_t row)
{
    static const float zeros[TASK_CHANNELS];
    if (row >= args->taps - 1) return step_input(columns, row - (args->taps - 1));
    return columns->span.fresh ? zeros : window_row(args, columns, columns->span.state, row);
}

/* Rows ascend, so that the span's own window can shift in place. */
static void store_window(const struct convolve_args *args, const struct columns *columns, uint32_t state,
                         uint32_t steps)
{
    for (uint32_t i = 0; i < args->taps - 1; i++)
        memcpy(window_row(args, columns, state, i), history(args, columns, steps + i),
               columns->count * sizeof(float));
}

INLINE void convolve_lanes(float *out, const float *const *inputs, const float *weights, size_t channels,
                           uint32_t taps, uint32_t column, uint32_t count)
{
    struct floats sum = floats_splat(0);
    for (uint32_t i = 0; i < taps; i++)
        sum = floats_fma(floats_load_first(weights + i * channels + column, count, 0),
                         floats_load_first(inputs[i] + column, count, 0), sum);
    floats_store_first(out + column, count, floats_silu(sum));
}

INLINE void convolve_step(const struct convolve_args *args, const struct columns *columns, uint32_t step,
                          uint32_t taps)
{
    const float *inputs[MAX_CONVOLUTION_TAPS], *weights = args->weights + columns->first;
    for (uint32_t i = 0; i < taps; i++) inputs[i] = history(args, columns, step + i);
    float *out = columns->out + step * columns->width;
    const uint32_t channels = args->channels, count = columns->count, whole = count - count % LANES;
    /* Rows lie too far apart for the hardware to foresee. */
    const uint32_t later = MIN(step + FETCH_STEPS, span_steps(&columns->span) - 1);
    const float *later_in = step_input(columns, later), *later_out = columns->out + later * columns->width;
    for (uint32_t i = 0; i < whole; i += LANES) {
        __builtin_prefetch(later_in + i);
        __builtin_prefetch(later_out + i);
        convolve_lanes(out, inputs, weights, channels, taps, i, LANES);
    }
    if (whole < count) convolve_lanes(out, inputs, weights, channels, taps, whole, count - whole);
}

static void convolve_channels(const struct convolve_args *args, const struct state_span *span, uint32_t first)
{
    enum { USUAL_TAPS = 4 };
    const struct columns columns = columns_of(args, span, first, MIN(args->channels - first, TASK_CHANNELS),
                                              args->in + first, args->in_stride);
    for (uint32_t step = 0; step < span_steps(span); step++) {
        if (args->taps == USUAL_TAPS)
            convolve_step(args, &columns, step, USUAL_TAPS);
        else
            convolve_step(args, &columns, step, args->taps);
        const uint32_t snapshot = span_snapshot(span, args->batch.snapshots, step);
        if (snapshot != STATE_NONE) store_window(args, &columns, snapshot, step + 1);
    }
    if (span->settled) store_window(args, &columns, span->state, span->settled);
    write_journal(&columns);
}

static void carry(const struct convolve_args *args, const struct state_span *span)
{
    const struct columns columns =
        columns_of(args, span, args->channels, args->carried, args->passed, args->passed_stride);
    for (uint32_t step = 0; step < span_steps(span); step++)
        memcpy(columns.out + step * columns.width, step_input(&columns, step), columns.count * sizeof(float));
    write_journal(&columns);
}

/* Spans vary fastest, so that each thread's stretch of tasks has its share of a long one. */
static void convolve_task(const void *job, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct convolve_args *args = job;
    const struct state_span *span = &args->batch.spans[task % args->batch.span_count];
    const uint32_t first = task / args->batch.span_count * TASK_CHANNELS;
    if (span->slot == SLOT_NONE) return;
    convolve_channels(args, span, first);
    if (first == 0 && args->carried) carry(args, span);
}

void ISA(cpu_convolve)(const struct cpu_context *cpu, const struct convolve_args *args)
{
    pool_run(cpu->pool, DIVIDE_UP(args->channels, TASK_CHANNELS) * args->batch.span_count, convolve_task,
             args);
}
