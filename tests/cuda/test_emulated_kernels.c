/* The conformance suite on the emulator. Every order of threads must give the same bits, with wgmma or
 * without. */
#include <stdio.h>

#include "common/numbers.h"
#include "kernels/cuda/device.h"
#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/self_test_once.h"
#include "tests/kernels/conformance.h"

enum { LEAST_SHARED_BYTES = 99 << 10 }; /* Of any supported GPU: sm_89 and sm_120. */

struct manner {
    enum emulator_order order;
    bool avoids_wgmma;
};

static struct backend *create(const void *context, struct error *err)
{
    const struct manner *manner = context;
    emulator_set_order(manner->order);
    const struct cuda_options options = {.graphs = true, .avoids_wgmma = manner->avoids_wgmma};
    struct backend *backend = cuda_backend_create(&options, err);
    if (backend && manner->avoids_wgmma) device_of(backend)->block_shared_bytes = LEAST_SHARED_BYTES;
    return backend;
}

int main(int argc, char **argv)
{
    const struct subject subjects[] = {
        {"random order", create, &(struct manner){.order = EMULATOR_RANDOM}},
        {"forward order, without wgmma", create, &(struct manner){EMULATOR_FORWARD, .avoids_wgmma = true}},
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) /* Which find the same in any order. */
        {"reverse order", create, &(struct manner){.order = EMULATOR_REVERSE}},
#endif
    };
    const int status = conformance_main_with_self_test(argc, argv, subjects, COUNT_OF(subjects));
    const struct emulator_counts counts = emulator_read_counts();
    if (counts.conflicted_loads == 0) return status;
    printf("FAIL: %ju of %ju matrix loads had a bank conflict\n", (uintmax_t)counts.conflicted_loads,
           (uintmax_t)counts.matrix_loads);
    return CONFORMANCE_FAILED;
}
