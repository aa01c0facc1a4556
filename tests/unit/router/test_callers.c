#include "router/access/budget.h"
#include "router/callers/rates.h"
#include "router/callers/rotation.h"
#include "router/callers/shares.h"
#include "tests/unit/unit.h"

static const struct share_bounds bounds = {.alone = 4096, .together = 16384, .assured = 1};

static bool take_one(struct shares *shares, const struct caller *caller)
{
    const bool fits = shares_have_room(shares, bounds, caller, 1);
    shares_change(shares, bounds, caller, fits);
    return fits;
}

static uint64_t flood(struct shares *shares, struct caller caller)
{
    while (take_one(shares, &caller)) continue;
    return shares_held(shares, &caller);
}

START_TEST(a_lone_caller_gets_the_same_at_any_weight_and_leaves_nothing_behind)
{
    struct shares shares = {0};
    for (struct caller caller = {.weight = 1}; caller.weight <= MAX_CALLER_WEIGHT; caller.weight *= 10) {
        ck_assert_uint_eq(flood(&shares, caller), bounds.alone);
        shares_change(&shares, bounds, &caller, -(int64_t)bounds.alone);
        ck_assert(shares.counted == 0 && shares.weights == 0 && shares.holders.count == 0);
    }
}
END_TEST

START_TEST(twenty_floods_in_a_row_leave_room_for_a_light_caller)
{
    struct shares shares = {0};
    for (uint64_t id = 1; id <= 20; id++)
        ck_assert_uint_gt(flood(&shares, (struct caller){id, .weight = MAX_CALLER_WEIGHT}), 0);
    ck_assert_uint_gt(flood(&shares, (struct caller){0, .weight = 1}), 0);
    ck_assert_uint_lt(shares.counted, bounds.together);
    id_tree_clear(&shares.holders);
}
END_TEST

START_TEST(floods_that_go_on_come_to_hold_room_by_weight)
{
    enum { COUNT = 8 };
    struct shares shares = {0};
    struct caller callers[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) {
        callers[i] = (struct caller){i, .weight = i % 2 ? 3 : 1};
        flood(&shares, callers[i]);
    }
    for (uint32_t turn = 0; turn < COUNT * bounds.together; turn++) {
        shares_change(&shares, bounds, &callers[turn % COUNT], -1);
        flood(&shares, callers[turn % COUNT]);
    }
    for (uint32_t i = 0; i < COUNT; i += 2) {
        const double light = (double)shares_held(&shares, &callers[i]);
        ck_assert_double_eq_tol((double)shares_held(&shares, &callers[COUNT - 1]) / light, 3, 0.02);
    }
    id_tree_clear(&shares.holders);
}
END_TEST

START_TEST(a_thousand_callers_have_room_for_ten_each)
{
    struct shares shares = {0};
    for (uint64_t id = 0; id < 1000; id++)
        for (int i = 0; i < 10; i++) ck_assert(take_one(&shares, &(struct caller){id, .weight = 1}));
    id_tree_clear(&shares.holders);
}
END_TEST

START_TEST(what_one_caller_is_given_past_its_bound_harms_no_other)
{
    struct shares shares = {0};
    shares_change(&shares, bounds, &(struct caller){1, .weight = 1}, 10 * (int64_t)bounds.together);
    ck_assert_uint_eq(flood(&shares, (struct caller){2, .weight = 1}), 3072);
    id_tree_clear(&shares.holders);
}
END_TEST

START_TEST(the_extra_room_for_arrivals_takes_nothing_from_a_large_one)
{
    struct budget budget = {.most_bytes = 80 << 20};
    struct claim large = {.budget = &budget}, medium = large;
    struct error err;
    ck_assert(claim_grow(&large, budget.most_bytes, &err) && claim_grow(&medium, 1 << 20, &err));
    ck_assert(claim_grow(&medium, SMALL_REQUEST_BYTES, &err) &&
              claim_grow(&large, SMALL_REQUEST_BYTES, &err));
    struct claim moved = claim_move(&medium);
    claim_shrink(&medium, 0);
    claim_shrink(&moved, 0);
    claim_shrink(&large, 0);
    ck_assert(budget.used_bytes == 0 && budget.used_extra_bytes == 0);
}
END_TEST

START_TEST(the_extra_room_for_arrivals_is_not_for_one_whose_requests_wait)
{
    struct budget budget = {.most_bytes = 80 << 20};
    struct claim large = {.budget = &budget}, medium = large, small = large;
    struct error err;
    ck_assert(claim_grow(&large, budget.most_bytes, &err) && claim_may_wait(&large, large.bytes, &err));
    ck_assert(claim_grow(&medium, MEDIUM_REQUEST_BYTES, &err) && !claim_grow(&medium, 1, &err));
    ck_assert(claim_may_wait(&medium, 0, &err) && !claim_may_wait(&medium, large.bytes, &err));
    ck_assert(claim_grow(&small, SMALL_REQUEST_BYTES, &err) && claim_may_wait(&small, large.bytes, &err));
}
END_TEST

START_TEST(callers_take_turns_and_keep_their_own_order)
{
    static char names[] = "aAxbBc";
    static const uint64_t ids[] = {1, 1, 1, 2, 2, 3};
    struct rotation rotation;
    struct rotation_entry entries[6];
    rotation_init(&rotation);
    for (int i = 0; i < 6; i++) {
        entries[i] = (struct rotation_entry){&names[i], .bytes = 10};
        rotation_push(&rotation, &entries[i], ids[i]);
    }
    rotation_remove(&rotation, &entries[2]);
    ck_assert_uint_eq(rotation_bytes(&rotation, 1), 20);
    for (const char *name = "abcAB"; *name; name++) ck_assert_int_eq(*(char *)rotation_pop(&rotation), *name);
    ck_assert(rotation_pop(&rotation) == NULL && rotation.lines.count == 0);
}
END_TEST

START_TEST(a_caller_that_waits_as_it_is_told_gets_just_its_rate)
{
    struct rates *rates = rates_create();
    const struct caller caller = {.limits.requests_per_minute = 12};
    struct error err;
    uint32_t taken = 0;
    for (double now = 1000; now <= 1600;) {
        ck_assert(rates_admit(rates, &caller, 1, 0, now, &err));
        for (taken++; rates_admit(rates, &caller, 1, 0, now, &err);) taken++;
        ck_assert_int_eq(err.kind, ERROR_EXHAUSTED);
        now += rates_retry_seconds(rates, &caller, now);
    }
    ck_assert_uint_eq(taken, 12 + 10 * 12);
    for (taken = 0; rates_admit(rates, &caller, 1, 0, 1e6, &err);) taken++;
    ck_assert_uint_eq(taken, 12);
    rates_destroy(rates);
}
END_TEST

START_TEST(a_debt_outlasts_other_callers_but_not_its_limit)
{
    struct rates *rates = rates_create();
    struct caller debtor = {.limits.tokens_per_minute = 60}, other = debtor;
    struct error err;
    ck_assert(rates_admit(rates, &debtor, 1, 100, 0, &err));
    rates_charge_tokens(rates, &debtor, 900, 0);
    for (other.id = 1; other.id < 2 * (uint64_t)MAX_RATED_CALLERS;
         other.id++) /* Few of them owe at any time. */
        if (!rates_admit(rates, &other, 1, 1, (double)other.id / 1024, &err)) ck_abort();
    ck_assert_uint_eq(rates_retry_seconds(rates, &debtor, 141), 800);
    debtor.limits = (struct caller_limits){.requests_per_minute = 1};
    ck_assert(rates_admit(rates, &debtor, 1, 1, 141, &err));
    rates_destroy(rates);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, a_lone_caller_gets_the_same_at_any_weight_and_leaves_nothing_behind);
    tcase_add_test(tests, twenty_floods_in_a_row_leave_room_for_a_light_caller);
    tcase_add_test(tests, floods_that_go_on_come_to_hold_room_by_weight);
    tcase_add_test(tests, a_thousand_callers_have_room_for_ten_each);
    tcase_add_test(tests, what_one_caller_is_given_past_its_bound_harms_no_other);
    tcase_add_test(tests, the_extra_room_for_arrivals_is_not_for_one_whose_requests_wait);
    tcase_add_test(tests, callers_take_turns_and_keep_their_own_order);
    tcase_add_test(tests, the_extra_room_for_arrivals_takes_nothing_from_a_large_one);
    tcase_add_test(tests, a_caller_that_waits_as_it_is_told_gets_just_its_rate);
    tcase_add_test(tests, a_debt_outlasts_other_callers_but_not_its_limit);
}
