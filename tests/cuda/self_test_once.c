#include "tests/cuda/self_test_once.h"

#include <stdio.h>

#include "kernels/cuda/self_test.h"

static bool in_suite, has_run, has_failed;

// NOLINTBEGIN(bugprone-reserved-identifier): the names are the linker's.
bool __real_cuda_self_test(struct backend *backend, struct error *err);
bool __wrap_cuda_self_test(struct backend *backend, struct error *err);

bool __wrap_cuda_self_test(struct backend *backend, struct error *err)
{
    if (!in_suite) return __real_cuda_self_test(backend, err);
    if (has_run) return true;
    has_run = true;
    has_failed = !__real_cuda_self_test(backend, err);
    if (has_failed)
        printf("FAIL self-test: %s\n", err->message);
    else
        puts("ok   self-test");
    return true;
}
// NOLINTEND(bugprone-reserved-identifier)

int conformance_main_with_self_test(int argc, char **argv, const struct subject *subjects,
                                    uint32_t subject_count)
{
    in_suite = true;
    const int status = conformance_main(argc, argv, subjects, subject_count);
    return has_failed ? CONFORMANCE_FAILED : status;
}
