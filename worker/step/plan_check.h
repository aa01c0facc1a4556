/* The edge of a worker: a plan that passes here makes no kernel read or write out of bounds. */
#pragma once

#include "worker/step/sequences.h"

/* `slots` holds the sequences as they are before the plan. Changes nothing. */
bool plan_check(const struct plan *plan, const struct sequence *slots, const struct step_limits *limits,
                struct error *err);

/* For a plan that has passed plan_check: no state is read that stands for other positions. `states` is as
 * before the plan, or NULL for a model that has none. Changes nothing. */
bool plan_check_states(const struct plan *plan, const struct states *states, const struct step_limits *limits,
                       struct error *err);

/* `rows` counts the plan's masked rows, with the drafts that it got. `filled` tells for each place whether a
 * mask has been written to it, and takes in `masks.written`, perhaps even if they are refused. */
bool masks_check(const struct masks *masks, size_t rows, const struct step_limits *limits, bool *filled,
                 struct error *err);
