/* As ptx.cuh, for the instructions that only sm_90a has. */
#pragma once

#include <cuda.h>

#include "kernels/cuda/ptx.cuh"

/* A slab of shared memory begins at a multiple of 1,024 bytes, and has rows of 128. Their pieces are
 * swizzled, so that eight rows' pieces of one number lie in distinct banks. */
constexpr uint32_t SLAB_PIECES = 8, SLAB_ALIGNMENT = 1024;
using slab_row = uint4[SLAB_PIECES];

static constexpr __host__ __device__ uint32_t place_in_slab(uint32_t row, uint32_t piece)
{
    return piece ^ row % SLAB_PIECES;
}

#ifndef __CUDACC__
#include <emulated_hopper.h>
#else

/* ---- wgmma. Four warps, from one whose number is a multiple of 4, make these calls
 * together. The products run beside the threads. */

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

/* Comes between a thread's copies into shared memory, once it has waited for them, and the barrier after
 * which wgmma reads them. */
DEVICE_INLINE void show_copies_to_wgmma()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Comes between writing registers and a product that takes them. */
DEVICE_INLINE void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// clang-format off
#define SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define WGMMA(groups, columns, operands, last)                                                       \
    if constexpr (Groups == groups)                                                                  \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 "               \
                     "{" operands ", 1, 1, 1, %" #last ";"                                           \
                     : SUMS_##groups(0)                                                              \
                     : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(descriptor), "n"(int{Transposed}) \
                     : "memory")

/* The instruction names each of its sums, so each width has a text of its own. */
template <bool Transposed, uint32_t Groups>
DEVICE_INLINE void wgmma_described(float (&sums)[Groups][4], const uint4 &a, uint64_t descriptor)
{
    static_assert(Groups == 4 || Groups == 8 || Groups == 16 || Groups == 32);
    WGMMA(4, 32, TEN() "%10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20", 21);
    WGMMA(8, 64, TEN() TEN(1) TEN(2) "%30, %31}, {%32, %33, %34, %35}, %36", 37);
    WGMMA(16, 128, SIXTY "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68", 69);
    WGMMA(32, 256, SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
          "%120, %121, %122, %123, %124, %125, %126, %127}, {%128, %129, %130, %131}, %132", 133);
}
// clang-format on

/* In units of 16 bytes: the address, at bit 16 the stride of slabs, and at bit 32 that of eight rows. The top
 * bits name the swizzle. */
DEVICE_INLINE uint64_t describe(const slab_row *rows, uint32_t piece, uint32_t slab_rows)
{
    return ((shared_address(rows) & 0x3ffff) / 16 + piece) | slab_rows * SLAB_PIECES << 16 | 64ULL << 32 |
           1ULL << 62;
}

/* Starts what mma_m16n8k16 does, for each warp's own `a` and for `Groups` times 8 columns of b. Each of
 * `rows` is such a column, of which `step` takes 16 numbers. */
template <uint32_t Groups>
DEVICE_INLINE void wgmma_m64k16(float (&sums)[Groups][4], const uint4 &a, const slab_row *rows, uint32_t step)
{
    wgmma_described<false>(sums, a, describe(rows, 2 * step, 0));
}

/* The same, but 16 of `rows` are b's rows. They go on in further slabs, which have `slab_rows` each. */
template <uint32_t Groups>
DEVICE_INLINE void wgmma_m64k16_trans(float (&sums)[Groups][4], const uint4 &a, const slab_row *rows,
                                      uint32_t slab_rows)
{
    wgmma_described<true>(sums, a, describe(rows, 0, slab_rows));
}

/* Makes a group of the products that were started since the last one. */
DEVICE_INLINE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the newest `Pending` groups. Until then, nothing may touch their sums or change their b.
 */
template <int Pending> DEVICE_INLINE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/* Keeps the compiler from moving a register's use to before a wait, or its setting to after a fence. */
DEVICE_INLINE void pin(float &sum)
{
    asm volatile("" : "+f"(sum)::"memory");
}

DEVICE_INLINE void pin(uint4 &a)
{
    asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

/* ---- Barriers in shared memory, and the copies of the tensor memory accelerator. */

/* A phase ends after `arrivals` arrivals, and the next begins. A __syncthreads must follow. */
DEVICE_INLINE void mbarrier_init(uint64_t &barrier, uint32_t arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
                 "fence.proxy.async.shared::cta;" ::"r"(shared_address(&barrier)),
                 "r"(arrivals)
                 : "memory");
}

DEVICE_INLINE void mbarrier_arrive(uint64_t &barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

/* Waits for the end of the phase whose number, from 0, has this lowest bit. */
DEVICE_INLINE void mbarrier_wait(uint64_t &barrier, uint32_t parity)
{
    asm volatile("{\n"
                 ".reg .pred ended;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                 "@!ended bra again;\n"
                 "}" ::"r"(shared_address(&barrier)),
                 "r"(parity)
                 : "memory");
}

/* Starts to copy the map's box, of `bytes`, from this column and row on. What lies outside the tensor becomes
 * zeros. The finished copy counts as one arrival. */
DEVICE_INLINE void copy_box(void *shared, uint32_t bytes, const CUtensorMap &map, uint32_t column,
                            uint32_t row, uint64_t &barrier)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%4], %5;\n"
                 "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)),
                 "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

#endif
