/* The kernels of the instruction set that is being compiled. kernels/operations.h defines them. */
#pragma once

#include "kernels/cpu/context.h"

void ISA(cpu_fill)(const struct cpu_context *cpu, struct matrix *matrix, uint32_t first, uint32_t count,
                   const void *numbers);
void ISA(cpu_embed)(const struct cpu_context *cpu, const struct embed_args *args);
void ISA(cpu_norm)(const struct cpu_context *cpu, const struct norm_args *args);
void ISA(cpu_matmul)(const struct cpu_context *cpu, const struct matmul_args *args);
void ISA(cpu_pointwise)(const struct cpu_context *cpu, const struct pointwise_args *args);
void ISA(cpu_route)(const struct cpu_context *cpu, const struct route_args *args);
void ISA(cpu_grouped_matmul)(const struct cpu_context *cpu, const struct grouped_matmul_args *args);
void ISA(cpu_combine)(const struct cpu_context *cpu, const struct combine_args *args);
void ISA(cpu_lora)(const struct cpu_context *cpu, const struct lora_args *args);
void ISA(cpu_store_kv)(const struct cpu_context *cpu, const struct store_kv_args *args);
void ISA(cpu_attention)(const struct cpu_context *cpu, const struct attention_args *args);
void ISA(cpu_convolve)(const struct cpu_context *cpu, const struct convolve_args *args);
void ISA(cpu_delta_rule)(const struct cpu_context *cpu, const struct delta_rule_args *args);

size_t ISA(cpu_matmul_scratch_bytes)(const struct backend_demand *demand);
size_t ISA(cpu_grouped_matmul_scratch_bytes)(const struct backend_demand *demand, uint32_t threads);
size_t ISA(cpu_lora_scratch_bytes)(const struct backend_demand *demand);
size_t ISA(cpu_attention_scratch_bytes)(uint32_t threads);
size_t ISA(cpu_delta_rule_scratch_bytes)(uint32_t threads);

/* `out` may equal `in`. */
void ISA(cpu_rms_norm_row)(float *out, const float *in, const float *weight, uint32_t width, float epsilon);
