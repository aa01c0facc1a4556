/* Decides what each step runs: admits sequences, gives them blocks, cuts prompts into chunks, preempts
 * when blocks run out, and turns results into replies. It does no I/O and is told the time, so that a
 * seeded simulation runs this very code. One thread.
 *
 * Callers share slots, pages, cached prefixes and rows by their weights, and what one leaves goes to the
 * others. A request's priority counts only among its caller's. Callers must share no prefix; see
 * request_set_origin.
 *
 * A step is open from scheduler_plan to scheduler_commit. Jobs may be added, paused and removed at any
 * time. Where the router's own time would leave a fast device idle, a step is planned ahead: while the one
 * before it is open. A sequence that turns out to have ended then runs one row too many, which is dropped. */
#pragma once

#include "common/settings.h"
#include "lockstep/worker/v1/step.pb-c.h"
#include "router/schedule/job.h"

/* What a group of workers has room for; see Hello in step.proto. */
struct capacity {
    uint32_t kv_blocks, slots, batch_rows, report_words;
    uint32_t vocabulary_size;
    struct cache_shape cache;
    uint32_t mask_places;
    uint32_t states;
};

struct scheduler_options {
    bool prefix_cache;
    enum plan_ahead plan_ahead;
    uint32_t draft_tokens;               /* 0 adapts. */
    bool worker_drafts, worker_demanded; /* See struct draft_policy. */
    bool forced_drafts;                  /* Text that a grammar forces may serve as a draft. */
    struct sparsity sparsity;
    struct journal *journal; /* Or NULL. It is told what the prefix cache holds. */
};

struct scheduler;

/* Every job that is added must fit `capacity` by itself. */
struct scheduler *scheduler_create(struct capacity capacity, struct scheduler_options options);

/* It must hold no job. */
void scheduler_destroy(struct scheduler *scheduler);

/* The caller keeps owning the job, and must remove it before destroying it. */
void scheduler_add(struct scheduler *scheduler, struct job *job);

/* Cancels the job, unless it has ended. One that has ended may be removed at any time. */
void scheduler_remove(struct scheduler *scheduler, struct job *job);

/* A paused job gets no work, and is the first to lose its blocks. */
void scheduler_pause(struct job *job, bool paused, double now_seconds);

/* From 0 to MAX_OPEN_STEPS. */
uint32_t scheduler_open_steps(const struct scheduler *scheduler);

/* That of the next plan. The first is 1. */
uint64_t scheduler_next_step_number(const struct scheduler *scheduler);

/* Opens a step. The plan is valid until the scheduler next changes. NULL if nothing can run, or if the next
 * step should wait for a result or for scheduler_masks. */
const Lockstep__Worker__V1__Plan *scheduler_plan(struct scheduler *scheduler, double now_seconds);

/* Takes what the workers have guessed for the masked work of the oldest step. Fails if that does not fit its
 * plan. */
bool scheduler_take_drafts(struct scheduler *scheduler, const Lockstep__Worker__V1__Drafts *drafts,
                           struct error *err);

/* The masks of the oldest step and the words of the new ones, which are valid until the next call. NULL if it
 * needs none, has had them or waits for drafts. Call it after each plan, drafts, commit and failed step: the
 * workers wait for them, whatever has become of the jobs. */
const Lockstep__Worker__V1__Masks *scheduler_masks(struct scheduler *scheduler, struct span *words);

/* Call it before waiting for a result. Returns after how many milliseconds to call it again, or 0 if there
 * is no need. It changes nothing but how soon the next plan follows. */
uint32_t scheduler_keep_warm(const struct scheduler *scheduler);

/* Takes the oldest step's result and its report rows. Fails if they do not fit its plan. */
bool scheduler_commit(struct scheduler *scheduler, const Lockstep__Worker__V1__Result *result,
                      struct span rows, struct error *err);

/* Ends the oldest step without a result, and with it every job that had work there. */
void scheduler_fail_step(struct scheduler *scheduler, const struct error *cause);

/* Ends a job, which need not have been added. */
void scheduler_fail_job(struct scheduler *scheduler, struct job *job, const struct error *cause);

/* These end every job, and every job of one adapter. */
void scheduler_fail_all(struct scheduler *scheduler, const struct error *cause);
void scheduler_fail_adapter(struct scheduler *scheduler, const struct adapter *adapter,
                            const struct error *cause);

/* Whether every job has ended. */
bool scheduler_is_empty(const struct scheduler *scheduler);

/* The workers have ended, perhaps because of a job. One that is blamed again and again is run alone, and then
 * failed. Call it before scheduler_restart. */
void scheduler_blame_open_steps(struct scheduler *scheduler);

/* The workers were replaced by new ones, which hold nothing. Drops the open steps; every
 * sequence goes on from its tokens. */
void scheduler_restart(struct scheduler *scheduler, struct capacity capacity);

/* New workers may have lost their drafter, or got it back. No step may be open. */
void scheduler_set_worker_drafter(struct scheduler *scheduler, bool drafts, bool demanded, bool with_self);

/* A job with new chunks in its reply, or that has ended; NULL if there is no more. The chunks are made
 * here, so send the next plan first. */
struct job *scheduler_next_changed(struct scheduler *scheduler);

struct cache_census scheduler_count_pages(const struct scheduler *scheduler);

/* The same in whole blocks' worth of pages, with the referenced ones rounded up. */
struct cache_census scheduler_count_blocks(const struct scheduler *scheduler);

/* All zero for a model without recurrent layers. */
struct cache_census scheduler_count_states(const struct scheduler *scheduler);

struct scheduler_load {
    uint32_t waiting_jobs; /* Those that are not paused, and have no running sequence. */
    uint32_t running_sequences;
};

struct scheduler_load scheduler_count_load(const struct scheduler *scheduler);
