/* Seeded simulations of the real scheduler. A failure names its iteration, which is the seed. */
#include <sodium.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "tests/sim/sim.h"
#include "tests/unit/unit.h"

enum {
    CLIENT_COUNT = 60,
    MOST_IN_FLIGHT = 8,
    FREE_SEEDS = 1000,
    MASKED_SEEDS = 500, /* In these, most requests have a grammar. */
    SHARED_SEEDS = 400, /* These have callers, weights and priorities, and half of them grammars. */
};

struct visitor {
    struct client client;
    bool cancelled;
    uint32_t arrival_step, paused_steps;
};

/* Cancels a client, or stalls or frees its reader. */
static void disturb(struct sim *sim, struct visitor *visitor, struct random *random)
{
    struct job *job = visitor->client.job;
    visitor->paused_steps += job->paused;
    if (one_in(random, 1500)) {
        visitor->cancelled = true;
        client_cancel(&visitor->client, sim->scheduler);
    } else if (one_in(random, job->paused ? 15 : 80)) {
        scheduler_pause(job, !job->paused, sim->now_seconds);
    }
}

/* A third crash under a request that has had no row since the first is rightly taken for its fault. */
static bool has_a_suspect(const struct visitor *visitors, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        if (visitors[i].client.job && visitors[i].client.job->strikes >= 2) return true;
    return false;
}

/* A caller's weight keeps changing, and now and then all who have no request are forgotten. */
static void share_out(struct sim *sim, struct request *request, struct random *random)
{
    const uint64_t caller = random_between(random, 0, 4);
    from_caller(request, caller, one_in(random, 8) ? MAX_CALLER_WEIGHT : random_between(random, 1, 3));
    request->priority = (int64_t)random_between(random, 0, 2) - 1;
    if (one_in(random, 10)) sim->now_seconds += 1000;
}

/* The most steps that all the requests in flight could need, at one row a step and run twice over. */
enum { PATIENCE_STEPS = 2 * MOST_IN_FLIGHT * MOST_BRANCHES * FAKE_CONTEXT };

START_TEST(every_stream_equals_its_solo_run)
{
    struct random random = {.seed = (uint64_t)_i};
    const bool is_shared = _i >= FREE_SEEDS + MASKED_SEEDS;
    const bool with_masks = _i >= FREE_SEEDS && (!is_shared || _i & 4);
    struct sim sim = random_sim(&random, with_masks);
    struct visitor *visitors = NEW_ARRAY(struct visitor, CLIENT_COUNT);
    uint32_t arrived = 0, in_flight = 0, last_crash_step = 0;
    for (uint32_t step = 0; arrived < CLIENT_COUNT || in_flight > 0; step++) {
        if (arrived < CLIENT_COUNT && in_flight < MOST_IN_FLIGHT && one_in(&random, 3)) {
            visitors[arrived].arrival_step = step;
            struct request *request = random_request(&random);
            if (with_masks && !one_in(&random, 4))
                constrained(request, random_between(&random, 0, FAKE_GRAMMARS - 1), &random);
            if (one_in(&random, 2)) request->origin.arrived_seconds = 1 + (double)(arrived >> 3);
            if (is_shared) share_out(&sim, request, &random);
            client_start(&visitors[arrived++].client, request, sim.scheduler, one_in(&random, 2));
        }
        const Lockstep__Worker__V1__Plan *plan = sim_plan(&sim);
        if (step > last_crash_step + PATIENCE_STEPS / 20 && one_in(&random, 100) &&
            !has_a_suspect(visitors, arrived)) {
            sim_crash(&sim);
            last_crash_step = step;
        } else {
            sim_run(&sim, plan);
        }
        in_flight = 0;
        for (struct visitor *visitor = visitors; visitor < visitors + arrived; visitor++) {
            if (visitor->client.job) disturb(&sim, visitor, &random);
            if (!visitor->client.job) continue;
            in_flight++;
            if (step - visitor->arrival_step - visitor->paused_steps > PATIENCE_STEPS)
                ck_abort_msg("a request starves");
        }
    }
    sim_destroy(&sim);
    for (uint32_t i = 0; i < CLIENT_COUNT; i++) {
        if (!visitors[i].cancelled) require_solo_transcript(&visitors[i].client);
        request_destroy(visitors[i].client.request);
    }
    free(visitors);
}
END_TEST

START_TEST(a_large_request_is_not_starved_by_endless_small_ones)
{
    struct capacity capacity = AMPLE;
    capacity.kv_blocks = CONTEXT_BLOCKS;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct request *small = plain_request(1, 5, 9, 1), *large = plain_request(2, 70, 26, 2);
    struct client crowd[4] = {0}, client = {0};
    for (uint32_t step = 0; step < 400 && !client.complete; step++) {
        struct client *member = &crowd[step % COUNT_OF(crowd)];
        if (!member->job) client_start(member, small, sim.scheduler, false);
        if (step == 20) client_start(&client, large, sim.scheduler, false);
        sim_run(&sim, sim_plan(&sim));
    }
    require_solo_transcript(&client);
    for (size_t i = 0; i < COUNT_OF(crowd); i++) client_cancel(&crowd[i], sim.scheduler);
    sim_destroy(&sim);
    request_destroy(small);
    request_destroy(large);
}
END_TEST

START_TEST(a_stream_is_not_starved_by_endless_prompts_in_steps_of_one_row)
{
    struct capacity capacity = AMPLE;
    capacity.batch_rows = 1;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct request *prompt = plain_request(1, 9, 0, 1), *stream = plain_request(2, 3, 20, 1);
    struct client crowd[4] = {0}, client;
    client_start(&client, stream, sim.scheduler, false);
    for (uint32_t step = 0; step < 100 && !client.complete; step++) {
        for (size_t i = 0; i < COUNT_OF(crowd); i++)
            if (!crowd[i].job) client_start(&crowd[i], prompt, sim.scheduler, false);
        sim_run(&sim, sim_plan(&sim));
    }
    require_solo_transcript(&client);
    for (size_t i = 0; i < COUNT_OF(crowd); i++) client_cancel(&crowd[i], sim.scheduler);
    sim_destroy(&sim);
    request_destroy(prompt);
    request_destroy(stream);
}
END_TEST

START_TEST(choices_share_one_run_of_the_prompt)
{
    struct capacity capacity = AMPLE;
    capacity.slots = (uint32_t)_i;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct request *request = plain_request(1, 40, 3, MOST_BRANCHES);
    struct client client;
    client_start(&client, request, sim.scheduler, false);
    sim_finish(&sim, &client);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).rows, 39 + 3 * MOST_BRANCHES);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).copies, MOST_BRANCHES - 1);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

START_TEST(a_repeated_prompt_runs_only_its_last_block)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){.prefix_cache = true}, 0);
    struct request *request = plain_request(1, 48, 1, 1);
    struct client client;
    for (uint32_t expected_cached = 0; expected_cached <= 32; expected_cached += 32) {
        client_start(&client, request, sim.scheduler, false);
        sim_finish(&sim, &client);
        ck_assert_uint_eq(client.usage.cached_prompt_tokens, expected_cached);
    }
    ck_assert_uint_eq(fake_worker_totals(sim.worker).rows, 48 + 16);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

/* The cache holds the prefix once, and one block more for each. */
START_TEST(requests_that_share_a_prefix_run_together)
{
    enum { SHARERS = 8, SHARED = 4 * TOKENS_PER_BLOCK, PROMPT = SHARED + 4, OUTPUT = 10 };
    const bool cached = _i & 1, ahead = _i & 2, chunked = _i & 4;
    struct capacity capacity = AMPLE;
    capacity.kv_blocks = SHARED / TOKENS_PER_BLOCK + 2 * SHARERS;
    if (chunked) capacity.batch_rows = 40;
    const struct scheduler_options options = {.prefix_cache = true,
                                              .plan_ahead = ahead ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER};
    struct sim sim = sim_create(capacity, options, 0);
    struct client clients[SHARERS];
    if (cached) {
        client_start(&clients[0], plain_request(0, SHARED, 1, 1), sim.scheduler, false);
        sim_finish(&sim, &clients[0]);
        request_destroy(clients[0].request);
    }
    const uint64_t steps_before = fake_worker_totals(sim.worker).steps;
    for (uint32_t i = 0; i < SHARERS; i++)
        client_start(&clients[i], forking_request(i, SHARED, PROMPT, OUTPUT), sim.scheduler, false);
    for (uint32_t i = 0; i < SHARERS; i++) {
        sim_finish(&sim, &clients[i]);
        require_solo_transcript(&clients[i]);
        ck_assert_uint_eq(clients[i].usage.cached_prompt_tokens, cached || i > 0 ? SHARED : 0);
        request_destroy(clients[i].request);
    }
    const struct fake_totals totals = fake_worker_totals(sim.worker);
    ck_assert_uint_eq(totals.rows, SHARED + SHARERS * (PROMPT - SHARED + OUTPUT - 1));
    ck_assert_uint_lt(totals.steps - steps_before, OUTPUT + 6);
    sim_destroy(&sim);
}
END_TEST

START_TEST(nobody_waits_for_the_prefix_of_one_who_stalls_or_leaves)
{
    struct capacity capacity = AMPLE;
    capacity.batch_rows = 8;
    struct sim sim = sim_create(capacity, (struct scheduler_options){.prefix_cache = true}, 0);
    struct request *request = plain_request(1, 80, 5, 1);
    struct client leader, follower;
    client_start(&leader, request, sim.scheduler, false);
    client_start(&follower, request, sim.scheduler, false);
    for (uint32_t step = 0; step < 3; step++) sim_run(&sim, sim_plan(&sim));
    ck_assert_uint_eq(follower.job->running_count, 0);
    if (_i)
        client_cancel(&leader, sim.scheduler);
    else
        scheduler_pause(leader.job, true, sim.now_seconds);
    sim_finish(&sim, &follower);
    require_solo_transcript(&follower);
    client_cancel(&leader, sim.scheduler);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

START_TEST(a_short_prompt_does_not_wait_out_a_long_one_for_the_block_that_it_shares_with_another)
{
    struct capacity capacity = AMPLE;
    capacity.batch_rows = 4;
    struct sim sim = sim_create(capacity, (struct scheduler_options){.prefix_cache = true}, 0);
    struct request *requests[] = {forking_request(1, 0, 80, 1), plain_request(2, 90, 1, 1),
                                  plain_request(3, TOKENS_PER_BLOCK + 2, 1, 1)};
    struct client clients[COUNT_OF(requests)];
    for (size_t i = 0; i < COUNT_OF(requests); i++)
        client_start(&clients[i], requests[i], sim.scheduler, false);
    sim_finish(&sim, &clients[2]);
    ck_assert_uint_eq(clients[2].usage.cached_prompt_tokens, TOKENS_PER_BLOCK);
    ck_assert(!clients[0].complete);
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        client_cancel(&clients[i], sim.scheduler);
        request_destroy(requests[i]);
    }
    sim_destroy(&sim);
}
END_TEST

START_TEST(a_newcomer_takes_a_slot_from_a_batch_that_has_them_all)
{
    struct capacity capacity = AMPLE;
    capacity.slots = 2;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct request *of_batch = plain_request(1, 5, 10, 1), *lone = plain_request(2, 5, 5, 1);
    of_batch->origin.arrived_seconds = 1;
    struct client batch[20], newcomer;
    for (size_t i = 0; i < COUNT_OF(batch); i++) client_start(&batch[i], of_batch, sim.scheduler, false);
    sim_run(&sim, sim_plan(&sim));
    client_start(&newcomer, lone, sim.scheduler, false);
    sim_finish(&sim, &newcomer);
    ck_assert(!batch[0].complete);
    for (size_t i = 0; i < COUNT_OF(batch); i++) {
        sim_finish(&sim, &batch[i]);
        require_solo_transcript(&batch[i]);
    }
    sim_destroy(&sim);
    request_destroy(of_batch);
    request_destroy(lone);
}
END_TEST

START_TEST(a_stalled_reader_gives_up_its_slot_and_goes_on_later)
{
    struct capacity capacity = AMPLE;
    capacity.slots = 1;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct request *request = plain_request(1, 20, 30, 1);
    struct client stalled, other;
    client_start(&stalled, request, sim.scheduler, false);
    sim_run(&sim, sim_plan(&sim));
    scheduler_pause(stalled.job, true, sim.now_seconds);
    client_start(&other, request, sim.scheduler, false);
    sim_finish(&sim, &other);
    ck_assert_ptr_null(sim_plan(&sim));
    scheduler_pause(stalled.job, false, sim.now_seconds);
    sim_finish(&sim, &stalled);
    require_solo_transcript(&stalled);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).openings, 3);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

START_TEST(a_request_that_keeps_crashing_workers_fails_alone)
{
    enum { POISON_SEED = 2 };
    struct sim sim = sim_create(
        AMPLE, (struct scheduler_options){.plan_ahead = _i ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER}, 0);
    struct client clients[4];
    for (uint32_t i = 0; i < COUNT_OF(clients); i++)
        client_start(&clients[i], plain_request(i, 30, 20, 2), sim.scheduler, false);
    uint32_t crashes = 0;
    for (const Lockstep__Worker__V1__Plan *plan;
         crashes < 10 && ((plan = sim_plan(&sim)) || scheduler_open_steps(sim.scheduler));) {
        const bool poisoned = plan && fake_worker_would_run(sim.worker, plan, POISON_SEED);
        if (poisoned)
            sim_crash(&sim);
        else
            sim_run(&sim, plan);
        crashes += poisoned;
    }
    ck_assert_uint_eq(crashes, 3);
    for (uint32_t i = 0; i < COUNT_OF(clients); i++) {
        ck_assert_int_eq(clients[i].failure, i == POISON_SEED ? ERROR_INTERNAL : ERROR_NONE);
        if (i != POISON_SEED) require_solo_transcript(&clients[i]);
        request_destroy(clients[i].request);
    }
    sim_destroy(&sim);
}
END_TEST

START_TEST(planning_ahead_runs_no_row_past_max_tokens)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){.plan_ahead = PLAN_AHEAD_ALWAYS}, 0);
    struct request *request = plain_request(1, 20, 30, 1);
    struct client client;
    client_start(&client, request, sim.scheduler, false);
    sim_finish(&sim, &client);
    require_solo_transcript(&client);
    const struct fake_totals totals = fake_worker_totals(sim.worker);
    ck_assert_uint_eq(totals.rows, 20 + 29);
    ck_assert_uint_eq(totals.steps_ahead, 29);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

START_TEST(by_default_only_many_sequences_are_planned_ahead)
{
    struct capacity capacity = AMPLE;
    capacity.slots = 8 * MOST_BRANCHES;
    capacity.kv_blocks = capacity.slots * CONTEXT_BLOCKS;
    struct sim sim = sim_create(capacity, (struct scheduler_options){.plan_ahead = PLAN_AHEAD_AUTO}, 0);
    struct request *request = plain_request(1, 5, 30, MOST_BRANCHES);
    struct client clients[8];
    const uint32_t count = _i ? COUNT_OF(clients) : 2;
    for (uint32_t i = 0; i < count; i++) client_start(&clients[i], request, sim.scheduler, false);
    for (uint32_t i = 0; i < count; i++) sim_finish(&sim, &clients[i]);
    ck_assert_int_eq(fake_worker_totals(sim.worker).steps_ahead > 0, _i);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

START_TEST(planning_ahead_gives_way_to_drafts)
{
    struct request *request = plain_request(1, 20, 70, 1);
    uint64_t steps[2];
    for (uint32_t ahead = 0; ahead < 2; ahead++) {
        const struct scheduler_options options = {.plan_ahead = ahead ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER,
                                                  .worker_drafts = true};
        struct sim sim = sim_create(AMPLE, options, 0);
        struct client client;
        client_start(&client, request, sim.scheduler, false);
        sim_finish(&sim, &client);
        ck_assert_uint_gt(client.usage.accepted_draft_tokens, 20);
        steps[ahead] = fake_worker_totals(sim.worker).steps;
        sim_destroy(&sim);
    }
    ck_assert_uint_le(steps[1], steps[0] + steps[0] / 5);
    request_destroy(request);
}
END_TEST

START_TEST(a_failed_step_spares_a_newcomer_in_the_step_behind_it)
{
    require_newcomer_to_outlive_failed_step(plain_request(1, 20, 30, 1), 5);
}
END_TEST

void add_tests(TCase *tests)
{
    if (sodium_init() < 0) abort();
    tcase_add_loop_test(tests, every_stream_equals_its_solo_run, 0, FREE_SEEDS + MASKED_SEEDS + SHARED_SEEDS);
    tcase_add_test(tests, a_large_request_is_not_starved_by_endless_small_ones);
    tcase_add_test(tests, a_stream_is_not_starved_by_endless_prompts_in_steps_of_one_row);
    tcase_add_loop_test(tests, choices_share_one_run_of_the_prompt, 1, 8);
    tcase_add_test(tests, a_repeated_prompt_runs_only_its_last_block);
    tcase_add_loop_test(tests, requests_that_share_a_prefix_run_together, 0, 8);
    tcase_add_loop_test(tests, nobody_waits_for_the_prefix_of_one_who_stalls_or_leaves, 0, 2);
    tcase_add_test(tests,
                   a_short_prompt_does_not_wait_out_a_long_one_for_the_block_that_it_shares_with_another);
    tcase_add_test(tests, a_newcomer_takes_a_slot_from_a_batch_that_has_them_all);
    tcase_add_test(tests, a_stalled_reader_gives_up_its_slot_and_goes_on_later);
    tcase_add_loop_test(tests, a_request_that_keeps_crashing_workers_fails_alone, 0, 2);
    tcase_add_test(tests, planning_ahead_runs_no_row_past_max_tokens);
    tcase_add_loop_test(tests, by_default_only_many_sequences_are_planned_ahead, 0, 2);
    tcase_add_test(tests, planning_ahead_gives_way_to_drafts);
    tcase_add_test(tests, a_failed_step_spares_a_newcomer_in_the_step_behind_it);
}
