#include "kernels/cuda/probe.h"

#include "common/memory.h"
#include "kernels/cuda/self_test.h"
#include "kernels/math/codes.h"

size_t probe_offset_bytes(const struct probe_plan *plan, uint32_t stage, uint32_t row)
{
    size_t offset = 0;
    for (uint32_t i = 0; i <= stage; i++)
        offset += (i < stage ? PROBE_ROWS : row) * number_bytes(plan->stages[i].type) * plan->stages[i].width;
    return offset;
}

size_t probe_output_bytes(const struct probe_plan *plan)
{
    return probe_offset_bytes(plan, PROBE_MOST_STAGES, 0);
}

/* ---- Setting up */

static void fill_inputs(struct probe_inputs *inputs)
{
    uint32_t state = 1;
    for (uint32_t row = 0; row < PROBE_ROWS; row++) {
        inputs->tokens[row] = row * 7 % PROBE_VOCABULARY;
        inputs->rows[row] = (struct batch_row){.slot = 0, .position = row};
    }
    for (uint32_t block = 0; block < PROBE_BLOCKS; block++) inputs->blocks[block] = PROBE_BLOCKS - 1 - block;
    for (uint32_t i = 0; i < PROBE_NORM_ROOM; i++)
        inputs->norm_weight[i] = 1.5F + 0.25F * self_test_number(&state);
    for (size_t i = 0; i < COUNT_OF(inputs->numbers); i++) inputs->numbers[i] = self_test_number(&state);
}

static bool upload_inputs(const struct probe *probe, struct error *err)
{
    struct backend *backend = probe->backend;
    struct probe_inputs *inputs = NEW(struct probe_inputs);
    fill_inputs(inputs);
    backend->ops->upload(backend, probe->inputs, inputs, sizeof *inputs);
    const bool uploaded = backend->ops->finish(backend, err);
    free(inputs);
    return uploaded;
}

/* Its weights are about as large as plain ones, whatever the codes. */
static void fill_record(uint8_t *record, const struct matrix_shape *shape, uint32_t *state)
{
    static const float LEAST_SCALES[] = {
        [CODE_INT8] = 0x1p-12F, [CODE_INT4] = 0x1p-8F, [CODE_FP8] = 0x1p-12F, [CODE_FP4] = 0x1p-7F};
    const struct coding coding = shape->coding;
    const struct record_layout layout = record_layout_for(&coding, shape->inputs);
    for (size_t i = layout.zeros_offset; i < layout.bytes; i++) {
        record[i] = (uint8_t)(128 * (self_test_number(state) + 1));
        if (i < layout.codes_offset) record[i] = (uint8_t)(record[i] >> (8 - code_bits(coding.code)));
        if (coding.code == CODE_FP8 && (record[i] & FP8_NAN_BITS) == FP8_NAN_BITS) record[i]--;
    }
    for (uint32_t group = 0; group < layout.groups; group++) {
        const float wanted = LEAST_SCALES[coding.code] * (3 + 2 * self_test_number(state));
        const float scale = scale_from_bits(coding.scale, scale_to_bits(coding.scale, wanted));
        memcpy(record + group * sizeof scale, &scale, sizeof scale);
    }
}

void *self_test_weights(const struct matrix_shape *shape, uint32_t *state)
{
    const size_t output_bytes = matrix_output_bytes(shape);
    void *weights = memory_allocate(shape->outputs, output_bytes);
    if (shape->format == MATRIX_CODED)
        for (size_t i = 0; i < shape->outputs; i++)
            fill_record((uint8_t *)weights + i * output_bytes, shape, state);
    else
        for (size_t i = 0; i < (size_t)shape->outputs * shape->inputs; i++)
            ((uint16_t *)weights)[i] = bf16_from_float(0.125F * self_test_number(state));
    return weights;
}

/* Backwards, from another place for each expert. */
static void reorder(struct backend *backend, struct matrix *matrix, uint32_t expert, uint32_t inputs)
{
    uint32_t *order = NEW_ARRAY(uint32_t, inputs);
    for (uint32_t i = 0; i < inputs; i++) order[i] = (inputs - i + 3 * expert) % inputs;
    backend->ops->matrix_reorder(backend, matrix, expert, order);
    free(order);
}

static struct matrix *create_matrix(struct backend *backend, const struct matrix_shape *shape,
                                    struct error *err)
{
    struct matrix *matrix = backend->ops->matrix_create(backend, shape, err);
    if (!matrix) return NULL;
    uint32_t state = shape->outputs;
    for (uint32_t expert = 0; expert < MAX(shape->experts, 1); expert++) {
        void *weights = self_test_weights(shape, &state);
        backend->ops->matrix_fill(backend, matrix, expert, 0, shape->outputs, weights);
        free(weights);
        if (shape->coding.reordered) reorder(backend, matrix, expert, shape->inputs);
    }
    return matrix;
}

static bool set_up(struct probe *probe, struct error *err)
{
    struct backend *backend = probe->backend;
    const struct probe_plan *plan = probe->plan;
    if (!backend->ops->reserve(backend, &plan->demand, err)) return false;
    for (size_t i = 0; plan->matrices[i].outputs; i++) {
        probe->matrices[i] = create_matrix(backend, &plan->matrices[i], err);
        if (!probe->matrices[i]) return false;
    }
    probe->inputs = backend->ops->allocate(backend, sizeof *probe->inputs, err);
    probe->outputs = backend->ops->allocate(backend, probe_output_bytes(plan), err);
    probe->state = backend->ops->allocate(backend, MAX(plan->state_bytes, 1), err);
    return probe->inputs && probe->outputs && probe->state && upload_inputs(probe, err) &&
           (!plan->set_up || plan->set_up(probe, err));
}

struct probe *probe_create(struct backend *backend, const struct probe_plan *plan, struct error *err)
{
    struct probe *probe = NEW(struct probe);
    probe->backend = backend;
    probe->plan = plan;
    if (set_up(probe, err)) return probe;
    probe_destroy(probe);
    return NULL;
}

void probe_destroy(struct probe *probe)
{
    struct backend *backend = probe->backend;
    for (size_t i = 0; i < PROBE_MOST_MATRICES; i++)
        if (probe->matrices[i]) backend->ops->matrix_destroy(backend, probe->matrices[i]);
    void *const memory[] = {probe->inputs, probe->outputs, probe->state};
    for (size_t i = 0; i < COUNT_OF(memory); i++)
        if (memory[i]) backend->ops->release(backend, memory[i]);
    free(probe);
}

/* ---- Running */

struct batch probe_batch(const struct probe *probe)
{
    struct probe_inputs *inputs = probe->inputs;
    return (struct batch){.rows = inputs->rows + probe->first,
                          .runs = inputs->runs,
                          .row_count = probe->count,
                          .run_count = DIVIDE_UP(probe->count, RUN_MAX_ROWS),
                          .position_limit = PROBE_ROWS,
                          .tables = {inputs->tokens, inputs->blocks, PROBE_ROWS, PROBE_BLOCKS}};
}

struct norm_args probe_norm(const struct probe *probe, uint32_t stage, const float *in, enum norm_kind kind)
{
    const uint32_t width = probe_width(probe, stage);
    return (struct norm_args){.out = probe_rows(probe, stage),
                              .out_stride = width,
                              .in = in,
                              .in_stride = width,
                              .weight = probe->inputs->norm_weight,
                              .bias = kind == NORM_LAYER ? probe->inputs->numbers : NULL,
                              .rows = probe->count,
                              .width = width,
                              .kind = kind,
                              .epsilon = 1e-5F};
}

static void run_kernels(void *context)
{
    const struct probe *probe = context;
    probe->plan->run(probe);
}

bool probe_run(struct probe *probe, uint32_t first, uint32_t count, bool replayed, void *outputs,
               struct error *err)
{
    struct backend *backend = probe->backend;
    const size_t bytes = probe_output_bytes(probe->plan);
    probe->first = first;
    probe->count = count;
    struct batch_run runs[COUNT_OF(probe->inputs->runs)] = {0};
    for (uint32_t row = 0; row < count; row += RUN_MAX_ROWS)
        runs[row / RUN_MAX_ROWS] = (struct batch_run){row, MIN(count - row, RUN_MAX_ROWS)};
    memset(outputs, 0xff, bytes);
    backend->ops->upload(backend, probe->inputs->runs, runs, sizeof runs);
    backend->ops->upload(backend, probe->outputs, outputs, bytes);
    if (replayed)
        backend->ops->replay(backend, 0, run_kernels, probe);
    else
        run_kernels(probe);
    backend->ops->download(backend, outputs, probe->outputs, bytes);
    return backend->ops->finish(backend, err);
}
