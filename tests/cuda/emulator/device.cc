/* The runtime API's devices, errors and launches. */
#include "tests/cuda/emulator/device.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <utility>

#include "tests/cuda/emulator/grid.h"
#include "tests/cuda/emulator/stream.h"

namespace emulator
{
emulator_counts counts;

namespace
{
cudaError_t last_error;
thread_local int current_device; /* A new thread is on device 0, whatever its parent chose. */
std::map<const void *, size_t> allowed_shared_bytes; /* By kernel. */

bool is_device(int device)
{
    return device >= 0 && device < DEVICE_COUNT;
}

bool is_launchable(const launch_shape &shape)
{
    const dim3 grid = shape.grid, block = shape.block;
    const uint64_t threads = uint64_t{block.x} * block.y * block.z;
    return threads > 0 && threads <= MAX_BLOCK_THREADS && block.z <= 64 && grid.x > 0 &&
           grid.x <= INT32_MAX && grid.y > 0 && grid.y <= UINT16_MAX && grid.z > 0 && grid.z <= UINT16_MAX;
}
} // namespace

cudaError_t report(cudaError_t status)
{
    if (status != cudaSuccess) last_error = status;
    return status;
}

void fail(const char *cause)
{
    fprintf(stderr, "CUDA emulator: %s (last in block %u,%u,%u, thread %u,%u,%u)\n", cause, blockIdx.x,
            blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    abort();
}

void launch(const void *kernel, const launch_shape &shape, std::function<void()> thread_body)
{
    const auto allowed = allowed_shared_bytes.find(kernel);
    const bool opted_in = allowed != allowed_shared_bytes.end();
    if (!is_launchable(shape) || shape.shared_bytes > (opted_in ? allowed->second : DEFAULT_SHARED_BYTES)) {
        report(cudaErrorInvalidValue);
        return;
    }
    const size_t shared_limit = opted_in ? MAX_SHARED_BYTES : DEFAULT_SHARED_BYTES;
    enqueue_kernel({shape, shared_limit, std::move(thread_body)});
}
} // namespace emulator

using namespace emulator;

emulator_counts emulator_read_counts(void)
{
    return counts;
}

cudaError_t cudaGetLastError(void)
{
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorString(cudaError_t error)
{
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return "operation not permitted in the present state";
    }
}

cudaError_t cudaDriverGetVersion(int *driverVersion)
{
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    *count = DEVICE_COUNT;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device)
{
    if (!is_device(device)) return report(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device)
{
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device)
{
    if (!is_device(device)) return report(cudaErrorInvalidDevice);
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "CUDA emulator");
    /* No GPU has this capability, so no GPU shares the emulator's fingerprint. */
    prop->major = 9;
    prop->minor = 1;
    prop->multiProcessorCount = 4;
    prop->totalGlobalMem = DEVICE_BYTES;
    prop->sharedMemPerBlockOptin = MAX_SHARED_BYTES;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value)
{
    if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize) fail("that attribute is not emulated");
    if (static_cast<size_t>(value) > MAX_SHARED_BYTES) return report(cudaErrorInvalidValue);
    allowed_shared_bytes[func] = value;
    return cudaSuccess;
}
