/* Runs the conformance suite on the AVX-512 kernels, built with SIMDe, and compares their bits with AVX2's.
 */
#include "common/numbers.h"
#include "tests/kernels/cpu/suite.h"

extern const struct cpu_kernels cpu_kernels_emulated_avx512, cpu_kernels_emulated_avx512_vnni,
    cpu_kernels_emulated_avx512_bf16;

int main(int argc, char **argv)
{
    /* The emulation needs AVX2 too. Each extension runs in the arithmetic that uses it. */
    const struct cpu_subject subjects[] = {
        {"native", "avx2", .threads = 1},
        {"emulated", "avx2", 2, .emulated = &cpu_kernels_emulated_avx512},
        {"emulated with VNNI", "avx2", 2, 1 << ACTIVATIONS_INT8,
         .emulated = &cpu_kernels_emulated_avx512_vnni},
        {"emulated with VNNI and BF16", "avx2", 2, 1 << ACTIVATIONS_BF16,
         .emulated = &cpu_kernels_emulated_avx512_bf16},
    };
    return cpu_conformance_main(argc, argv, subjects, COUNT_OF(subjects));
}
