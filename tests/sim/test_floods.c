/* Beside any flood, another caller's short request starts within 8 steps. The slots and rows are those of the
 * default flags, and the context is a long one. */
#include <sodium.h>

#include "tests/sim/crowd.h"
#include "tests/unit/unit.h"

enum { SLOTS = 256, ROWS = 512, MOST_STEPS = 8, MOST_FLOODERS = 40 };

static const struct flood {
    const char *name;
    struct load load;
    uint32_t contexts; /* That the cache holds. */
    uint32_t callers;
} FLOODS[] = {
    {"many requests", {600, 8, .max_tokens = 60}, 16, 1},
    {"many prompts", {600, 200, .max_tokens = 1}, 32, 1},
    {"two batches", {600, 20, 60, .is_batch = true}, 16, 1},
    {"batches on a long prefix", {400, 1700, 20, .shared_tokens = 1690, .is_batch = true}, 1, 1},
    {"choices", {12, 100, 60, .choices = MOST_BRANCHES}, 16, 1},
    {"choices of long prompts", {12, 1000, 40, .choices = MOST_BRANCHES}, 1, 1},
    {"more prompts with choices than spare states", {60, 20, 60, .choices = MOST_BRANCHES}, 16, 1},
    {"stalled choices", {12, 500, 40, .choices = MOST_BRANCHES, .stalls = true}, 1, 1},
    {"long prompts", {300, FAKE_CONTEXT - 8, .max_tokens = 8}, 8, 1},
    {"prompts that each fill the cache", {3, FAKE_CONTEXT - 8, .max_tokens = 8}, 1, 1},
    {"scoring", {300, 500, .scores = true}, 8, 1},
    {"outputs that outgrow the cache", {300, 10, .max_tokens = 1000}, 1, 1},
    {"stalled readers", {600, 8, 60, .stalls = true}, 16, 1},
    {"stalled readers that fill the cache", {40, 500, 60, .stalls = true}, 1, 1},
    {"grammars", {600, 8, 60, .grammar = 1}, 16, 1},
    {"slow grammars", {600, 8, 60, .grammar = SLOW_GRAMMAR + 1}, 16, 1},
    {"many callers' requests", {12, 8, .max_tokens = 60}, 16, MOST_FLOODERS},
    {"many callers' prompts", {3, 600, .max_tokens = 4}, 32, MOST_FLOODERS},
    {"several callers' full cache", {30, 150, .max_tokens = 100}, 2, 4},
};

enum setting { PLAIN, AHEAD, SLIDING, HYBRID, DRAFTS, OUTWEIGHED, HAS_STREAM, SETTINGS };

static struct sim flooded_sim(const struct flood *flood, enum setting setting)
{
    struct capacity capacity = AMPLE;
    capacity.slots = SLOTS;
    capacity.batch_rows = ROWS;
    capacity.report_words = 100 * FAKE_VOCABULARY + SLOTS * REPORT_HEADER_WORDS;
    capacity.mask_places = SLOTS;
    if (setting == SLIDING) capacity.cache = (struct cache_shape){1, 2, 8};
    capacity.kv_blocks = flood->contexts * cache_blocks_for(capacity.cache, FAKE_CONTEXT);
    if (setting == HYBRID) capacity.states = SLOTS + 16;
    return sim_create(capacity,
                      (struct scheduler_options){
                          .prefix_cache = true,
                          .plan_ahead = setting == AHEAD ? PLAN_AHEAD_ALWAYS : PLAN_AHEAD_NEVER,
                          .worker_drafts = setting == DRAFTS,
                          .draft_tokens = setting == DRAFTS ? 3 : 0,
                      },
                      0);
}

static struct request *short_request(uint32_t number)
{
    static const uint32_t lengths[] = {5, 40, 1, SHORT_ROWS};
    struct request *request = forking_request(number, 0, lengths[number % COUNT_OF(lengths)], 3);
    if (number == 1) constrained(request, 0, &(struct random){0});
    return from_caller(request, 0, 1);
}

START_TEST(a_short_request_has_its_first_token_within_eight_steps)
{
    const struct flood *flood = &FLOODS[_i / SETTINGS];
    const enum setting setting = _i % SETTINGS;
    struct sim sim = flooded_sim(flood, setting);
    struct crowd crowds[MOST_FLOODERS + 1];
    size_t count = flood->callers;
    for (size_t i = 0; i < count; i++)
        crowds[i] = crowd_create(i + 1, setting == OUTWEIGHED ? MAX_CALLER_WEIGHT : 1, flood->load);
    if (setting == HAS_STREAM) crowds[count++] = crowd_create(0, 1, (struct load){1, 8, .max_tokens = 100});
    for (uint32_t number = 0; number < 4; number++) {
        /* A lone sequence that loses its last window runs again from the start, and is left alone meanwhile.
         */
        const bool starts_over =
            setting == SLIDING && flood->load.prompt_tokens == FAKE_CONTEXT - 8 && flood->contexts == 1;
        crowds_run(crowds, count, &sim, 3 + (starts_over ? 40 : 4) * number);
        struct client client;
        client_start(&client, short_request(number), sim.scheduler, false);
        for (uint32_t steps = 0; client.output_count == 0; steps++) {
            ck_assert_msg(steps < MOST_STEPS, "request %u waits for %s in setting %d", number, flood->name,
                          setting);
            crowds_run(crowds, count, &sim, 1);
        }
        for (uint32_t steps = 0; client.job; steps++) {
            ck_assert_msg(steps < MOST_STEPS, "request %u stalls beside %s in setting %d", number,
                          flood->name, setting);
            crowds_run(crowds, count, &sim, 1);
        }
        require_solo_transcript(&client);
        request_destroy(client.request);
    }
    crowds_destroy_with_sim(crowds, count, &sim);
}
END_TEST

/* The flood's last sequence frees little, since its stem has the pages, and a third caller keeps running. */
START_TEST(a_stem_that_fills_the_cache_gives_way_to_a_short_request)
{
    const struct flood flood = {.load = {1, 1900, 100, .choices = MOST_BRANCHES}, .contexts = 1};
    struct sim sim = flooded_sim(&flood, PLAIN);
    struct crowd crowds[] = {crowd_create(1, 1, flood.load),
                             crowd_create(2, 1, (struct load){1, 8, .max_tokens = 100})};
    crowds_run(crowds, 1, &sim, 4);
    crowds_run(crowds, COUNT_OF(crowds), &sim, 10);
    struct client client;
    client_start(&client, from_caller(forking_request(1, 0, 100, 3), 3, 1), sim.scheduler, false);
    crowds_run(crowds, COUNT_OF(crowds), &sim, MOST_STEPS);
    ck_assert_uint_gt(client.output_count, 0);
    sim_finish(&sim, &client);
    require_solo_transcript(&client);
    request_destroy(client.request);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
}
END_TEST

/* It needs many steps for its prompt, and without a prefix cache it loses all of them when it is preempted.
 */
START_TEST(a_request_that_fills_the_cache_ends_beside_endless_short_ones)
{
    struct capacity capacity = AMPLE;
    capacity.kv_blocks = CONTEXT_BLOCKS;
    capacity.batch_rows = 16;
    struct sim sim = sim_create(capacity, (struct scheduler_options){.prefix_cache = _i & 1}, 0);
    struct crowd crowds[] = {
        crowd_create(1, MAX_CALLER_WEIGHT, (struct load){_i & 2 ? 20 : 1, 8, .max_tokens = 7}),
        crowd_create(2, 1, (struct load){1, 8, .max_tokens = 12})};
    crowds_run(crowds, COUNT_OF(crowds), &sim, 10);
    struct client client;
    client_start(&client, from_caller(plain_request(1, FAKE_CONTEXT - 20, 20, 1), 3, 1), sim.scheduler,
                 false);
    for (uint32_t steps = 0; client.job; steps++) {
        if (steps == 4000) ck_abort_msg("it starves");
        crowds_run(crowds, COUNT_OF(crowds), &sim, 1);
    }
    require_solo_transcript(&client);
    request_destroy(client.request);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
}
END_TEST

/* Two callers that each need the whole cache take turns at the head of the line. */
START_TEST(a_request_loses_its_work_only_once_for_passing_the_line)
{
    struct capacity capacity = AMPLE;
    capacity.kv_blocks = CONTEXT_BLOCKS;
    struct sim sim = sim_create(capacity, (struct scheduler_options){0}, 0);
    const struct load load = {1, FAKE_CONTEXT - 48, .max_tokens = _i ? 40 : 10};
    struct crowd crowds[] = {crowd_create(1, 1, load), crowd_create(2, 1, load)};
    crowds_run(crowds, COUNT_OF(crowds), &sim, 5);
    struct client client;
    client_start(&client, from_caller(plain_request(1, 60, 400, 1), 3, 1), sim.scheduler, false);
    uint32_t preemptions = 0;
    for (uint32_t steps = 0; client.job; steps++) {
        if (steps == 4000) ck_abort_msg("it starves");
        const uint32_t was_running = client.job->running_count;
        crowds_run(crowds, COUNT_OF(crowds), &sim, 1);
        preemptions += client.job && client.job->running_count < was_running;
    }
    ck_assert_uint_eq(preemptions, 1);
    require_solo_transcript(&client);
    request_destroy(client.request);
    crowds_destroy_with_sim(crowds, COUNT_OF(crowds), &sim);
}
END_TEST

void add_tests(TCase *tests)
{
    if (sodium_init() < 0) abort();
    tcase_add_loop_test(tests, a_short_request_has_its_first_token_within_eight_steps, 0,
                        COUNT_OF(FLOODS) * SETTINGS);
    tcase_add_test(tests, a_stem_that_fills_the_cache_gives_way_to_a_short_request);
    tcase_add_loop_test(tests, a_request_that_fills_the_cache_ends_beside_endless_short_ones, 0, 4);
    tcase_add_loop_test(tests, a_request_loses_its_work_only_once_for_passing_the_line, 0, 2);
}
