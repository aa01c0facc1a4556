/* Drafts with the low-bit copy of the target's own matrices. It attends to the target's keys and values,
 * so it has no prompt to run and no cache to keep: what it writes, verifying overwrites.
 *
 * It shares the target's recurrent states too. Its first pass replays the journal and stores the state there,
 * which takes no matrix and so is the target's own arithmetic. Its own rows go only into the journal. */
#pragma once

#include "worker/draft/drafter.h"
#include "worker/model/decoder.h"

/* The target's model was loaded in both precisions. The device owns the result, and keeps any failure. */
struct drafter *self_drafter_create(const struct decoder *target, const struct step_limits *limits);
