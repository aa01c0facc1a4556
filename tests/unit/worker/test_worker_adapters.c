#include "tests/unit/unit.h"
#include "tests/unit/worker/seeded_adapter.h"

enum { ROWS = 64, PROMPT = 7, MATRICES = 2 * 4 + 1 };

static const struct seeded_adapter ADAPTERS[] = {
    {1, .rank = 8}, {2, 4, "q_proj"}, {3, .rank = 3}, {4, 8, "lm_head"}, {5, 8, "mlp"}, {6, .rank = 1},
};

/* ---- Layouts */

static struct weight_part part_of(const char *module, uint32_t outputs, uint32_t first, uint32_t count)
{
    return (struct weight_part){module, outputs, {first, count}};
}

static void assert_laid_out(const char *image, struct relative_term term, struct lora_source source,
                            const struct lora_matrix *matrix, uint32_t index)
{
    const struct lora_part part = matrix->parts[index % matrix->part_count];
    const uint32_t expert = index / matrix->part_count;
    const struct lora_shape shape = source.shape(source.context, part.target, expert);
    ck_assert_uint_eq(term.rank, shape.rank);
    if (term.rank == 0) return;
    struct lora_factors factors;
    ck_assert(source.read(source.context, part.target, expert, &factors, NULL));
    ck_assert_float_eq(term.scale, shape.scale);
    ck_assert_mem_eq(image + term.a_bytes, factors.a, sizeof(float) * shape.rank * matrix->inputs);
    const float *b = (const float *)(image + term.b_bytes);
    for (size_t row = 0; row < shape.rank; row++)
        for (size_t output = 0; output < part.taken.count; output++)
            ck_assert_float_eq(*b++, factors.b[(part.taken.first + output) * shape.rank + row]);
}

/* A rank that holds all, and one with the least: a fused module, values that are the keys, and a stack. */
START_TEST(a_share_has_its_own_outputs_and_fits_the_size_that_all_ranks_have)
{
    static const char *const modules[] = {NULL, "qkv", "key", "up"};
    size_t sizes[2];
    for (uint32_t small = 0; small < 2; small++) {
        const uint32_t first = small ? 20 : 0, count = small ? 1 : 21;
        const struct weight_part key = part_of("key", 21, first, count);
        const struct weight_mapping mappings[] = {
            {{part_of("qkv", 63, first, count), part_of("qkv", 63, 21 + first, count),
              part_of("qkv", 63, 42 + first, count)},
             3,
             .inputs = 5},
            {{part_of("query", 21, first, count), key, key}, 3, .inputs = 7},
            {{part_of("*.gate", 21, first, count), part_of("*.up", 21, first, count)},
             2,
             .interleaved = true,
             .inputs = 9,
             .experts = 4},
        };
        struct arena arena = {0};
        struct lora_targets targets = {0};
        for (size_t i = 0; i < COUNT_OF(mappings); i++) lora_targets_add(&targets, &mappings[i], &arena);
        ck_assert_uint_eq(targets.module_count, 5);
        const struct lora_source source =
            seeded_source((struct seeded_adapter){1, 3, modules[_i]}, &targets, &arena);
        sizes[small] = lora_bytes(&targets, source);
        char *image = ARENA_ARRAY(&arena, char, sizes[small]);
        struct lora_layout layout;
        ck_assert(lora_lay_out(&targets, source, image, &layout, &(struct error){0}));
        ck_assert_uint_le(layout.end_bytes, sizes[small]);
        const struct relative_term *term = layout.terms;
        for (const struct lora_matrix *matrix = targets.matrices; matrix; matrix = matrix->next)
            for (uint32_t i = 0; i < matrix->height * matrix->part_count; i++)
                assert_laid_out(image, *term++, source, matrix, i);
        lora_layout_free(&layout);
        arena_free(&arena);
    }
    ck_assert_uint_eq(sizes[0], sizes[1]);
}

/* ---- Steps */

struct rows {
    struct report_row each[PROMPT];
};

static struct tiny_worker create_worker(bool like_a_gpu)
{
    return tiny_worker_create(
        (struct tiny_options){ROWS, .like_a_gpu = like_a_gpu, .has_adapter_pool = true});
}

static void destroy_worker(struct tiny_worker worker)
{
    lora_pool_empty(tiny_pool(worker));
    device_destroy(worker.device);
}

/* One prompt for each place, all in one step. */
static bool run_prompts(struct tiny_worker worker, struct word_list places, struct rows *rows,
                        struct error *err)
{
    static const uint32_t tokens[PROMPT] = {3, 1, 4, 15, 92, 65, 35}, blocks[TINY_SLOTS] = {0, 1, 2, 3};
    struct sequence_settings settings[TINY_SLOTS];
    struct work work[TINY_SLOTS];
    for (uint32_t slot = 0; slot < places.count; slot++) {
        settings[slot] = plain_settings(PROMPT);
        settings[slot].adapter = places.items[slot];
        work[slot] = (struct work){
            slot, &settings[slot], {tokens, PROMPT}, {&blocks[slot], 1}, .count = PROMPT, .reported = PROMPT};
    }
    struct step_result result;
    if (!model_runner_run(worker.runner, &(struct plan){.work = work, .work_count = places.count}, &result,
                          err))
        return false;
    memcpy(rows, result.reports.items, places.count * sizeof *rows);
    return true;
}

static struct rows run_prompt(struct tiny_worker worker, uint32_t place)
{
    struct rows rows;
    struct error err;
    ck_assert_msg(run_prompts(worker, (struct word_list){&place, 1}, &rows, &err), "%s", err.message);
    return rows;
}

/* Without an adapter, the worker has no pool either. */
static struct rows fresh_rows(const struct seeded_adapter *adapter)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, .has_adapter_pool = adapter != NULL});
    ck_assert(!adapter || seeded_adapter_load(worker, 1, *adapter));
    const struct rows rows = run_prompt(worker, adapter != NULL);
    destroy_worker(worker);
    return rows;
}

START_TEST(adapters_keep_their_bits_as_others_come_go_and_move_them)
{
    enum { NONE = COUNT_OF(ADAPTERS) };
    struct rows expected[NONE + 1];
    for (size_t i = 0; i <= NONE; i++) {
        expected[i] = fresh_rows(i < NONE ? &ADAPTERS[i] : NULL);
        for (size_t other = 0; other < i; other++)
            ck_assert_mem_ne(&expected[i], &expected[other], sizeof *expected);
    }
    const struct tiny_worker worker = create_worker(_i);
    const uint32_t recordings = tiny_recordings;
    uint32_t tenants[TINY_ADAPTER_PLACES + 1] = {NONE, NONE, NONE, NONE, NONE}, refusals = 0;
    uint64_t random = 1;
    for (uint32_t round = 0; round < 150; round++) {
        const uint32_t place = 1 + random_below(&random, TINY_ADAPTER_PLACES),
                       chosen = random_below(&random, NONE);
        lora_pool_evict(tiny_pool(worker), place);
        tenants[place] = seeded_adapter_load(worker, place, ADAPTERS[chosen]) ? chosen : NONE;
        refusals += tenants[place] == NONE;
        uint32_t places[TINY_SLOTS];
        for (uint32_t slot = 0; slot < TINY_SLOTS; slot++) {
            places[slot] = random_below(&random, TINY_ADAPTER_PLACES + 1);
            if (tenants[places[slot]] == NONE) places[slot] = 0;
        }
        struct rows rows[TINY_SLOTS];
        struct error err;
        const struct word_list batch = {places, 1 + random_below(&random, TINY_SLOTS)};
        ck_assert_msg(run_prompts(worker, batch, rows, &err), "%s", err.message);
        for (size_t slot = 0; slot < batch.count; slot++)
            ck_assert_mem_eq(&rows[slot], &expected[tenants[places[slot]]], sizeof *rows);
    }
    ck_assert_uint_gt(refusals, 0);
    ck_assert_uint_eq(tiny_recordings, recordings);
    destroy_worker(worker);
}

/* The hole is far smaller than what moves into it. */
START_TEST(an_adapter_fits_whenever_enough_bytes_are_free)
{
    const struct tiny_worker worker = create_worker(false);
    struct lora_pool *pool = tiny_pool(worker);
    ck_assert(seeded_adapter_load(worker, 1, ADAPTERS[1]) && seeded_adapter_load(worker, 2, ADAPTERS[0]));
    const struct rows before = run_prompt(worker, 2);
    lora_pool_evict(pool, 1);
    ck_assert_uint_eq(lora_pool_make_room(pool, pool->free_bytes).bytes, 0);
    const struct byte_range rest = lora_pool_make_room(pool, pool->free_bytes);
    ck_assert_uint_eq(rest.first_bytes, lora_pool_held_bytes(pool, 2));
    ck_assert_uint_eq(rest.first_bytes + rest.bytes, TINY_POOL_BYTES);
    memset(pool->memory + rest.first_bytes, 0xff, rest.bytes);
    const struct rows after = run_prompt(worker, 2);
    ck_assert_mem_eq(&before, &after, sizeof before);
    destroy_worker(worker);
}

static uint32_t lora_calls;

static void count_lora(struct backend *backend, const struct lora_args *args)
{
    (void)backend, (void)args;
    lora_calls++;
}

START_TEST(only_the_matrices_that_a_pass_needs_get_the_operation)
{
    const struct tiny_worker worker = create_worker(_i);
    struct backend_ops ops = *worker.device->ops;
    ops.lora = count_lora;
    tiny_recordings = 0;
    worker.device->ops = &ops;
    ck_assert(seeded_adapter_load(worker, 1, ADAPTERS[0]) && seeded_adapter_load(worker, 2, ADAPTERS[1]));
    const uint32_t expected[] = {0, MATRICES, _i ? MATRICES : 2}; /* A record can skip none. */
    for (uint32_t place = COUNT_OF(expected); place-- > 0;) {
        lora_calls = 0;
        run_prompt(worker, place);
        ck_assert_uint_eq(lora_calls, expected[place]);
    }
    destroy_worker(worker);
}

START_TEST(a_plan_for_a_place_without_an_adapter_is_refused)
{
    const struct tiny_worker worker = create_worker(false);
    struct rows rows;
    struct error err;
    ck_assert(!run_prompts(worker, (struct word_list){&(uint32_t){TINY_ADAPTER_PLACES + 1}, 1}, &rows, &err));
    assert_error(&err, "adapter: no such place");
    ck_assert(!run_prompts(worker, (struct word_list){&(uint32_t){TINY_ADAPTER_PLACES}, 1}, &rows, &err));
    assert_error(&err, "adapter: its place is empty");

    ck_assert(seeded_adapter_load(worker, 1, ADAPTERS[1]));
    run_prompt(worker, 1);
    lora_pool_evict(tiny_pool(worker), 1);
    const struct work going_on = {.first = PROMPT, .count = 1, .reported = 1};
    ck_assert(!model_runner_run(worker.runner, &(struct plan){.work = &going_on, .work_count = 1},
                                &(struct step_result){0}, &err));
    assert_error(&err, "adapter: its place is empty");
    destroy_worker(worker);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_share_has_its_own_outputs_and_fits_the_size_that_all_ranks_have, 0, 4);
    tcase_add_loop_test(tests, adapters_keep_their_bits_as_others_come_go_and_move_them, 0, 2);
    tcase_add_test(tests, an_adapter_fits_whenever_enough_bytes_are_free);
    tcase_add_loop_test(tests, only_the_matrices_that_a_pass_needs_get_the_operation, 0, 2);
    tcase_add_test(tests, a_plan_for_a_place_without_an_adapter_is_refused);
}
