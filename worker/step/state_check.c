/* The part of plan_check.h that concerns recurrent states. */
#include "worker/step/plan_check.h"

enum { WORD_BITS = 64 };

struct checker {
    const struct plan *plan;
    const struct states *states;
    uint32_t state_count;
    size_t next_snapshot;
    uint64_t taken[MAX_STATES / WORD_BITS]; /* The states that the work so far writes. */
    struct error *err;
};

/* What a state is once the plan's first `copies` have been made. */
static struct state_use use_after(const struct checker *checker, uint32_t state, size_t copies)
{
    for (const struct block_copy *all = checker->plan->state_copies; copies-- > 0;)
        if (all[copies].to == state) state = all[copies].from;
    return checker->states->uses[state];
}

static bool check_copies(const struct checker *checker)
{
    const struct plan *plan = checker->plan;
    const uint32_t count = checker->state_count;
    if (plan->state_copy_count > count)
        return error_set(checker->err, ERROR_INVALID, "state_copies: more than the %u states", count);
    for (size_t i = 0; i < plan->state_copy_count; i++) {
        const struct block_copy copy = plan->state_copies[i];
        if (copy.from >= count || copy.to >= count || copy.from == copy.to)
            return error_set(checker->err, ERROR_INVALID,
                             "state_copies[%zu]: %u and %u are not two of the %u states", i, copy.from,
                             copy.to, count);
        if (use_after(checker, copy.from, i).positions == 0)
            return error_set(checker->err, ERROR_INVALID, "state_copies[%zu]: %u holds no snapshot", i,
                             copy.from);
    }
    return true;
}

static bool take(struct checker *checker, uint32_t state)
{
    if (state >= checker->state_count)
        return error_set(checker->err, ERROR_INVALID, "state: %u is not below %u", state,
                         checker->state_count);
    const uint64_t bit = (uint64_t)1 << state % WORD_BITS;
    if (checker->taken[state / WORD_BITS] & bit)
        return error_set(checker->err, ERROR_INVALID, "state: %u is used twice in this plan", state);
    checker->taken[state / WORD_BITS] |= bit;
    return true;
}

static bool check_own_state(struct checker *checker, const struct work *work)
{
    const struct state_track *track = &checker->states->tracks[work->slot];
    const uint32_t state = work->open ? work->open->state : track->state;
    if (!take(checker, state)) return false;
    if (work->open && work->first == 0) return true;
    const struct state_use use = use_after(checker, state, checker->plan->state_copy_count);
    if (!work->open && use.slot != work->slot)
        return error_set(checker->err, ERROR_INVALID, "slot: its state %u is no longer its own", state);
    const uint32_t stands = work->open ? use.positions : track->end;
    return work->first == stands ||
           error_set(checker->err, ERROR_INVALID, "first: %u, but state %u stands at %u", work->first, state,
                     stands);
}

static bool check_snapshots(struct checker *checker, const struct work *work)
{
    const struct plan *plan = checker->plan;
    const uint32_t most = work->first + work->count + work_most_drafts(work);
    for (uint32_t passed = work->first; checker->next_snapshot < plan->snapshot_count;
         checker->next_snapshot++) {
        const struct snapshot snapshot = plan->snapshots[checker->next_snapshot];
        if (snapshot.slot != work->slot) break;
        if (snapshot.positions <= passed || snapshot.positions > most)
            return error_set(checker->err, ERROR_INVALID,
                             "snapshots[%zu]: its %u positions are not above %u and at most %u",
                             checker->next_snapshot, snapshot.positions, passed, most);
        if (!take(checker, snapshot.state))
            return error_prefix(checker->err, "snapshots[%zu]", checker->next_snapshot);
        passed = snapshot.positions;
    }
    return true;
}

static bool check_none_named(const struct plan *plan, struct error *err)
{
    bool named = plan->state_copy_count > 0 || plan->snapshot_count > 0;
    for (size_t i = 0; i < plan->work_count; i++) named |= plan->work[i].open && plan->work[i].open->state;
    return !named || error_set(err, ERROR_INVALID, "state: the model has no recurrent layers");
}

bool plan_check_states(const struct plan *plan, const struct states *states, const struct step_limits *limits,
                       struct error *err)
{
    if (!states) return check_none_named(plan, err);
    struct checker checker = {.plan = plan, .states = states, .state_count = limits->states, .err = err};
    if (!check_copies(&checker)) return false;
    for (size_t i = 0; i < plan->work_count; i++)
        if (!check_own_state(&checker, &plan->work[i]) || !check_snapshots(&checker, &plan->work[i]))
            return error_prefix(err, "work[%zu]", i);
    return checker.next_snapshot == plan->snapshot_count ||
           error_set(err, ERROR_INVALID, "snapshots[%zu]: not in the order of the work",
                     checker.next_snapshot);
}
