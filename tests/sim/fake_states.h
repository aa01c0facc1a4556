/* The recurrent state of the fake worker's model: a hash that moves on token by token. It is carried from
 * step to step as a real one is, through copies, journals and snapshots, and never computed again from the
 * tokens. */
#pragma once

#include "router/schedule/scheduler.h"
#include "worker/step/plan.h"

struct fake_states;

struct fake_states *fake_states_create(struct capacity capacity);
void fake_states_destroy(struct fake_states *states);

/* Makes the plan's copies. Its work must then be run in order, while it is valid. */
void fake_states_take_plan(struct fake_states *states, const struct plan *plan);

struct fake_rows {
    uint64_t model;                 /* The hash before the first token. */
    const uint32_t *tokens, *draft; /* All of the sequence's, and those that followed the work's. */
    struct outcome outcome;
};

/* Returns the hash after the work's last position, before its draft. */
uint64_t fake_states_run(struct fake_states *states, const struct work *work, struct fake_rows rows);
