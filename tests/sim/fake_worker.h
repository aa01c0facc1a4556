/* A worker whose model is a hash of its weights, the sequence's adapter and the tokens so far. Each position
 * leaves its hash in every page of its block. Once a step has written all its rows, each must find the right
 * hash for all that it sees, so one page that is wrong, stale or overwritten stops the test. So does a plan
 * that breaks a rule of step.proto. A row reports its mask's bits as allowed_log_mass, or 0 if it has none.
 * If its capacity has states, they must carry the same hash; see fake_states.h. */
#pragma once

#include "router/schedule/scheduler.h"

#ifndef FAKE_CONTEXT
#define FAKE_CONTEXT 96
#endif

enum { FAKE_VOCABULARY = 24, FAKE_EOS_ID = 0, FAKE_ROUTED_WORDS = 3 };
enum { CONTEXT_BLOCKS = FAKE_CONTEXT / TOKENS_PER_BLOCK, FAKE_ADAPTER_PLACES = 6 };

struct fake_worker;

/* The seed decides only which drafts are right, and how long steps seem to take. */
struct fake_worker *fake_worker_create(struct capacity capacity, uint64_t seed);
void fake_worker_destroy(struct fake_worker *worker);

/* Both begin as 0, which for a place means empty. A sequence's model is the exclusive or of the two. */
void fake_worker_set_weights(struct fake_worker *worker, uint64_t hash);
void fake_worker_set_adapter(struct fake_worker *worker, uint32_t place, uint64_t hash);
uint64_t fake_worker_adapter(const struct fake_worker *worker, uint32_t place);

/* Runs the plan, and keeps its result. One with masked work waits for fake_worker_get_masks. */
void fake_worker_run(struct fake_worker *worker, const Lockstep__Worker__V1__Plan *message);

/* Sends the waiting plan's drafts, and runs it, if the scheduler has its masks. */
void fake_worker_get_masks(struct fake_worker *worker, struct scheduler *scheduler);

bool fake_worker_has_result(const struct fake_worker *worker);

/* Commits the oldest result that it keeps. */
void fake_worker_answer(struct fake_worker *worker, struct scheduler *scheduler);

/* Drops it instead. */
void fake_worker_forget(struct fake_worker *worker);

/* Whether the plan has work for a sequence with this seed. */
bool fake_worker_would_run(const struct fake_worker *worker, const Lockstep__Worker__V1__Plan *message,
                           uint64_t seed);

/* What it has done so far. */
struct fake_totals {
    uint64_t rows, copies, openings, snapshots;
    uint64_t steps, steps_ahead;
    uint64_t masked_rows, written_masks;
};

struct fake_totals fake_worker_totals(const struct fake_worker *worker);
