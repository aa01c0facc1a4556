/* A probe is a small part of a decoder with fixed inputs and weights, for the self-test. It runs on any back
 * end, and keeps each kernel's output. Its sizes are ragged, and its one sequence spans two of attention's
 * splits. */
#pragma once

#include "common/bounds.h"
#include "common/numbers.h"
#include "kernels/backend.h"

enum {
    PROBE_ROWS = 144,
    PROBE_BLOCKS = PROBE_ROWS / TOKENS_PER_BLOCK,
    PROBE_VOCABULARY = 50,
    PROBE_NORM_ROOM = 512,
    PROBE_ROW_ROOM = 2048,
    PROBE_MOST_STAGES = 11,
    PROBE_MOST_MATRICES = 8,
    /* A share of a matrix this wide has no split-K, and so reaches the tiles that cannot fold. */
    PROBE_UNSPLIT_OUTPUTS = MAX_VOCABULARY,
};

/* One kernel's output: [PROBE_ROWS, width], without gaps. */
struct probe_stage {
    const char *name;
    enum number_type type;
    uint32_t width;
    bool approximate; /* Made from weights that the back end rounded to codes. */
};

struct probe;

struct probe_plan {
    bool (*set_up)(const struct probe *probe, struct error *err); /* Fills the state. May be NULL. */
    void (*run)(const struct probe *probe);
    const void *details; /* For `run`. */
    struct probe_stage
        stages[PROBE_MOST_STAGES + 1]; /* In the order that they are made, up to one unnamed. */
    struct matrix_shape matrices[PROBE_MOST_MATRICES + 1]; /* Up to one without outputs. */
    struct backend_demand demand;
    size_t state_bytes;
};

/* ---- The plans */

/* What a probe of attention tries besides a window and norms of queries and keys. */
struct probe_heads {
    uint32_t size, rotary_size;
    bool has_sinks, norms_values;
};

/* Embedding, norms, every kind of matmul, and the pointwise operations. */
struct probe_plan probe_dense_plan(void);
struct probe_plan probe_coded_plan(void);
struct probe_plan probe_experts_plan(void);
struct probe_plan probe_lora_plan(void);
/* It takes only the batches that probe_recurrent.c lists, in that order. */
struct probe_plan probe_recurrent_plan(void);
/* `heads` must outlive the result. */
struct probe_plan probe_attention_plan(const struct probe_heads *heads);

/* ---- Running */

struct probe_inputs {
    uint32_t tokens[PROBE_ROWS], blocks[PROBE_BLOCKS];
    struct batch_row rows[PROBE_ROWS];
    struct batch_run runs[DIVIDE_UP(PROBE_ROWS, RUN_MAX_ROWS)];
    float norm_weight[PROBE_NORM_ROOM];
    float numbers[PROBE_ROWS * PROBE_ROW_ROOM]; /* Between -1 and 1, for whatever needs some. */
};

struct probe {
    struct backend *backend;
    const struct probe_plan *plan;
    struct matrix *matrices[PROBE_MOST_MATRICES];
    uint32_t first, count; /* The rows that are running. */
    /* In device memory: */
    struct probe_inputs *inputs;
    void *outputs;
    void *state; /* The plan's own, which lasts from one run to the next. */
};

/* `backend` and `plan` must outlive the result. */
struct probe *probe_create(struct backend *backend, const struct probe_plan *plan, struct error *err);
void probe_destroy(struct probe *probe);

/* Where a row of a stage lies among the outputs. Each stage begins on a multiple of 16 bytes. */
size_t probe_offset_bytes(const struct probe_plan *plan, uint32_t stage, uint32_t row);
size_t probe_output_bytes(const struct probe_plan *plan);

/* Runs `count` rows from `first` on, after those before them have run. The `outputs` of all other rows come
 * back as NaN. With `replayed`, the work goes through backend_ops.replay, under the same key for every probe.
 */
bool probe_run(struct probe *probe, uint32_t first, uint32_t count, bool replayed, void *outputs,
               struct error *err);

/* ---- For a plan's `run` */

struct batch probe_batch(const struct probe *probe);

/* The first running row of a stage. */
static inline void *probe_rows(const struct probe *probe, uint32_t stage)
{
    return (char *)probe->outputs + probe_offset_bytes(probe->plan, stage, probe->first);
}

/* The same of fixed numbers, in rows of `width`. */
static inline const float *probe_numbers(const struct probe *probe, uint32_t width)
{
    return probe->inputs->numbers + (size_t)probe->first * width;
}

static inline uint32_t probe_width(const struct probe *probe, uint32_t stage)
{
    return probe->plan->stages[stage].width;
}

/* A norm into a stage of operands, of rows as wide as that. */
struct norm_args probe_norm(const struct probe *probe, uint32_t stage, const float *in, enum norm_kind kind);
