/* A recurrent layer and the gates, on fixed numbers. The run of all rows leaves snapshots for the others. */
#include "common/check.h"
#include "kernels/cuda/probe.h"

enum { KEY_SIZE = 128, VALUE_HEADS = 2, VALUE_SIZE = 24, TAPS = 4, STATES = 3 };
enum { WIDTH = VALUE_HEADS * VALUE_SIZE, CHANNELS = 2 * KEY_SIZE + WIDTH, CARRIED = 2 * VALUE_HEADS };
enum { STEP_WIDTH = CHANNELS + CARRIED, MATRIX_ROOM = VALUE_HEADS * KEY_SIZE * 32 };
enum { WINDOW_ROOM = DIVIDE_UP((TAPS - 1) * CHANNELS, 64) * 64 };
enum { JOURNAL_ROOM = DIVIDE_UP(JOURNAL_STEPS * STEP_WIDTH, 64) * 64 };

enum stage_name { CONVOLVED, RECALLED, GATED, ROW_GATED };

/* All rows; a chunk that ends with a draft; a row after part of that; a plain row; a draft alone. */
static const struct {
    uint32_t first;
    struct state_span span;
} RUNS[] = {
    {0, {.state = 0, .fresh = 1, .row_count = PROBE_ROWS, .settled = PROBE_ROWS}},
    {30, {.state = 1, .row_count = 40, .settled = 34}},
    {68, {.state = 1, .row_count = 1, .replayed = 4, .settled = 5}},
    {69, {.state = 1, .row_count = 1, .settled = 1}},
    {100, {.state = 2, .row_count = 4}},
};

struct recurrent_tables {
    struct state_span spans[COUNT_OF(RUNS)];
    uint32_t snapshots[PROBE_ROWS];
    float log_rates[VALUE_HEADS];
};

struct recurrent_state {
    float matrices[STATES * MATRIX_ROOM], windows[STATES * WINDOW_ROOM], journal[JOURNAL_ROOM];
    float steps[PROBE_ROWS * STEP_WIDTH];
    struct recurrent_tables tables;
};

static bool set_up(const struct probe *probe, struct error *err)
{
    struct recurrent_state *state = probe->state;
    struct recurrent_tables tables = {.log_rates = {-4, -1}}; /* The first remembers a fault for long. */
    for (size_t i = 0; i < COUNT_OF(RUNS); i++) tables.spans[i] = RUNS[i].span;
    for (uint32_t row = 0; row < PROBE_ROWS; row++) tables.snapshots[row] = STATE_NONE;
    for (size_t i = 1; i < COUNT_OF(RUNS); i++)
        if (RUNS[i].span.state != RUNS[i - 1].span.state)
            tables.snapshots[RUNS[i].first - 1] = RUNS[i].span.state;
    probe->backend->ops->upload(probe->backend, &state->tables, &tables, sizeof tables);
    return probe->backend->ops->finish(probe->backend, err);
}

static size_t find_run(const struct probe *probe)
{
    for (size_t i = 0; i < COUNT_OF(RUNS); i++)
        if (RUNS[i].first == probe->first && RUNS[i].span.row_count == probe->count) return i;
    UNREACHABLE();
}

static void recur(const struct probe *probe)
{
    struct backend *backend = probe->backend;
    struct recurrent_state *state = probe->state;
    const size_t index = find_run(probe), step_bytes = STEP_WIDTH * sizeof(float);
    const float *in = probe_numbers(probe, STEP_WIDTH);
    const struct state_batch batch = {&state->tables.spans[index], state->tables.snapshots + probe->first, 1,
                                      probe->count};
    const struct convolve_args convolve = {.out = state->steps,
                                           .in = in,
                                           .passed = in + CHANNELS,
                                           .in_stride = STEP_WIDTH,
                                           .passed_stride = STEP_WIDTH,
                                           .weights = probe->inputs->numbers,
                                           .channels = CHANNELS,
                                           .carried = CARRIED,
                                           .taps = TAPS,
                                           .windows = {state->windows, WINDOW_ROOM},
                                           .journals = {state->journal, JOURNAL_ROOM},
                                           .batch = batch};
    backend->ops->convolve(backend, &convolve);
    const float *rows = state->steps + (size_t)RUNS[index].span.replayed * STEP_WIDTH;
    const struct copy_args copy = {
        probe_rows(probe, CONVOLVED), rows, step_bytes, step_bytes, step_bytes, probe->count};
    backend->ops->copy(backend, &copy, 1);
    const struct delta_rule_args delta = {.out = probe_rows(probe, RECALLED),
                                          .steps = state->steps,
                                          .log_rates = state->tables.log_rates,
                                          .rate_biases = probe->inputs->numbers,
                                          .shape = {1, VALUE_HEADS, KEY_SIZE, VALUE_SIZE},
                                          .matrices = {state->matrices, MATRIX_ROOM},
                                          .batch = batch};
    backend->ops->delta_rule(backend, &delta);
}

static void gate(const struct probe *probe, enum stage_name out, enum pointwise_kind kind)
{
    const struct pointwise_args args = {.out = probe_rows(probe, out),
                                        .a = probe_numbers(probe, WIDTH),
                                        .b = probe_numbers(probe, 1),
                                        .out_stride = WIDTH,
                                        .a_stride = WIDTH,
                                        .b_stride = 1,
                                        .rows = probe->count,
                                        .width = WIDTH,
                                        .kind = kind};
    probe->backend->ops->pointwise(probe->backend, &args);
}

static void run(const struct probe *probe)
{
    recur(probe);
    const struct norm_args norm = probe_norm(probe, GATED, probe_rows(probe, RECALLED), NORM_RMS);
    probe->backend->ops->norm(probe->backend, &norm);
    gate(probe, GATED, POINTWISE_GATE);
    gate(probe, ROW_GATED, POINTWISE_GATE_ROW);
}

struct probe_plan probe_recurrent_plan(void)
{
    return (struct probe_plan){
        .set_up = set_up,
        .run = run,
        .stages =
            {
                [CONVOLVED] = {"convolution", NUMBER_F32, STEP_WIDTH},
                [RECALLED] = {"delta rule", NUMBER_F32, WIDTH},
                [GATED] = {"gate", NUMBER_BF16, WIDTH},
                [ROW_GATED] = {"gate of a row", NUMBER_F32, WIDTH},
            },
        .demand = {.rows = PROBE_ROWS},
        .state_bytes = sizeof(struct recurrent_state),
    };
}
