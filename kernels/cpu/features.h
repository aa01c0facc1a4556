/* Whether this CPU can run a family of kernels. Asking here links none of them. */
#pragma once

#include <stdbool.h>

#if defined(__x86_64__)
static inline bool cpu_has_avx512(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq");
}

/* Every CPU with these two has F16C, which not every compiler can ask about. */
static inline bool cpu_has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif
