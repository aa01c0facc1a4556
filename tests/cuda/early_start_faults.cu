/* Kernels that break the rules of early-start.awk, one each. They are compiled and never run. */
#include "kernels/cuda/kernel.cuh"

extern "C" __global__ void sound(float *to, const float *from)
{
    take_turn();
    to[threadIdx.x] = from[threadIdx.x];
}

extern "C" __global__ void waitless()
{
}

extern "C" __global__ void leaving(float *to, uint32_t count)
{
    if (threadIdx.x >= count) return;
    take_turn();
    to[threadIdx.x] = 0;
}

extern "C" __global__ void writing(float *to)
{
    to[threadIdx.x] = 0;
    take_turn();
}

extern "C" __global__ void reading(float *to, const float *from)
{
    const float early = from[threadIdx.x];
    take_turn();
    to[threadIdx.x] = early;
}

extern "C" __global__ void non_coherent(float *to, const float *from)
{
    take_turn();
    to[threadIdx.x] = __ldg(from + threadIdx.x);
}
