/* The kernels of one instruction set. */
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/cpu.h"

struct cpu_kernels {
    const char *label; /* For people. */
    bool has_bf16_dot;
    size_t (*scratch_bytes)(const struct backend_demand *, uint32_t threads);
    void (*fill)(const struct cpu_context *, struct matrix *, uint32_t first, uint32_t count,
                 const void *numbers);
    void (*embed)(const struct cpu_context *, const struct embed_args *);
    void (*norm)(const struct cpu_context *, const struct norm_args *);
    void (*matmul)(const struct cpu_context *, const struct matmul_args *);
    void (*pointwise)(const struct cpu_context *, const struct pointwise_args *);
    void (*route)(const struct cpu_context *, const struct route_args *);
    void (*grouped_matmul)(const struct cpu_context *, const struct grouped_matmul_args *);
    void (*combine)(const struct cpu_context *, const struct combine_args *);
    void (*lora)(const struct cpu_context *, const struct lora_args *);
    void (*store_kv)(const struct cpu_context *, const struct store_kv_args *);
    void (*attention)(const struct cpu_context *, const struct attention_args *);
    void (*convolve)(const struct cpu_context *, const struct convolve_args *);
    void (*delta_rule)(const struct cpu_context *, const struct delta_rule_args *);
    void (*sample)(const struct cpu_context *, const struct sample_args *);
};

/* A build has those of its architecture, and the portable ones. */
extern const struct cpu_kernels cpu_kernels_portable, cpu_kernels_avx2, cpu_kernels_avx512,
    cpu_kernels_avx512_vnni, cpu_kernels_avx512_bf16, cpu_kernels_neon, cpu_kernels_neon_dot;

/* By the name of cpu_options.kernels. Refuses a set that this CPU lacks. */
const struct cpu_kernels *cpu_kernels_find(const char *name, struct error *err);

/* cpu_backend_create with the kernels already chosen, which lets tests bring emulated ones. */
struct backend *cpu_backend_create_with(const struct cpu_kernels *kernels, const struct cpu_options *options,
                                        struct error *err);
