/* A recurrent layer on a device, with its pools. Every pass uses the same buffers, so it can be recorded. */
#pragma once

#include "tests/kernels/device.h"

/* On the host. */
struct recurrent_layer {
    struct delta_shape shape;
    uint32_t taps;
    float *weights, *log_rates, *rate_biases;
};

/* Its states decay so slowly that a wrong one shows to the end of a case. */
struct recurrent_layer recurrent_layer_random(struct trial *trial, struct delta_shape shape, uint32_t taps);

enum pool_kind { POOL_WINDOWS, POOL_MATRICES, POOL_JOURNALS, POOL_KINDS };

struct state_pool {
    struct state_memory memory; /* With a gap after each item. */
    size_t item_floats, floats;
};

struct rig_limits {
    uint32_t slots, states, rows; /* There is a span for each slot. */
    bool recorded;                /* Pads each pass to those limits, and replays a record of the first. */
};

struct rig {
    struct trial *trial;
    struct rig_limits limits;
    uint32_t width, out_width, most_steps;
    struct state_pool pools[POOL_KINDS];
    struct convolve_args convolve;
    struct delta_rule_args delta_rule;
    float *inputs; /* Where `in` and `passed` lie. */
};

/* All its memory holds poison. Skips the case if the shape is refused. */
struct rig *rig_create(struct trial *trial, const struct recurrent_layer *layer, struct rig_limits limits);

/* On the host, and as large as the rig's limits. */
struct pass {
    struct state_span *spans;
    uint32_t *snapshots;
    float *inputs; /* [rows, width] */
    uint32_t span_count, row_count, step_count;
    float *steps, *out; /* The results, with poison where nothing was written. */
};

struct pass rig_pass_begin(const struct rig *rig);
/* Gives the span its first row and step, and returns it. `inputs` is [row_count, width]. */
struct state_span rig_pass_add(const struct rig *rig, struct pass *pass, struct state_span span,
                               const float *inputs);
/* A span and a row. */
void rig_pass_pad(struct pass *pass);
void rig_pass_run(struct rig *rig, struct pass *pass);

float *poisoned_floats(struct trial *trial, size_t count);
