/* The CPU back end. Every instruction set and thread count gives the same bits. */
#pragma once

#include "kernels/backend.h"

/* What a matmul rounds its inputs to. Each is an arithmetic of its own. */
enum activations {
    ACTIVATIONS_F32,
    /* Inputs and weights go through bf16_operand, and are then multiplied as floats are. With a 16-bit KV
     * cache, so are the factors of attention's products. */
    ACTIVATIONS_BF16,
    /* The same, but for codes other than FP8. For those, each CODE_BLOCK_INPUTS of a row are rounded to bytes
     * with a scale of their own, and summed exactly in integers. */
    ACTIVATIONS_INT8,
};

struct cpu_options {
    const char *kernels; /* An instruction set, such as "avx2". NULL or "auto": the best here. */
    uint32_t threads;    /* 0: this rank's share of the cores that the process may use. */
    uint32_t ranks;      /* Workers that share those cores. 0 means 1. */
    bool kv_16_bit;      /* Rounds keys and values as they are stored: to f16, or with the inputs to bf16. */
    enum activations activations;
};

/* Release it with ops->destroy. */
struct backend *cpu_backend_create(const struct cpu_options *options, struct error *err);

/* Whether its kernels multiply bf16 faster than floats. */
bool cpu_has_bf16_dot(const struct backend *backend);
