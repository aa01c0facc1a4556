/* The convolutions and recurrences of a model of Qwen3.5-0.8B's shape, on made-up numbers. Runs take turns
 * among many states, so that those come from memory as a real model's do. */
#pragma once

#include "tests/bench/kernels/workload.h"

enum { RECURRENT_MAX_SEQUENCES = 16 };

struct recurrent_workload;

/* Each sequence replays `drafts` steps, and has as many drafts among its rows. */
struct recurrent_load {
    uint32_t sequences, rows, drafts;
};

struct recurrent_measurement {
    struct measurement all; /* Its bytes are those of the states, which are also written back. */
    double convolve_seconds;
};

struct recurrent_workload *recurrent_create(struct backend *backend);
void recurrent_destroy(struct recurrent_workload *workload);

struct recurrent_measurement recurrent_run(struct recurrent_workload *workload, struct recurrent_load load);
