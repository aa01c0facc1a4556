/* The host's side: graphs, failures, refusals, and weights that arrive in several pieces. */
#include "common/memory.h"
#include "kernels/cuda/graphs.h"
#include "tests/cuda/backend/fixture.h"

/* Work that copies one word to the next, and counts how often it is asked for. */
struct copier {
    struct backend *backend;
    uint32_t *words;
    uint32_t calls;
};

static void copy_word(void *context)
{
    struct copier *copier = context;
    copier->calls++;
    copier->backend->ops->copy(
        copier->backend,
        &(struct copy_args){
            .to = copier->words + 1, .from = copier->words, .row_bytes = sizeof(uint32_t), .rows = 1},
        1);
}

/* Returns whether the work had to be recorded. */
static bool replay_records(struct copier *copier, uint32_t key)
{
    struct backend *backend = copier->backend;
    const uint32_t calls = copier->calls;
    uint32_t words[2] = {key + 1, 0};
    backend->ops->upload(backend, copier->words, words, sizeof words);
    backend->ops->replay(backend, key, copy_word, copier);
    copy_to_host(backend, words, copier->words, sizeof words);
    ck_assert_uint_eq(words[1], key + 1);
    return copier->calls > calls;
}

START_TEST(graphs_are_kept_until_they_are_oldest_or_scratch_moves)
{
    struct backend *backend = open_backend(true);
    struct copier copier = {backend, copy_to_device(backend, (uint32_t[2]){0}, 2 * sizeof(uint32_t)), 0};
    for (uint32_t key = 0; key < MAX_GRAPHS; key++) ck_assert(replay_records(&copier, key));
    ck_assert(!replay_records(&copier, 0));
    ck_assert(replay_records(&copier, MAX_GRAPHS));
    ck_assert(!replay_records(&copier, 0));
    ck_assert(replay_records(&copier, 1));

    struct error err = {0};
    const struct backend_demand demand = {
        .rows = 64, .query_heads = 8, .head_size = 64, .context_tokens = 4096};
    ck_assert(backend->ops->reserve(backend, &demand, &err));
    ck_assert(replay_records(&copier, 0));
    ck_assert(backend->ops->reserve(backend, &demand, &err));
    ck_assert(!replay_records(&copier, 0));
    backend->ops->release(backend, copier.words);
    backend->ops->destroy(backend);
}
END_TEST

START_TEST(refusals_do_no_harm_but_a_failure_is_kept)
{
    struct error err = {0};
    ck_assert_ptr_null(cuda_backend_create(&(struct cuda_options){.device = 99}, &err));
    expect_message(&err, "GPU 99 does not exist");

    struct backend *backend = open_backend(false);
    ck_assert(!backend->ops->replay);
    ck_assert_ptr_null(backend->ops->allocate(backend, (size_t)1 << 40, &err));
    expect_message(&err, "1048576 MiB more are needed");
    const struct matrix_shape odd = {.outputs = 16, .inputs = 12, .whole_outputs = 16};
    ck_assert_ptr_null(backend->ops->matrix_create(backend, &odd, &err));
    expect_message(&err, "a matrix of 12 inputs");
    ck_assert_uint_eq(backend->ops->kv_block_bytes(backend, (struct head_shape){1, 1, 48}, &err), 0);
    expect_message(&err, "head size 48");
    struct copier copier = {backend, copy_to_device(backend, (uint32_t[2]){0}, 2 * sizeof(uint32_t)), 0};
    copy_word(&copier);
    finish(backend);

    uint32_t too_many[3] = {0};
    backend->ops->upload(backend, copier.words, too_many, sizeof too_many);
    for (int attempt = 0; attempt < 2; attempt++) {
        ck_assert(!backend->ops->finish(backend, &err));
        expect_message(&err, "copying to or from the host");
    }
    backend->ops->release(backend, copier.words);
    backend->ops->destroy(backend);
}
END_TEST

START_TEST(scratch_is_bounded_at_any_context)
{
    const struct backend_demand demand = {
        .rows = 8192, .query_heads = 128, .head_size = 128, .context_tokens = 1 << 24};
    ck_assert_uint_eq(cuda_attention_scratch_bytes(&demand), 256 << 20);
}
END_TEST

/* Just over the 16 MiB that pass through the device at once. */
enum { LARGE_OUTPUTS = 1030, LARGE_INPUTS = 4096 };

struct lookup {
    uint32_t token;
    struct batch_row row;
    float out[LARGE_INPUTS];
};

START_TEST(a_large_fill_keeps_every_piece)
{
    struct backend *backend = open_backend(false);
    struct error err = {0};
    const struct matrix_shape shape = {LARGE_OUTPUTS, LARGE_INPUTS, LARGE_OUTPUTS, .type = NUMBER_F32};
    struct matrix *table = backend->ops->matrix_create(backend, &shape, &err);
    float *numbers = NEW_ARRAY(float, (size_t)LARGE_OUTPUTS *LARGE_INPUTS);
    for (size_t i = 0; i < (size_t)LARGE_OUTPUTS * LARGE_INPUTS; i++) numbers[i] = (float)(i % 251);
    backend->ops->matrix_fill(backend, table, 0, 0, LARGE_OUTPUTS, numbers);

    static const uint32_t tokens[] = {0, 1023, 1024, LARGE_OUTPUTS - 1};
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        struct lookup host = {.token = tokens[i]}, *device = copy_to_device(backend, &host, sizeof host);
        const struct batch batch = {
            .rows = &device->row, .row_count = 1, .tables = {.tokens = &device->token}};
        backend->ops->embed(backend,
                            &(struct embed_args){.out = device->out, .table = table, .batch = batch});
        copy_to_host(backend, &host, device, sizeof host);
        ck_assert_mem_eq(host.out, numbers + (size_t)tokens[i] * LARGE_INPUTS, sizeof host.out);
        backend->ops->release(backend, device);
    }
    free(numbers);
    backend->ops->matrix_destroy(backend, table);
    backend->ops->destroy(backend);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, graphs_are_kept_until_they_are_oldest_or_scratch_moves);
    tcase_add_test(tests, refusals_do_no_harm_but_a_failure_is_kept);
    tcase_add_test(tests, scratch_is_bounded_at_any_context);
    tcase_add_test(tests, a_large_fill_keeps_every_piece);
}
