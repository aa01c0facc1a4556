/* The causal convolution of recurrent layers. A thread takes one channel of some steps.
 *
 * Each span has blocks of its own, which alone touch its window and journal, and so may read and then
 * overwrite them. They compute its first steps. The rest need nothing but rows of the batch, so they are left
 * to further blocks, one for each chunk of rows, which spread a long prompt over the card. */
#include "kernels/cuda/kernel.cuh"
#include "kernels/math/recurrence.h"

namespace
{

constexpr uint32_t THREADS = 128, CHUNK_ROWS = 32;
/* The inputs of so many steps are loaded before the first is used. */
constexpr int TILE_STEPS = 8, MOST_EARLIER = MAX_CONVOLUTION_TAPS - 1;

/* One channel of one span. A carried number is a channel that looks back no step, and has no window. */
struct channel {
    state_span span;
    uint32_t index, width;
    int earlier; /* The steps that it looks back. */
    bool carried;
    const float *rows; /* The span's first. */
    size_t row_stride;
    float *journal;
};

DEVICE_INLINE channel channel_of(const convolve_args &args, const state_span &span, uint32_t index)
{
    const bool carried = index >= args.channels;
    const size_t stride = carried ? args.passed_stride : args.in_stride;
    const float *column = carried ? args.passed + (index - args.channels) : args.in + index;
    return {span,
            index,
            args.channels + args.carried,
            carried ? 0 : static_cast<int>(args.taps) - 1,
            carried,
            column + span.first_row * stride,
            stride,
            state_at(args.journals, span.slot) + index};
}

DEVICE_INLINE float *window_place(const convolve_args &args, const channel &own, uint32_t state, int place)
{
    return state_at(args.windows, state) + place * size_t{args.channels} + own.index;
}

/* Steps before the span's first are negative. */
DEVICE_INLINE float input_at(const convolve_args &args, const channel &own, int step)
{
    const int row = step - static_cast<int>(own.span.replayed);
    if (row >= 0) return own.rows[row * own.row_stride];
    if (step >= 0) return own.journal[step * size_t{own.width}];
    return own.span.fresh ? 0.0F : *window_place(args, own, own.span.state, own.earlier + step);
}

/* It may be the window that the span starts from: each place is read before it is written. */
DEVICE_INLINE void store_window(const convolve_args &args, const channel &own, uint32_t state, int steps)
{
    float inputs[MOST_EARLIER];
#pragma unroll
    for (int i = 0; i < MOST_EARLIER; i++)
        inputs[i] = i < own.earlier ? input_at(args, own, steps - own.earlier + i) : 0.0F;
#pragma unroll
    for (int i = 0; i < MOST_EARLIER; i++)
        if (i < own.earlier) *window_place(args, own, state, i) = inputs[i];
}

/* weights[i] is for the input MOST_EARLIER - i steps back. */
DEVICE_INLINE void convolve_tile(const convolve_args &args, const channel &own,
                                 const float (&weights)[MAX_CONVOLUTION_TAPS], int first, int end)
{
    float inputs[MOST_EARLIER + TILE_STEPS];
#pragma unroll
    for (int i = -MOST_EARLIER; i < TILE_STEPS; i++)
        inputs[MOST_EARLIER + i] =
            i >= -own.earlier && first + i < end ? input_at(args, own, first + i) : 0.0F;
    float *out = args.out + (size_t{own.span.first_step} + first) * own.width + own.index;
#pragma unroll
    for (int i = 0; i < TILE_STEPS; i++, out += own.width) {
        if (first + i >= end) return;
        float sum = 0.0F;
#pragma unroll
        for (int tap = 0; tap < MAX_CONVOLUTION_TAPS; tap++)
            if (tap >= MOST_EARLIER - own.earlier) sum = fmaf(weights[tap], inputs[i + tap], sum);
        *out = own.carried ? inputs[MOST_EARLIER + i] : math_silu(sum);
    }
}

DEVICE_INLINE void convolve_steps(const convolve_args &args, const channel &own, int first, int end)
{
    float weights[MAX_CONVOLUTION_TAPS];
#pragma unroll
    for (int i = 0; i < MAX_CONVOLUTION_TAPS; i++) {
        const int tap = i - (MOST_EARLIER - own.earlier);
        weights[i] = tap >= 0 && !own.carried ? args.weights[tap * size_t{args.channels} + own.index] : 0.0F;
    }
#pragma unroll 1
    for (int step = first; step < end; step += TILE_STEPS) convolve_tile(args, own, weights, step, end);
}

DEVICE_INLINE int step_of(const state_span &span, uint32_t row)
{
    return static_cast<int>(span.replayed + row - span.first_row);
}

DEVICE_INLINE void take_snapshots(const convolve_args &args, const channel &own, uint32_t row, uint32_t end)
{
#pragma unroll 1
    for (; row < end; row++) {
        const uint32_t state = args.batch.snapshots[row];
        if (state != STATE_NONE) store_window(args, own, state, step_of(own.span, row) + 1);
    }
}

/* The window goes first, as it may need steps that the journal loses. */
DEVICE_INLINE void settle(const convolve_args &args, const channel &own)
{
    const int settled = static_cast<int>(own.span.settled);
    if (settled > 0) store_window(args, own, own.span.state, settled);
    const int left = static_cast<int>(span_steps(&own.span)) - settled;
#pragma unroll 1
    for (int i = 0; i < left; i++) own.journal[i * size_t{own.width}] = input_at(args, own, settled + i);
}

/* The first row of the first chunk that looks back at the span's rows alone. */
DEVICE_INLINE uint32_t first_chunk_row(const convolve_args &args, const state_span &span)
{
    return DIVIDE_UP(span.first_row + args.taps - 1, CHUNK_ROWS) * CHUNK_ROWS;
}

/* The span that leaves the chunk at `row` to other blocks, or UINT32_MAX. The whole warp searches. */
DEVICE_INLINE uint32_t span_of_chunk(const convolve_args &args, uint32_t row)
{
    uint32_t found = 0;
    for (uint32_t i = this_lane(); i < args.batch.span_count; i += WARP_LANES) {
        const state_span &span = args.batch.spans[i];
        if (span.slot != SLOT_NONE && row >= first_chunk_row(args, span) &&
            row < span.first_row + span.row_count)
            found = i + 1;
    }
    return __reduce_add_sync(ALL_LANES, found) - 1;
}

/* blockIdx.x counts the spans, and then the chunks but the first, which no span leaves to others. */
__global__ void __launch_bounds__(THREADS, 8) convolve_kernel(convolve_args args)
{
    take_turn();
    const bool leads = blockIdx.x < args.batch.span_count;
    const uint32_t chunk_row = (blockIdx.x + 1 - args.batch.span_count) * CHUNK_ROWS;
    const uint32_t which = leads ? blockIdx.x : span_of_chunk(args, chunk_row);
    const uint32_t index = blockIdx.y * THREADS + threadIdx.x;
    if (which == UINT32_MAX || index >= args.channels + args.carried) return;
    const state_span span = args.batch.spans[which];
    if (span.slot == SLOT_NONE) return;

    const channel own = channel_of(args, span, index);
    const uint32_t row = leads ? span.first_row : chunk_row;
    const uint32_t end =
        min(leads ? first_chunk_row(args, span) : row + CHUNK_ROWS, span.first_row + span.row_count);
    convolve_steps(args, own, leads ? 0 : step_of(span, row), step_of(span, end));
    take_snapshots(args, own, row, end);
    if (leads) settle(args, own);
}

} // namespace

void cuda_convolve(backend *backend, const convolve_args *args)
{
    CHECK(args->taps >= 2 && args->taps <= MAX_CONVOLUTION_TAPS);
    if (args->batch.row_count == 0) return;
    const dim3 grid(args->batch.span_count + (args->batch.row_count - 1) / CHUNK_ROWS,
                    DIVIDE_UP(args->channels + args->carried, THREADS));
    device_launch(device_of(backend), "convolve", convolve_kernel, {grid, THREADS}, *args);
}
