/* Quantised weights, whichever scheme they came from:
 *
 *     weight = (the code's value - its group's zero) * its group's scale, rounded once to a float
 *
 * A group is a run of one output's inputs. kernels/math/codes.h reads and writes them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum code_type {
    CODE_INT8, /* 0 to 255. Unless the groups have zeros of their own, the zero is 128. */
    CODE_INT4, /* 0 to 15, and likewise 8. */
    CODE_FP8,  /* E4M3, without its two NaNs. The zero is 0. */
    CODE_FP4,  /* E2M1. The zero is 0. */
};

/* The narrowest type that holds every scale exactly, and so the one that a device keeps them in. */
enum scale_type {
    SCALE_F32,
    SCALE_BF16,
    SCALE_F16,
    SCALE_E8M0, /* A power of two, from 2^-127 to 2^127. */
};

enum { CODE_BLOCK_INPUTS = 32 };

struct coding {
    enum code_type code;
    enum scale_type scale;
    /* A multiple of CODE_BLOCK_INPUTS. The last group may be short, so one that is as long as the inputs, or
     * longer, gives each output a single scale. */
    uint32_t group_inputs;
    bool has_zeros; /* For integers only. A zero has the range of a code. */
    bool reordered; /* The codes follow an order of the inputs that backend_ops.matrix_reorder gives. */
};
