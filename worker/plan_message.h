/* A Plan or Masks from the wire, as the model runner's plain structs. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "worker/step/plan.h"

/* The plan lives in `arena`. It checks only what the structs cannot express; see plan_check.h. */
bool plan_unpack(struct span bytes, struct arena *arena, uint64_t *step, struct plan *plan,
                 struct error *err);

/* The same for the two frames of Masks. They may borrow `words`. */
bool masks_unpack(struct span bytes, struct span words, struct arena *arena, uint64_t *step,
                  struct masks *masks, struct error *err);
