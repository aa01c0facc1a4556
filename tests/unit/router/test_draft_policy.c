#include <math.h>

#include "common/numbers.h"
#include "router/draft/policy.h"
#include "tests/unit/unit.h"

enum { MOST_SEQUENCES = 32 };

/* A device that is bound by memory up to `knee` rows, and by arithmetic from there on. */
static double device_seconds(double rows, double knee)
{
    return 0.02 * fmax(1, rows / knee);
}

static const double knees[] = {3, 12, 150};

START_TEST(the_cost_of_rows_is_learnt_despite_drift)
{
    struct pass_cost cost = pass_cost_unmeasured();
    for (int step = 0; step < 200; step++) {
        const double rows = step % 2 ? 1 : 8 * knees[_i] / (1 + step % 3), drift = 1 + step / 100.0;
        pass_cost_measure(&cost, rows, drift * device_seconds(rows, knees[_i]));
    }
    ck_assert_double_eq_tol(log(cost.knee_rows / knees[_i]), 0, 0.2);
}
END_TEST

/* Runs steps in which the worker's drafts fare as given, and returns the mean draft length in the last half.
 */
static double settled_length(uint32_t sequences, double knee, uint32_t accepted_in_ten)
{
    enum { STEPS = 400 };
    struct draft_policy policy = {.worker_drafts = true,
                                  .verify = {.floor_seconds = 0.02, .knee_rows = knee},
                                  .draft = {.floor_seconds = 0.005, .knee_rows = knee / 2}};
    struct acceptance records[MOST_SEQUENCES] = {0};
    uint32_t drafted = 0, trial = 0;
    for (int step = 0; step < STEPS; step++) {
        struct draft_choice choices[MOST_SEQUENCES];
        for (uint32_t i = 0; i < sequences; i++)
            choices[i] = (struct draft_choice){.most_tokens = MAX_DRAFT_TOKENS, .acceptance = &records[i]};
        draft_policy_choose(&policy, choices, sequences, false);
        for (uint32_t i = 0; i < sequences; i++) {
            uint32_t accepted = 0;
            while (accepted < choices[i].usual_tokens && trial++ * 3 % 10 < accepted_in_ten) accepted++;
            draft_policy_observe(&policy, &records[i], choices[i].usual_tokens, accepted);
            drafted += step >= STEPS / 2 ? choices[i].usual_tokens : 0;
        }
    }
    return 2.0 * drafted / STEPS / sequences;
}

START_TEST(good_drafts_are_long_where_rows_are_cheap)
{
    ck_assert_double_ge(settled_length(1, 5, 9), 2);
    ck_assert_double_gt(settled_length(1, 150, 9), settled_length(1, 5, 9));
}
END_TEST

START_TEST(drafting_backs_off_when_it_is_poor_or_the_batch_is_full)
{
    ck_assert_double_lt(settled_length(1, 5, 0), 0.15);
    ck_assert_double_eq(settled_length(16, 5, 9), 0);
}
END_TEST

START_TEST(a_drafter_that_cannot_be_timed_apart_is_charged_the_difference)
{
    struct draft_policy policy = {.verify = pass_cost_unmeasured(), .draft = pass_cost_unmeasured()};
    for (int step = 0; step < 100; step++) {
        const uint32_t passes = step % 2 ? 3 : 0, rows = step % 4 == 2 ? 600 : 1 + passes;
        draft_policy_measure(&policy, (struct step_timing){rows, passes, passes,
                                                           device_seconds(rows, 150) + passes * 0.002, 0});
    }
    ck_assert_double_eq_tol(policy.verify.floor_seconds, 0.02, 0.001);
    ck_assert_double_eq_tol(policy.draft.floor_seconds, 0.002, 0.0003);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_cost_of_rows_is_learnt_despite_drift, 0, COUNT_OF(knees));
    tcase_add_test(tests, a_drafter_that_cannot_be_timed_apart_is_charged_the_difference);
    tcase_add_test(tests, good_drafts_are_long_where_rows_are_cheap);
    tcase_add_test(tests, drafting_backs_off_when_it_is_poor_or_the_batch_is_full);
}
