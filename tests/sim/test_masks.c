/* What constraints cost the scheduler, and their rarer paths. test_scheduler.c mixes them with all else. */
#include <sodium.h>

#include "common/numbers.h"
#include "tests/sim/sim.h"
#include "tests/unit/unit.h"

enum { PROMPT_TOKENS = 20, OUTPUT_TOKENS = 70, SCORED = 60 };

static struct request *masked_request(uint64_t seed, uint32_t grammar, uint32_t choices)
{
    return constrained(plain_request(seed, PROMPT_TOKENS, OUTPUT_TOKENS, choices), grammar,
                       &(struct random){0});
}

/* Checks the reply, and destroys the request. */
static struct usage run_alone(struct sim *sim, struct request *request, bool look_up)
{
    struct client client;
    client_start(&client, request, sim->scheduler, look_up);
    sim_finish(sim, &client);
    require_solo_transcript(&client);
    request_destroy(request);
    return client.usage;
}

START_TEST(a_mask_is_sent_once_to_each_group_of_workers)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){0}, 0);
    const uint32_t tokens = run_alone(&sim, masked_request(1, 0, MOST_BRANCHES), false).completion_tokens;
    const struct fake_totals first = fake_worker_totals(sim.worker);
    ck_assert_uint_eq(first.masked_rows, tokens);
    ck_assert(first.written_masks > 0 && first.written_masks < tokens / 2);
    run_alone(&sim, masked_request(1, 0, MOST_BRANCHES), false);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).written_masks, first.written_masks);
    sim_crash(&sim);
    run_alone(&sim, masked_request(1, 0, MOST_BRANCHES), false);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).written_masks, first.written_masks);
    sim_destroy(&sim);
}
END_TEST

START_TEST(each_drafter_is_accepted_and_rejected_under_a_grammar)
{
    const struct scheduler_options options = {.worker_drafts = _i % 3 == 0,
                                              .worker_demanded = _i % 3 == 0,
                                              .forced_drafts = _i % 3 == 1,
                                              .draft_tokens = _i < 3 ? 0 : 4};
    struct sim sim = sim_create(AMPLE, options, 0);
    const struct usage usage = run_alone(&sim, masked_request(1, 0, MOST_BRANCHES), _i % 3 == 2);
    ck_assert_uint_gt(usage.accepted_draft_tokens, 0);
    ck_assert_uint_gt(usage.drafted_tokens, usage.accepted_draft_tokens);
    sim_destroy(&sim);
}
END_TEST

START_TEST(forced_text_is_no_draft_where_speculation_is_off)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){.forced_drafts = _i}, 0);
    struct request *request = masked_request(1, 0, MOST_BRANCHES);
    if (_i) request->max_draft_tokens = 0;
    ck_assert_uint_eq(run_alone(&sim, request, false).drafted_tokens, 0);
    sim_destroy(&sim);
}
END_TEST

START_TEST(the_routers_guesses_stop_where_the_grammar_refuses_them)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){.draft_tokens = 8}, 0);
    const struct usage usage = run_alone(&sim, masked_request(1, 0, MOST_BRANCHES), true);
    const struct fake_totals totals = fake_worker_totals(sim.worker);
    ck_assert_uint_gt(usage.drafted_tokens, 0);
    ck_assert_uint_eq(totals.masked_rows, totals.rows - (PROMPT_TOKENS - 1));
    sim_destroy(&sim);
}
END_TEST

/* The workers would wait meanwhile. */
START_TEST(planning_for_a_crowd_asks_no_grammar)
{
    struct capacity capacity = AMPLE;
    capacity.slots = 16 * MOST_BRANCHES;
    capacity.kv_blocks = capacity.slots * FAKE_CONTEXT / TOKENS_PER_BLOCK;
    struct sim sim = sim_create(capacity, (struct scheduler_options){.forced_drafts = true}, 0);
    struct client clients[16];
    for (uint32_t i = 0; i < COUNT_OF(clients); i++)
        client_start(&clients[i], masked_request(i, 0, MOST_BRANCHES), sim.scheduler, true);
    for (uint32_t step = 0; step < 3; step++) sim_run(&sim, sim_plan(&sim));
    for (uint32_t step = 0; step < 5; step++) {
        const uint64_t offers = fake_grammar_offers();
        const Lockstep__Worker__V1__Plan *plan = sim_plan(&sim);
        ck_assert_uint_eq(fake_grammar_offers(), offers);
        sim_run(&sim, plan);
        ck_assert_uint_gt(fake_grammar_offers(), offers + 32);
    }
    for (uint32_t i = 0; i < COUNT_OF(clients); i++) {
        client_cancel(&clients[i], sim.scheduler);
        request_destroy(clients[i].request);
    }
    sim_destroy(&sim);
}
END_TEST

START_TEST(resumed_tokens_are_followed_before_the_scheduler_has_the_job)
{
    enum { RESUMED = 50 };
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){0}, 0);
    struct request *request = plain_request(1, PROMPT_TOKENS, RESUMED + 1, 1);
    uint32_t resumed[RESUMED];
    request->branches = &(struct branch){.known = {resumed, RESUMED}};
    const uint64_t offers = fake_grammar_offers();
    struct client client;
    client_start(&client, constrained(request, 0, &(struct random){0}), sim.scheduler, false);
    ck_assert_uint_eq(fake_grammar_offers(), offers + RESUMED);
    sim_finish(&sim, &client);
    ck_assert_uint_eq(fake_grammar_offers(), offers + RESUMED);
    require_solo_transcript(&client);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

/* A rejected draft may lead to the failure too, which must then go unnoticed. */
START_TEST(a_matcher_fails_the_same_outputs_whatever_is_drafted)
{
    struct sim sim =
        sim_create(AMPLE, (struct scheduler_options){.worker_drafts = true, .draft_tokens = 15}, 0);
    uint32_t complete = 0, failed = 0;
    for (uint64_t seed = 0; seed < 60; seed++) {
        struct client client;
        client_start(&client, masked_request(seed, FAILING_GRAMMAR, 1), sim.scheduler, false);
        run_alone(&sim, masked_request(seed, 0, 1), false);
        sim_finish(&sim, &client);
        require_solo_transcript(&client);
        complete += client.complete;
        failed += client.failure == ERROR_INVALID;
        request_destroy(client.request);
    }
    ck_assert(complete > 0 && failed > 0);
    sim_destroy(&sim);
}
END_TEST

START_TEST(a_slow_grammar_runs_seldom_beside_a_stream_and_in_every_step_alone)
{
    struct sim sim = sim_create(
        AMPLE, (struct scheduler_options){.plan_ahead = _i ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER}, 0);
    struct client slow, stream;
    client_start(&slow, masked_request(1, SLOW_GRAMMAR, MOST_BRANCHES), sim.scheduler, false);
    client_start(&stream, plain_request(2, PROMPT_TOKENS, OUTPUT_TOKENS, 1), sim.scheduler, false);
    sim_finish(&sim, &stream);
    ck_assert_uint_le(fake_worker_totals(sim.worker).steps, OUTPUT_TOKENS + 1);
    /* One in 50 steps, and one in the step that is planned behind the last of the stream. */
    ck_assert_uint_le(fake_worker_totals(sim.worker).masked_rows, 2 + (uint32_t)_i);
    while (slow.job) {
        const Lockstep__Worker__V1__Plan *plan = sim_plan(&sim);
        ck_assert(plan || scheduler_open_steps(sim.scheduler) > 0);
        const uint64_t rows = fake_worker_totals(sim.worker).masked_rows;
        sim_run(&sim, plan);
        ck_assert_uint_le(fake_worker_totals(sim.worker).masked_rows, rows + 1);
    }
    require_solo_transcript(&slow);
    sim_destroy(&sim);
    request_destroy(slow.request);
    request_destroy(stream.request);
}
END_TEST

static struct request *slow_scoring_request(void)
{
    static const uint32_t ending_id = FAKE_EOS_ID;
    static uint32_t item[SCORED];
    static const struct branch branch = {.known = {item, SCORED}};
    struct request *request = plain_request(1, PROMPT_TOKENS, 1, 1);
    request->grammar = fake_grammar(SLOW_GRAMMAR);
    request->ending_ids = (struct ids){&ending_id, 1};
    for (uint32_t i = 0, state = 0; i < SCORED; i++) {
        item[i] = 31 - (uint32_t)__builtin_clz(fake_grammar_mask(request->grammar, state));
        state = fake_grammar_next(request->grammar, state, item[i]);
    }
    request->scoring = request->logprobs.wanted = true;
    request->branches = &branch;
    return request;
}

START_TEST(masks_that_cost_more_than_was_foreseen_are_put_off)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){0}, 0);
    struct request *request = slow_scoring_request();
    struct client client;
    client_start(&client, request, sim.scheduler, false);
    sim_run(&sim, sim_plan(&sim));
    ck_assert_uint_eq(fake_worker_totals(sim.worker).masked_rows, 3);
    sim_finish(&sim, &client);
    ck_assert(client.complete && client.usage.completion_tokens == SCORED);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).masked_rows, SCORED);
    ck_assert_uint_eq(fake_worker_totals(sim.worker).openings, 2);
    sim_destroy(&sim);
    request_destroy(request);
}
END_TEST

START_TEST(a_scored_item_that_sits_steps_out_leaves_a_stream_its_drafts)
{
    uint64_t steps[2];
    for (uint32_t beside = 0; beside < 2; beside++) {
        const struct scheduler_options options = {.worker_drafts = true,
                                                  .plan_ahead = _i ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER};
        struct sim sim = sim_create(AMPLE, options, 0);
        struct client slow;
        if (beside) client_start(&slow, slow_scoring_request(), sim.scheduler, false);
        run_alone(&sim, plain_request(2, PROMPT_TOKENS, OUTPUT_TOKENS, 1), false);
        steps[beside] = fake_worker_totals(sim.worker).steps;
        if (beside) {
            sim_finish(&sim, &slow);
            require_solo_transcript(&slow);
            request_destroy(slow.request);
        }
        sim_destroy(&sim);
    }
    ck_assert_uint_lt(steps[0], OUTPUT_TOKENS * 3 / 4);
    ck_assert_uint_le(steps[1], steps[0] + 2);
}
END_TEST

START_TEST(the_step_behind_a_failed_one_gets_its_masks)
{
    require_newcomer_to_outlive_failed_step(masked_request(1, 0, 1), 3);
}
END_TEST

START_TEST(drafts_that_do_not_fit_the_plan_are_refused)
{
    struct sim sim =
        sim_create(AMPLE, (struct scheduler_options){.worker_drafts = true, .draft_tokens = 2}, 0);
    struct client client;
    client_start(&client, masked_request(1, 0, 1), sim.scheduler, false);
    sim_run(&sim, sim_plan(&sim));
    uint32_t counts[] = {2, 0}, ids[] = {1, 2, 3};
    const Lockstep__Worker__V1__Drafts right = {
        .step = sim_plan(&sim)->step, .n_counts = 1, .counts = counts, .n_ids = 2, .ids = ids};
    Lockstep__Worker__V1__Drafts wrong[] = {right, right, right, right, right, right, right};
    wrong[0].step++;
    wrong[1].n_counts = 0;
    wrong[2].n_counts = 2;
    wrong[3].n_ids = 1;
    wrong[4].n_ids = wrong[5].n_ids = 3;
    wrong[5].counts = (uint32_t[]){3};
    wrong[6].ids = (uint32_t[]){1, FAKE_VOCABULARY};
    struct error err;
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        ck_assert(!scheduler_take_drafts(sim.scheduler, &wrong[i], &err));
    ck_assert(scheduler_take_drafts(sim.scheduler, &right, &err));
    ck_assert(!scheduler_take_drafts(sim.scheduler, &right, &err));
    ck_assert(!scheduler_commit(sim.scheduler, &(Lockstep__Worker__V1__Result){0}, (struct span){0}, &err));
    ck_assert_str_eq(err.message, "result: it came before its masks");
    client_cancel(&client, sim.scheduler);
    sim_destroy(&sim);
    request_destroy(client.request);
}
END_TEST

void add_tests(TCase *tests)
{
    if (sodium_init() < 0) abort();
    tcase_add_test(tests, a_mask_is_sent_once_to_each_group_of_workers);
    tcase_add_loop_test(tests, each_drafter_is_accepted_and_rejected_under_a_grammar, 0, 6);
    tcase_add_loop_test(tests, forced_text_is_no_draft_where_speculation_is_off, 0, 2);
    tcase_add_test(tests, the_routers_guesses_stop_where_the_grammar_refuses_them);
    tcase_add_test(tests, planning_for_a_crowd_asks_no_grammar);
    tcase_add_test(tests, resumed_tokens_are_followed_before_the_scheduler_has_the_job);
    tcase_add_test(tests, a_matcher_fails_the_same_outputs_whatever_is_drafted);
    tcase_add_loop_test(tests, a_slow_grammar_runs_seldom_beside_a_stream_and_in_every_step_alone, 0, 2);
    tcase_add_test(tests, masks_that_cost_more_than_was_foreseen_are_put_off);
    tcase_add_loop_test(tests, a_scored_item_that_sits_steps_out_leaves_a_stream_its_drafts, 0, 2);
    tcase_add_test(tests, the_step_behind_a_failed_one_gets_its_masks);
    tcase_add_test(tests, drafts_that_do_not_fit_the_plan_are_refused);
}
