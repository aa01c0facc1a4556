/* Attention in a context long enough for both sizes of split. */
#include <math.h>

#include "common/memory.h"
#include "kernels/cuda/self_test.h"
#include "kernels/math/formats.h"
#include "kernels/reference/reference.h"
#include "tests/cuda/backend/fixture.h"

/* The last run begins before the boundary at 4608, and ends after it. */
enum { TOKENS = 4612, RUN_ROWS = 7, FIRST_ROW = TOKENS - RUN_ROWS, SIZE = 64, LARGEST_SIZE = 512 };
enum { BLOCKS = DIVIDE_UP(TOKENS, TOKENS_PER_BLOCK) };

/* One head, of which only the rows that the last run sees are stored. */
static const struct scene {
    uint32_t size, window;
    float sink; /* 0 for none. */
} scenes[] = {
    {SIZE, 0, 0}, {SIZE, 1, 0}, {SIZE, 513, 0}, {SIZE, 4100, 0}, {SIZE, 0, 10},           {SIZE, 3, 3},
    {80, 513, 8}, {96, 513, 0}, {128, 513, 9},  {256, 513, 10},  {LARGEST_SIZE, 513, 12},
};

struct sequence {
    uint16_t out[RUN_ROWS * LARGEST_SIZE];
    uint32_t blocks[BLOCKS];
    struct batch_row rows[TOKENS];
    struct batch_run run;
    float sink;
};

/* A scene on a device. */
struct stage {
    struct backend *backend;
    struct scene scene;
    struct sequence *sequence;
    struct kv_layer cache;
    uint32_t first_stored; /* The position with which the next two begin. */
    uint16_t *queries;
    float *qkv;
};

static struct batch batch_from(struct sequence *device, uint32_t first_row)
{
    return (struct batch){.rows = device->rows + first_row,
                          .runs = &device->run,
                          .row_count = TOKENS - first_row,
                          .run_count = 1,
                          .position_limit = TOKENS,
                          .tables = {.blocks = device->blocks}};
}

static uint16_t *query_at(const struct stage *stage, uint32_t row)
{
    return stage->queries + (size_t)(row - stage->first_stored) * stage->scene.size;
}

static float *qkv_at(const struct stage *stage, uint32_t row)
{
    return stage->qkv + (size_t)(row - stage->first_stored) * 3 * stage->scene.size;
}

static void store_from(const struct stage *stage, uint32_t first_row)
{
    const struct store_kv_args args = {.queries = query_at(stage, first_row),
                                       .qkv = qkv_at(stage, first_row),
                                       .cache = stage->cache,
                                       .heads = {1, 1, stage->scene.size},
                                       .batch = batch_from(stage->sequence, first_row)};
    stage->backend->ops->store_kv(stage->backend, &args);
}

static void *nan_on_device(struct backend *backend, size_t bytes)
{
    void *host = memset(NEW_ARRAY(uint8_t, bytes), 0xff, bytes),
         *device = copy_to_device(backend, host, bytes);
    free(host);
    return device;
}

static float *numbers_on_device(struct backend *backend, size_t count)
{
    float *host = NEW_ARRAY(float, count);
    uint32_t state = 1;
    for (size_t i = 0; i < count; i++) host[i] = self_test_number(&state);
    float *device = copy_to_device(backend, host, count * sizeof *host);
    free(host);
    return device;
}

/* The stage owns the back end. The blocks before the window are all one block of NaN. */
static struct stage stage_create(struct backend *backend, struct scene scene)
{
    struct error err = {0};
    const struct backend_demand demand = {
        .rows = TOKENS, .query_heads = 1, .head_size = scene.size, .context_tokens = TOKENS};
    ck_assert(backend->ops->reserve(backend, &demand, &err));
    struct stage stage = {backend, scene, .first_stored = scene.window ? FIRST_ROW + 1 - scene.window : 0};
    const uint32_t own_blocks = BLOCKS - stage.first_stored / TOKENS_PER_BLOCK;
    struct sequence *host = NEW(struct sequence);
    for (uint32_t i = 0; i < BLOCKS; i++) host->blocks[i] = MIN(BLOCKS - 1 - i, own_blocks);
    for (uint32_t i = 0; i < TOKENS; i++) host->rows[i].position = i;
    host->run.row_count = RUN_ROWS;
    host->sink = scene.sink;
    stage.sequence = copy_to_device(backend, host, sizeof *host);
    free(host);

    const size_t numbers = (size_t)(TOKENS - stage.first_stored) * scene.size;
    const size_t block_bytes =
        backend->ops->kv_block_bytes(backend, (struct head_shape){1, 1, scene.size}, &err);
    stage.cache = (struct kv_layer){nan_on_device(backend, (own_blocks + 1) * block_bytes), block_bytes};
    stage.queries = nan_on_device(backend, numbers * sizeof *stage.queries);
    stage.qkv = numbers_on_device(backend, 3 * numbers);
    store_from(&stage, stage.first_stored);
    return stage;
}

static void stage_destroy(const struct stage *stage)
{
    struct backend *backend = stage->backend;
    void *const memory[] = {stage->sequence, stage->cache.blocks, stage->queries, stage->qkv};
    for (size_t i = 0; i < COUNT_OF(memory); i++) backend->ops->release(backend, memory[i]);
    backend->ops->destroy(backend);
}

struct result {
    uint16_t out[RUN_ROWS * LARGEST_SIZE];
};

static struct result attend(const struct stage *stage)
{
    struct backend *backend = stage->backend;
    struct sequence *device = stage->sequence;
    struct result result = {0};
    backend->ops->upload(backend, device->out, &result, sizeof result);
    backend->ops->attention(backend,
                            &(struct attention_args){.out = device->out,
                                                     .out_stride = stage->scene.size,
                                                     .queries = query_at(stage, FIRST_ROW),
                                                     .cache = stage->cache,
                                                     .heads = {1, 1, stage->scene.size},
                                                     .scale = 0.5F,
                                                     .sinks = stage->scene.sink != 0 ? &device->sink : NULL,
                                                     .window = stage->scene.window,
                                                     .batch = batch_from(device, FIRST_ROW)});
    copy_to_host(backend, &result, device->out, sizeof result);
    return result;
}

/* With room in scratch memory for the list of work alone, the splits are merged in registers. */
static struct result attend_unspread(const struct stage *stage)
{
    struct cuda_device *device = device_of(stage->backend);
    const size_t scratch_bytes = device->scratch_bytes;
    device->scratch_bytes = cuda_attention_scratch_bytes(&(struct backend_demand){.rows = RUN_ROWS});
    const struct result result = attend(stage);
    device->scratch_bytes = scratch_bytes;
    return result;
}

static void expect_near(const struct result *found, const struct result *expected)
{
    float error = 0, length = 0;
    for (size_t i = 0; i < COUNT_OF(found->out); i++) {
        error = hypotf(error, bf16_to_float(found->out[i]) - bf16_to_float(expected->out[i]));
        length = hypotf(length, bf16_to_float(expected->out[i]));
    }
    ck_assert_float_le(error, 0.005F * length);
}

START_TEST(any_spreading_gives_the_same_bits)
{
    static const uint32_t multiprocessor_counts[] = {1, 3, H100_MULTIPROCESSORS};
    const struct stage stage = stage_create(open_backend(false), scenes[_i]),
                       mirror = stage_create(reference_backend_create(NUMBER_BF16), scenes[_i]);
    const struct result expected = attend(&mirror), unspread = attend_unspread(&stage);
    expect_near(&unspread, &expected);
    for (size_t i = 0; i < COUNT_OF(multiprocessor_counts); i++) {
        device_of(stage.backend)->multiprocessors = multiprocessor_counts[i];
        const struct result spread = attend(&stage);
        ck_assert_mem_eq(&spread, &unspread, sizeof spread);
    }
    stage_destroy(&stage);
    stage_destroy(&mirror);
}
END_TEST

START_TEST(a_bad_value_spoils_only_the_rows_that_see_it)
{
    enum { GOOD_ROWS = 5, BAD_ROW = FIRST_ROW + GOOD_ROWS };
    static const float bad_values[] = {NAN, INFINITY, 3.4e38F /* Infinite once it is bf16. */};
    const uint32_t size = _i ? LARGEST_SIZE : SIZE;
    const struct stage stage = stage_create(open_backend(false), (struct scene){size, .window = 100});
    const struct result clean = attend(&stage);
    for (size_t i = 0; i < COUNT_OF(bad_values); i++) {
        stage.backend->ops->upload(stage.backend, qkv_at(&stage, BAD_ROW) + 2 * size, &bad_values[i],
                                   sizeof(float));
        store_from(&stage, FIRST_ROW);
        const struct result found = attend(&stage);
        ck_assert_mem_eq(found.out, clean.out, GOOD_ROWS * size * sizeof(uint16_t));
        for (uint32_t at = GOOD_ROWS * size; at < RUN_ROWS * size; at += SIZE)
            ck_assert(isnan(bf16_to_float(found.out[at])));
    }
    stage_destroy(&stage);
}
END_TEST

/* Decoding rows, each with a run of its own, and then padding. One is at the end of the sequence. */
enum { CROWD_ROWS = 140, PADDED_ROWS = 300, LONG_ROW = 77 };

struct crowd {
    uint16_t out[PADDED_ROWS * SIZE];
    struct batch_row rows[PADDED_ROWS];
    struct batch_run runs[PADDED_ROWS];
};

struct crowd_call {
    struct backend *backend;
    struct attention_args args;
};

static void attend_crowd(void *context)
{
    const struct crowd_call *call = context;
    call->backend->ops->attention(call->backend, &call->args);
}

static void replay_crowd(struct crowd_call *call, struct crowd *device, uint32_t long_position,
                         struct crowd *host)
{
    memset(host, 0, sizeof *host);
    for (uint32_t i = 0; i < PADDED_ROWS; i++) host->rows[i].slot = SLOT_NONE;
    for (uint32_t i = 0; i < CROWD_ROWS; i++) {
        host->rows[i] = (struct batch_row){0, i == LONG_ROW ? long_position : i % 32};
        host->runs[i] = (struct batch_run){i, 1};
    }
    call->backend->ops->upload(call->backend, device, host, sizeof *host);
    call->backend->ops->replay(call->backend, 0, attend_crowd, call);
    copy_to_host(call->backend, host, device, sizeof *host);
}

/* The graph is recorded while all are short, so only the device can know of the long one. */
START_TEST(a_long_sequence_among_short_ones_is_spread_by_the_same_graph)
{
    struct backend *backend = open_backend(true);
    const struct stage stage = stage_create(backend, (struct scene){.size = SIZE});
    struct crowd *host = NEW(struct crowd), *device = copy_to_device(backend, host, sizeof *host);
    struct crowd_call call = {backend,
                              {.out = device->out,
                               .out_stride = SIZE,
                               .queries = stage.queries,
                               .cache = stage.cache,
                               .heads = {1, 1, SIZE},
                               .scale = 0.5F,
                               .batch = {device->rows, device->runs, PADDED_ROWS, PADDED_ROWS, TOKENS,
                                         .tables = {.blocks = stage.sequence->blocks}}}};
    /* As many pieces as an H100 wants for each of eight key heads. */
    device_of(backend)->multiprocessors = H100_MULTIPROCESSORS / 8;
    emulator_take_load();
    replay_crowd(&call, device, 511, host);
    const uint64_t short_split_products = emulator_take_load().busiest_block_products;
    replay_crowd(&call, device, TOKENS - 1, host);
    /* No block has more than a long split, which is four short ones. */
    ck_assert_uint_le(emulator_take_load().busiest_block_products, 4 * short_split_products);

    struct crowd *whole = NEW(struct crowd);
    device_forget_graphs(device_of(backend));
    device_of(backend)->scratch_bytes =
        cuda_attention_scratch_bytes(&(struct backend_demand){.rows = PADDED_ROWS});
    replay_crowd(&call, device, TOKENS - 1, whole);
    ck_assert_uint_gt(emulator_take_load().busiest_block_products, TOKENS / 128 * short_split_products);
    ck_assert_mem_eq(host->out, whole->out, sizeof host->out);

    free(host);
    free(whole);
    backend->ops->release(backend, device);
    stage_destroy(&stage);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, any_spreading_gives_the_same_bits, 0, COUNT_OF(scenes));
    tcase_add_test(tests, a_long_sequence_among_short_ones_is_spread_by_the_same_graph);
    tcase_add_loop_test(tests, a_bad_value_spoils_only_the_rows_that_see_it, 0, 2);
}
