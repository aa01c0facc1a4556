/* The gated delta rule. The columns of a head's matrix never meet, so a block takes a strip of them through
 * all the steps of one span, in registers.
 *
 * Eight lanes share a pair of columns. Each sums its 16 rows in ascending order. For k^T S the lanes are then
 * added in a tree. No later step waits for q^T S, so its parts go through shared memory, and are added in the
 * order of the lanes after a tile of steps. The next tile's inputs are on their way meanwhile.
 *
 * Smaller keys, and the end of a last strip, are filled up with zeros. */
#include "kernels/cuda/kernel.cuh"
#include "kernels/math/recurrence.h"

namespace
{

constexpr uint32_t MOST_KEY_SIZE = 128, STRIP_COLUMNS = 32;
/* Pair p is columns p and p + PAIRS. A band is the rows of which each of a pair's lanes has four. */
constexpr uint32_t PAIRS = STRIP_COLUMNS / 2, PAIR_LANES = 8, THREADS = PAIRS * PAIR_LANES;
constexpr uint32_t BAND_ROWS = 4 * PAIR_LANES, BANDS = MOST_KEY_SIZE / BAND_ROWS;
/* To load a tile and to store its results, the threads are dealt anew: one for each pair of each step. */
constexpr uint32_t TILE_STEPS = THREADS / PAIRS, LOADED_ROWS = MOST_KEY_SIZE / PAIRS;

/* A block's work. */
struct strip {
    state_span span;
    uint32_t steps, head, first_column, bands;
};

struct alignas(16) four_rows {
    float numbers[4];
};

/* A thread's part of the matrix. A state has it by strip, band, column and then thread. */
struct matrix_part {
    four_rows rows[BANDS][2];
};

/* What a thread loads of a step. */
struct step_part {
    float query[LOADED_ROWS], key[LOADED_ROWS];
    float2 values;
    float a, b;
    uint32_t snapshot;
};

struct ready_step {
    four_rows query[MOST_KEY_SIZE / 4], key[MOST_KEY_SIZE / 4];
    float2 values[PAIRS];
    float decay, strength;
    uint32_t snapshot;
};

struct tile {
    ready_step steps[TILE_STEPS];
    float2 out_parts[TILE_STEPS][PAIR_LANES][PAIRS + 2]; /* Two more avoid bank conflicts. */
};

/* ---- States */

DEVICE_INLINE four_rows *place_in_state(const delta_rule_args &args, const strip &own, uint32_t state)
{
    auto *matrices = reinterpret_cast<four_rows *>(state_at(args.matrices, state));
    return matrices + size_t{blockIdx.x} * own.bands * 2 * THREADS + threadIdx.x;
}

DEVICE_INLINE matrix_part load_matrix(const delta_rule_args &args, const strip &own)
{
    const four_rows *from = place_in_state(args, own, own.span.state);
    matrix_part part = {};
#pragma unroll
    for (uint32_t i = 0; i < 2 * BANDS; i++)
        if (i / 2 < own.bands && !own.span.fresh) part.rows[i / 2][i % 2] = from[size_t{i} * THREADS];
    return part;
}

DEVICE_INLINE void store_matrix(const delta_rule_args &args, const strip &own, uint32_t state,
                                const matrix_part &part)
{
    four_rows *to = place_in_state(args, own, state);
#pragma unroll
    for (uint32_t i = 0; i < 2 * BANDS; i++)
        if (i / 2 < own.bands) to[size_t{i} * THREADS] = part.rows[i / 2][i % 2];
}

/* ---- A tile's inputs and results */

DEVICE_INLINE float number_or_zero(const float *numbers, uint32_t index, uint32_t count)
{
    return index < count ? numbers[index] : 0.0F;
}

/* Past the span's end, its last step is loaded again. */
DEVICE_INLINE step_part load_step(const delta_rule_args &args, const strip &own, uint32_t first)
{
    const delta_shape shape = args.shape;
    const uint32_t step = min(first + threadIdx.x / PAIRS, own.steps - 1), pair = threadIdx.x % PAIRS;
    const size_t keys = size_t{shape.key_heads} * shape.key_size;
    const size_t channels = 2 * keys + size_t{shape.value_heads} * shape.value_size;
    const float *all = args.steps + (own.span.first_step + step) * (channels + size_t{2} * shape.value_heads);
    const float *query = all + own.head / (shape.value_heads / shape.key_heads) * size_t{shape.key_size};
    const float *values = all + 2 * keys + size_t{own.head} * shape.value_size;
    step_part part;
#pragma unroll
    for (uint32_t i = 0; i < LOADED_ROWS; i++) {
        part.query[i] = number_or_zero(query, i * PAIRS + pair, shape.key_size);
        part.key[i] = number_or_zero(query + keys, i * PAIRS + pair, shape.key_size);
    }
    part.values = {number_or_zero(values, own.first_column + pair, shape.value_size),
                   number_or_zero(values, own.first_column + pair + PAIRS, shape.value_size)};
    part.b = all[channels + own.head];
    part.a = all[channels + shape.value_heads + own.head];
    part.snapshot = span_snapshot(&own.span, args.batch.snapshots, step);
    return part;
}

DEVICE_INLINE float sum_of_squares(const float (&numbers)[LOADED_ROWS])
{
    float squares = 0.0F;
#pragma unroll
    for (const float number : numbers) squares = fmaf(number, number, squares);
    return lanes_sum<PAIRS>(squares);
}

DEVICE_INLINE void store_scaled(four_rows *to, const float (&numbers)[LOADED_ROWS], float scale)
{
#pragma unroll
    for (uint32_t i = 0, row = threadIdx.x % PAIRS; i < LOADED_ROWS; i++, row += PAIRS)
        to[row / 4].numbers[row % 4] = numbers[i] * scale;
}

/* What all steps of a head have in common. */
struct head_constants {
    float log_rate, rate_bias;
    uint32_t key_size;
};

DEVICE_INLINE void prepare_step(tile &shared, const step_part &part, const head_constants &head)
{
    ready_step &to = shared.steps[threadIdx.x / PAIRS];
    store_scaled(to.query, part.query, delta_query_scale(sum_of_squares(part.query), head.key_size));
    store_scaled(to.key, part.key, delta_key_scale(sum_of_squares(part.key)));
    to.values[threadIdx.x % PAIRS] = part.values;
    if (threadIdx.x % PAIRS != 0) return;
    to.decay = delta_decay(head.log_rate, head.rate_bias, part.a);
    to.strength = math_sigmoid(part.b);
    to.snapshot = part.snapshot;
}

DEVICE_INLINE void store_results(const delta_rule_args &args, const strip &own, const tile &shared,
                                 uint32_t first)
{
    const uint32_t step = first + threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
    if (step < own.span.replayed || step >= own.steps) return;
    float2 sums = {0.0F, 0.0F};
#pragma unroll
    for (const auto &of_lane : shared.out_parts[threadIdx.x / PAIRS])
        sums = {sums.x + of_lane[pair].x, sums.y + of_lane[pair].y};
    const size_t row = own.span.first_row + step - own.span.replayed;
    const uint32_t size = args.shape.value_size, column = own.first_column + pair;
    float *out = args.out + (row * args.shape.value_heads + own.head) * size;
    if (column < size) out[column] = sums.x;
    if (column + PAIRS < size) out[column + PAIRS] = sums.y;
}

/* ---- A step */

/* Calls visit(an element of `vector`, that row of the first column, that of the second). */
template <class Visit> DEVICE_INLINE void each_row(matrix_part &part, const four_rows *vector, Visit visit)
{
#pragma unroll
    for (uint32_t band = 0; band < BANDS; band++) {
        const four_rows elements = vector[band * PAIR_LANES + threadIdx.x % PAIR_LANES];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            visit(elements.numbers[i], part.rows[band][0].numbers[i], part.rows[band][1].numbers[i]);
    }
}

/* Returns this lane's part of q^T S. */
DEVICE_INLINE float2 advance(matrix_part &part, const ready_step &step)
{
    const float decay = step.decay;
    float2 recalled = {0.0F, 0.0F}, out = {0.0F, 0.0F};
    each_row(part, step.key, [&](float key, float &x, float &y) {
        x *= decay;
        y *= decay;
        recalled = {fmaf(key, x, recalled.x), fmaf(key, y, recalled.y)};
    });
    const float2 values = step.values[threadIdx.x / PAIR_LANES];
    const float2 change = {step.strength * (values.x - lanes_sum<PAIR_LANES>(recalled.x)),
                           step.strength * (values.y - lanes_sum<PAIR_LANES>(recalled.y))};
    each_row(part, step.key, [&](float key, float &x, float &y) {
        x = fmaf(key, change.x, x);
        y = fmaf(key, change.y, y);
    });
    each_row(part, step.query, [&](float query, float x, float y) {
        out = {fmaf(query, x, out.x), fmaf(query, y, out.y)};
    });
    return out;
}

DEVICE_INLINE void run_tile(const delta_rule_args &args, const strip &own, matrix_part &part, tile &shared,
                            uint32_t first)
{
    const uint32_t count = min(own.steps - first, TILE_STEPS);
#pragma unroll 1
    for (uint32_t i = 0; i < count; i++) {
        const ready_step &step = shared.steps[i];
        const uint32_t snapshot = step.snapshot;
        shared.out_parts[i][threadIdx.x % PAIR_LANES][threadIdx.x / PAIR_LANES] = advance(part, step);
        if (snapshot != STATE_NONE) store_matrix(args, own, snapshot, part);
        if (first + i + 1 == own.span.settled) store_matrix(args, own, own.span.state, part);
    }
}

/* blockIdx.x counts the strips of all heads. blockIdx.y counts the spans from the last: prompts come last in
 * a batch, and take longest. */
__global__ void __launch_bounds__(THREADS, 3) delta_rule_kernel(delta_rule_args args)
{
    take_turn();
    const state_span span = args.batch.spans[gridDim.y - 1 - blockIdx.y];
    if (span.slot == SLOT_NONE) return;
    const uint32_t strips = DIVIDE_UP(args.shape.value_size, STRIP_COLUMNS);
    const strip own = {span, span_steps(&span), blockIdx.x / strips, blockIdx.x % strips * STRIP_COLUMNS,
                       DIVIDE_UP(args.shape.key_size, BAND_ROWS)};
    matrix_part part = load_matrix(args, own);
    step_part next = load_step(args, own, 0);
    const head_constants head = {args.log_rates[own.head], args.rate_biases[own.head], args.shape.key_size};
    tile &shared = static_shared<tile>();
#pragma unroll 1
    for (uint32_t first = 0; first < own.steps; first += TILE_STEPS) {
        prepare_step(shared, next, head);
        __syncthreads();
        if (first + TILE_STEPS < own.steps) next = load_step(args, own, first + TILE_STEPS);
        run_tile(args, own, part, shared, first);
        __syncthreads();
        store_results(args, own, shared, first);
    }
}

uint32_t count_strips(delta_shape shape)
{
    return shape.value_heads * DIVIDE_UP(shape.value_size, STRIP_COLUMNS);
}

} // namespace

size_t cuda_delta_state_floats(backend *, delta_shape shape, error *err)
{
    if (shape.key_size <= MOST_KEY_SIZE)
        return size_t{count_strips(shape)} * STRIP_COLUMNS * DIVIDE_UP(shape.key_size, BAND_ROWS) * BAND_ROWS;
    error_set(err, ERROR_UNSUPPORTED,
              "key size %u of a recurrent layer: the CUDA kernels take at most %u; use --device cpu",
              shape.key_size, MOST_KEY_SIZE);
    return 0;
}

void cuda_delta_rule(backend *backend, const delta_rule_args *args)
{
    CHECK(args->shape.key_size <= MOST_KEY_SIZE);
    device_launch(device_of(backend), "delta_rule", delta_rule_kernel,
                  {dim3(count_strips(args->shape), args->batch.span_count), THREADS}, *args);
}
