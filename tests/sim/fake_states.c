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
    /* Of the plan, with how many of their words its work has taken. A snapshot is a slot, positions and a
     * state. */
    struct id_list opened, snapshots;
    size_t taken_opened, taken_snapshots;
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
    id_list_free(&states->opened);
    id_list_free(&states->snapshots);
    free(states->slots);
    free(states->states);
    free(states);
}

void fake_states_take_plan(struct fake_states *states, const Lockstep__Worker__V1__Plan *message)
{
    REQUIRE(states->taken_snapshots == states->snapshots.count);
    states->step = message->step;
    states->opened.count = states->snapshots.count = states->taken_opened = states->taken_snapshots = 0;
    for (size_t i = 0; i < message->n_state_copies; i++) {
        const uint32_t from = message->state_copies[i]->from, to = message->state_copies[i]->to;
        REQUIRE(from != to && from < states->count && to < states->count);
        states->states[to].hash = states->states[from].hash;
    }
    for (size_t i = 0; i < message->n_opened; i++) id_list_push(&states->opened, message->opened[i]->state);
    for (size_t i = 0; i < message->n_snapshots; i++) {
        const Lockstep__Worker__V1__Snapshot *snapshot = message->snapshots[i];
        id_list_append(&states->snapshots, (uint32_t[]){snapshot->slot, snapshot->positions, snapshot->state},
                       3);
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
    if (states->taken_snapshots == states->snapshots.count) return;
    const uint32_t *next = states->snapshots.ids + states->taken_snapshots;
    if (next[0] != slot || next[1] != positions) return;
    *claim(states, next[2]) = hash;
    states->taken_snapshots += 3;
}

uint64_t fake_states_run(struct fake_states *states, const struct work *work, struct fake_rows rows)
{
    struct slot *slot = &states->slots[work->slot];
    if (work->open) *slot = (struct slot){.state = states->opened.ids[states->taken_opened++]};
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
