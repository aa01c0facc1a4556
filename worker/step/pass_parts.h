/* What pass.c gathers and pass_run.c runs. */
#pragma once

#include "worker/step/pass.h"

enum { PASS_ARRAY_ALIGNMENT = 16 };

struct pass_sizes {
    uint32_t rows, runs, samples, spans, position_limit;
    uint32_t state_spans, steps;
};

/* The description of a pass, on the host or the device. */
struct pass_arrays {
    struct batch_row *rows;
    struct batch_run *runs;
    struct sample_row *samples;
    uint32_t *sampled_rows;
    struct draft_span *spans;
    uint32_t *own_places, *sampled_places, *previous_places; /* Only for a decoder with its own `forward`. */
    uint32_t *row_adapters, *sample_adapters;                /* Only if a row has one. */
    struct state_span *state_spans; /* This and the next only for recurrent layers. */
    uint32_t *snapshots;
};

struct pass {
    uint32_t id;
    const struct decoder *decoder;
    struct pass_output output;
    uint32_t slots, most_replayed_rows;
    struct pass_sizes sizes;
    bool has_long_run, has_adapters;
    struct share wanted; /* The fewest neighbouring rows that hold all that are wanted. */
    struct pass_arrays added, sent;
    char *packed, *device_packed; /* The arrays without gaps, so that one transfer sends them. */
    const struct sequences *sequences;
};
