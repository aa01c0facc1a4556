/* The matmuls and the attention of a model of SmolLM2-360M's shape, on made-up numbers. Every layer has
 * its own weights and cache, so that they come from memory as a real model's do. */
#pragma once

#include "kernels/backend.h"

enum { WORKLOAD_MAX_ROWS = 512, WORKLOAD_CACHE_TOKENS = 4096 };

struct workload;

struct measurement {
    double seconds;
    double bytes, flops; /* The least that the work could read, and compute. */
};

/* Sequences whose last `rows` positions, of `context`, are in the batch. */
struct attention_load {
    uint32_t sequences, rows, context;
};

/* Stops the process if memory runs out. `filling` tells how long the weights took. */
struct workload *workload_create(struct backend *backend, enum number_type type, enum matrix_format format,
                                 struct measurement *filling);
void workload_destroy(struct workload *workload);

struct measurement workload_multiply(struct workload *workload, uint32_t rows);
struct measurement workload_attend(struct workload *workload, struct attention_load load);
