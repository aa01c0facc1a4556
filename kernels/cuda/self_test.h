/* The check that a card passes before it serves. Bits are promised for hardware, drivers and compilers
 * that the kernels may never have met, so each start runs every kernel on a small case. */
#pragma once

#include "kernels/cuda/device.h"

/* `backend` is a CUDA back end, whose recorded graphs are dropped. A failure says what differed. */
bool cuda_self_test(struct backend *backend, struct error *err);

/* ---- Its parts */

struct probe_plan;

/* A batch of a probe's rows. Tiles are chosen by the count of multiprocessors, so pretending to have one, or
 * a great many, reaches every kernel with a small case on any card. */
struct probe_trial {
    uint32_t first, count, multiprocessors;
    bool replayed;
};

/* All rows against the reference, and then `trials`, up to one without rows, against those, bit for bit. */
bool self_test_probe(struct backend *backend, struct backend *reference, const struct probe_plan *plan,
                     const struct probe_trial *trials, struct error *err);
/* Sampling, acceptance and the kernels around them, against the reference. */
bool self_test_tokens(struct backend *backend, struct backend *reference, struct error *err);

/* Fixed weights for all outputs of one expert, as backend_ops.matrix_fill takes them: codes, or else bf16.
 * The caller frees them. */
void *self_test_weights(const struct matrix_shape *shape, uint32_t *state);

/* The next of a fixed series of numbers between -1 and 1. */
static inline float self_test_number(uint32_t *state)
{
    *state = *state * 1664525 + 1013904223;
    return (float)(*state >> 8) * 0x1p-23F - 1.0F;
}
