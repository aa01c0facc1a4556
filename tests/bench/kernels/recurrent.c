#include "tests/bench/kernels/recurrent.h"

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "tests/bench/kernels/made_up.h"

enum {
    LAYERS = 18,
    HEADS = 16,
    HEAD_SIZE = 128,
    TAPS = 4,
    CHANNELS = 3 * HEADS * HEAD_SIZE,
    STEP_WIDTH = CHANNELS + 2 * HEADS,
    WINDOW_FLOATS = (TAPS - 1) * CHANNELS,
    JOURNAL_FLOATS = (JOURNAL_STEPS + 1) * STEP_WIDTH, /* A multiple of 64. */
    STATES = RECURRENT_MAX_SEQUENCES,
    FLOPS_PER_ELEMENT = 7, /* Of a matrix, in a step: the decay, the update and two products. */
};

static const struct delta_shape shape = {HEADS, HEADS, HEAD_SIZE, HEAD_SIZE};

struct recurrent_workload {
    struct backend *backend;
    float *in, *steps, *out; /* [WORKLOAD_MAX_ROWS, STEP_WIDTH] */
    float *weights;          /* [LAYERS, TAPS, CHANNELS], whose first numbers also serve as rates. */
    float *memory;           /* [STATES, LAYERS, layer_floats]: matrices, a window and a journal. */
    size_t matrix_floats, layer_floats;
    uint32_t next_state;
    struct state_span spans[RECURRENT_MAX_SEQUENCES];
    uint32_t snapshots[WORKLOAD_MAX_ROWS];
};

struct recurrent_workload *recurrent_create(struct backend *backend)
{
    struct error err;
    CHECK(backend->ops->reserve(backend, &(struct backend_demand){.rows = WORKLOAD_MAX_ROWS}, &err));
    struct recurrent_workload *workload = NEW(struct recurrent_workload);
    workload->backend = backend;
    workload->in = made_up_numbers(backend, NUMBER_F32, WORKLOAD_MAX_ROWS * STEP_WIDTH, 1);
    workload->steps = made_up_numbers(backend, NUMBER_F32, WORKLOAD_MAX_ROWS * STEP_WIDTH, 1);
    workload->out = made_up_numbers(backend, NUMBER_F32, WORKLOAD_MAX_ROWS * STEP_WIDTH, 1);
    workload->weights = made_up_numbers(backend, NUMBER_F32, LAYERS * TAPS * CHANNELS, 1);
    workload->matrix_floats = backend->ops->delta_state_floats(backend, shape, &err);
    workload->layer_floats = workload->matrix_floats + WINDOW_FLOATS + JOURNAL_FLOATS;
    workload->memory = made_up_numbers(backend, NUMBER_F32, STATES * LAYERS * workload->layer_floats, 1);
    for (size_t i = 0; i < WORKLOAD_MAX_ROWS; i++) workload->snapshots[i] = STATE_NONE;
    return workload;
}

void recurrent_destroy(struct recurrent_workload *workload)
{
    float *const buffers[] = {workload->in, workload->steps, workload->out, workload->weights,
                              workload->memory};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        workload->backend->ops->release(workload->backend, buffers[i]);
    free(workload);
}

static struct state_batch batch_for(struct recurrent_workload *workload, struct recurrent_load load)
{
    CHECK(load.sequences <= STATES && load.sequences * (load.rows + load.drafts) <= WORKLOAD_MAX_ROWS);
    for (uint32_t i = 0; i < load.sequences; i++) {
        const uint32_t state = workload->next_state++ % STATES;
        workload->spans[i] = (struct state_span){.slot = state,
                                                 .state = state,
                                                 .first_row = i * load.rows,
                                                 .row_count = load.rows,
                                                 .replayed = load.drafts,
                                                 .first_step = i * (load.drafts + load.rows),
                                                 .settled = load.rows};
    }
    return (struct state_batch){workload->spans, workload->snapshots, load.sequences,
                                load.sequences * load.rows};
}

static struct state_memory memory_at(const struct recurrent_workload *workload, size_t layer, size_t offset)
{
    return (struct state_memory){workload->memory + layer * workload->layer_floats + offset,
                                 LAYERS * workload->layer_floats};
}

static void convolve(const struct recurrent_workload *workload, size_t layer, struct state_batch batch)
{
    const struct convolve_args args = {
        .out = workload->steps,
        .in = workload->in,
        .passed = workload->in + CHANNELS,
        .in_stride = STEP_WIDTH,
        .passed_stride = STEP_WIDTH,
        .weights = workload->weights + layer * TAPS * CHANNELS,
        .channels = CHANNELS,
        .carried = STEP_WIDTH - CHANNELS,
        .taps = TAPS,
        .windows = memory_at(workload, layer, workload->matrix_floats),
        .journals = memory_at(workload, layer, workload->matrix_floats + WINDOW_FLOATS),
        .batch = batch};
    workload->backend->ops->convolve(workload->backend, &args);
}

static void recur(const struct recurrent_workload *workload, size_t layer, struct state_batch batch)
{
    const struct delta_rule_args args = {.out = workload->out,
                                         .steps = workload->steps,
                                         .log_rates = workload->weights,
                                         .rate_biases = workload->weights + HEADS,
                                         .shape = shape,
                                         .matrices = memory_at(workload, layer, 0),
                                         .batch = batch};
    workload->backend->ops->delta_rule(workload->backend, &args);
}

struct recurrent_measurement recurrent_run(struct recurrent_workload *workload, struct recurrent_load load)
{
    const struct state_batch batch = batch_for(workload, load);
    const double layers = (double)LAYERS * load.sequences, matrix_floats = (double)workload->matrix_floats;
    struct recurrent_measurement result = {
        .all = {.seconds = -clock_seconds(),
                .bytes = layers * (matrix_floats + WINDOW_FLOATS) * sizeof(float),
                .flops = layers * (load.drafts + load.rows) * matrix_floats * FLOPS_PER_ELEMENT}};
    for (size_t layer = 0; layer < LAYERS; layer++) {
        const double start = clock_seconds();
        convolve(workload, layer, batch);
        result.convolve_seconds += clock_seconds() - start;
        recur(workload, layer, batch);
    }
    result.all.seconds += clock_seconds();
    return result;
}
