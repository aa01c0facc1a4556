/* The yardstick: out[rows, outputs] = in[rows, inputs] * weights[outputs, inputs]^T, from bf16 to fp32,
 * with the algorithm that cuBLASLt itself ranks first. */
#pragma once

#include "tests/bench/gpu/bench.h"

struct yardstick;

/* Loads the library, which is too large to carry to a host. NULL names the one that matches the header.
 * Prints the cause of a failure. */
bool yardstick_load(const char *name);

struct yardstick *yardstick_create(const struct bench *bench, uint32_t rows, uint32_t outputs,
                                   uint32_t inputs);
/* On the back end's stream. */
void yardstick_multiply(struct yardstick *yardstick, float *out, const void *in, const void *weights);
void yardstick_destroy(struct yardstick *yardstick);
