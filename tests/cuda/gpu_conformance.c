/* The conformance suite on a real GPU, with graphs and without. */
#include "common/numbers.h"
#include "kernels/cuda/cuda.h"
#include "tests/cuda/self_test_once.h"
#include "tests/kernels/conformance.h"

static struct backend *create(const void *options, struct error *err)
{
    return cuda_backend_create(options, err);
}

int main(int argc, char **argv)
{
    const struct subject subjects[] = {
        {"with graphs", create, &(struct cuda_options){.graphs = true}},
        {"without graphs", create, &(struct cuda_options){.graphs = false}},
    };
    return with_self_test(conformance_main(argc, argv, subjects, COUNT_OF(subjects)));
}
