/* A CUDA device for tests, on the CPU. The shipped .cu files compile against it unchanged, and it
 * stands in for the runtime API and for NCCL.
 *
 * It takes the liberties that a GPU may take, so that code which relies on luck fails. Work waits in
 * its stream until the host asks for it. Threads and blocks run in changing orders, and a block of an
 * early launch starts before the kernel ahead of it. New memory holds
 * NaN, and so does the target of an asynchronous copy until its thread waits for it. Host code that
 * touches device memory faults. Misuse within a kernel stops the process with a message.
 *
 * It cannot show speed, the tensor cores' own rounding, a missing fence of wgmma's, a launch above
 * __launch_bounds__, or a kernel that reads host memory. One host thread uses it. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of the threads in a block, and of the blocks in a grid. */
enum emulator_order {
    EMULATOR_MIXED, /* The default: each launch draws one of the others. */
    EMULATOR_FORWARD,
    EMULATOR_REVERSE,
    EMULATOR_RANDOM,
};

void emulator_set_order(enum emulator_order order);

/* Since the process began. */
struct emulator_counts {
    uint64_t kernels, graph_launches;
    uint64_t matrix_loads;     /* Of 8 x 8 numbers, by ldmatrix. */
    uint64_t conflicted_loads; /* Those of them in which two rows share a bank. */
};

struct emulator_counts emulator_read_counts(void);

/* How launches shared out their work, which decides their speed on a card. */
struct emulator_load {
    uint64_t products, busiest_block_products; /* Of tensor cores. */
    uint64_t bytes_in_flight; /* What all threads were copying to shared memory when they first waited. */
};

/* Since the last call. */
struct emulator_load emulator_take_load(void);

#ifdef __cplusplus
}
#endif
