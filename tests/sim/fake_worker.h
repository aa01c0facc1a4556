/* A worker whose model is a hash. A row is made from every cache entry before it, read through the
 * sequence's blocks, so one block that is wrong, stale or overwritten changes what the client gets. It
 * stops the test if a plan breaks a rule of step.proto. */
#pragma once

#include "router/schedule/scheduler.h"

enum { FAKE_VOCABULARY = 24, FAKE_EOS_ID = 0, FAKE_CONTEXT = 96, FAKE_ROUTED_WORDS = 3 };

struct fake_worker;

/* The seed decides only which drafts are right, and how long steps seem to take. */
struct fake_worker *fake_worker_create(struct capacity capacity, uint64_t seed);
void fake_worker_destroy(struct fake_worker *worker);

/* Runs the plan, and keeps its result. */
void fake_worker_run(struct fake_worker *worker, const Lockstep__Worker__V1__Plan *message);

/* Commits the oldest result that it keeps. */
void fake_worker_answer(struct fake_worker *worker, struct scheduler *scheduler);

/* Drops it instead. */
void fake_worker_forget(struct fake_worker *worker);

/* Whether the plan has work for a sequence with this seed. */
bool fake_worker_would_run(const struct fake_worker *worker, const Lockstep__Worker__V1__Plan *message,
                           uint64_t seed);

/* What it has done so far. */
struct fake_totals {
    uint64_t rows, copies, openings;
    uint64_t steps, steps_ahead;
};

struct fake_totals fake_worker_totals(const struct fake_worker *worker);
