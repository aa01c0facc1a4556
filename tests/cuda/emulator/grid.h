/* Runs a kernel: one block at a time, each thread a fiber that runs until it must wait for others. */
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace emulator
{
struct kernel_launch {
    launch_shape shape;
    size_t shared_limit_bytes; /* For static and dynamic shared memory together. */
    std::function<void()> thread_body;
};

/* Runs one block of an early launch as far as await_earlier_kernels. `kernel` must then stay where it
 * is until it has run. At most two launches can be in that state. */
void give_head_start(const kernel_launch &kernel);
void run_grid(const kernel_launch &kernel);

/* The rest is for the running thread. */

uint32_t thread_number();

struct hopper_state &block_hopper();

/* Waits until another thread of the block names the same cause. */
void sleep_on(const void *cause);
void wake_sleepers(const void *cause);

/* Waits for the warp's other lanes. One of them calls `combine` with every lane's `operands`. */
using warp_combiner = void (*)(void *const operands[WARP_LANES]);
void warp_collective(warp_combiner combine, void *operands);
} // namespace emulator
