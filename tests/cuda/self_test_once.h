/* The conformance suite makes a back end for every case. Linked with --wrap=cuda_self_test, a program runs
 * the self-test only for the first, which matters on the emulator and under compute-sanitizer. A failure is
 * printed and stops no case, since the cases say more about its cause. */
#pragma once

#include "tests/kernels/conformance.h"

/* conformance_main, which also fails if the self-test does. Outside it, the self-test runs as usual. */
int conformance_main_with_self_test(int argc, char **argv, const struct subject *subjects,
                                    uint32_t subject_count);
