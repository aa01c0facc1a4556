/* With hopper.cuh, the only file with inline PTX, or with syntax that nvcc alone reads. tests/cuda/emulator
 * has a twin of everything here, so that the kernels also compile for the CPU. Needs compute capability 8.0.
 *
 * A fragment is a warp's matrix, spread over its lanes. Below, g = lane / 4 and t = lane % 4, and a
 * 32-bit register holds two bf16 numbers, the one of lower index in its low half. */
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>

constexpr uint32_t WARP_LANES = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;

struct launch_shape {
    dim3 grid, block;
    size_t shared_bytes; /* Above 48 KB, call allow_shared_bytes first. */
    cudaStream_t stream;
    /* Lets the kernel start while those before it still run: see await_earlier_kernels. Needs compute
     * capability 9.0. */
    bool early = false;
};

template <class Kernel> cudaError_t allow_shared_bytes(Kernel *kernel, size_t bytes)
{
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel),
                                cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes));
}

#ifndef __CUDACC__
#include <emulated_ptx.h>
#else

#define DEVICE_INLINE static __device__ __forceinline__

/* A failure is left for cudaGetLastError. */
template <class Kernel, class... Arguments>
void launch(Kernel *kernel, const launch_shape &shape, Arguments... arguments)
{
    cudaLaunchAttribute early = {};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {shape.grid,   shape.block, shape.shared_bytes,
                                       shape.stream, &early,      shape.early};
    cudaLaunchKernelEx(&config, kernel, arguments...);
}

/* Until a thread of an early launch has called this, it may write no global memory, and read only what
 * no kernel writes. Some thread must call it. In any other launch it does nothing. */
DEVICE_INLINE void await_earlier_kernels()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* The next launch, if it is early, may start once every block has called this or ended. */
DEVICE_INLINE void admit_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* ---- Shared memory, which starts out holding anything */

/* The block's one variable of this type. */
template <class Type> DEVICE_INLINE Type &static_shared()
{
    __shared__ Type variable;
    return variable;
}

/* The launch's shared_bytes. */
template <class Type> DEVICE_INLINE Type *dynamic_shared()
{
    extern __shared__ __align__(1024) unsigned char dynamic_bytes[];
    return reinterpret_cast<Type *>(dynamic_bytes);
}

DEVICE_INLINE uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* ---- Numbers */

/* Rounds to nearest, ties to even. */
DEVICE_INLINE uint32_t pack_bf16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* 2^x, or 0 where that is below 2^-126. exp2f takes three more instructions to give those. */
DEVICE_INLINE float exp2_normal(float x)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* a * b + c for each half, rounded once as pack_bf16 does. Subnormal numbers are kept. */
DEVICE_INLINE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

DEVICE_INLINE float widen_f16(uint16_t half)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

/* (bits & mask) ^ flipped in one instruction, where the compiler would take two for two literals. */
DEVICE_INLINE uint32_t and_xor(uint32_t bits, uint32_t mask, uint32_t flipped)
{
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flipped));
    return result;
}

/* ---- Tensor cores. All lanes of a warp make these calls together. */

/* sums[16, 8] += a[16, 16] * b[16, 8], where
 *   a[i]    holds row g + 8 * (i % 2), columns 2t + 8 * (i / 2) and the next;
 *   b0, b1  hold column g, rows 2t and the next, then 2t + 8 and the next;
 *   sums[i] is row g + 8 * (i / 2), column 2t + i % 2. */
DEVICE_INLINE void mma_m16n8k16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Loads four 8 x 8 matrices of 16-bit numbers. Lane 8i + r names row r of matrix i: 16 aligned bytes
 * of shared memory. out[i] gets row g of matrix i, columns 2t and the next. */
DEVICE_INLINE void ldmatrix_x4(uint32_t (&out)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* The same, but out[i] gets column g, rows 2t and the next. */
DEVICE_INLINE void ldmatrix_x4_trans(uint32_t (&out)[4], const void *row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
}

/* ---- Copies from global to shared memory that run beside the thread */

/* Starts to copy 16 aligned bytes. Unless `present`, it reads nothing and writes zeros. */
DEVICE_INLINE void cp_async_16(void *shared, const void *global, bool present = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(present ? 16 : 0)
                 : "memory");
}

/* Makes a group, which may be empty, of the copies that this thread started since the last one. */
DEVICE_INLINE void cp_async_commit()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but this thread's newest `Pending` groups. Other threads need a barrier too. */
template <int Pending> DEVICE_INLINE void cp_async_wait()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

#endif
