/* The two operations of a recurrent layer. They go round several layers' states, so that those come from
 * memory. */
#include <stdio.h>

#include "common/memory.h"
#include "tests/bench/gpu/bench.h"

enum { TAPS = 4, MOST_LAYERS = 256, STRIDE_UNIT = 64 };
/* A product for the decay, and a fused multiply-add each to recall, to update and to answer. */
enum { ELEMENT_INSTRUCTIONS = 4 };

/* Sequences that are all alike. */
struct load {
    uint32_t sequences, replayed, rows, drafts;
};

struct recurrent_layers {
    const struct bench *bench;
    struct convolve_args convolve;
    struct delta_rule_args delta;
    uint32_t count;
};

static float *allocate_floats(const struct bench *bench, size_t count)
{
    return bench_allocate(bench, count * sizeof(float));
}

static const float *upload_floats(const struct bench *bench, size_t count)
{
    float *staged = NEW_ARRAY(float, count), *memory = allocate_floats(bench, count);
    for (size_t i = 0; i < count; i++) staged[i] = random_normal(i);
    bench_upload(bench, memory, staged, count * sizeof *staged);
    free(staged);
    return memory;
}

static struct state_memory allocate_states(const struct bench *bench, size_t count, size_t floats)
{
    const size_t stride = DIVIDE_UP(floats, STRIDE_UNIT) * STRIDE_UNIT;
    return (struct state_memory){allocate_floats(bench, count * stride), stride};
}

static struct state_batch upload_batch(const struct bench *bench, struct load load)
{
    const uint32_t rows = load.sequences * load.rows, steps = load.replayed + load.rows;
    struct state_span *spans = bench_allocate(bench, load.sequences * sizeof *spans);
    for (uint32_t i = 0; i < load.sequences; i++) {
        const struct state_span span = {.slot = i,
                                        .state = i,
                                        .first_row = i * load.rows,
                                        .row_count = load.rows,
                                        .replayed = load.replayed,
                                        .first_step = i * steps,
                                        .settled = steps - load.drafts};
        bench_upload(bench, spans + i, &span, sizeof span);
    }
    uint32_t *none = NEW_ARRAY(uint32_t, rows), *snapshots = bench_allocate(bench, rows * sizeof *none);
    for (uint32_t row = 0; row < rows; row++) none[row] = STATE_NONE;
    bench_upload(bench, snapshots, none, rows * sizeof *none);
    free(none);
    return (struct state_batch){spans, snapshots, load.sequences, rows};
}

static struct recurrent_layers prepare(const struct bench *bench, struct delta_shape shape, struct load load)
{
    struct error err;
    const size_t floats = cuda_delta_state_floats(bench->backend, shape, &err);
    CHECK(floats > 0);
    const size_t layer_bytes = load.sequences * floats * sizeof(float);
    const size_t count = MIN(DIVIDE_UP(bench->size->uncached_bytes, layer_bytes), MOST_LAYERS);
    const size_t states = count * load.sequences, rows = (size_t)load.sequences * load.rows;
    const uint32_t channels = delta_channels(shape), width = delta_step_width(shape);
    const float *in = upload_floats(bench, rows * width);
    const struct convolve_args convolve = {
        .out = allocate_floats(bench, (rows + (size_t)load.sequences * load.replayed) * width),
        .in = in,
        .passed = in + channels,
        .in_stride = width,
        .passed_stride = width,
        .weights = upload_floats(bench, (size_t)TAPS * channels),
        .channels = channels,
        .carried = width - channels,
        .taps = TAPS,
        .windows = allocate_states(bench, states, (size_t)(TAPS - 1) * channels),
        .journals = allocate_states(bench, states, (size_t)JOURNAL_STEPS * width),
        .batch = upload_batch(bench, load)};
    const struct delta_rule_args delta = {
        .out = allocate_floats(bench, rows * shape.value_heads * shape.value_size),
        .steps = convolve.out,
        .log_rates = convolve.weights,
        .rate_biases = convolve.weights + shape.value_heads,
        .shape = shape,
        .matrices = allocate_states(bench, states, floats),
        .batch = convolve.batch};
    return (struct recurrent_layers){bench, convolve, delta, (uint32_t)count};
}

static void release(const struct recurrent_layers *all)
{
    const struct convolve_args *args = &all->convolve;
    const void *const held[] = {args->out,
                                args->in,
                                args->weights,
                                args->windows.first,
                                args->journals.first,
                                args->batch.spans,
                                args->batch.snapshots,
                                all->delta.out,
                                all->delta.matrices.first};
    struct backend *backend = all->bench->backend;
    for (size_t i = 0; i < COUNT_OF(held); i++) backend->ops->release(backend, (void *)held[i]);
}

static void run_convolutions(void *context)
{
    const struct recurrent_layers *all = context;
    struct convolve_args args = all->convolve;
    for (uint32_t i = 0; i < all->count; i++) {
        cuda_convolve(all->bench->backend, &args);
        args.windows.first += args.batch.span_count * args.windows.stride;
        args.journals.first += args.batch.span_count * args.journals.stride;
    }
}

static void run_delta_rules(void *context)
{
    const struct recurrent_layers *all = context;
    struct delta_rule_args args = all->delta;
    for (uint32_t i = 0; i < all->count; i++) {
        cuda_delta_rule(all->bench->backend, &args);
        args.matrices.first += args.batch.span_count * args.matrices.stride;
    }
}

/* Leaves the record open. `floats` are the fewest that one sequence must read and write. */
static void print_timing(const struct recurrent_layers *all, const char *name, struct load load,
                         double seconds, double floats)
{
    printf("{\"check\": \"%s of %u heads, %ux%u rows\", \"us\": %.1f, \"memory_share\": %.3g", name,
           all->delta.shape.value_heads, load.sequences, load.rows, seconds * 1e6,
           floats * sizeof(float) * load.sequences / seconds / all->bench->limits.bytes_per_second);
}

static void time_load(const struct bench *bench, struct delta_shape shape, struct load load)
{
    struct recurrent_layers all = prepare(bench, shape, load);
    const double steps = load.replayed + load.rows, width = delta_step_width(shape);
    const double columns = shape.value_heads * shape.value_size, elements = columns * shape.key_size;

    double seconds = best_seconds(bench, run_convolutions, &all) / all.count;
    print_timing(&all, "convolution", load, seconds,
                 (2 * steps + load.drafts) * width + 2.0 * (TAPS - 1) * delta_channels(shape));
    puts("}");

    seconds = best_seconds(bench, run_delta_rules, &all) / all.count;
    print_timing(&all, "delta rule", load, seconds, 2 * elements + steps * width + load.rows * columns);
    printf(", \"fma_share\": %.3g}\n", ELEMENT_INSTRUCTIONS * elements * steps * load.sequences / seconds /
                                           bench->limits.fmas_per_second);
    release(&all);
}

void bench_recurrent(const struct bench *bench)
{
    const struct bench_size *size = bench->size;
    const struct load loads[] = {
        {1, .rows = 1},
        {size->streams, .rows = 1},
        {4 * size->streams, .rows = 1},
        {size->streams, .replayed = 2, .rows = 4, .drafts = 3},
        {1, .rows = size->prompt_tokens},
    };
    for (const struct delta_shape *shape = size->recurrent_shapes; shape->value_heads; shape++)
        for (size_t i = 0; i < COUNT_OF(loads); i++) time_load(bench, *shape, loads[i]);
}
