/* The policy against a simulated device, whose rows draw their experts at random. The device knows nothing of
 * the policy's formula: it counts the experts drawn, and is bound by either memory or arithmetic. */
#include <math.h>
#include <stdlib.h>

#include "common/numbers.h"
#include "router/draft/policy.h"
#include "tests/unit/unit.h"

enum { STEPS = 600, MOST_SEQUENCES = 64, MOST_EXPERTS = 128, LAYERS = 4 };

static const double FLOOR_SECONDS = 0.01, SELF_READ_SHARE = 0.3;

struct device {
    uint32_t experts, top_k; /* 0 for a dense model. */
    float routed_share;
    double knee_rows;
    double repeats; /* The chance that a row picks as the one before it did. */
};

enum { ON_CPU, ON_GPU };

static const struct device SPARSE[] = {
    [ON_CPU] = {32, 8, 0.7F, .knee_rows = 6}, [ON_GPU] = {128, 8, 0.6F, .knee_rows = 150}};

/* In one layer. */
static uint32_t experts_read(struct device device, uint32_t rows, unsigned short random[3])
{
    uint32_t last_rows[MOST_EXPERTS] = {0}, count = 0;
    for (uint32_t row = 1; row <= rows && count < device.experts; row++) {
        if (row > 1 && device.repeats > 0 && erand48(random) < device.repeats) continue;
        for (uint32_t picked = 0; picked < device.top_k;) {
            uint32_t *last_row = &last_rows[(uint32_t)(erand48(random) * device.experts)];
            count += *last_row == 0;
            picked += *last_row != row;
            *last_row = row;
        }
    }
    return count;
}

static double pass_seconds(struct device device, uint32_t rows, double read_share, unsigned short random[3])
{
    const double arithmetic = rows / device.knee_rows;
    double floors = (1 - device.routed_share) * fmax(read_share, arithmetic);
    for (uint32_t layer = 0; device.experts && layer < LAYERS; layer++)
        floors += device.routed_share / LAYERS *
                  fmax(read_share * experts_read(device, rows, random) / device.top_k, arithmetic);
    return FLOOR_SECONDS * floors;
}

struct run {
    struct device device;
    uint32_t sequences;
    double acceptance;  /* 0 for no drafter. */
    bool hides_experts; /* From the policy. */
    bool starts_cold;   /* The drafter's first step takes three times as long. */
    double read_share;  /* The drafter's bytes over the target's. 0: SELF_READ_SHARE. */

    struct draft_policy policy;
    struct acceptance records[MOST_SEQUENCES];
    unsigned short random[3];
    double tokens, drafted, seconds;
};

static void run_step(struct run *run)
{
    struct draft_choice choices[MOST_SEQUENCES];
    for (uint32_t i = 0; i < run->sequences; i++)
        choices[i] = (struct draft_choice){.most_tokens = MAX_DRAFT_TOKENS, .acceptance = &run->records[i]};
    draft_policy_choose(&run->policy, choices, run->sequences, false);
    struct step_timing step = {0};
    uint32_t pass_rows[MAX_DRAFT_TOKENS] = {0};
    for (uint32_t i = 0; i < run->sequences; i++) {
        const uint32_t drafted = choices[i].usual_tokens ? choices[i].usual_tokens : choices[i].tokens;
        uint32_t accepted = 0;
        while (accepted < drafted && erand48(run->random) < run->acceptance) accepted++;
        draft_policy_observe(&run->policy, &run->records[i], drafted, accepted);
        for (uint32_t pass = 0; pass < drafted; pass++) pass_rows[pass]++;
        step.draft_rows += drafted;
        step.draft_passes = MAX(step.draft_passes, drafted);
        run->tokens += 1 + accepted;
    }
    for (uint32_t pass = 0; pass < step.draft_passes; pass++)
        step.draft_seconds += pass_seconds(run->device, pass_rows[pass], run->read_share, run->random);
    if (run->starts_cold && step.draft_passes) step.draft_seconds *= 3, run->starts_cold = false;
    step.rows = run->sequences + step.draft_rows;
    step.seconds = pass_seconds(run->device, step.rows, 1, run->random);
    draft_policy_measure(&run->policy, step);
    run->drafted += step.draft_rows;
    run->seconds += step.seconds + step.draft_seconds;
}

/* A prompt comes now and then, and counts in no total. */
static struct run simulate(struct run run)
{
    const struct device device = run.device;
    if (run.read_share == 0) run.read_share = SELF_READ_SHARE;
    run.policy = (struct draft_policy){.worker_drafts = run.acceptance > 0,
                                       .drafts_with_self = true,
                                       .verify = pass_cost_unmeasured(),
                                       .draft = pass_cost_unmeasured()};
    if (device.experts && !run.hides_experts)
        run.policy.sparsity = (struct sparsity){.layers = LAYERS,
                                                .experts = device.experts,
                                                .top_k = device.top_k,
                                                .routed_share = device.routed_share};
    for (uint32_t step = 0; step < STEPS; step++) {
        if (step % 10 == 0) {
            const uint32_t rows = (uint32_t)(device.knee_rows * 60);
            draft_policy_measure(
                &run.policy,
                (struct step_timing){.rows = rows, .seconds = pass_seconds(device, rows, 1, run.random)});
        }
        if (step == STEPS / 2) run.tokens = run.drafted = run.seconds = 0;
        run_step(&run);
    }
    return run;
}

static struct run run_of(struct device device, uint32_t sequences, double acceptance)
{
    return simulate((struct run){.device = device, .sequences = sequences, .acceptance = acceptance});
}

static double draft_length(struct run run)
{
    return run.drafted / (STEPS / 2.0) / run.sequences;
}

static double gain(struct run run)
{
    const struct run plain = run_of(run.device, run.sequences, 0);
    return run.tokens / run.seconds / (plain.tokens / plain.seconds);
}

static struct device dense_like(struct device device)
{
    return (struct device){.knee_rows = device.knee_rows};
}

START_TEST(the_floor_and_the_knee_are_those_of_the_device)
{
    const struct device device = SPARSE[_i];
    for (uint32_t sequences = 1; sequences <= 4; sequences *= 2) {
        const struct pass_cost cost = run_of(device, sequences, 0.5).policy.verify;
        ck_assert_double_eq_tol(cost.floor_seconds / FLOOR_SECONDS, 1, 0.1);
        ck_assert_double_eq_tol(cost.knee_rows / device.knee_rows, 1, 0.1);
    }
}
END_TEST

START_TEST(drafts_are_shorter_than_for_a_dense_model_of_the_same_floor)
{
    const double dense = draft_length(run_of(dense_like(SPARSE[_i]), 1, 0.8));
    ck_assert_double_gt(dense, 1.5);
    ck_assert_double_lt(draft_length(run_of(SPARSE[_i], 1, 0.8)), dense / 4);
}
END_TEST

/* Trials of a drafter cost a little. */
START_TEST(drafting_does_not_lose_to_no_drafting)
{
    static const double acceptances[] = {0.1, 0.5, 0.8, 0.9};
    for (uint32_t sequences = 1; sequences <= MOST_SEQUENCES; sequences *= 4)
        for (size_t i = 0; i < COUNT_OF(acceptances); i++)
            ck_assert_double_gt(gain(run_of(SPARSE[_i], sequences, acceptances[i])), 0.95);
    const struct run blind = {SPARSE[_i], .sequences = 1, .acceptance = 0.5, .hides_experts = true};
    ck_assert_double_lt(gain(simulate(blind)), 0.8);
}
END_TEST

START_TEST(drafting_returns_where_the_batch_reads_every_expert)
{
    ck_assert_double_lt(draft_length(run_of(SPARSE[ON_GPU], 4, 0.8)), 0.1);
    const struct run full = run_of(SPARSE[ON_GPU], MOST_SEQUENCES, 0.8);
    ck_assert_double_gt(draft_length(full), 1.5);
    ck_assert_double_gt(gain(full), 1.25);
}
END_TEST

START_TEST(a_drafter_that_is_better_than_expected_is_found)
{
    ck_assert_double_gt(gain(run_of(SPARSE[ON_CPU], 1, 0.95)), 1.25);
    const struct run cold = {SPARSE[ON_CPU], .sequences = 1, .acceptance = 0.95, .starts_cold = true};
    ck_assert_double_gt(gain(simulate(cold)), 1.25);
}
END_TEST

START_TEST(drafts_are_longer_where_neighbouring_tokens_share_experts)
{
    struct device alike = SPARSE[ON_CPU];
    alike.repeats = 0.5;
    const struct run apart = run_of(SPARSE[ON_CPU], 1, 0.8), together = run_of(alike, 1, 0.8);
    ck_assert_double_lt(together.policy.verify.spread, apart.policy.verify.spread - 0.15);
    ck_assert_double_gt(draft_length(together), 1.5 * draft_length(apart));
    ck_assert_double_gt(gain(together), 1.1);
}
END_TEST

START_TEST(only_the_self_drafter_pays_for_experts)
{
    struct draft_policy policy = run_of(SPARSE[ON_GPU], 1, 0.8).policy;
    policy.draft.knee_rows = 1e6;
    unsigned short random[3] = {0};
    const struct device device = SPARSE[ON_GPU];
    ck_assert_double_eq_tol(
        pass_cost_relative(&policy.draft, 16) * FLOOR_SECONDS / pass_seconds(device, 16, 1, random), 1, 0.05);
    policy.drafts_with_self = false;
    draft_policy_measure(&policy, (struct step_timing){.rows = 1, .seconds = FLOOR_SECONDS});
    ck_assert_double_eq_tol(pass_cost_relative(&policy.draft, 16), 1, 1e-6);
}
END_TEST

START_TEST(a_prompt_is_not_held_to_the_experts_of_a_few_rows)
{
    const struct pass_cost cost = run_of(SPARSE[ON_GPU], 1, 0).policy.verify;
    ck_assert_double_gt(pass_cost_rows_within(&cost, 1, 2), SPARSE[ON_GPU].knee_rows);
}
END_TEST

/* Beside 8-bit weights the self drafter reads over half as much as the target, and beside 4-bit ones all. */
START_TEST(a_costly_drafter_is_measured_and_does_not_lose)
{
    const struct device devices[] = {SPARSE[_i], dense_like(SPARSE[_i])};
    for (size_t i = 0; i < COUNT_OF(devices); i++)
        for (uint32_t sequences = 1; sequences <= 16; sequences *= 4) {
            struct run run = {devices[i], sequences, .acceptance = 0.9, .read_share = 0.55};
            ck_assert_double_gt(gain(simulate(run)), 0.95);
            run.read_share = 1;
            ck_assert_double_gt(gain(simulate(run)), 0.95);
        }
}
END_TEST

/* Every sequence has a guess of one token, whose row costs nothing. So the guess's chance is its gain. */
static uint32_t drafted_for_gain(uint32_t sparse_layers, uint32_t sequences, float gain)
{
    struct draft_policy policy = {
        .sparsity = {.layers = sparse_layers, .experts = 8, .top_k = 8, .routed_share = 0.5F},
        .verify = {.floor_seconds = FLOOR_SECONDS, .knee_rows = 1e6, .spread = 1}};
    struct acceptance record = {0};
    struct draft_choice choices[MOST_SEQUENCES];
    for (uint32_t i = 0; i < sequences; i++)
        choices[i] = (struct draft_choice){
            .most_tokens = 1, .guess = {.count = 1, .chances = {gain}}, .acceptance = &record};
    draft_policy_choose(&policy, choices, sequences, false);
    uint32_t drafted = 0;
    for (uint32_t i = 0; i < sequences; i++) drafted += choices[i].tokens;
    return drafted;
}

START_TEST(a_batch_with_experts_drafts_only_for_15_percent_more)
{
    ck_assert_uint_eq(drafted_for_gain(LAYERS, 2, 0.14F), 0);
    ck_assert_uint_eq(drafted_for_gain(LAYERS, 2, 0.16F), 2);
    ck_assert_uint_eq(drafted_for_gain(LAYERS, 1, 0.06F), 1);
    ck_assert_uint_eq(drafted_for_gain(0, 2, 0.06F), 2);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_costly_drafter_is_measured_and_does_not_lose, 0, COUNT_OF(SPARSE));
    tcase_add_test(tests, a_batch_with_experts_drafts_only_for_15_percent_more);
    tcase_add_loop_test(tests, the_floor_and_the_knee_are_those_of_the_device, 0, COUNT_OF(SPARSE));
    tcase_add_loop_test(tests, drafts_are_shorter_than_for_a_dense_model_of_the_same_floor, 0,
                        COUNT_OF(SPARSE));
    tcase_add_loop_test(tests, drafting_does_not_lose_to_no_drafting, 0, COUNT_OF(SPARSE));
    tcase_add_test(tests, drafting_returns_where_the_batch_reads_every_expert);
    tcase_add_test(tests, a_drafter_that_is_better_than_expected_is_found);
    tcase_add_test(tests, drafts_are_longer_where_neighbouring_tokens_share_experts);
    tcase_add_test(tests, only_the_self_drafter_pays_for_experts);
    tcase_add_test(tests, a_prompt_is_not_held_to_the_experts_of_a_few_rows);
}
