/* Recurrent layers. A step works in doubles and leaves floats, so that storing a state changes no bit. */
#include "common/check.h"
#include "common/memory.h"
#include "kernels/math/recurrence.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/sums.h"

/* One operation's view of a span. */
struct walk {
    struct state_memory states;
    size_t floats; /* Of a state. */
    void (*step)(const void *args, const struct state_span *span, uint32_t step, float *state);
    const void *args;
};

static void walk_span(const struct walk *walk, const struct state_span *span, const uint32_t *snapshots)
{
    CHECK(span->row_count > 0 && (span->settled == 0 || span->settled >= span->replayed));
    CHECK(span->settled <= span_steps(span) && span_steps(span) - span->settled <= JOURNAL_STEPS);
    const size_t bytes = walk->floats * sizeof(float);
    float *state = NEW_ARRAY(float, walk->floats);
    if (!span->fresh) memcpy(state, state_at(walk->states, span->state), bytes);
    for (uint32_t step = 0; step < span_steps(span); step++) {
        walk->step(walk->args, span, step, state);
        const uint32_t snapshot = span_snapshot(span, snapshots, step);
        if (snapshot != STATE_NONE) memcpy(state_at(walk->states, snapshot), state, bytes);
        if (step + 1 == span->settled) memcpy(state_at(walk->states, span->state), state, bytes);
    }
    free(state);
}

static void walk_batch(const struct walk *walk, const struct state_batch *batch)
{
    for (uint32_t i = 0; i < batch->span_count; i++)
        if (batch->spans[i].slot != SLOT_NONE) walk_span(walk, &batch->spans[i], batch->snapshots);
}

/* ---- The convolution */

static float step_input(const struct convolve_args *args, const struct state_span *span, size_t step,
                        uint32_t column)
{
    if (step < span->replayed)
        return state_at(args->journals, span->slot)[step * (args->channels + args->carried) + column];
    const size_t row = span->first_row + step - span->replayed;
    return column < args->channels ? args->in[row * args->in_stride + column]
                                   : args->passed[row * args->passed_stride + column - args->channels];
}

static float convolve_channel(const struct convolve_args *args, float *window, uint32_t channel, float input)
{
    double sum = 0;
    for (size_t tap = 0; tap < args->taps; tap++) {
        const size_t at = tap * args->channels + channel;
        const float x = tap + 1 < args->taps ? window[at] : input;
        sum += (double)args->weights[at] * x;
        if (tap > 0) window[at - args->channels] = x;
    }
    return (float)(sum * sigmoid(sum));
}

static void convolve_step(const void *job, const struct state_span *span, uint32_t step, float *window)
{
    const struct convolve_args *args = job;
    const size_t width = args->channels + args->carried;
    for (uint32_t i = 0; i < width; i++) {
        const float input = step_input(args, span, step, i);
        args->out[(span->first_step + step) * width + i] =
            i < args->channels ? convolve_channel(args, window, i, input) : input;
        if (step >= span->settled)
            state_at(args->journals, span->slot)[(step - span->settled) * width + i] = input;
    }
}

void reference_convolve(struct backend *backend, const struct convolve_args *args)
{
    (void)backend;
    CHECK(args->taps >= 2 && args->taps <= MAX_CONVOLUTION_TAPS);
    const struct walk walk = {args->windows, (size_t)(args->taps - 1) * args->channels, convolve_step, args};
    walk_batch(&walk, &args->batch);
}

/* ---- The delta rule */

size_t reference_delta_state_floats(struct backend *backend, struct delta_shape shape, struct error *err)
{
    (void)backend, (void)err;
    return (size_t)shape.value_heads * shape.key_size * shape.value_size;
}

static double softplus(double x)
{
    return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

static double length(const float *in, uint32_t size)
{
    return sqrt(dot(in, in, NUMBER_F32, size) + DELTA_NORM_EPSILON);
}

/* `out` is NULL for a replayed step. */
static void move_head(const struct delta_rule_args *args, const float *step, size_t head, float *matrix,
                      float *out)
{
    const struct delta_shape shape = args->shape;
    const size_t keys = (size_t)shape.key_heads * shape.key_size, size = shape.value_size;
    const float *query = step + head / (shape.value_heads / shape.key_heads) * shape.key_size;
    const float *key = query + keys, *value = step + 2 * keys + head * size;
    const double b = step[delta_channels(shape) + head],
                 a = step[delta_channels(shape) + shape.value_heads + head];
    const double decay = exp(-exp((double)args->log_rates[head]) * softplus(a + args->rate_biases[head]));
    const double key_length = length(key, shape.key_size), query_length = length(query, shape.key_size);
    for (size_t j = 0; j < size; j++) {
        float *column = matrix + j * shape.key_size;
        const double recalled = decay * dot(key, column, NUMBER_F32, shape.key_size) / key_length;
        const double change = sigmoid(b) * (value[j] - recalled) / key_length;
        for (size_t i = 0; i < shape.key_size; i++) column[i] = (float)(column[i] * decay + key[i] * change);
        if (out)
            out[head * size + j] =
                (float)(dot(query, column, NUMBER_F32, shape.key_size) / query_length / sqrt(shape.key_size));
    }
}

static void delta_step(const void *job, const struct state_span *span, uint32_t step, float *matrices)
{
    const struct delta_rule_args *args = job;
    const struct delta_shape shape = args->shape;
    const float *inputs = args->steps + (size_t)(span->first_step + step) * delta_step_width(shape);
    const size_t row = span->first_row + step - span->replayed;
    float *out = step < span->replayed ? NULL : args->out + row * shape.value_heads * shape.value_size;
    for (size_t head = 0; head < shape.value_heads; head++)
        move_head(args, inputs, head, matrices + head * shape.key_size * shape.value_size, out);
}

void reference_delta_rule(struct backend *backend, const struct delta_rule_args *args)
{
    const struct walk walk = {args->matrices, reference_delta_state_floats(backend, args->shape, NULL),
                              delta_step, args};
    walk_batch(&walk, &args->batch);
}
