/* What the host knows of a model's states and journals; see step.proto. It trusts its callers; see
 * plan_check.h. */
#pragma once

#include "common/arena.h"
#include "worker/step/plan.h"

/* A slot's state, with its journal. */
struct state_track {
    uint32_t state;
    uint32_t settled; /* The positions that the state stands for. At 0 it may hold anything. */
    uint32_t end;     /* The journal has the positions from there to here. */
};

struct state_use {
    uint32_t slot;      /* Whose own it is, or SLOT_NONE. */
    uint32_t positions; /* Of a snapshot. 0 if it is none, or stands for nothing. */
};

struct states {
    struct state_track *tracks; /* By slot. One is void unless its state's use names that slot. */
    struct state_use *uses;     /* By state. */
};

struct states *states_create(struct arena *arena, const struct step_limits *limits);

/* Takes in the plan's copies and new sequences. All that its work writes then stands for nothing, which is
 * right if the step fails. */
void states_begin(struct states *states, const struct plan *plan);

/* After the plan's pass, with an outcome for each work. */
void states_commit(struct states *states, const struct plan *plan, const struct outcome *outcomes);
