/* Chooses the instruction set at run time. */
#include "kernels/cpu/kernels.h"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "common/buffer.h"
#include "common/numbers.h"
#include "kernels/cpu/features.h"

struct instruction_set {
    const char *name;
    const struct cpu_kernels *kernels;
    bool present;
};

const struct cpu_kernels *cpu_kernels_find(const char *name, struct error *err)
{
#if defined(__x86_64__)
    const bool avx512 = cpu_has_avx512();
    const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
#endif
    const struct instruction_set best_first[] = {
#if defined(__x86_64__)
        {"avx512-bf16", &cpu_kernels_avx512_bf16, vnni && __builtin_cpu_supports("avx512bf16")},
        {"avx512-vnni", &cpu_kernels_avx512_vnni, vnni},
        {"avx512", &cpu_kernels_avx512, avx512},
        {"avx2", &cpu_kernels_avx2, cpu_has_avx2()},
#elif defined(__aarch64__)
        {"neon-dot", &cpu_kernels_neon_dot, (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0},
        {"neon", &cpu_kernels_neon, true},
#endif
        {"portable", &cpu_kernels_portable, true},
    };
    const bool any = !name || strcmp(name, "auto") == 0;
    for (size_t i = 0; i < COUNT_OF(best_first); i++)
        if (best_first[i].present && (any || strcmp(name, best_first[i].name) == 0))
            return best_first[i].kernels;

    struct buffer choices = {0};
    buffer_append_string(&choices, "auto");
    for (size_t i = 0; i < COUNT_OF(best_first); i++)
        if (best_first[i].present) buffer_printf(&choices, ", %s", best_first[i].name);
    error_set(err, ERROR_UNSUPPORTED, "--cpu-kernels: this CPU has no \"%.80s\" kernels; choose from %s",
              name, choices.data);
    buffer_free(&choices);
    return NULL;
}
