#include "tests/kernels/recurrence.h"

#include <string.h>

#include "common/check.h"
#include "common/numbers.h"

/* A row of inputs on the device is a gap, `passed`, a gap and `in`, so that neither is aligned. */
enum { GAP_FLOATS = 1, STRIDE_UNIT = 64 };

struct recurrent_layer recurrent_layer_random(struct trial *trial, struct delta_shape shape, uint32_t taps)
{
    struct recurrent_layer layer = {.shape = shape, .taps = taps};
    layer.weights = random_floats(trial, (size_t)taps * delta_channels(shape), 0.7F);
    layer.log_rates = random_floats(trial, shape.value_heads, 1);
    layer.rate_biases = random_floats(trial, shape.value_heads, 1);
    for (uint32_t i = 0; i < shape.value_heads; i++) layer.log_rates[i] -= 4;
    return layer;
}

float *poisoned_floats(struct trial *trial, size_t count)
{
    float *floats = TRIAL_ARRAY(trial, float, count);
    for (size_t i = 0; i < count; i++) memcpy(floats + i, &(uint32_t){POISON_WORD}, sizeof(float));
    return floats;
}

static float *output_floats(struct trial *trial, size_t count)
{
    return device_output(trial, NULL, count * sizeof(float));
}

static struct state_pool pool_create(struct trial *trial, size_t item_floats, uint32_t items)
{
    const size_t stride = (item_floats / STRIDE_UNIT + 1) * STRIDE_UNIT;
    return (struct state_pool){{output_floats(trial, stride * items), stride}, item_floats, stride * items};
}

static void create_pools(struct rig *rig, const struct recurrent_layer *layer)
{
    struct trial *trial = rig->trial;
    const size_t matrices =
        trial->backend->ops->delta_state_floats(trial->backend, layer->shape, &trial->reason);
    if (matrices == 0) trial_skip(trial);
    const size_t window = (size_t)(layer->taps - 1) * delta_channels(layer->shape);
    rig->pools[POOL_WINDOWS] = pool_create(trial, window, rig->limits.states);
    rig->pools[POOL_MATRICES] = pool_create(trial, matrices, rig->limits.states);
    rig->pools[POOL_JOURNALS] = pool_create(trial, (size_t)JOURNAL_STEPS * rig->width, rig->limits.slots);
}

static void create_arguments(struct rig *rig, const struct recurrent_layer *layer)
{
    struct trial *trial = rig->trial;
    const uint32_t channels = delta_channels(layer->shape), carried = rig->width - channels;
    const uint32_t stride = rig->width + 2 * GAP_FLOATS, rows = rig->limits.rows;
    const struct state_batch batch = {
        .spans = device_output(trial, NULL, rig->limits.slots * sizeof(struct state_span)),
        .snapshots = device_output(trial, NULL, rows * sizeof(uint32_t))};
    rig->inputs = output_floats(trial, (size_t)rows * stride);
    rig->convolve = (struct convolve_args){
        .out = output_floats(trial, (size_t)rig->most_steps * rig->width),
        .in = rig->inputs + stride - channels,
        .passed = rig->inputs + GAP_FLOATS,
        .in_stride = stride,
        .passed_stride = stride,
        .weights = device_floats(trial, layer->weights, (size_t)layer->taps * channels),
        .channels = channels,
        .carried = carried,
        .taps = layer->taps,
        .windows = rig->pools[POOL_WINDOWS].memory,
        .journals = rig->pools[POOL_JOURNALS].memory,
        .batch = batch,
    };
    rig->delta_rule = (struct delta_rule_args){
        .out = output_floats(trial, (size_t)rows * rig->out_width),
        .steps = rig->convolve.out,
        .log_rates = device_floats(trial, layer->log_rates, layer->shape.value_heads),
        .rate_biases = device_floats(trial, layer->rate_biases, layer->shape.value_heads),
        .shape = layer->shape,
        .matrices = rig->pools[POOL_MATRICES].memory,
        .batch = batch,
    };
}

struct rig *rig_create(struct trial *trial, const struct recurrent_layer *layer, struct rig_limits limits)
{
    struct rig *rig = ARENA_NEW(&trial->arena, struct rig);
    *rig = (struct rig){.trial = trial,
                        .limits = limits,
                        .width = delta_step_width(layer->shape),
                        .out_width = layer->shape.value_heads * layer->shape.value_size,
                        .most_steps = limits.rows + limits.slots * JOURNAL_STEPS};
    device_demand(trial, (struct backend_demand){.rows = limits.rows});
    create_pools(rig, layer);
    create_arguments(rig, layer);
    return rig;
}

/* ---- Passes */

struct pass rig_pass_begin(const struct rig *rig)
{
    struct pass pass = {.spans = TRIAL_ARRAY(rig->trial, struct state_span, rig->limits.slots),
                        .snapshots = TRIAL_ARRAY(rig->trial, uint32_t, rig->limits.rows),
                        .inputs = poisoned_floats(rig->trial, (size_t)rig->limits.rows * rig->width)};
    for (uint32_t i = 0; i < rig->limits.rows; i++) pass.snapshots[i] = STATE_NONE;
    for (uint32_t i = 0; i < rig->limits.slots; i++) {
        memset(&pass.spans[i], 0x7f, sizeof pass.spans[i]);
        pass.spans[i].slot = SLOT_NONE;
    }
    return pass;
}

struct state_span rig_pass_add(const struct rig *rig, struct pass *pass, struct state_span span,
                               const float *inputs)
{
    CHECK(pass->span_count < rig->limits.slots && pass->row_count + span.row_count <= rig->limits.rows);
    span.first_row = pass->row_count;
    span.first_step = pass->step_count;
    memcpy(pass->inputs + (size_t)span.first_row * rig->width, inputs,
           (size_t)span.row_count * rig->width * sizeof(float));
    pass->row_count += span.row_count;
    pass->step_count += span.replayed + span.row_count;
    return pass->spans[pass->span_count++] = span;
}

void rig_pass_pad(struct pass *pass)
{
    pass->span_count++;
    pass->row_count++;
    pass->step_count++;
}

static const float *inputs_with_gaps(const struct rig *rig, const struct pass *pass)
{
    const size_t stride = rig->convolve.in_stride, channels = rig->convolve.channels;
    float *rows = poisoned_floats(rig->trial, rig->limits.rows * stride);
    for (size_t i = 0; i < pass->row_count; i++) {
        const float *row = pass->inputs + i * rig->width;
        memcpy(rows + (i + 1) * stride - channels, row, channels * sizeof(float));
        memcpy(rows + i * stride + GAP_FLOATS, row + channels, rig->convolve.carried * sizeof(float));
    }
    return rows;
}

static void run_convolve(void *context)
{
    struct rig *rig = context;
    rig->trial->backend->ops->convolve(rig->trial->backend, &rig->convolve);
}

static void run_delta_rule(void *context)
{
    struct rig *rig = context;
    rig->trial->backend->ops->delta_rule(rig->trial->backend, &rig->delta_rule);
}

static float *result_of(struct rig *rig, uint64_t key, void (*work)(void *), float *out, size_t count)
{
    struct backend *backend = rig->trial->backend;
    device_write(rig->trial, out, poisoned_floats(rig->trial, count), count * sizeof(float));
    if (rig->limits.recorded && backend->ops->replay)
        backend->ops->replay(backend, key, work, rig);
    else
        work(rig);
    return device_read(rig->trial, out, count * sizeof(float));
}

void rig_pass_run(struct rig *rig, struct pass *pass)
{
    struct trial *trial = rig->trial;
    const struct rig_limits limits = rig->limits;
    CHECK(pass->span_count <= limits.slots && pass->row_count <= limits.rows);
    struct state_batch *batch = &rig->convolve.batch;
    batch->span_count = limits.recorded ? limits.slots : pass->span_count;
    batch->row_count = limits.recorded ? limits.rows : pass->row_count;
    rig->delta_rule.batch = *batch;
    const float *inputs = inputs_with_gaps(rig, pass);
    const size_t count = (size_t)limits.rows * rig->convolve.in_stride;
    device_write(trial, rig->inputs, inputs, count * sizeof(float));
    device_write(trial, (void *)batch->spans, pass->spans, limits.slots * sizeof *pass->spans);
    device_write(trial, (void *)batch->snapshots, pass->snapshots, limits.rows * sizeof *pass->snapshots);

    pass->steps = result_of(rig, 0, run_convolve, rig->convolve.out, (size_t)rig->most_steps * rig->width);
    pass->out = result_of(rig, 1, run_delta_rule, rig->delta_rule.out, (size_t)limits.rows * rig->out_width);
    expect_same(trial, "the inputs", device_read(trial, rig->inputs, count * sizeof(float)), inputs, count);
}
