/* The engine's state, which its files share. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "router/engine/engine.h"
#include "router/engine/link.h"
#include "router/engine/mailbox.h"
#include "router/schedule/scheduler.h"

enum engine_state {
    ENGINE_STARTING,
    ENGINE_SERVING,
    ENGINE_RESTARTING,
    ENGINE_WITHOUT_WEIGHTS, /* The workers found other weights in the folder, which nobody has asked for. */
    ENGINE_FAILED,
};

enum staging_state { STAGING_NOT_BEGUN, STAGING_READING, STAGING_READ };

/* How far the pending update has come. */
struct switchover {
    enum staging_state staging;
    uint32_t lost_groups;
    double lost_seconds;               /* When the last of those was lost. */
    struct weights_sum staged_weights; /* Once they have been read, with their fingerprint. */
    struct fingerprint staged_fingerprint;
    struct error failure;
};

struct engine {
    const struct settings *settings;
    struct served_model *model; /* Complete once the state has been ENGINE_SERVING. */
    struct memory_budget budget;
    struct mailbox *mailbox;
    struct metrics *metrics;
    struct update *update;
    pthread_t thread;
    _Atomic enum engine_state state;
    atomic_bool draining, stopping;
    atomic_uint open_batches;
    struct error failure; /* Written before the state becomes ENGINE_FAILED. */

    /* The engine's thread only: */
    struct link *link;
    struct scheduler *scheduler; /* NULL while starting. */
    struct capacity capacity;
    struct weights_sum weights; /* Those that the fingerprint stands for. */
    struct job_list held;       /* Jobs that came after the pending update, and are in no scheduler yet. */
    struct switchover switchover;
};

/* ---- jobs.c: the way of a job between its stream and the scheduler */

void read_mail(struct engine *engine);

void deliver_chunks(struct engine *engine);

/* Hands the held jobs to the scheduler, or refuses them. */
void admit_held_jobs(struct engine *engine);

/* ---- switchover.c: new weights */

/* Takes the pending update, if there is one, as far as it can go now. */
void switchover_advance(struct engine *engine);

/* For LINK_STAGED and LINK_NOT_STAGED. */
void switchover_hear(struct engine *engine, const struct link_event *event);

/* What the workers had read has gone with them. */
void switchover_lose_workers(struct engine *engine);
