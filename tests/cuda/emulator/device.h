/* The emulated device's limits, and the state that the emulator's files share. */
#pragma once

#include <cuda_runtime_api.h>

#include "tests/cuda/emulator/emulator.h"

namespace emulator
{
constexpr int DEVICE_COUNT = 4;
constexpr size_t DEVICE_BYTES = 512 << 20;
constexpr size_t PAGE_BYTES = 4096;
constexpr uint32_t MAX_BLOCK_THREADS = 1024;
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10;
constexpr size_t MAX_SHARED_BYTES = 227 << 10; /* As on an H100. */

extern emulator_counts counts;
extern emulator_load load;

/* Returns `status`, and keeps it for cudaGetLastError if it is a failure. */
cudaError_t report(cudaError_t status);

/* For what a GPU would answer with a fault, a hang or a wrong result. */
[[noreturn]] void fail(const char *cause);
} // namespace emulator
