/* What the scheduler saves and still shares when layers slide. test_scheduler.c has the random runs. */
#include <sodium.h>

#include "tests/sim/sim.h"
#include "tests/unit/unit.h"

/* As in Gemma, gpt-oss and Mistral, and with a drafter beside Mistral. */
static const struct cache_shape SHAPES[] = {{1, 5, 1}, {1, 1, 1}, {0, 1, 1}, {2, 7, 2}};

/* A test's iteration chooses a shape, and whether to plan ahead. */
enum { VARIANTS = 2 * COUNT_OF(SHAPES) };

static struct cache_shape shape_of(int variant)
{
    return SHAPES[variant / 2];
}

static struct sim sliding_sim(int variant, uint32_t kv_blocks, uint32_t batch_rows, bool prefix_cache)
{
    struct capacity capacity = AMPLE;
    capacity.cache = shape_of(variant);
    capacity.kv_blocks = kv_blocks;
    capacity.batch_rows = batch_rows;
    const struct scheduler_options options = {
        .prefix_cache = prefix_cache, .plan_ahead = variant % 2 ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER};
    return sim_create(capacity, options, 0);
}

START_TEST(the_longest_sequence_is_the_longest_that_its_least_cache_holds)
{
    const struct cache_shape shape = _i < (int)COUNT_OF(SHAPES) ? SHAPES[_i] : FLAT_CACHE;
    for (uint32_t tokens = 1; tokens < 400; tokens++) {
        const uint32_t blocks = cache_blocks_for(shape, tokens);
        ck_assert(blocks <= DIVIDE_UP(tokens, TOKENS_PER_BLOCK));
        ck_assert(cache_longest_sequence(shape, blocks) >= tokens);
        ck_assert(cache_longest_sequence(shape, blocks - 1) < tokens);
    }
}
END_TEST

START_TEST(a_cache_too_small_for_every_position_runs_each_position_once)
{
    const uint32_t blocks = cache_blocks_for(shape_of(_i), FAKE_CONTEXT);
    ck_assert(blocks < FAKE_CONTEXT / TOKENS_PER_BLOCK);
    struct sim sim = sliding_sim(_i, blocks, 512, true);
    sim_serve_one(&sim, plain_request(1, 70, FAKE_CONTEXT - 70, 1));
    ck_assert_uint_eq(fake_worker_totals(sim.worker).rows, FAKE_CONTEXT - 1);
    sim_destroy(&sim);
}
END_TEST

/* Long ones in the room that their windows need, and short ones in the room that a flat cache needs. */
START_TEST(streams_fill_the_cache_without_preemption)
{
    enum { STREAMS = 8 };
    const uint32_t length = _i < VARIANTS ? FAKE_CONTEXT : 2 * TOKENS_PER_BLOCK;
    const int variant = _i % VARIANTS;
    struct sim sim = sliding_sim(variant, STREAMS * cache_blocks_for(shape_of(variant), length), 512, false);
    struct request *requests[STREAMS];
    for (uint32_t i = 0; i < STREAMS; i++) requests[i] = forking_request(i, 0, 4, length - 4);
    sim_serve(&sim, requests, STREAMS);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).openings, STREAMS);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).steps, length - 4);
    sim_destroy(&sim);
}
END_TEST

START_TEST(every_prefix_hits_while_its_window_is_cached)
{
    struct sim sim = sliding_sim(_i, 1024, 40, true);
    sim_serve_one(&sim, plain_request(1, FAKE_CONTEXT - 1, 1, 1));
    for (uint32_t shared = TOKENS_PER_BLOCK; shared < FAKE_CONTEXT; shared += TOKENS_PER_BLOCK)
        ck_assert_uint_eq(sim_serve_one(&sim, forking_request(shared, shared, shared + 3, 5)), shared);
    sim_destroy(&sim);
}
END_TEST

/* The first run has had to reuse the blocks that it passed. */
START_TEST(a_next_turn_hits_with_only_the_last_window)
{
    struct sim sim = sliding_sim(_i, cache_blocks_for(shape_of(_i), FAKE_CONTEXT), 512, true);
    sim_serve_one(&sim, plain_request(1, 85, 1, 1));
    ck_assert_uint_eq(sim_serve_one(&sim, plain_request(2, 90, 3, 1)), 80);
    ck_assert_uint_eq(sim_serve_one(&sim, plain_request(3, 20, 3, 1)), 0);
    sim_destroy(&sim);
}
END_TEST

START_TEST(choices_share_one_run_of_a_prompt_past_the_window)
{
    struct sim sim = sliding_sim(_i, 64, 40, false);
    sim_serve_one(&sim, plain_request(1, 72, 20, MOST_BRANCHES));
    const struct fake_totals totals = fake_worker_totals(sim.worker);
    ck_assert_uint_eq(totals.rows, 71 + 20 * MOST_BRANCHES);
    ck_assert_uint_eq(totals.copies, (MOST_BRANCHES - 1) * cache_block_pages(shape_of(_i)));
    sim_destroy(&sim);
}
END_TEST

START_TEST(sharers_of_a_prefix_hit_though_the_first_runs_on_past_it)
{
    enum { SHARERS = 6, SHARED = 3 * TOKENS_PER_BLOCK };
    struct sim sim = sliding_sim(_i, 64, 512, true);
    struct request *requests[SHARERS];
    for (uint32_t i = 0; i < SHARERS; i++) requests[i] = forking_request(i, SHARED, 90, 4);
    ck_assert_uint_eq(sim_serve(&sim, requests, SHARERS), (SHARERS - 1) * SHARED);
    sim_destroy(&sim);
}
END_TEST

/* Each stream passes more blocks than are to spare, and those would push the prefix's window out. */
START_TEST(a_prefix_outlasts_the_streams_that_hit_it)
{
    enum { STREAMS = 7, SHARED = 2 * TOKENS_PER_BLOCK };
    struct sim sim = sliding_sim(_i, 26, 512, true);
    sim_serve_one(&sim, plain_request(1, SHARED + 1, 1, 1));
    struct request *requests[STREAMS];
    for (uint32_t i = 0; i < STREAMS; i++)
        requests[i] = forking_request(i, SHARED, SHARED + 4, FAKE_CONTEXT - SHARED - 4);
    ck_assert_uint_eq(sim_serve(&sim, requests, STREAMS), STREAMS * SHARED);
    ck_assert_uint_eq(sim_serve_one(&sim, forking_request(STREAMS, SHARED, SHARED + 4, 1)), SHARED);
    sim_destroy(&sim);
}
END_TEST

/* As when a chat's next turn leaves out the last one's reasoning. */
START_TEST(a_prompt_outlasts_its_output)
{
    enum { STREAMS = 7, PROMPT = 2 * TOKENS_PER_BLOCK };
    struct sim sim = sliding_sim(_i, 32, 512, true);
    struct request *requests[STREAMS] = {plain_request(1, PROMPT, FAKE_CONTEXT - PROMPT, 1)};
    for (uint32_t i = 1; i < STREAMS; i++) requests[i] = forking_request(i, 0, 4, FAKE_CONTEXT - 4);
    sim_serve(&sim, requests, STREAMS);
    ck_assert_uint_eq(sim_serve_one(&sim, plain_request(2, PROMPT + 4, 1, 1)), PROMPT);
    ck_assert_uint_eq(sim_serve_one(&sim, plain_request(3, PROMPT, 1, 1)), PROMPT - TOKENS_PER_BLOCK);
    sim_destroy(&sim);
}
END_TEST

START_TEST(a_preempted_choice_does_not_wait_for_one_that_has_passed_the_prompt)
{
    struct sim sim = sliding_sim(_i, 64, 512, false);
    struct request *request = plain_request(1, 5, 90, 2);
    struct client client;
    client_start(&client, request, sim.scheduler, false);
    for (uint32_t step = 0; step < 70; step++) sim_run(&sim, sim_plan(&sim));
    sim_preempt_latest(&sim);
    for (uint32_t step = 0; step < 3; step++) sim_run(&sim, sim_plan(&sim));
    ck_assert_uint_eq(client.job->running_count, 2);
    sim_finish(&sim, &client);
    require_solo_transcript(&client);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

void add_tests(TCase *tests)
{
    if (sodium_init() < 0) abort();
    tcase_add_loop_test(tests, the_longest_sequence_is_the_longest_that_its_least_cache_holds, 0,
                        COUNT_OF(SHAPES) + 1);
    tcase_add_loop_test(tests, a_cache_too_small_for_every_position_runs_each_position_once, 0, VARIANTS);
    tcase_add_loop_test(tests, streams_fill_the_cache_without_preemption, 0, 2 * VARIANTS);
    tcase_add_loop_test(tests, every_prefix_hits_while_its_window_is_cached, 0, VARIANTS);
    tcase_add_loop_test(tests, a_next_turn_hits_with_only_the_last_window, 0, VARIANTS);
    tcase_add_loop_test(tests, choices_share_one_run_of_a_prompt_past_the_window, 0, VARIANTS);
    tcase_add_loop_test(tests, sharers_of_a_prefix_hit_though_the_first_runs_on_past_it, 0, VARIANTS);
    tcase_add_loop_test(tests, a_prefix_outlasts_the_streams_that_hit_it, 0, VARIANTS);
    tcase_add_loop_test(tests, a_prompt_outlasts_its_output, 0, VARIANTS);
    tcase_add_loop_test(tests, a_preempted_choice_does_not_wait_for_one_that_has_passed_the_prompt, 0,
                        VARIANTS);
}
