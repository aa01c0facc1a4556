/* Attention in a context long enough for both sizes of split. */
#include <math.h>

#include "common/memory.h"
#include "kernels/cuda/self_test.h"
#include "kernels/math/formats.h"
#include "kernels/reference/reference.h"
#include "tests/cuda/backend/fixture.h"

/* The last run begins before the boundary at 4608, and ends after it. */
enum { TOKENS = 4612, RUN_ROWS = 7, FIRST_ROW = TOKENS - RUN_ROWS, SIZE = 64, QKV = 3 * SIZE };
enum { BLOCKS = DIVIDE_UP(TOKENS, TOKENS_PER_BLOCK), BLOCK_BYTES = 2 * TOKENS_PER_BLOCK * SIZE * 4 };

struct sequence {
    uint8_t cache[BLOCKS * BLOCK_BYTES];
    uint16_t queries[TOKENS * SIZE], out[RUN_ROWS * SIZE];
    float qkv[TOKENS * QKV];
    uint32_t blocks[BLOCKS];
    struct batch_row rows[TOKENS];
    struct batch_run run;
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

static void store_from(struct backend *backend, struct sequence *device, uint32_t first_row)
{
    backend->ops->store_kv(backend, &(struct store_kv_args){.queries = device->queries + first_row * SIZE,
                                                            .qkv = device->qkv + first_row * QKV,
                                                            .cache = {device->cache, BLOCK_BYTES},
                                                            .heads = {1, 1, SIZE},
                                                            .batch = batch_from(device, first_row)});
}

static struct sequence *store_sequence(struct backend *backend)
{
    struct error err = {0};
    const struct backend_demand demand = {
        .rows = TOKENS, .query_heads = 1, .head_size = SIZE, .context_tokens = TOKENS};
    ck_assert(backend->ops->reserve(backend, &demand, &err));
    struct sequence *host = NEW(struct sequence);
    memset(host->cache, 0xff, sizeof host->cache);
    uint32_t state = 1;
    for (size_t i = 0; i < COUNT_OF(host->qkv); i++) host->qkv[i] = self_test_number(&state);
    for (uint32_t i = 0; i < BLOCKS; i++) host->blocks[i] = BLOCKS - 1 - i;
    for (uint32_t i = 0; i < TOKENS; i++) host->rows[i].position = i;
    host->run.row_count = RUN_ROWS;
    struct sequence *device = copy_to_device(backend, host, sizeof *host);
    free(host);
    store_from(backend, device, 0);
    return device;
}

struct result {
    uint16_t out[RUN_ROWS * SIZE];
};

static struct result attend(struct backend *backend, struct sequence *device, uint32_t window)
{
    struct result result = {0};
    backend->ops->upload(backend, device->out, &result, sizeof result);
    backend->ops->attention(backend, &(struct attention_args){.out = device->out,
                                                              .out_stride = SIZE,
                                                              .queries = device->queries + FIRST_ROW * SIZE,
                                                              .cache = {device->cache, BLOCK_BYTES},
                                                              .heads = {1, 1, SIZE},
                                                              .scale = 0.5F,
                                                              .window = window,
                                                              .batch = batch_from(device, FIRST_ROW)});
    copy_to_host(backend, &result, device->out, sizeof result);
    return result;
}

/* With room in scratch memory for the list of work alone, the splits are merged in registers. */
static struct result attend_unspread(struct backend *backend, struct sequence *device, uint32_t window)
{
    const size_t scratch_bytes = device_of(backend)->scratch_bytes;
    device_of(backend)->scratch_bytes =
        cuda_attention_scratch_bytes(&(struct backend_demand){.rows = RUN_ROWS});
    const struct result result = attend(backend, device, window);
    device_of(backend)->scratch_bytes = scratch_bytes;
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
    static const uint32_t windows[] = {0, 1, 513, 4100},
                          multiprocessor_counts[] = {1, 3, H100_MULTIPROCESSORS};
    struct backend *backend = open_backend(false), *reference = reference_backend_create(NUMBER_BF16);
    struct sequence *device = store_sequence(backend), *mirror = store_sequence(reference);
    for (size_t i = 0; i < COUNT_OF(windows); i++) {
        const struct result expected = attend(reference, mirror, windows[i]);
        const struct result unspread = attend_unspread(backend, device, windows[i]);
        expect_near(&unspread, &expected);
        for (size_t j = 0; j < COUNT_OF(multiprocessor_counts); j++) {
            device_of(backend)->multiprocessors = multiprocessor_counts[j];
            const struct result spread = attend(backend, device, windows[i]);
            ck_assert_mem_eq(&spread, &unspread, sizeof spread);
        }
    }
    backend->ops->release(backend, device);
    reference->ops->release(reference, mirror);
    backend->ops->destroy(backend);
    reference->ops->destroy(reference);
}
END_TEST

START_TEST(a_bad_value_spoils_only_the_rows_that_see_it)
{
    enum { GOOD_ROWS = 5, BAD_ROW = FIRST_ROW + GOOD_ROWS };
    static const float bad_values[] = {NAN, INFINITY, 3.4e38F /* Infinite once it is bf16. */};
    struct backend *backend = open_backend(false);
    struct sequence *device = store_sequence(backend);
    const struct result clean = attend(backend, device, 100);
    for (size_t i = 0; i < COUNT_OF(bad_values); i++) {
        backend->ops->upload(backend, device->qkv + BAD_ROW * QKV + 2 * SIZE, &bad_values[i], sizeof(float));
        store_from(backend, device, FIRST_ROW);
        const struct result found = attend(backend, device, 100);
        ck_assert_mem_eq(found.out, clean.out, GOOD_ROWS * SIZE * sizeof(uint16_t));
        for (uint32_t row = GOOD_ROWS; row < RUN_ROWS; row++)
            ck_assert(isnan(bf16_to_float(found.out[row * SIZE])));
    }
    backend->ops->release(backend, device);
    backend->ops->destroy(backend);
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
    struct sequence *sequence = store_sequence(backend);
    struct crowd *host = NEW(struct crowd), *device = copy_to_device(backend, host, sizeof *host);
    struct crowd_call call = {backend,
                              {.out = device->out,
                               .out_stride = SIZE,
                               .queries = sequence->queries,
                               .cache = {sequence->cache, BLOCK_BYTES},
                               .heads = {1, 1, SIZE},
                               .scale = 0.5F,
                               .batch = {device->rows, device->runs, PADDED_ROWS, PADDED_ROWS, TOKENS,
                                         .tables = {.blocks = sequence->blocks}}}};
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
    backend->ops->release(backend, sequence);
    backend->ops->destroy(backend);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, any_spreading_gives_the_same_bits);
    tcase_add_test(tests, a_long_sequence_among_short_ones_is_spread_by_the_same_graph);
    tcase_add_test(tests, a_bad_value_spoils_only_the_rows_that_see_it);
}
