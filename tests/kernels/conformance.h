/* One suite for every back end. It knows only `struct backend` and needs only the C library, so it also
 * runs on a bare GPU machine and on the CUDA emulator.
 *
 * Each case compares a subject with the reference back end, and with itself, bit for bit, under other
 * batches and shares. Subjects that name the same `arithmetic` must also equal one another. */
#pragma once

#include "kernels/backend.h"

struct subject {
    const char *name;
    /* Called afresh for each case. If it fails with ERROR_UNSUPPORTED or ERROR_UNAVAILABLE, the machine
     * lacks the subject. */
    struct backend *(*create)(const void *context, struct error *err);
    const void *context;
};

enum { CONFORMANCE_PASSED = 0, CONFORMANCE_FAILED = 1, CONFORMANCE_USAGE = 2, CONFORMANCE_SKIPPED = 77 };

/* A test program's whole `main`: [--size small|medium|large] [--list] [CASE-PREFIX...]. Prints a line for
 * each case. A shape that a subject refuses is reported as a skip; a subject that the machine lacks gives
 * CONFORMANCE_SKIPPED, and runs nothing. */
int conformance_main(int argc, char **argv, const struct subject *subjects, uint32_t subject_count);

struct kernel_case;

/* One pass over the cases, for a back end that has several arithmetics. */
struct round {
    const char *name;
    const struct subject *subjects;
    uint32_t subject_count;
    /* Whatever their operand type, they may round a matmul's weights to bf16, and its inputs to bf16 or
     * bytes. */
    bool rounds_factors;
    const char *const *prefixes;                /* Of the cases to run, up to a NULL. NULL for all. */
    const struct kernel_case *const *own_cases; /* Further lists, up to a NULL. May be NULL. */
    const void *context;                        /* For those. */
};

int conformance_main_in_rounds(int argc, char **argv, const struct round *rounds, uint32_t round_count);
