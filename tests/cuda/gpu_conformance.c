#include "tests/cuda/gpu_conformance.h"

#include "common/numbers.h"
#include "kernels/cuda/cuda.h"
#include "tests/cuda/self_test_once.h"

static struct backend *create(const void *options, struct error *err)
{
    return cuda_backend_create(options, err);
}

int gpu_conformance_main(int argc, char **argv)
{
    const struct subject subjects[] = {
        {"with graphs", create, &(struct cuda_options){.graphs = true}},
        {"without graphs or wgmma", create, &(struct cuda_options){.avoids_wgmma = true}},
    };
    return conformance_main_with_self_test(argc, argv, subjects, COUNT_OF(subjects));
}
