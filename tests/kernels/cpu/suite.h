/* The conformance suite for the CPU, in each of its arithmetics and with cases of its own. */
#pragma once

#include "kernels/cpu/kernels.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/trial.h"

struct cpu_subject {
    const char *name;
    const char *set; /* As cpu_options.kernels. */
    uint32_t threads;
    uint32_t activations;               /* A bit for each `enum activations` that it runs with. 0 for all. */
    const struct cpu_kernels *emulated; /* If not NULL, it runs in place of `set`, which it needs. */
    void (*adapt)(struct backend *);    /* If not NULL, it is given each new back end. */
};

/* As conformance_main. Each product and attention finds its scratch memory full of NaN. */
int cpu_conformance_main(int argc, char **argv, const struct cpu_subject *subjects, uint32_t subject_count);

/* Their trials' context is the subjects' `struct cpu_options`. */
extern const struct kernel_case cpu_arithmetic_cases[], cpu_attention_cases[];
