/* Stands before the scheduler, and decides which weights and which version of an adapter a job gets. It holds
 * the jobs that came after a change which concerns them, or after a pause, and takes the changes in order.
 * Like the scheduler it does no I/O and is told the time. One thread. */
#pragma once

#include "router/schedule/adapter_table.h"
#include "router/schedule/scheduler.h"

enum change_kind {
    CHANGE_WEIGHTS,
    CHANGE_LOAD_ADAPTER,
    CHANGE_UNLOAD_ADAPTER,
    CHANGE_PAUSE,
    CHANGE_RESUME,
    CHANGE_KINDS
};

/* What becomes of the jobs that came before a pause; see PauseMode. */
enum earlier_jobs { EARLIER_GO_ON, EARLIER_ARE_AWAITED, EARLIER_ARE_ENDED };

/* One of AdminService's calls. */
struct change {
    enum change_kind kind;
    double opened_seconds;
    const char *name;   /* Of an adapter. */
    const char *folder; /* For a load, as are the next three. */
    uint32_t drain_seconds;
    bool checked; /* Its owner has found nothing wrong with the folder, so the workers may read it. */
    void *files;  /* An adapter that is loaded takes this; see adapter_table_commit. */
    enum earlier_jobs earlier_jobs;

    struct error failure;           /* Its owner may set this too, to cancel it. */
    struct fingerprint fingerprint; /* After a load, as is the next. */
    uint64_t rounded_values;

    TAILQ_ENTRY(change) link;
};

struct gate;

/* The three pointers must outlive it. `base` is the fingerprint of the weights without an adapter. */
struct gate *gate_create(struct scheduler *scheduler, struct adapter_table *adapters,
                         const struct served_model *model, struct fingerprint base);
/* It must hold no job. */
void gate_destroy(struct gate *gate);

struct fingerprint gate_base_fingerprint(const struct gate *gate);

/* That of the model's own name, which an adapter may have. */
struct fingerprint gate_model_fingerprint(const struct gate *gate);

/* ---- Jobs */

/* In place of scheduler_add and scheduler_remove. Every change that was opened before the job arrived must
 * have been added. A job that is refused comes out of scheduler_next_changed, with its error. */
void gate_add_job(struct gate *gate, struct job *job);
void gate_remove_job(struct gate *gate, struct job *job);

uint32_t gate_held_jobs(const struct gate *gate);

/* ---- Changes
 *
 * All prompts of a batch must get the same weights. So a change takes effect only `between_batches`: when no
 * batch has been added in part. */

/* The gate borrows it until it comes out of gate_next_ended. There is one CHANGE_WEIGHTS at a time. */
void gate_add_change(struct gate *gate, struct change *change);

/* Takes all changes but that of the weights as far as they can go now. */
void gate_advance(struct gate *gate, bool between_batches, double now_seconds);

/* A change that has failed or taken effect, or NULL. */
struct change *gate_next_ended(struct gate *gate);

/* Ends every load of an adapter. */
void gate_fail_loads(struct gate *gate, const struct error *cause);

/* As adapter_table_next_event, but it has ended the jobs that must end. Call gate_advance after any event. */
struct adapter_event gate_next_event(struct gate *gate, bool has_workers, double now_seconds);

bool gate_is_paused(const struct gate *gate);

/* Ends a pause without a change that asks for it. Only between batches. */
void gate_resume(struct gate *gate, double now_seconds);

/* The change of the weights, or NULL. */
struct change *gate_weights_change(const struct gate *gate);

/* Whether no job needs the old weights any more. Ends those that have had their time. */
bool gate_may_switch(struct gate *gate, double now_seconds);

/* Ends that change: with its failure, or after a switch between batches with the new `base`. */
void gate_end_weights_change(struct gate *gate, const struct fingerprint *base);
