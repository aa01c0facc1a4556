#include "common/numbers.h"
#include "tests/kernels/batches.h"
#include "tests/kernels/cases/cases.h"

enum { SLOTS = 3, POSITIONS = 70, ROWS = 41, MARGIN = 8 };

struct embed_shape {
    uint32_t vocabulary, width;
    enum number_type type;
    bool positions;
};

static const struct matrix *random_table(struct trial *trial, const struct embed_shape *shape, uint32_t rows)
{
    const struct matrix_shape matrix = {rows, shape->width, rows, .type = shape->type};
    return device_matrix(trial, matrix, random_factors(trial, (size_t)rows * shape->width, 1));
}

static void check_embed(struct trial *trial, const void *argument)
{
    const struct embed_shape *shape = argument;
    static const struct piece pieces[] = {{2, 0, 1}, {0, POSITIONS - 35, 35}, {1, 14, 5}};
    device_demand(trial, (struct backend_demand){.rows = ROWS + PADDING_ROWS});
    /* A fifth of the tokens lie past the table. */
    const struct sequence_tables tables = tables_create(trial, SLOTS, POSITIONS, shape->vocabulary * 5 / 4);
    const struct grid out = grid_create(
        trial, (struct grid){NUMBER_F32, ROWS + PADDING_ROWS, shape->width, .margin = MARGIN}, NULL);

    struct embed_args args = {.out = out.first, .out_stride = out.stride};
    args.table = random_table(trial, shape, shape->vocabulary);
    if (shape->positions) args.positions = random_table(trial, shape, POSITIONS);
    args.batch = batch_create(trial, tables, pieces, COUNT_OF(pieces), (struct batch_style){.padded = true});
    trial->backend->ops->embed(trial->backend, &args);
    expect_close(trial, "embeddings", grid_read(trial, out), (size_t)ROWS * shape->width,
                 (struct tolerance){0, 0});
}

const struct kernel_case embed_cases[] = {
    {"embed/bf16", SIZE_SMALL, check_embed, &(const struct embed_shape){301, 192, NUMBER_BF16, false}},
    {"embed/f16", SIZE_SMALL, check_embed, &(const struct embed_shape){64, 96, NUMBER_F16, true}},
    {"embed/f32", SIZE_SMALL, check_embed, &(const struct embed_shape){77, 768, NUMBER_F32, true}},
    {"embed/ragged", SIZE_SMALL, check_embed, &(const struct embed_shape){19, 37, NUMBER_BF16, true}},
    {0},
};
