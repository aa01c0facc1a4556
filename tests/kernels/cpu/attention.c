#include "tests/kernels/cpu/attention.h"

#include "kernels/math/numbers.h"
#include "tests/kernels/batches.h"
#include "tests/kernels/cpu/suite.h"

static uint32_t query_width(const struct sequence_shape *shape)
{
    return shape->heads.queries * shape->heads.size;
}

static struct batch rows_from(struct trial *trial, struct sequence_tables tables, uint32_t first)
{
    return batch_create(trial, tables, &(struct piece){0, first, SEQUENCE_POSITIONS - first}, 1,
                        (struct batch_style){0});
}

/* Stores all positions. The result lacks only a place for its output and a choice of rows. */
static struct attention_args store_sequence(struct trial *trial, const struct sequence_shape *shape,
                                            enum number_type type)
{
    const struct head_shape heads = shape->heads;
    const size_t width = query_width(shape), qkv_width = width + (size_t)2 * heads.keys * heads.size;
    float *qkv = random_floats(trial, SEQUENCE_POSITIONS * qkv_width, shape->spread);
    for (size_t i = 0; i < SEQUENCE_POSITIONS * qkv_width; i++)
        if (i % qkv_width >= width) qkv[i] = number_rounded(type, qkv[i]);

    struct backend *backend = trial->backend;
    device_demand(trial, (struct backend_demand){.rows = SEQUENCE_POSITIONS,
                                                 .query_heads = heads.queries,
                                                 .head_size = heads.size,
                                                 .context_tokens = SEQUENCE_POSITIONS});
    const struct sequence_tables tables = tables_create(trial, 1, SEQUENCE_POSITIONS, 1);
    const size_t block_bytes = backend->ops->kv_block_bytes(backend, heads, &trial->reason);
    const struct store_kv_args store = {
        .queries = device_output(trial, NULL, sizeof(float) * SEQUENCE_POSITIONS * width),
        .qkv = qkv,
        .cache = {device_output(trial, NULL, tables.block_stride * block_bytes), block_bytes},
        .heads = heads,
        .batch = rows_from(trial, tables, 0)};
    backend->ops->store_kv(backend, &store);
    return (struct attention_args){.queries = store.queries,
                                   .cache = store.cache,
                                   .heads = heads,
                                   .scale = 0.2F,
                                   .window = shape->window,
                                   .batch = store.batch};
}

static float *attend_from(struct trial *trial, struct attention_args args, uint32_t width, uint32_t first)
{
    const struct grid out =
        grid_create(trial, (struct grid){.rows = SEQUENCE_POSITIONS - first, .width = width}, NULL);
    args.out = out.first, args.out_stride = out.stride;
    args.queries = (const float *)args.queries + (size_t)first * width;
    args.batch = rows_from(trial, args.batch.tables, first);
    trial->backend->ops->attention(trial->backend, &args);
    return grid_read(trial, out);
}

float *attend_to_sequence(struct trial *trial, const struct sequence_shape *shape, enum number_type type)
{
    return attend_from(trial, store_sequence(trial, shape, type), query_width(shape), shape->first_row);
}

/* Every subject has the same bits, and the last rows have theirs in a smaller batch too. */
static void check_same_bits(struct trial *trial, const void *argument)
{
    const struct sequence_shape *shape = argument;
    if (!trial->reference) return;
    const size_t count = sequence_result_count(shape);
    const uint32_t width = query_width(shape);
    const struct attention_args stored = store_sequence(trial, shape, NUMBER_F32);
    const float *results = attend_from(trial, stored, width, shape->first_row);
    for (size_t i = 0; i < count; i++) REQUIRE(trial, fabsf(results[i]) <= 1.02F * shape->spread + 0x1p-24F);
    expect_as_peer(trial, "attention", results, count);
    for (size_t rows = 1; rows <= 5; rows += 2)
        expect_same(trial, "fewer rows",
                    attend_from(trial, stored, width, SEQUENCE_POSITIONS - (uint32_t)rows),
                    results + count - rows * width, rows * width);
}

#define SEQUENCE(name, ...)                                                                \
    {                                                                                      \
        "cpu/attention/" name, SIZE_SMALL, check_same_bits, &(const struct sequence_shape) \
        {                                                                                  \
            __VA_ARGS__                                                                    \
        }                                                                                  \
    }

const struct kernel_case cpu_attention_cases[] = {
    SEQUENCE("plain", {6, 2, 64}, 0, 280, 2),
    SEQUENCE("window", {1, 1, 22}, 37, 200, 2),
    SEQUENCE("wide", {2, 2, 256}, 0, 294, 1),
    SEQUENCE("tiny-probabilities", {7, 1, 80}, 0, 290, 7),
    SEQUENCE("subnormal-halves", {2, 1, 32}, 0, 290, 0x1p-14F),
    SEQUENCE("least-operands", {2, 1, 32}, 0, 290, 0x1p-55F),
    {0},
};
