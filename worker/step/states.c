#include "worker/step/states.h"

#include "kernels/operations.h"

static const struct state_use UNUSED = {.slot = SLOT_NONE};

struct states *states_create(struct arena *arena, const struct step_limits *limits)
{
    struct states *states = ARENA_NEW(arena, struct states);
    states->tracks = ARENA_ARRAY(arena, struct state_track, limits->slots);
    states->uses = ARENA_ARRAY(arena, struct state_use, limits->states);
    for (uint32_t state = 0; state < limits->states; state++) states->uses[state] = UNUSED;
    return states;
}

void states_begin(struct states *states, const struct plan *plan)
{
    for (size_t i = 0; i < plan->state_copy_count; i++)
        states->uses[plan->state_copies[i].to] = states->uses[plan->state_copies[i].from];
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        struct state_track *track = &states->tracks[work->slot];
        if (work->open) *track = (struct state_track){work->open->state, work->first, work->first};
        states->uses[track->state] = UNUSED;
    }
    for (size_t i = 0; i < plan->snapshot_count; i++) states->uses[plan->snapshots[i].state] = UNUSED;
}

void states_commit(struct states *states, const struct plan *plan, const struct outcome *outcomes)
{
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        struct state_track *track = &states->tracks[work->slot];
        track->end = work->first + work->count + outcomes[i].accepted;
        states->uses[track->state].slot = work->slot;
    }
    for (size_t i = 0; i < plan->snapshot_count; i++) {
        const struct snapshot snapshot = plan->snapshots[i];
        if (snapshot.positions <= states->tracks[snapshot.slot].end)
            states->uses[snapshot.state].positions = snapshot.positions;
    }
}
