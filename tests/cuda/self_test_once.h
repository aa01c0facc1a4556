/* The conformance suite makes a back end for every case. Linked with --wrap=cuda_self_test, a program runs
 * the self-test only for the first, which matters on the emulator and under compute-sanitizer. A failure is
 * printed and stops no case, since the cases say more about its cause. */
#pragma once

/* The suite's exit status, or a failure if the self-test failed. */
int with_self_test(int status);
