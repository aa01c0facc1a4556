#include <unistd.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/codes.h"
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

/* No number is rounded to a code here: this is what such rounding is measured against. */
static struct matrix *matrix_create(struct backend *backend, const struct matrix_shape *shape,
                                    struct error *err)
{
    (void)backend, (void)err;
    const size_t stack_inputs = (size_t)MAX(shape->experts, 1) * shape->inputs;
    struct plain_matrix *plain = NEW(struct plain_matrix);
    plain->shape = *shape;
    plain->weights = memory_allocate(stack_inputs * shape->outputs, sizeof(float));
    if (shape->format == MATRIX_CODED && shape->coding.reordered)
        plain->order = NEW_ARRAY(uint32_t, stack_inputs);
    return (struct matrix *)plain;
}

static void decode_record(float *weights, const struct matrix_shape *shape, const uint8_t *record)
{
    const struct record_layout layout = record_layout_for(&shape->coding, shape->inputs);
    for (uint32_t i = 0; i < shape->inputs; i++)
        weights[i] = record_weight(record, &shape->coding, layout, i);
}

static void round_numbers(float *weights, const struct matrix_shape *shape, const void *numbers,
                          enum number_type operand_type)
{
    for (uint32_t i = 0; i < shape->inputs; i++)
        weights[i] = number_rounded(operand_type, number_read(numbers, shape->type, i));
}

static void matrix_fill(struct backend *backend, struct matrix *matrix, uint32_t expert, uint32_t first,
                        uint32_t count, const void *numbers)
{
    struct plain_matrix *plain = (struct plain_matrix *)matrix;
    const struct matrix_shape *shape = &plain->shape;
    CHECK(first % MATRIX_FILL_UNIT == 0 && first + count <= shape->outputs);
    CHECK(count % MATRIX_FILL_UNIT == 0 || first + count == shape->outputs);
    CHECK(expert < MAX(shape->experts, 1));
    for (size_t i = 0; i < count; i++) {
        float *weights = plain->weights + ((size_t)expert * shape->outputs + first + i) * shape->inputs;
        const uint8_t *output = (const uint8_t *)numbers + i * matrix_output_bytes(shape);
        if (shape->format == MATRIX_CODED)
            decode_record(weights, shape, output);
        else
            round_numbers(weights, shape, output, backend->operand_type);
    }
}

static void matrix_reorder(struct backend *backend, struct matrix *matrix, uint32_t expert,
                           const uint32_t *order)
{
    (void)backend;
    struct plain_matrix *plain = (struct plain_matrix *)matrix;
    CHECK(plain->order && expert < MAX(plain->shape.experts, 1));
    memcpy(plain->order + (size_t)expert * plain->shape.inputs, order, plain->shape.inputs * sizeof *order);
}

static void matrix_destroy(struct backend *backend, struct matrix *matrix)
{
    (void)backend;
    struct plain_matrix *plain = (struct plain_matrix *)matrix;
    if (!plain) return;
    free(plain->weights);
    free(plain->order);
    free(plain);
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
    .matrix_reorder = matrix_reorder,
    .matrix_destroy = matrix_destroy,
    .kv_block_bytes = reference_kv_block_bytes,
    .delta_state_floats = reference_delta_state_floats,
    .embed = reference_embed,
    .norm = reference_norm,
    .matmul = reference_matmul,
    .pointwise = reference_pointwise,
    .route = reference_route,
    .grouped_matmul = reference_grouped_matmul,
    .combine = reference_combine,
    .lora = reference_lora,
    .store_kv = reference_store_kv,
    .attention = reference_attention,
    .convolve = reference_convolve,
    .delta_rule = reference_delta_rule,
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
