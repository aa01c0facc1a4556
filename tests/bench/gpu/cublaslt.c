#include "tests/bench/gpu/cublaslt.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "common/memory.h"

#define CHECK_CUBLAS(call) CHECK((call) == CUBLAS_STATUS_SUCCESS)

static const size_t WORKSPACE_BYTES = 32 << 20; /* What NVIDIA advises for an H100. */

#define FUNCTIONS(X)                \
    X(Create)                       \
    X(Destroy)                      \
    X(Matmul)                       \
    X(MatmulAlgoGetHeuristic)       \
    X(MatmulDescCreate)             \
    X(MatmulDescDestroy)            \
    X(MatmulDescSetAttribute)       \
    X(MatmulPreferenceCreate)       \
    X(MatmulPreferenceDestroy)      \
    X(MatmulPreferenceSetAttribute) \
    X(MatrixLayoutCreate)           \
    X(MatrixLayoutDestroy)

#define DECLARE(name) __typeof__(&cublasLt##name) name; // NOLINT(bugprone-macro-parentheses): it is a name.
static struct {
    FUNCTIONS(DECLARE)
} library;

static bool find(void *handle, const char *name, void *function)
{
    void *address = dlsym(handle, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

bool yardstick_load(const char *name)
{
    char usual_name[32];
    snprintf(usual_name, sizeof usual_name, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    void *handle = dlopen(name ? name : usual_name, RTLD_NOW | RTLD_LOCAL);
#define FIND(name) &&find(handle, "cublasLt" #name, &library.name)
    if (handle FUNCTIONS(FIND)) return true;
    fprintf(stderr, "%s\n", dlerror());
    return false;
}

struct yardstick {
    struct backend *backend;
    void *workspace;
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t weights, in, out;
    cublasLtMatmulHeuristicResult_t choice;
};

static void choose_algorithm(struct yardstick *yardstick)
{
    cublasLtMatmulPreference_t preference;
    int found = 0;
    CHECK_CUBLAS(library.MatmulPreferenceCreate(&preference));
    CHECK_CUBLAS(library.MatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                      &WORKSPACE_BYTES, sizeof WORKSPACE_BYTES));
    CHECK_CUBLAS(library.MatmulAlgoGetHeuristic(yardstick->handle, yardstick->operation, yardstick->weights,
                                                yardstick->in, yardstick->out, yardstick->out, preference, 1,
                                                &yardstick->choice, &found));
    CHECK(found == 1);
    library.MatmulPreferenceDestroy(preference);
}

/* cuBLAS counts in columns, so it sees each matrix transposed, and computes weights * in^T. */
struct yardstick *yardstick_create(const struct bench *bench, uint32_t rows, uint32_t outputs,
                                   uint32_t inputs)
{
    struct yardstick *yardstick = NEW(struct yardstick);
    const cublasOperation_t transposed = CUBLAS_OP_T;
    yardstick->backend = bench->backend;
    yardstick->workspace = bench_allocate(bench, WORKSPACE_BYTES);
    CHECK_CUBLAS(library.Create(&yardstick->handle));
    CHECK_CUBLAS(library.MatmulDescCreate(&yardstick->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    CHECK_CUBLAS(library.MatmulDescSetAttribute(yardstick->operation, CUBLASLT_MATMUL_DESC_TRANSA,
                                                &transposed, sizeof transposed));
    CHECK_CUBLAS(library.MatrixLayoutCreate(&yardstick->weights, CUDA_R_16BF, inputs, outputs, inputs));
    CHECK_CUBLAS(library.MatrixLayoutCreate(&yardstick->in, CUDA_R_16BF, inputs, rows, inputs));
    CHECK_CUBLAS(library.MatrixLayoutCreate(&yardstick->out, CUDA_R_32F, outputs, rows, outputs));
    choose_algorithm(yardstick);
    return yardstick;
}

void yardstick_multiply(struct yardstick *yardstick, float *out, const void *in, const void *weights)
{
    const float one = 1, zero = 0;
    CHECK_CUBLAS(library.Matmul(yardstick->handle, yardstick->operation, &one, weights, yardstick->weights,
                                in, yardstick->in, &zero, out, yardstick->out, out, yardstick->out,
                                &yardstick->choice.algo, yardstick->workspace, WORKSPACE_BYTES,
                                device_of(yardstick->backend)->stream));
}

void yardstick_destroy(struct yardstick *yardstick)
{
    yardstick->backend->ops->release(yardstick->backend, yardstick->workspace);
    library.MatrixLayoutDestroy(yardstick->weights);
    library.MatrixLayoutDestroy(yardstick->in);
    library.MatrixLayoutDestroy(yardstick->out);
    library.MatmulDescDestroy(yardstick->operation);
    library.Destroy(yardstick->handle);
    free(yardstick);
}
