/* What the card can do at best, which the model's speed is a share of. */
#include "kernels/cuda/kernel.cuh"

#include "tests/bench/gpu/bench.h"

namespace
{
constexpr uint32_t THREADS = 256, LOADS = 8, CHAINS = 8, BLOCKS_PER_MULTIPROCESSOR = 4;
constexpr uint32_t READ_PASSES = 4, ROUND_FMAS = 16; /* Of a chain. */

struct probe {
    cuda_device *device;
    uint4 *memory;
    uint32_t read_blocks, multiply_blocks, multiply_rounds;
};

/* The memory holds zeros, which the compiler cannot know, so nothing is written. */
__global__ void __launch_bounds__(THREADS) read_kernel(uint4 *memory)
{
    take_turn();
    const uint4 *own = memory + size_t{blockIdx.x} * THREADS * LOADS + threadIdx.x;
    uint32_t bits = 0;
#pragma unroll
    for (uint32_t i = 0; i < LOADS; i++) {
        const uint4 loaded = own[i * THREADS];
        bits |= loaded.x | loaded.y | loaded.z | loaded.w;
    }
    if (bits != 0) memory->x = bits;
}

__global__ void __launch_bounds__(THREADS) multiply_kernel(uint4 *memory, uint32_t rounds)
{
    take_turn();
    const uint32_t pair = pack_bf16(static_cast<float>(threadIdx.x), 0.7F), a[4] = {pair, pair, pair, pair};
    float sums[CHAINS][4] = {};
    for (uint32_t round = 0; round < rounds; round++) {
#pragma unroll
        for (uint32_t chain = 0; chain < CHAINS; chain++) mma_m16n8k16(sums[chain], a, pair, pair + chain);
    }
    float total = 0;
#pragma unroll
    for (const auto &chain : sums) total += chain[0];
    if (total < 0) memory->x = 1;
}

__global__ void __launch_bounds__(THREADS) fma_kernel(uint4 *memory, uint32_t rounds)
{
    take_turn();
    const auto addend = static_cast<float>(threadIdx.x);
    float sums[CHAINS];
#pragma unroll
    for (uint32_t chain = 0; chain < CHAINS; chain++) sums[chain] = static_cast<float>(chain);
    for (uint32_t round = 0; round < rounds; round++) {
#pragma unroll
        for (uint32_t i = 0; i < ROUND_FMAS * CHAINS; i++)
            sums[i % CHAINS] = fmaf(sums[i % CHAINS], 0.7F, addend);
    }
    float total = 0;
#pragma unroll
    for (const float sum : sums) total += sum;
    if (total < 0) memory->x = 1;
}

void read_all(void *context)
{
    const probe &job = *static_cast<probe *>(context);
    for (uint32_t pass = 0; pass < READ_PASSES; pass++)
        device_launch(job.device, "reading", read_kernel, {job.read_blocks, THREADS}, job.memory);
}

void multiply(void *context)
{
    const probe &job = *static_cast<probe *>(context);
    device_launch(job.device, "multiplying", multiply_kernel, {job.multiply_blocks, THREADS}, job.memory,
                  job.multiply_rounds);
}

void multiply_floats(void *context)
{
    const probe &job = *static_cast<probe *>(context);
    device_launch(job.device, "multiplying floats", fma_kernel, {job.multiply_blocks, THREADS}, job.memory,
                  job.multiply_rounds);
}
} // namespace

card_limits measure_limits(const bench *bench)
{
    constexpr size_t BLOCK_BYTES = THREADS * LOADS * sizeof(uint4);
    cuda_device *device = device_of(bench->backend);
    const auto read_blocks = static_cast<uint32_t>(4 * bench->size->uncached_bytes / BLOCK_BYTES);
    probe job = {device, static_cast<uint4 *>(bench_allocate(bench, read_blocks * BLOCK_BYTES)), read_blocks,
                 device->multiprocessors * BLOCKS_PER_MULTIPROCESSOR, bench->size->multiply_rounds};

    const double bytes = static_cast<double>(READ_PASSES * BLOCK_BYTES) * read_blocks;
    constexpr uint32_t BLOCK_ROUND_FLOPS = THREADS / WARP_LANES * CHAINS * 2 * 16 * 8 * 16;
    const double rounds = static_cast<double>(job.multiply_blocks) * job.multiply_rounds;
    const double flops = rounds * BLOCK_ROUND_FLOPS, fmas = rounds * THREADS * CHAINS * ROUND_FMAS;
    const card_limits limits = {bytes / best_seconds(bench, read_all, &job),
                                flops / best_seconds(bench, multiply, &job),
                                fmas / best_seconds(bench, multiply_floats, &job)};
    bench->backend->ops->release(bench->backend, job.memory);
    return limits;
}
