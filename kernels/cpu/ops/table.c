#include "common/numbers.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/sample/sample.h"
#include "kernels/cpu/vector.h"

static size_t scratch_bytes(const struct backend_demand *demand, uint32_t threads)
{
    const size_t matmul = ISA(cpu_matmul_scratch_bytes)(demand);
    const size_t grouped = ISA(cpu_grouped_matmul_scratch_bytes)(demand, threads);
    const size_t lora = ISA(cpu_lora_scratch_bytes)(demand);
    const size_t attention = ISA(cpu_attention_scratch_bytes)(threads);
    const size_t delta_rule = ISA(cpu_delta_rule_scratch_bytes)(threads);
    const size_t sample = ISA(cpu_sample_scratch_bytes)(demand, threads);
    return MAX(MAX(MAX(matmul, grouped), lora), MAX(MAX(attention, delta_rule), sample));
}

const struct cpu_kernels ISA(cpu_kernels) = {
    .label = ISA_LABEL,
    .has_bf16_dot = HAS_BF16_DOT,
    .scratch_bytes = scratch_bytes,
    .fill = ISA(cpu_fill),
    .embed = ISA(cpu_embed),
    .norm = ISA(cpu_norm),
    .matmul = ISA(cpu_matmul),
    .pointwise = ISA(cpu_pointwise),
    .route = ISA(cpu_route),
    .grouped_matmul = ISA(cpu_grouped_matmul),
    .combine = ISA(cpu_combine),
    .lora = ISA(cpu_lora),
    .store_kv = ISA(cpu_store_kv),
    .attention = ISA(cpu_attention),
    .convolve = ISA(cpu_convolve),
    .delta_rule = ISA(cpu_delta_rule),
    .sample = ISA(cpu_sample),
};
