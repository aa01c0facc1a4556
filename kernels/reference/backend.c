#include <unistd.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/numbers.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/reference.h"

enum { ALIGNMENT_BYTES = 256 };

static void destroy(struct backend *backend)
{
    free(backend);
}

static bool reserve(struct backend *backend, const struct backend_demand *demand, struct error *err)
{
    (void)backend, (void)demand, (void)err;
    return true;
}

static size_t free_bytes(struct backend *backend)
{
    (void)backend;
    return (size_t)sysconf(_SC_AVPHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

static void *allocate(struct backend *backend, size_t bytes, struct error *err)
{
    (void)backend;
    void *memory = NULL;
    if (posix_memalign(&memory, ALIGNMENT_BYTES, MAX(bytes, 1)) == 0) return memset(memory, 0, bytes);
    error_set(err, ERROR_INTERNAL, "reference: no memory for %zu bytes", bytes);
    return NULL;
}

static void release(struct backend *backend, void *memory)
{
    (void)backend;
    free(memory);
}

static void transfer(struct backend *backend, void *to, const void *from, size_t bytes)
{
    (void)backend;
    if (bytes > 0) memcpy(to, from, bytes);
}

static bool finish(struct backend *backend, struct error *err)
{
    (void)backend, (void)err;
    return true;
}

/* A low-bit matrix keeps all its bits here: it is what the approximation is measured against. */
static struct matrix *matrix_create(struct backend *backend, const struct matrix_shape *shape,
                                    struct error *err)
{
    (void)err;
    struct plain_matrix *plain = NEW(struct plain_matrix);
    plain->shape = *shape;
    plain->operands = memory_allocate((size_t)MAX(shape->experts, 1) * shape->outputs * shape->inputs,
                                      number_bytes(backend->operand_type));
    return (struct matrix *)plain;
}

static void matrix_fill(struct backend *backend, struct matrix *matrix, uint32_t expert, uint32_t first,
                        uint32_t count, const void *numbers)
{
    struct plain_matrix *plain = (struct plain_matrix *)matrix;
    CHECK(first % MATRIX_FILL_UNIT == 0 && first + count <= plain->shape.outputs);
    CHECK(count % MATRIX_FILL_UNIT == 0 || first + count == plain->shape.outputs);
    CHECK(expert < MAX(plain->shape.experts, 1));
    const size_t inputs = plain->shape.inputs, first_row = (size_t)expert * plain->shape.outputs + first;
    for (size_t i = 0; i < count * inputs; i++)
        number_write(plain->operands, backend->operand_type, first_row * inputs + i,
                     number_read(numbers, plain->shape.type, i));
}

static void matrix_destroy(struct backend *backend, struct matrix *matrix)
{
    (void)backend;
    if (!matrix) return;
    free(((struct plain_matrix *)matrix)->operands);
    free(matrix);
}

static const struct backend_ops reference_ops = {
    .destroy = destroy,
    .reserve = reserve,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate,
    .release_staging = release,
    .upload = transfer,
    .download = transfer,
    .finish = finish,
    .matrix_create = matrix_create,
    .matrix_fill = matrix_fill,
    .matrix_destroy = matrix_destroy,
    .kv_block_bytes = reference_kv_block_bytes,
    .embed = reference_embed,
    .norm = reference_norm,
    .matmul = reference_matmul,
    .pointwise = reference_pointwise,
    .route = reference_route,
    .grouped_matmul = reference_grouped_matmul,
    .combine = reference_combine,
    .store_kv = reference_store_kv,
    .attention = reference_attention,
    .sample = reference_sample,
    .accept = reference_accept,
    .update = reference_update,
    .copy = reference_copy,
    .move = reference_move,
};

struct backend *reference_backend_create(enum number_type operand_type)
{
    const struct backend backend = {
        .ops = &reference_ops,
        .operand_type = operand_type,
        .shares_host_memory = true,
        .description = "reference",
        .arithmetic = "reference",
    };
    return memory_duplicate(&backend, sizeof backend);
}
