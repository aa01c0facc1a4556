/* Runs the conformance suite on one instruction set, and compares its bits, at two thread counts, with
 * those of the set that this machine would choose. */
#include <stdio.h>

#include "common/numbers.h"
#include "tests/kernels/cpu/suite.h"

int main(int argc, char **argv)
{
    if (argc < 2 || argv[1][0] == '-') {
        fprintf(stderr, "usage: %s INSTRUCTION-SET [--help] [FLAGS] [CASE-PREFIX...]\n", argv[0]);
        return CONFORMANCE_USAGE;
    }
    const struct cpu_subject subjects[] = {
        {"the best set", "auto", .threads = 1},
        {"one thread", argv[1], 1, .activations = 1 << ACTIVATIONS_F32},
        {"five threads", argv[1], .threads = 5},
    };
    return cpu_conformance_main(argc - 1, argv + 1, subjects, COUNT_OF(subjects));
}
