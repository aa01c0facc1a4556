/* The conformance suite on the emulator. Every order of threads must give the same bits, with wgmma or
 * without. */
#include <stdio.h>

#include "common/numbers.h"
#include "kernels/cuda/cuda.h"
#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/self_test_once.h"
#include "tests/kernels/conformance.h"

struct manner {
    enum emulator_order order;
    bool avoids_wgmma;
};

static struct backend *create(const void *context, struct error *err)
{
    const struct manner *manner = context;
    emulator_set_order(manner->order);
    return cuda_backend_create(&(struct cuda_options){.graphs = true, .avoids_wgmma = manner->avoids_wgmma},
                               err);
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
