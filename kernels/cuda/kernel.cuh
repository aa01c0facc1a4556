/* What the decoder's kernels share: launching, and a thread's place in its warp. */
#pragma once

#include "kernels/cuda/ptx.cuh"

#include "kernels/cuda/device.h"
#include "kernels/math/formats.h"

/* A block gets the first without asking. Every supported card allows the second, and those with wgmma the
 * third. */
constexpr size_t PLAIN_SHARED_BYTES = 48 * 1024, MOST_SHARED_BYTES = 99 * 1024,
                 HOPPER_SHARED_BYTES = 227 * 1024;

struct kernel_shape {
    dim3 grid;
    uint32_t threads;
    size_t shared_bytes = 0;
};

/* Within a graph, the kernel may start while the one before it still runs. So each of its threads must
 * call take_turn before it returns, and before it touches any memory but weights and the batch. */
template <class Kernel, class... Arguments>
void device_launch(cuda_device *device, const char *name, Kernel *kernel, const kernel_shape &shape,
                   Arguments... arguments)
{
    if (shape.grid.x == 0 || shape.grid.y == 0) return;
    /* Always the same allowance: a smaller one could break a graph that was recorded under a larger. */
    if (shape.shared_bytes > PLAIN_SHARED_BYTES)
        device_check(device, allow_shared_bytes(kernel, device->block_shared_bytes), name);
    const bool early = device->recording && device->starts_kernels_early;
    launch(kernel, {shape.grid, dim3(shape.threads), shape.shared_bytes, device->stream, early},
           arguments...);
    device_check(device, cudaGetLastError(), name);
}

/* Waits for all earlier work, then lets the next kernel start to fetch its weights. */
DEVICE_INLINE void take_turn()
{
    await_earlier_kernels();
    admit_next_kernel();
}

MATH_INLINE bool is_aligned(const void *pointer, size_t bytes)
{
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

DEVICE_INLINE uint32_t this_warp()
{
    return threadIdx.x / WARP_LANES;
}

DEVICE_INLINE uint32_t this_lane()
{
    return threadIdx.x % WARP_LANES;
}

/* Four neighbouring lanes are a quad. These two are the g and t of ptx.cuh. */
constexpr uint32_t QUAD_LANES = 4, WARP_QUADS = WARP_LANES / QUAD_LANES;

DEVICE_INLINE uint32_t this_quad()
{
    return this_lane() / QUAD_LANES;
}

DEVICE_INLINE uint32_t place_in_quad()
{
    return threadIdx.x % QUAD_LANES;
}

/* The sum over each set of `Lanes` neighbours, with the same bits in all of them. */
template <uint32_t Lanes> DEVICE_INLINE float lanes_sum(float value)
{
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

/* The sum over the block, with the same bits in every thread. `sums` is shared memory. Holds a barrier. */
DEVICE_INLINE float block_sum(float value, float (&sums)[WARP_LANES])
{
    value = lanes_sum<WARP_LANES>(value);
    if (this_lane() == 0) sums[this_warp()] = value;
    __syncthreads();
    return lanes_sum<WARP_LANES>(this_lane() < blockDim.x / WARP_LANES ? sums[this_lane()] : 0.0F);
}

/* The sum of an integer over this lane and those before it. */
template <class Integer> DEVICE_INLINE Integer sum_up_to_lane(Integer value)
{
#pragma unroll
    for (uint32_t distance = 1; distance < WARP_LANES; distance *= 2) {
        const Integer earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (this_lane() >= distance) value += earlier;
    }
    return value;
}

/* Passes over NaN. */
DEVICE_INLINE float quad_greatest(float value)
{
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE_INLINE uint16_t to_operand(float value)
{
    return static_cast<uint16_t>(pack_bf16(value, 0.0F));
}

/* One of the two bf16 numbers in a word. */
DEVICE_INLINE float unpack_bf16(uint32_t pair, uint32_t half)
{
    return float_from_bits(half ? pair & 0xffff0000 : pair << 16);
}
