/* The twins of kernels/cuda/ptx.cuh, which includes this file and says what each one does. */
#pragma once

#include <functional>

#include "tests/cuda/emulator/builtins.h"

#define DEVICE_INLINE static inline

namespace emulator
{
void launch(const void *kernel, const launch_shape &shape, std::function<void()> thread_body);
void *static_shared(const void *key, size_t bytes);
void *dynamic_shared();
void wait_for_copies(uint32_t pending_groups);

/* The arguments are converted and copied now, as a real launch does. */
template <class... Parameters>
std::function<void()> bind_arguments(void (*kernel)(Parameters...), std::decay_t<Parameters>... arguments)
{
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer is counted as one.
    static_assert((sizeof(Parameters) + ... + 0) <= 4096, "a kernel's parameters take 4 KB at most");
    static_assert((!std::is_reference_v<Parameters> && ...), "a kernel takes its parameters by value");
    return [=] { kernel(arguments...); };
}
} // namespace emulator

template <class Kernel, class... Arguments>
void launch(Kernel *kernel, const launch_shape &shape, Arguments... arguments)
{
    emulator::launch(reinterpret_cast<const void *>(kernel), shape,
                     emulator::bind_arguments(kernel, arguments...));
}

void await_earlier_kernels();

/* An early launch always gets its head start, so there is nothing to admit. */
DEVICE_INLINE void admit_next_kernel()
{
}

template <class Type> DEVICE_INLINE Type &static_shared()
{
    static char key;
    return *static_cast<Type *>(emulator::static_shared(&key, sizeof(Type)));
}

template <class Type> DEVICE_INLINE Type *dynamic_shared()
{
    return static_cast<Type *>(emulator::dynamic_shared());
}

uint32_t pack_bf16(float low, float high);
uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c);
float widen_f16(uint16_t half);

DEVICE_INLINE float exp2_normal(float x)
{
    return x < -126 ? 0.0F : exp2f(x);
}

DEVICE_INLINE uint32_t and_xor(uint32_t bits, uint32_t mask, uint32_t flipped)
{
    return (bits & mask) ^ flipped;
}

void mma_m16n8k16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void ldmatrix_x4(uint32_t (&out)[4], const void *row);
void ldmatrix_x4_trans(uint32_t (&out)[4], const void *row);

void cp_async_16(void *shared, const void *global, bool present = true);
void cp_async_commit();

template <int Pending> DEVICE_INLINE void cp_async_wait()
{
    emulator::wait_for_copies(Pending);
}
