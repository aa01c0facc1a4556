/* The real scheduler, joined to a fake worker and to simulated clients. */
#pragma once

#include "tests/sim/client.h"
#include "tests/sim/fake_worker.h"

extern const struct capacity AMPLE;

struct sim {
    struct capacity capacity;
    struct scheduler *scheduler;
    struct fake_worker *worker;
    bool plans_ahead;
    double now_seconds;
    bool delays_masks; /* Every third time, so that anything can happen while the workers wait for them. */
    uint64_t turns;
};

struct sim sim_create(struct capacity capacity, struct scheduler_options options, uint64_t seed);

/* Any capacity and options. The seed's lowest bits choose whether to plan ahead, to slide and to have states.
 */
struct sim random_sim(struct random *random, bool with_masks);
void sim_destroy(struct sim *sim);

const Lockstep__Worker__V1__Plan *sim_plan(struct sim *sim);

/* With `plans_ahead`, a step that runs alone stays open, so that another can be planned behind it. It then
 * takes a census of the pages and states. */
void sim_run(struct sim *sim, const Lockstep__Worker__V1__Plan *plan);
void sim_crash(struct sim *sim);
void sim_preempt_latest(struct sim *sim);
void sim_finish(struct sim *sim, const struct client *client);

/* Compares with the same request run alone, without drafts, a prefix cache, a window or states. One whose
 * grammar fails must fail there too. */
void require_solo_transcript(const struct client *client);

/* These run requests together, at most 8, compare each with its solo run and destroy it. They return the
 * cached prompt tokens. */
uint32_t sim_serve(struct sim *sim, struct request **requests, size_t count);
uint32_t sim_serve_one(struct sim *sim, struct request *request);

/* Runs the request twice, the second starting in the step behind one that fails. Destroys the request. */
void require_newcomer_to_outlive_failed_step(struct request *request, uint32_t steps_before);
