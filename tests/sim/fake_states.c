#include "tests/sim/fake_states.h"

#include "common/memory.h"
#include "tests/sim/random.h"
#include "tests/sim/require.h"

struct state {
    uint64_t hash;
    uint64_t written_step; /* The last in which work wrote it. */
};

struct slot {
    uint32_t state;
    uint32_t journal[MAX_DRAFT_TOKENS], journal_count; /* Accepted draft tokens that the state lacks. */
};

struct fake_states {
    struct state *states;
    struct slot *slots;
    uint32_t count;
    uint64_t step;
    const struct snapshot *snapshots; /* Those of the plan that its work has yet to take. */
    size_t snapshots_left;
};

struct fake_states *fake_states_create(struct capacity capacity)
{
    struct fake_states *states = NEW(struct fake_states);
    states->count = capacity.states;
    states->states = NEW_ARRAY(struct state, capacity.states);
    states->slots = NEW_ARRAY(struct slot, capacity.slots);
    return states;
}

void fake_states_destroy(struct fake_states *states)
{
    free(states->slots);
    free(states->states);
    free(states);
}

void fake_states_take_plan(struct fake_states *states, const struct plan *plan)
{
    REQUIRE(states->snapshots_left == 0);
    states->step++;
    states->snapshots = plan->snapshots;
    states->snapshots_left = plan->snapshot_count;
    for (size_t i = 0; i < plan->state_copy_count; i++) {
        const uint32_t from = plan->state_copies[i].from, to = plan->state_copies[i].to;
        REQUIRE(from != to && from < states->count && to < states->count);
        states->states[to].hash = states->states[from].hash;
    }
}

/* The work of one step runs at once, so no two may write one state. */
static uint64_t *claim(struct fake_states *states, uint32_t index)
{
    REQUIRE(index < states->count && states->states[index].written_step != states->step);
    states->states[index].written_step = states->step;
    return &states->states[index].hash;
}

static void take_snapshot(struct fake_states *states, uint32_t slot, uint32_t positions, uint64_t hash)
{
    const struct snapshot *next = states->snapshots;
    if (states->snapshots_left == 0 || next->slot != slot || next->positions != positions) return;
    *claim(states, next->state) = hash;
    states->snapshots++;
    states->snapshots_left--;
}

uint64_t fake_states_run(struct fake_states *states, const struct work *work, struct fake_rows rows)
{
    struct slot *slot = &states->slots[work->slot];
    if (work->open) *slot = (struct slot){.state = work->open->state};
    uint64_t *stored = claim(states, slot->state), hash = work->first == 0 ? rows.model : *stored;
    for (uint32_t i = 0; i < slot->journal_count; i++) hash = mix(hash, slot->journal[i]);
    const uint32_t end = work->first + work->count;
    for (uint32_t position = work->first; position < end; position++) {
        hash = mix(hash, rows.tokens[position]);
        take_snapshot(states, work->slot, position + 1, hash);
    }
    *stored = hash;
    for (uint32_t i = 0; i < work_most_drafts(work); i++) {
        slot->journal[i] = i < rows.outcome.drafted ? rows.draft[i] : UINT32_MAX;
        hash = mix(hash, slot->journal[i]);
        take_snapshot(states, work->slot, end + i + 1, hash);
    }
    slot->journal_count = rows.outcome.accepted;
    return *stored;
}
