/* The engine's state, which its files share. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "router/callers/rates.h"
#include "router/engine/engine.h"
#include "router/engine/link.h"
#include "router/engine/update_queue.h"
#include "router/events/publisher.h"

enum engine_state {
    ENGINE_STARTING,
    ENGINE_SERVING,
    ENGINE_RESTARTING,
    ENGINE_STRANDED, /* No group can be had with the served weights, for now. */
    ENGINE_FAILED,
};

enum staging_state { STAGING_NOT_BEGUN, STAGING_READING, STAGING_READ };

/* How far the change of the weights has come. */
struct switchover {
    enum staging_state staging;
    bool rescuing; /* Workers are being started on its folder, for lack of any others. */
    uint32_t lost_groups;
    double lost_seconds;               /* When the last of those was lost. */
    struct weights_sum staged_weights; /* Once they have been read, as are the next two. */
    struct fingerprint fingerprint;
    uint64_t rounded_values;
    struct error failure;
};

enum weights_source { SOURCE_SERVED, SOURCE_OWN, SOURCE_RESCUE };

/* How far the search for workers has come; see recovery.c. */
struct recovery {
    char *folder;                       /* That of the served weights. NULL while starting. */
    struct upload *upload;              /* The one that made that folder, or NULL. */
    struct weights_sum first_weights;   /* Those of --model. */
    char *served_types, *configuration; /* What the first group said of them. */
    const char *draft_name;
    uint32_t adapter_places, lora_memory_mib; /* The first group's. */
    bool starting, has_workers; /* A group has been asked for; one is there, with whatever weights. */

    enum weights_source source; /* Of the last start, as are the next three. */
    char *tried_folder;
    struct error drafter_fault; /* Why it does without the drafter, or ERROR_NONE. */
    uint32_t lost_starts;

    struct error cause;  /* What this round has found wrong with `folder`. */
    double work_seconds; /* That ranks have spent on it. */
    double rest_seconds, next_round_seconds;
    double looked_seconds, heard_seconds; /* When recovery_advance last ran, and last found a rank. */
};

/* One of --adapter and --lora-modules. */
struct first_adapter {
    char *name, *folder;
};

struct engine {
    const struct settings *settings;
    struct served_model *model; /* Complete once the state has been ENGINE_SERVING. */
    struct memory_budget budget;
    struct mailbox *mailbox;
    struct metrics *metrics;
    struct usage_table *usage;
    struct rates *rates;
    struct publisher *publisher; /* Of KV events, or NULL. */
    struct update_queue *updates;
    char *first_weights_dir; /* Where --weights-dir led at the start, for when the working folder has gone. */
    struct first_adapter first_adapters[1 + FLAG_MAX_TEXTS];
    uint32_t first_adapter_count;
    pthread_t thread;
    _Atomic enum engine_state state;
    atomic_bool draining, stopping;
    atomic_uint first_loads;     /* The first adapters that have yet to be loaded. */
    atomic_bool restoring;       /* New workers lack adapters that jobs may run on. */
    atomic_bool model_is_lost;   /* The adapter that has the model's own name is. */
    atomic_bool host_is_leaving; /* Another host of the group has had SIGTERM. */
    atomic_uint open_batches;
    struct error failure;           /* Written before the state becomes ENGINE_FAILED. */
    pthread_mutex_t recovery_mutex; /* For writing the next, and the recovery's `folder`. */
    struct error obstacle;          /* See recovery_obstacle. */

    /* The engine's thread only: */
    struct link *link;
    struct scheduler *scheduler; /* NULL until the first workers have come, as are the next two. */
    struct adapter_table *adapters;
    struct gate *gate;
    struct capacity capacity;
    struct weights_sum weights; /* Those that the fingerprint stands for. */
    struct switchover switchover;
    struct recovery recovery;
};

/* ---- engine.c */

/* Sets the gauges of requests and of the cache. */
void report_load(struct engine *engine);

/* Stops the engine for good. */
void engine_fail(struct engine *engine, const struct error *cause);

/* Gives the scheduler the room and the drafter of a new group. */
void engine_fit_to_workers(struct engine *engine, const Lockstep__Worker__V1__Hello *hello);

/* ---- jobs.c: the way of a job between its stream and the scheduler */

/* It reads the updates too. */
void read_mail(struct engine *engine);

void deliver_chunks(struct engine *engine);

/* ---- admin_calls.c */

/* Checks --weights-dir, --adapter and --lora-modules. Free what it has read even if it fails. */
bool read_admin_flags(struct engine *engine, struct error *err);
void free_admin_flags(struct engine *engine);

/* Opens their updates, once the model is complete. */
void load_first_adapters(struct engine *engine);

/* ---- changes.c */

void read_updates(struct engine *engine);

/* Takes every pending update as far as it can go now. Call it after read_mail. */
void changes_advance(struct engine *engine);

/* ---- switchover.c: new weights */

/* Takes their change, if there is one, as far as it can go now. */
void switchover_advance(struct engine *engine, bool between_batches);

/* For LINK_STAGED and LINK_NOT_STAGED. */
void switchover_hear(struct engine *engine, const struct link_event *event);

/* What the workers had read has gone with them. */
void switchover_lose_workers(struct engine *engine);

/* Fails their change, if there is one. */
void switchover_fail(struct engine *engine, const struct error *cause);

/* The same, if it is the one for which recovery_rescue was called. */
void switchover_fail_rescue(struct engine *engine, const struct error *cause);

/* ---- recovery.c: workers with the served weights, or the reason why there are none */

/* Asks for the first group, or for one that replaces a lost one. */
void recovery_begin_round(struct engine *engine);

/* For LINK_UNABLE and LINK_START_LOST. */
void recovery_hear_failure(struct engine *engine, const struct error *cause, bool blames_flag);
void recovery_hear_lost_start(struct engine *engine);

/* For LINK_GROUP_READY. */
void recovery_welcome_first(struct engine *engine, const Lockstep__Worker__V1__Hello *hello);
void recovery_welcome(struct engine *engine, const Lockstep__Worker__V1__Hello *hello,
                      struct weights_sum weights);

/* The workers hold the served weights, and later groups will find them in `folder`. */
void recovery_serve(struct engine *engine, struct span folder);

/* As a change of the weights ends: keeps whichever upload has the served folder, and destroys the other. */
void recovery_offer_upload(struct engine *engine, struct upload *upload);

/* For the thread that checks the change of the weights: a copy of the served folder's path, which the caller
 * frees, and the upload that made it or NULL. */
char *recovery_served_files(struct engine *engine, const struct upload **upload);

/* Has workers start on `folder`. Returns false if others are starting. */
bool recovery_rescue(struct engine *engine, const char *folder);

void recovery_advance(struct engine *engine);

/* Any thread. Whether more than a restart keeps the server from serving, and what, with its remedy. */
bool recovery_obstacle(struct engine *engine, struct error *err);

void recovery_free(struct recovery *recovery);
