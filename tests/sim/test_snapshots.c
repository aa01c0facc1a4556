/* What the scheduler still shares when layers are recurrent. test_scheduler.c has the random runs. A test's
 * iteration chooses whether to plan ahead, and then any length or setting. */
#include <sodium.h>

#include "tests/sim/sim.h"
#include "tests/unit/unit.h"

enum { BLOCK = TOKENS_PER_BLOCK, MANY_STATES = 64 };

static struct capacity with_states(uint32_t states)
{
    struct capacity capacity = AMPLE;
    capacity.states = states;
    capacity.slots = MIN(capacity.slots, states);
    return capacity;
}

static struct scheduler_options cached(int variant)
{
    return (struct scheduler_options){.prefix_cache = true,
                                      .plan_ahead = variant % 2 ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER};
}

static struct request *as_chat(struct request *request, uint32_t generation_prompt_tokens)
{
    request->chat_time.is_chat = true;
    request->generation_prompt_tokens = generation_prompt_tokens;
    return request;
}

/* With two states, the output's snapshots must not push out the only one that the next turn can use. */
START_TEST(a_next_turn_hits_before_the_generation_prompt_at_every_length)
{
    enum { REWRITTEN = 19 };
    const uint32_t lasting = 2 * BLOCK + (uint32_t)_i / 2 % BLOCK;
    struct sim sim = sim_create(with_states(_i < 2 * BLOCK ? MANY_STATES : 2), cached(_i), 0);
    sim_serve_one(&sim, as_chat(forking_request(1, lasting, lasting + REWRITTEN, 30), REWRITTEN));
    ck_assert_uint_eq(sim_serve_one(&sim, plain_request(2, 90, 3, 1)), 2 * BLOCK);
    sim_destroy(&sim);
}
END_TEST

START_TEST(a_prompt_that_comes_again_hits_its_last_boundary)
{
    const uint32_t length = 2 * BLOCK + (uint32_t)_i / 2;
    struct sim sim = sim_create(with_states(MANY_STATES), cached(_i), 0);
    sim_serve_one(&sim, plain_request(1, length, 40, 1));
    ck_assert_uint_eq(sim_serve_one(&sim, plain_request(2, length, 3, 1)), (length - 1) / BLOCK * BLOCK);
    sim_destroy(&sim);
}
END_TEST

/* It ends at every place of a draft and of a block, and leaves one snapshot of its output however long that
 * is. */
START_TEST(a_next_turn_hits_the_last_boundary_of_an_output)
{
    enum { PROMPT = 5 };
    const uint32_t length = 3 * BLOCK + (uint32_t)_i / 2 % (BLOCK + 1);
    struct scheduler_options options = cached(_i);
    options.worker_drafts = options.worker_demanded = _i >= 2 * (BLOCK + 1);
    options.draft_tokens = options.worker_drafts ? MAX_DRAFT_TOKENS : 0;
    struct sim sim = sim_create(with_states(MANY_STATES), options, (uint64_t)_i);
    struct request *first = plain_request(1, PROMPT, length - PROMPT, 1), *next = plain_request(2, 90, 3, 1);
    struct client client;
    client_start(&client, first, sim.scheduler, false);
    sim_finish(&sim, &client);
    ck_assert_int_eq(client.usage.accepted_draft_tokens > 0, options.worker_drafts);
    ck_assert_uint_eq(scheduler_count_states(sim.scheduler).cached, 1);
    memcpy((uint32_t *)next->prompt.ids + PROMPT, client.output, client.output_count * sizeof *client.output);
    ck_assert_uint_eq(sim_serve_one(&sim, next), (length - 1) / BLOCK * BLOCK);
    request_destroy(first);
    sim_destroy(&sim);
}
END_TEST

START_TEST(a_third_request_hits_where_two_have_parted)
{
    enum { SHARED = 2 * BLOCK + 7 };
    struct sim sim = sim_create(with_states(MANY_STATES), cached(_i), 0);
    for (uint32_t i = 0; i < 4; i++)
        ck_assert_uint_eq(sim_serve_one(&sim, forking_request(i, SHARED, 90, 3)), i < 2 ? 0 : 2 * BLOCK);
    sim_destroy(&sim);
}
END_TEST

START_TEST(a_batch_shares_its_prefix_though_its_first_prompt_runs_before_the_others_come)
{
    struct sim sim = sim_create(with_states(MANY_STATES), cached(_i), 0);
    struct request *batch[] = {forking_request(1, 4 * BLOCK, 92, 3), forking_request(2, 2 * BLOCK + 7, 92, 3),
                               forking_request(3, 2 * BLOCK + 9, 92, 3)};
    for (size_t i = 1; i < COUNT_OF(batch); i++) request_lead(batch[0], batch[i]);
    sim_serve_one(&sim, batch[0]);
    ck_assert_uint_eq(sim_serve(&sim, batch + 1, 2), 4 * BLOCK);
    sim_destroy(&sim);
}
END_TEST

START_TEST(requests_that_come_together_compute_what_they_share_once)
{
    static const uint32_t shared[] = {4 * BLOCK, BLOCK, 3 * BLOCK, 4 * BLOCK, 3 * BLOCK, 2 * BLOCK};
    struct capacity capacity = with_states(MANY_STATES);
    capacity.batch_rows = _i < 2 ? 512 : 7;
    struct sim sim = sim_create(capacity, cached(_i), 0);
    struct request *requests[COUNT_OF(shared)];
    for (uint32_t i = 0; i < COUNT_OF(shared); i++) requests[i] = forking_request(i, shared[i], 92, 4);
    ck_assert_uint_eq(sim_serve(&sim, requests, COUNT_OF(shared)), 13 * BLOCK);
    sim_destroy(&sim);
}
END_TEST

/* Each stream takes more snapshots than there is room for. */
START_TEST(a_shared_prefix_outlasts_the_streams_that_hit_it)
{
    enum { STREAMS = 6 };
    struct sim sim = sim_create(with_states(STREAMS + 2), cached(_i), 0);
    sim_serve_one(&sim, plain_request(1, BLOCK + 9, 1, 1));
    struct request *requests[STREAMS];
    for (uint32_t i = 0; i < STREAMS; i++) requests[i] = forking_request(i, BLOCK, BLOCK + 10, 60);
    ck_assert_uint_eq(sim_serve(&sim, requests, STREAMS), STREAMS * BLOCK);
    ck_assert_uint_eq(sim_serve_one(&sim, forking_request(STREAMS, BLOCK, BLOCK + 10, 1)), BLOCK);
    sim_destroy(&sim);
}
END_TEST

/* With the cache and without, and with as few states as can hold a stem. */
START_TEST(choices_share_one_run_of_the_prompt)
{
    const uint32_t length = 3 * BLOCK + (uint32_t)_i / 8;
    struct scheduler_options options = cached(_i);
    options.prefix_cache = _i / 2 % 2;
    struct sim sim = sim_create(with_states(_i / 4 % 2 ? 2 : MANY_STATES), options, 0);
    sim_serve_one(&sim, plain_request(1, length, 20, MOST_BRANCHES));
    ck_assert_uint_eq(fake_worker_totals(sim.worker).rows, length - 1 + 20 * MOST_BRANCHES);
    sim_destroy(&sim);
}
END_TEST

START_TEST(choices_start_together_from_a_snapshot_of_their_whole_stem)
{
    struct sim sim = sim_create(with_states(MANY_STATES), cached(_i), 0);
    sim_serve_one(&sim, plain_request(1, 3 * BLOCK + 1, 1, 1));
    const struct fake_totals before = fake_worker_totals(sim.worker);
    sim_serve_one(&sim, plain_request(2, 3 * BLOCK + 1, 5, MOST_BRANCHES));
    ck_assert_uint_eq(fake_worker_totals(sim.worker).rows - before.rows, 5 * MOST_BRANCHES);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).steps - before.steps, 5);
    sim_destroy(&sim);
}
END_TEST

/* With a second choice that waits for the slot, the job has a stem to start from too. */
START_TEST(a_preempted_sequence_goes_on_from_its_latest_boundary)
{
    const uint32_t choices = (uint32_t)_i;
    struct capacity capacity = with_states(MANY_STATES);
    capacity.slots = 1;
    struct sim sim = sim_create(capacity, cached(0), 0);
    struct request *request = plain_request(1, 5, 80, choices);
    struct client client;
    client_start(&client, request, sim.scheduler, false);
    while (fake_worker_totals(sim.worker).rows < 3 * BLOCK + 4) sim_run(&sim, sim_plan(&sim));
    sim_preempt_latest(&sim);
    sim_finish(&sim, &client);
    require_solo_transcript(&client);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).rows, 4 + choices * 80 + 4);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

START_TEST(a_retry_goes_on_from_the_last_chunk_that_a_cancelled_prompt_finished)
{
    struct capacity capacity = with_states(MANY_STATES);
    capacity.batch_rows = 20;
    struct sim sim = sim_create(capacity, cached(0), 0);
    struct request *request = plain_request(1, 90, 3, 1);
    struct client client;
    client_start(&client, request, sim.scheduler, false);
    for (uint32_t step = 0; step < 2; step++) sim_run(&sim, sim_plan(&sim));
    fake_worker_run(sim.worker, sim_plan(&sim));
    client_cancel(&client, sim.scheduler);
    fake_worker_answer(sim.worker, sim.scheduler);
    ck_assert_uint_eq(sim_serve_one(&sim, request), 2 * BLOCK);
    sim_destroy(&sim);
}
END_TEST

/* Every state is a sequence's own or is being written, so the newcomer takes one of those. */
START_TEST(a_newcomer_does_not_wait_for_a_snapshot)
{
    struct sim sim = sim_create(with_states(2), cached(1), 0);
    struct request *early = plain_request(1, 40, 20, 1), *late = forking_request(2, 0, 5, 3);
    struct client first, second;
    client_start(&first, early, sim.scheduler, false);
    sim_run(&sim, sim_plan(&sim));
    ck_assert_uint_eq(scheduler_count_states(sim.scheduler).referenced, 2);
    client_start(&second, late, sim.scheduler, false);
    sim_run(&sim, sim_plan(&sim));
    ck_assert_uint_eq(second.job->running_count, 1);
    sim_finish(&sim, &first);
    require_solo_transcript(&first);
    require_solo_transcript(&second);
    sim_destroy(&sim);
    request_destroy(early);
    request_destroy(late);
}
END_TEST

START_TEST(one_state_serves_everyone_in_turn)
{
    struct sim sim = sim_create(with_states(1), cached(_i), 0);
    struct request *requests[] = {plain_request(1, 70, 20, 3), plain_request(2, 1, 5, 2),
                                  plain_request(3, 70, 2, 1)};
    ck_assert_uint_eq(sim_serve(&sim, requests, COUNT_OF(requests)), 0);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).snapshots, 0);
    sim_destroy(&sim);
}
END_TEST

START_TEST(requests_whose_snapshot_is_lost_while_they_wait_compute_it_once)
{
    enum { SHARED = 4 * BLOCK, COUNT = 5 };
    struct sim sim = sim_create(with_states(MANY_STATES), cached(_i), 0);
    sim_serve_one(&sim, plain_request(1, SHARED + 9, 1, 1));
    struct client clients[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        client_start(&clients[i], forking_request(i, SHARED, 90, 3), sim.scheduler, false);
    sim_crash(&sim);
    for (uint32_t i = 0; i < COUNT; i++) {
        sim_finish(&sim, &clients[i]);
        require_solo_transcript(&clients[i]);
        ck_assert_uint_eq(clients[i].usage.cached_prompt_tokens, i ? SHARED : 0);
        request_destroy(clients[i].request);
    }
    sim_destroy(&sim);
}
END_TEST

/* The first wave asks for more snapshots than there is room for, in one step or in several. */
START_TEST(the_prefix_of_a_batch_outlasts_the_snapshots_of_its_prompts)
{
    enum { SHARED = 3 * BLOCK, COUNT = 30 };
    struct capacity capacity = with_states(AMPLE.slots + 3);
    capacity.batch_rows = _i < 2 ? 512 : 50;
    struct sim sim = sim_create(capacity, cached(_i), 0);
    sim_serve_one(&sim, plain_request(1, SHARED + 9, 1, 1));
    struct client clients[COUNT];
    for (uint32_t i = 0; i < COUNT; i++)
        client_start(&clients[i], forking_request(i, SHARED, 80, 12), sim.scheduler, false);
    for (uint32_t i = 0; i < COUNT; i++) {
        sim_finish(&sim, &clients[i]);
        require_solo_transcript(&clients[i]);
        ck_assert_uint_eq(clients[i].usage.cached_prompt_tokens, SHARED);
        request_destroy(clients[i].request);
    }
    sim_destroy(&sim);
}
END_TEST

START_TEST(the_stem_of_a_stalled_reader_holds_no_batch_back)
{
    struct sim sim = sim_create(with_states(AMPLE.slots + 1), (struct scheduler_options){0}, 0);
    struct request *early = plain_request(1, 20, 9, 2), *of_batch = plain_request(2, 20, 9, 2);
    of_batch->origin.arrived_seconds = 1;
    struct client clients[3];
    client_start(&clients[0], early, sim.scheduler, false);
    sim_run(&sim, sim_plan(&sim));
    scheduler_pause(clients[0].job, true, sim.now_seconds);
    for (size_t i = 1; i < COUNT_OF(clients); i++) client_start(&clients[i], of_batch, sim.scheduler, false);
    for (uint32_t step = 0; step < 2; step++) sim_run(&sim, sim_plan(&sim));
    ck_assert_uint_gt(clients[2].job->running_count, 0);
    for (size_t i = 0; i < COUNT_OF(clients); i++) client_cancel(&clients[i], sim.scheduler);
    sim_destroy(&sim);
    request_destroy(early);
    request_destroy(of_batch);
}
END_TEST

START_TEST(a_batch_with_choices_computes_each_prompt_once)
{
    enum { COUNT = 12, PROMPT = 60, OUTPUT = 10, CHOICES = 4 };
    struct scheduler_options options = cached(_i);
    options.prefix_cache = _i / 2;
    struct capacity capacity = with_states(AMPLE.slots + AMPLE.slots / 2);
    capacity.kv_blocks = 256;
    struct sim sim = sim_create(capacity, options, 0);
    struct client clients[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) {
        struct request *request = plain_request(i, PROMPT, OUTPUT, CHOICES);
        *(uint32_t *)request->prompt.ids = 1 + i;
        request->origin.arrived_seconds = 1;
        client_start(&clients[i], request, sim.scheduler, false);
    }
    for (uint32_t i = 0; i < COUNT; i++) {
        sim_finish(&sim, &clients[i]);
        require_solo_transcript(&clients[i]);
        request_destroy(clients[i].request);
    }
    ck_assert_uint_eq(fake_worker_totals(sim.worker).rows, COUNT * (PROMPT - 1 + CHOICES * OUTPUT));
    sim_destroy(&sim);
}
END_TEST

void add_tests(TCase *tests)
{
    if (sodium_init() < 0) abort();
    tcase_add_loop_test(tests, a_next_turn_hits_before_the_generation_prompt_at_every_length, 0, 4 * BLOCK);
    tcase_add_loop_test(tests, a_prompt_that_comes_again_hits_its_last_boundary, 0, 2 * BLOCK);
    tcase_add_loop_test(tests, a_next_turn_hits_the_last_boundary_of_an_output, 0, 4 * (BLOCK + 1));
    tcase_add_loop_test(tests, a_third_request_hits_where_two_have_parted, 0, 2);
    tcase_add_loop_test(tests, a_batch_shares_its_prefix_though_its_first_prompt_runs_before_the_others_come,
                        0, 2);
    tcase_add_loop_test(tests, requests_that_come_together_compute_what_they_share_once, 0, 4);
    tcase_add_loop_test(tests, a_shared_prefix_outlasts_the_streams_that_hit_it, 0, 2);
    tcase_add_loop_test(tests, choices_share_one_run_of_the_prompt, 0, 8 * 3);
    tcase_add_loop_test(tests, choices_start_together_from_a_snapshot_of_their_whole_stem, 0, 2);
    tcase_add_loop_test(tests, a_preempted_sequence_goes_on_from_its_latest_boundary, 1, 3);
    tcase_add_test(tests, a_retry_goes_on_from_the_last_chunk_that_a_cancelled_prompt_finished);
    tcase_add_test(tests, a_newcomer_does_not_wait_for_a_snapshot);
    tcase_add_loop_test(tests, requests_whose_snapshot_is_lost_while_they_wait_compute_it_once, 0, 2);
    tcase_add_loop_test(tests, the_prefix_of_a_batch_outlasts_the_snapshots_of_its_prompts, 0, 4);
    tcase_add_test(tests, the_stem_of_a_stalled_reader_holds_no_batch_back);
    tcase_add_loop_test(tests, a_batch_with_choices_computes_each_prompt_once, 0, 4);
    tcase_add_loop_test(tests, one_state_serves_everyone_in_turn, 0, 2);
}
