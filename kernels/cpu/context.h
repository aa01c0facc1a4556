/* What every kernel is given. */
#pragma once

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/pool.h"

/* Files that use vectors are compiled once for each instruction set, so every name that they export
 * goes through this: ISA(cpu_norm) is cpu_norm_avx2, cpu_norm_portable and so on. */
#define ISA(name) ISA_JOIN(name, ISA_NAME)
#define ISA_JOIN(name, isa) ISA_PASTE(name, isa)
#define ISA_PASTE(name, isa) name##_##isa

struct cpu_context {
    struct pool *pool;
    /* The running kernel's to use: aligned to a page, as large as any kernel asked for when it was
     * shown the demand, and holding whatever the last one left. Untouched pages cost nothing. */
    void *scratch;
    struct backend_demand demand;
    enum number_type kv_type;
    enum activations activations;
};
