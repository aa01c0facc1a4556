/* How callers share the scheduler, and what a priority does. A failure names its iteration, which is the
 * seed. */
#include <math.h>
#include <sodium.h>

#include "common/memory.h"
#include "tests/sim/crowd.h"
#include "tests/unit/unit.h"

enum { SEEDS = 500 };

static struct load random_load(struct random *random, bool with_masks)
{
    const uint32_t prompt_tokens = random_between(random, 1, one_in(random, 2) ? 10 : FAKE_CONTEXT - 1);
    return (struct load){
        .open = one_in(random, 2) ? 2 : 12,
        .prompt_tokens = prompt_tokens,
        .max_tokens =
            random_between(random, 1, MIN(FAKE_CONTEXT - prompt_tokens, one_in(random, 2) ? 3 : 60)),
        .shared_tokens = random_between(random, 0, prompt_tokens),
        .choices = one_in(random, 4) ? 3 : 1,
        .is_batch = one_in(random, 3),
        .grammar = with_masks && one_in(random, 2) ? random_between(random, 1, UNEVEN_GRAMMAR + 1) : 0,
        .scores = prompt_tokens > 1 && one_in(random, 5),
        .priority = -(int64_t)random_between(random, 0, 1000),
    };
}

/* A visitor has a weight of 1 beside 12 at most, its requests have 6 branches of 96 rows at most, and a step
 * may have one row. */
enum { PATIENCE_STEPS = 2 * 13 * MOST_BRANCHES * FAKE_CONTEXT };

START_TEST(nobody_starves_beside_endless_floods)
{
    struct random random = {.seed = (uint64_t)_i};
    const bool with_masks = _i & 4;
    struct sim sim = random_sim(&random, with_masks);
    /* A real report has room for a draft of the largest rows. */
    sim.capacity.report_words *= MAX_DRAFT_TOKENS + 1;
    sim_crash(&sim);
    /* A slow grammar earns a mask in 50 steps. */
    const uint32_t patience = with_masks ? 10 * PATIENCE_STEPS : PATIENCE_STEPS;
    struct crowd crowds[3];
    const size_t count = random_between(&random, 1, COUNT_OF(crowds));
    for (size_t i = 0; i < count; i++)
        crowds[i] = crowd_create(i + 1, random_between(&random, 1, 4), random_load(&random, with_masks));
    for (uint32_t visit = 0; visit < 3; visit++) {
        crowds_run(crowds, count, &sim, random_between(&random, 1, 30));
        struct client client;
        client_start(&client, from_caller(random_request(&random), 0, 1), sim.scheduler, false);
        for (uint32_t steps = 0; client.job; steps++) {
            if (steps == patience) ck_abort_msg("a visitor starves");
            crowds_run(crowds, count, &sim, 1);
        }
        require_solo_transcript(&client);
        request_destroy(client.request);
    }
    for (struct crowd *crowd = crowds; crowd < crowds + count; crowd++) {
        for (uint32_t steps = 0, finished = crowd->finished; crowd->finished == finished; steps++) {
            if (steps == 4 * patience) ck_abort_msg("a flood starves");
            crowds_run(crowds, count, &sim, 1);
        }
    }
    crowds_destroy_with_sim(crowds, count, &sim);
}
END_TEST

static const struct shortage {
    const char *name;
    uint32_t slots, kv_blocks, batch_rows;
    struct load load;
} SHORTAGES[] = {
    {"slots", 16, 256, 512, {20, 4, .max_tokens = 30}},
    {"slots for each caller", 1, 256, 512, {2, 4, .max_tokens = 3}},
    {"blocks", 64, 16 * CONTEXT_BLOCKS, 512, {20, 82, .max_tokens = 14}},
    {"rows for prompts", 64, 512, 24, {6, 90, .max_tokens = 1}},
    {"rows for streams", 64, 512, 8, {12, 1, .max_tokens = 20}},
};

static struct sim short_sim(const struct shortage *shortage, bool plans_ahead)
{
    struct capacity capacity = AMPLE;
    capacity.slots = shortage->slots;
    capacity.kv_blocks = shortage->kv_blocks;
    capacity.batch_rows = shortage->batch_rows;
    const enum plan_ahead ahead = plans_ahead ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER;
    return sim_create(capacity, (struct scheduler_options){.prefix_cache = true, .plan_ahead = ahead}, 0);
}

/* The lightest comes first, has the most open, and claims a priority. */
START_TEST(shares_follow_weights)
{
    enum { TURNS = 2000 };
    const struct shortage *shortage = &SHORTAGES[_i / 2];
    struct load greedy = shortage->load;
    greedy.open *= 3;
    greedy.priority = INT64_MIN;
    struct crowd crowds[] = {crowd_create(1, 1, greedy), crowd_create(2, 2, shortage->load),
                             crowd_create(3, 5, shortage->load)};
    struct sim sim = short_sim(shortage, _i % 2);
    crowds_run(crowds, 1, &sim, 100);
    crowds[0].finished = 0;
    crowds_run(crowds, COUNT_OF(crowds), &sim, TURNS);
    const double total = crowds[0].finished + crowds[1].finished + crowds[2].finished;
    for (size_t i = 0; i < COUNT_OF(crowds); i++)
        ck_assert_msg(fabs(crowds[i].finished / total - crowds[i].caller.weight / 8.0) < 0.03,
                      "short of %s, weight %u has %u of %.0f", shortage->name, crowds[i].caller.weight,
                      crowds[i].finished, total);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);

    struct crowd alone = crowd_create(1, 1, greedy);
    sim = short_sim(shortage, _i % 2);
    crowds_run(&alone, 1, &sim, TURNS);
    ck_assert_msg(total > 0.95 * alone.finished, "short of %s, three finish %.0f and one %u", shortage->name,
                  total, alone.finished);
    crowds_destroy_with_sim(&alone, 1, &sim);
}
END_TEST

START_TEST(what_a_heavy_caller_leaves_goes_to_a_light_one)
{
    struct crowd crowds[] = {crowd_create(1, MAX_CALLER_WEIGHT, (struct load){2, 4, .max_tokens = 60}),
                             crowd_create(2, 1, (struct load){20, 4, .max_tokens = 60})};
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){0}, 0);
    crowds_run(crowds, COUNT_OF(crowds), &sim, 5);
    ck_assert_uint_eq(scheduler_count_load(sim.scheduler).running_sequences, AMPLE.slots);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
}
END_TEST

/* One has many small requests and the other few large ones, so each has what the other could claim. */
START_TEST(callers_do_not_keep_preempting_each_other)
{
    struct capacity capacity = AMPLE;
    capacity.slots = 16;
    capacity.kv_blocks = 40 + 4 * (uint32_t)_i;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct crowd crowds[] = {crowd_create(1, 1, (struct load){30, 1, .max_tokens = 14}),
                             crowd_create(2, 1, (struct load){30, 66, .max_tokens = 14})};
    crowds_run(crowds, COUNT_OF(crowds), &sim, 1000);
    const uint64_t finished = crowds[0].finished + crowds[1].finished;
    ck_assert_uint_le(fake_worker_totals(sim.worker).openings, finished + finished / 10 + capacity.slots);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
}
END_TEST

/* The masks that so many requests get beside another caller's streams. */
static uint64_t count_masks(uint32_t grammar, uint32_t open)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){0}, 0);
    struct crowd crowds[] = {crowd_create(1, 1, (struct load){open, 4, 5, .grammar = grammar + 1}),
                             crowd_create(2, 1, (struct load){2, 4, .max_tokens = 60})};
    crowds_run(crowds, COUNT_OF(crowds), &sim, 2000);
    const uint64_t masks = fake_worker_totals(sim.worker).masked_rows;
    ck_assert_uint_gt(crowds[0].finished, 0);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
    return masks;
}

START_TEST(a_callers_costly_grammars_hold_others_up_as_one_does)
{
    ck_assert_uint_le(count_masks(SLOW_GRAMMAR, 6), count_masks(SLOW_GRAMMAR, 1) + 6);
    ck_assert_uint_gt(count_masks(0, 6), 5 * count_masks(0, 1));
}
END_TEST

/* One caller's streams are short of masks, so another has long had most of the rows. */
START_TEST(rows_that_a_caller_could_not_use_earn_it_no_lasting_lead)
{
    struct capacity capacity = AMPLE;
    capacity.slots = 16;
    capacity.batch_rows = 16;
    capacity.mask_places = 1;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct crowd crowds[] = {crowd_create(1, 1, (struct load){6, 1, 60, .grammar = 1}),
                             crowd_create(2, 1, (struct load){6, 1, .max_tokens = 60}),
                             crowd_create(3, 1, (struct load){1, 1, 4, .grammar = 1})};
    crowds_run(crowds, 2, &sim, 1000);
    crowds_run(crowds, 3, &sim, 200);
    ck_assert_uint_gt(crowds[2].finished, 0);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
}
END_TEST

START_TEST(requests_start_in_order_of_priority_and_then_of_arrival)
{
    static const int64_t priorities[] = {INT64_MAX, 0, -3, 0, INT64_MIN, 7};
    static const size_t order[] = {4, 2, 1, 3, 5, 0};
    struct capacity capacity = AMPLE;
    /* Either one runs at a time, or all do and one gets the rows. */
    *(_i ? &capacity.slots : &capacity.batch_rows) = 1;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    struct client clients[COUNT_OF(priorities)];
    for (size_t i = 0; i < COUNT_OF(clients); i++) {
        struct request *request = plain_request(i, 10, 3, 1);
        request->priority = priorities[i];
        client_start(&clients[i], request, sim.scheduler, false);
    }
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        ck_assert_uint_eq(clients[order[i]].output_count, 0);
        sim_finish(&sim, &clients[order[i]]);
        request_destroy(clients[order[i]].request);
    }
    sim_destroy(&sim);
}
END_TEST

static uint32_t count_running(const struct client *clients, size_t count)
{
    uint32_t running = 0;
    for (size_t i = 0; i < count; i++) running += clients[i].job ? clients[i].job->running_count : 0;
    return running;
}

/* The caller lacks a slot or blocks, alone or beside another who keeps all that it has. */
START_TEST(an_urgent_request_preempts_only_its_own_caller)
{
    struct capacity capacity = AMPLE;
    if (_i & 1) capacity.slots = 64;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    const struct load load = {40, 50, .max_tokens = 40};
    struct crowd crowds[] = {crowd_create(1, 1, load), crowd_create(2, 1, load)};
    const size_t count = _i & 2 ? 2 : 1;
    crowds_run(crowds, count, &sim, 8);
    struct request *request = from_caller(plain_request(1, 64, 2, 1), 1, 1);
    request->priority = -1;
    struct client urgent;
    client_start(&urgent, request, sim.scheduler, false);
    const uint32_t others = count_running(crowds[1].clients, load.open);
    crowds_run(crowds, count, &sim, 1);
    ck_assert_uint_eq(urgent.job->running_count, 1);
    ck_assert_uint_eq(count_running(crowds[1].clients, load.open), others);
    sim_finish(&sim, &urgent);
    require_solo_transcript(&urgent);
    request_destroy(request);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
}
END_TEST

static struct sim caching_sim(int kind)
{
    struct capacity capacity = AMPLE;
    capacity.slots = 32;
    if (kind % 3 == 1) capacity.cache = (struct cache_shape){1, 2, 1};
    if (kind % 3 == 2) capacity.states = capacity.slots + 4;
    const bool drafts = kind / 3 == 3;
    return sim_create(capacity,
                      (struct scheduler_options){
                          .prefix_cache = true, .worker_drafts = drafts, .draft_tokens = drafts ? 8 : 0},
                      0);
}

static uint32_t serve_as(struct sim *sim, uint64_t caller, uint64_t text)
{
    return sim_serve_one(sim, from_caller(forking_request(text, 0, 4 * TOKENS_PER_BLOCK + 12, 1), caller, 1));
}

/* The flood passes through the cache, or fills it with prompts, or with outputs. */
START_TEST(a_flood_leaves_another_callers_prefix_in_the_cache)
{
    static const struct load loads[] = {{2, 90, .max_tokens = 1},
                                        {50, 90, .max_tokens = 6},
                                        {50, 2, .max_tokens = 90},
                                        {50, 2, .max_tokens = 90}};
    struct sim sim = caching_sim(_i);
    ck_assert_uint_eq(serve_as(&sim, 1, 1), 0);
    struct crowd flood = crowd_create(2, 1, loads[_i / 3]);
    crowds_run(&flood, 1, &sim, 400);
    ck_assert_uint_gt(flood.finished * CONTEXT_BLOCKS, 2 * AMPLE.kv_blocks);
    crowd_destroy(&flood, &sim);
    ck_assert_uint_eq(serve_as(&sim, 1, 1), 4 * TOKENS_PER_BLOCK);
    sim_destroy(&sim);
}
END_TEST

/* Sixteen callers fill the cache, and leave. */
START_TEST(the_prefixes_of_callers_who_have_long_gone_make_room)
{
    enum { TEXTS = 12 };
    struct sim sim = caching_sim(0);
    for (uint64_t caller = 1; caller <= 16; caller++) serve_as(&sim, caller, caller);
    if (_i) sim.now_seconds += 300;
    uint32_t cached = 0;
    for (uint64_t i = 0; i < 2 * (uint64_t)TEXTS; i++) cached += serve_as(&sim, 0, i % TEXTS);
    ck_assert_uint_eq(cached, _i ? TEXTS * 4 * TOKENS_PER_BLOCK : 0);
    sim_destroy(&sim);
}
END_TEST

START_TEST(a_caller_who_comes_back_late_still_finds_what_nobody_needed)
{
    struct sim sim = caching_sim(_i);
    serve_as(&sim, 1, 1);
    sim.now_seconds += 1000;
    ck_assert_uint_eq(serve_as(&sim, 2, 1), 0);
    ck_assert_uint_eq(serve_as(&sim, 1, 1), 4 * TOKENS_PER_BLOCK);
    sim_destroy(&sim);
}
END_TEST

void add_tests(TCase *tests)
{
    if (sodium_init() < 0) abort();
    tcase_add_loop_test(tests, nobody_starves_beside_endless_floods, 0, SEEDS);
    tcase_add_loop_test(tests, shares_follow_weights, 0, 2 * COUNT_OF(SHORTAGES));
    tcase_add_test(tests, what_a_heavy_caller_leaves_goes_to_a_light_one);
    tcase_add_loop_test(tests, callers_do_not_keep_preempting_each_other, 0, 6);
    tcase_add_test(tests, a_callers_costly_grammars_hold_others_up_as_one_does);
    tcase_add_test(tests, rows_that_a_caller_could_not_use_earn_it_no_lasting_lead);
    tcase_add_loop_test(tests, requests_start_in_order_of_priority_and_then_of_arrival, 0, 2);
    tcase_add_loop_test(tests, an_urgent_request_preempts_only_its_own_caller, 0, 4);
    tcase_add_loop_test(tests, a_flood_leaves_another_callers_prefix_in_the_cache, 0, 12);
    tcase_add_loop_test(tests, the_prefixes_of_callers_who_have_long_gone_make_room, 0, 2);
    tcase_add_loop_test(tests, a_caller_who_comes_back_late_still_finds_what_nobody_needed, 0, 3);
}
