/* Whether Hopper's wgmma gives the bits of mma.sync for the same order of k. Large batches use the one,
 * and small ones the other.
 *
 * Both get the same fragments of `a`, from registers, and the same `b`, from shared memory. Both are also
 * compared with double precision, so that a wrong layout here is not taken for the answer. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/kernel.cuh"

#include "kernels/math/noise.h"

namespace
{

constexpr uint32_t ROWS = 64, COLUMNS = 32, STEP_INPUTS = 16, MOST_STEPS = 256, THREADS = 4 * WARP_LANES;
constexpr int EXIT_SKIPPED = 77;

/* Words hold two bf16 numbers, along k. */
struct operands {
    uint32_t a[MOST_STEPS][ROWS][STEP_INPUTS / 2], b[MOST_STEPS][COLUMNS][STEP_INPUTS / 2];
};

struct products {
    float by_mma[ROWS][COLUMNS], by_wgmma[ROWS][COLUMNS];
};

/* One step of `b` without a swizzle: bricks of 8 columns by 8 inputs, each 128 consecutive bytes. */
struct alignas(128) bricks {
    uint32_t words[COLUMNS / 8][2][8][QUAD_LANES];
};

using warp_sums = float[COLUMNS / 8][4];

/* In units of 16 bytes: the address, the stride of bricks along k at bit 16, and along the columns at bit 32.
 */
DEVICE_INLINE uint64_t descriptor_of(const bricks &b)
{
    return (shared_address(&b) & 0x3ffff) / 16 | uint64_t{sizeof b.words[0][0] / 16} << 16 |
           uint64_t{sizeof b.words[0] / 16} << 32;
}

/* The wait is in the same statement, so the compiler cannot touch the sums while they are in flight. */
DEVICE_INLINE void wgmma_m64n32k16(warp_sums &sums, const uint32_t (&a)[4], uint64_t b)
{
#define FOUR(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
    asm volatile("wgmma.fence.sync.aligned;\n"
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
                 "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;\n"
                 "wgmma.commit_group.sync.aligned;\n"
                 "wgmma.wait_group.sync.aligned 0;"
                 : FOUR(0), FOUR(1), FOUR(2), FOUR(3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
                 : "memory");
#undef FOUR
}

DEVICE_INLINE void store_sums(float (&to)[ROWS][COLUMNS], const warp_sums &sums, uint32_t row)
{
#pragma unroll
    for (uint32_t i = 0; i < COLUMNS / 2; i++)
        to[row + i % 4 / 2 * 8][i / 4 * 8 + 2 * place_in_quad() + i % 2] = sums[i / 4][i % 4];
}

__global__ void __launch_bounds__(THREADS)
    multiply_both_ways(products *out, const operands *in, uint32_t steps)
{
    bricks &b = static_shared<bricks>();
    const uint32_t row = 16 * this_warp() + this_quad(), place = place_in_quad();
    warp_sums by_mma = {}, by_wgmma = {};
    for (uint32_t step = 0; step < steps; step++) {
        for (uint32_t half = 0; half < 2; half++)
            b.words[this_warp()][half][this_quad()][place] =
                in->b[step][8 * this_warp() + this_quad()][QUAD_LANES * half + place];
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncthreads();
        uint32_t a[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) a[i] = in->a[step][row + 8 * (i % 2)][place + QUAD_LANES * (i / 2)];
#pragma unroll
        for (uint32_t i = 0; i < COLUMNS / 8; i++)
            mma_m16n8k16(by_mma[i], a, b.words[i][0][this_quad()][place], b.words[i][1][this_quad()][place]);
        wgmma_m64n32k16(by_wgmma, a, descriptor_of(b));
        __syncthreads();
    }
    store_sums(out->by_mma, by_mma, row);
    store_sums(out->by_wgmma, by_wgmma, row);
}

/* ---- The host */

/* Of either sign, and spread over so many powers of two. A wide spread shows how addends are aligned. */
void fill(uint32_t *words, size_t count, uint32_t powers, uint32_t seed)
{
    for (size_t i = 0; i < count; i++) {
        const philox_block random = philox({{static_cast<uint32_t>(i)}}, seed, powers);
        words[i] = 0;
        for (uint32_t half = 0; half < 2; half++) {
            const float number = ldexpf(2 * noise_uniform(random.words[half]) - 1,
                                        -static_cast<int>(random.words[2 + half] % powers));
            words[i] |= uint32_t{bf16_from_float(number)} << 16 * half;
        }
    }
}

double number_at(const uint32_t *words, uint32_t input)
{
    return bf16_to_float(static_cast<uint16_t>(words[input / 2] >> 16 * (input % 2)));
}

struct findings {
    uint32_t different, wrong;
};

findings compare(const operands &in, const products &out, uint32_t steps)
{
    findings found = {};
    for (uint32_t i = 0; i < ROWS * COLUMNS; i++) {
        const uint32_t row = i / COLUMNS, column = i % COLUMNS;
        double sum = 0, magnitude = 0;
        for (uint32_t k = 0; k < steps * STEP_INPUTS; k++) {
            const double product = number_at(in.a[k / STEP_INPUTS][row], k % STEP_INPUTS) *
                                   number_at(in.b[k / STEP_INPUTS][column], k % STEP_INPUTS);
            sum += product;
            magnitude += fabs(product);
        }
        const float by_mma = out.by_mma[row][column], by_wgmma = out.by_wgmma[row][column];
        const double allowed = 1e-4 * magnitude;
        found.wrong += !(fabs(by_mma - sum) <= allowed && fabs(by_wgmma - sum) <= allowed);
        found.different += float_to_bits(by_mma) != float_to_bits(by_wgmma);
    }
    return found;
}

void require(cudaError_t status)
{
    if (status == cudaSuccess) return;
    fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
    exit(EXIT_FAILURE);
}

bool probe(uint32_t steps, uint32_t powers)
{
    static struct {
        operands in;
        products out;
    } host, *device;
    fill(host.in.a[0][0], sizeof host.in.a / sizeof(uint32_t), powers, 2 * steps);
    fill(host.in.b[0][0], sizeof host.in.b / sizeof(uint32_t), powers, 2 * steps + 1);
    require(cudaMalloc(&device, sizeof host));
    require(cudaMemcpy(device, &host, sizeof host, cudaMemcpyHostToDevice));
    launch(multiply_both_ways, {dim3(1), dim3(THREADS), 0, nullptr}, &device->out, &device->in, steps);
    require(cudaGetLastError());
    require(cudaMemcpy(&host.out, &device->out, sizeof host.out, cudaMemcpyDeviceToHost));
    require(cudaFree(device));

    const findings found = compare(host.in, host.out, steps);
    const bool passed = found.wrong == 0 && found.different == 0;
    printf("{\"check\": \"%u inputs over %u powers of two\", \"verdict\": \"%s\", \"note\": \"%s\", "
           "\"sums\": %u, \"with_other_bits\": %u}\n",
           steps * STEP_INPUTS, powers, passed ? "passed" : "failed",
           found.wrong       ? "the probe's own sums are wrong, so it shows nothing"
           : found.different ? "wgmma gives other bits than mma.sync"
                             : "wgmma gives the bits of mma.sync",
           ROWS * COLUMNS, found.different);
    return passed;
}

} // namespace

int main()
{
    cudaDeviceProp card;
    require(cudaGetDeviceProperties(&card, 0));
    if (card.major != 9) {
        printf("only compute capability 9.0 has wgmma, and this card has %d.%d\n", card.major, card.minor);
        return EXIT_SKIPPED;
    }
    const uint32_t step_counts[] = {1, 2, 32, MOST_STEPS}, power_counts[] = {1, 8, 30};
    bool right = true;
    for (const uint32_t steps : step_counts)
        for (const uint32_t powers : power_counts) right &= probe(steps, powers);
    return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
