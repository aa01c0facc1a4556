#include "tests/bench/kernels/made_up.h"

#include "common/check.h"
#include "common/numbers.h"
#include "kernels/math/numbers.h"

void *allocate_or_stop(struct backend *backend, size_t bytes)
{
    struct error err;
    void *memory = backend->ops->allocate(backend, bytes, &err);
    CHECK(memory);
    return memory;
}

void *made_up_numbers(struct backend *backend, enum number_type type, size_t count, float largest)
{
    void *numbers = allocate_or_stop(backend, count * number_bytes(type));
    uint32_t state = (uint32_t)count;
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        number_write(numbers, type, i, largest * ((float)state * 0x1p-31F - 1));
    }
    return numbers;
}

struct matrix *made_up_matrix(struct backend *backend, struct matrix_shape shape, const void *numbers)
{
    struct error err;
    struct matrix *matrix = backend->ops->matrix_create(backend, &shape, &err);
    CHECK(matrix);
    for (uint32_t expert = 0; expert < MAX(shape.experts, 1); expert++)
        backend->ops->matrix_fill(backend, matrix, expert, 0, shape.outputs, numbers);
    return matrix;
}
