#include "tests/kernels/device.h"

#include "common/check.h"
#include "common/numbers.h"
#include "kernels/math/codes.h"
#include "kernels/math/numbers.h"

enum { GUARD_BYTES = 256 }; /* Keeps the back end's alignment. */

/* Holds either memory or a matrix. */
struct allocation {
    struct allocation *next;
    struct matrix *matrix;
    char *memory;        /* From the first guard on. */
    const char *initial; /* On the host, guards and all. */
    size_t bytes;        /* Between the guards. */
    bool is_input;
};

static struct allocation *add_allocation(struct trial *trial)
{
    struct allocation *allocation = ARENA_NEW(&trial->arena, struct allocation);
    allocation->next = trial->allocations;
    return trial->allocations = allocation;
}

static void require_success(struct trial *trial, bool succeeded, const struct error *err)
{
    if (!succeeded) trial_fail(trial, "the back end failed: %s", err->message);
}

static void finish(struct trial *trial)
{
    struct error err;
    require_success(trial, trial->backend->ops->finish(trial->backend, &err), &err);
}

void device_demand(struct trial *trial, struct backend_demand demand)
{
    struct error err;
    require_success(trial, trial->backend->ops->reserve(trial->backend, &demand, &err), &err);
}

void device_write(struct trial *trial, void *to, const void *data, size_t bytes)
{
    trial->backend->ops->upload(trial->backend, to, data, bytes);
    finish(trial);
}

void *device_read(struct trial *trial, const void *from, size_t bytes)
{
    void *data = TRIAL_ARRAY(trial, char, bytes);
    trial->backend->ops->download(trial->backend, data, from, bytes);
    finish(trial);
    return data;
}

static char *poison(struct trial *trial, size_t bytes)
{
    CHECK(bytes % 2 == 0);
    uint16_t *halves = TRIAL_ARRAY(trial, uint16_t, bytes / 2);
    for (size_t i = 0; i < bytes / 2; i++) halves[i] = (uint16_t)POISON_WORD;
    return (char *)halves;
}

static void *allocate(struct trial *trial, const void *data, size_t bytes, bool is_input)
{
    const size_t guarded_bytes = GUARD_BYTES + bytes + GUARD_BYTES;
    struct error err;
    char *memory = trial->backend->ops->allocate(trial->backend, guarded_bytes, &err);
    require_success(trial, memory != NULL, &err);
    char *initial = poison(trial, guarded_bytes);
    if (data) memcpy(initial + GUARD_BYTES, data, bytes);

    struct allocation *allocation = add_allocation(trial);
    allocation->memory = memory;
    allocation->initial = initial;
    allocation->bytes = bytes;
    allocation->is_input = is_input;
    device_write(trial, memory, initial, guarded_bytes);
    return memory + GUARD_BYTES;
}

const void *device_input(struct trial *trial, const void *data, size_t bytes)
{
    return allocate(trial, data, bytes, true);
}

void *device_output(struct trial *trial, const void *data, size_t bytes)
{
    return allocate(trial, data, bytes, false);
}

const float *device_floats(struct trial *trial, const float *floats, size_t count)
{
    return device_input(trial, floats, count * sizeof(float));
}

const uint32_t *device_words(struct trial *trial, const uint32_t *words, size_t count)
{
    return device_input(trial, words, count * sizeof(uint32_t));
}

const void *device_operands(struct trial *trial, const float *floats, size_t count)
{
    const enum number_type type = trial->backend->operand_type;
    return device_input(trial, numbers_from_floats(trial, type, floats, count), count * number_bytes(type));
}

struct matrix *device_empty_matrix(struct trial *trial, const struct matrix_shape *shape)
{
    struct matrix *matrix = trial->backend->ops->matrix_create(trial->backend, shape, &trial->reason);
    if (!matrix) trial_skip(trial);
    return add_allocation(trial)->matrix = matrix;
}

void device_fill(struct trial *trial, struct matrix *matrix, const struct matrix_shape *shape,
                 uint32_t expert, const void *outputs)
{
    const size_t output_bytes = matrix_output_bytes(shape);
    for (uint32_t first = 0, units = 1; first < shape->outputs; units++) {
        const uint32_t count = MIN(units * MATRIX_FILL_UNIT, shape->outputs - first);
        void *piece = arena_allocate(&trial->arena, count, output_bytes);
        memcpy(piece, (const char *)outputs + first * output_bytes, count * output_bytes);
        trial->backend->ops->matrix_fill(trial->backend, matrix, expert, first, count, piece);
        memset(piece, 0xff, count * output_bytes); /* The caller may reuse it at once. */
        first += count;
    }
}

const struct matrix *device_matrix(struct trial *trial, struct matrix_shape shape, const float *weights)
{
    struct matrix *matrix = device_empty_matrix(trial, &shape);
    const size_t count = (size_t)shape.outputs * shape.inputs;
    /* Backwards, so that an expert that spills into the next is noticed. */
    for (uint32_t expert = MAX(shape.experts, 1); expert-- > 0;)
        device_fill(trial, matrix, &shape, expert,
                    numbers_from_floats(trial, shape.type, weights + expert * count, count));
    return matrix;
}

/* ---- Grids */

static size_t grid_bytes(struct grid grid)
{
    return (size_t)grid.rows * grid.stride * number_bytes(grid.type);
}

struct grid grid_create(struct trial *trial, struct grid shape, const float *floats)
{
    struct grid grid = shape;
    grid.stride = grid.margin + grid.width;
    char *numbers = poison(trial, grid_bytes(grid));
    for (size_t row = 0; floats && row < grid.rows; row++)
        for (size_t i = 0; i < grid.width; i++)
            number_write(numbers, grid.type, row * grid.stride + grid.margin + i,
                         floats[row * grid.width + i]);
    grid.first =
        (char *)device_output(trial, numbers, grid_bytes(grid)) + grid.margin * number_bytes(grid.type);
    return grid;
}

float *grid_read(struct trial *trial, struct grid grid)
{
    const size_t margin_bytes = grid.margin * number_bytes(grid.type);
    const char *numbers = device_read(trial, (char *)grid.first - margin_bytes, grid_bytes(grid));
    const char *margin = poison(trial, margin_bytes);
    float *floats = TRIAL_ARRAY(trial, float, (size_t)grid.rows *grid.width);
    for (size_t row = 0; row < grid.rows; row++, numbers += grid.stride * number_bytes(grid.type)) {
        if (memcmp(numbers, margin, margin_bytes) != 0)
            trial_fail(trial, "a kernel wrote into the gap before row %zu", row);
        for (size_t i = 0; i < grid.width; i++)
            floats[row * grid.width + i] = number_read(numbers, grid.type, grid.margin + i);
    }
    return floats;
}

/* ---- The end of a trial */

static void check_stretch(struct trial *trial, const struct allocation *allocation, size_t offset,
                          size_t bytes, const char *where)
{
    if (memcmp(device_read(trial, allocation->memory + offset, bytes), allocation->initial + offset, bytes) !=
        0)
        trial_fail(trial, "a kernel wrote %s of %zu bytes", where, allocation->bytes);
}

void device_check_untouched(struct trial *trial)
{
    for (const struct allocation *each = trial->allocations; each; each = each->next) {
        if (each->matrix) continue;
        check_stretch(trial, each, 0, GUARD_BYTES, "before an allocation");
        check_stretch(trial, each, GUARD_BYTES + each->bytes, GUARD_BYTES, "after an allocation");
        if (each->is_input) check_stretch(trial, each, GUARD_BYTES, each->bytes, "into an input");
    }
}

void device_release_all(struct trial *trial)
{
    struct backend *backend = trial->backend;
    for (; trial->allocations; trial->allocations = trial->allocations->next) {
        if (trial->allocations->matrix)
            backend->ops->matrix_destroy(backend, trial->allocations->matrix);
        else
            backend->ops->release(backend, trial->allocations->memory);
    }
}
