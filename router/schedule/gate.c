#include "router/schedule/gate.h"

#include "common/check.h"
#include "common/memory.h"

TAILQ_HEAD(change_list, change);

struct gate {
    struct scheduler *scheduler;
    struct adapter_table *adapters;
    const struct served_model *model;
    struct fingerprint base;

    struct job_list held; /* In order of arrival. */
    uint32_t held_count;
    uint32_t earlier_count; /* The jobs that it has, but for those that a pause holds. */
    bool paused;

    struct change *weights;
    struct change_list adapter_changes; /* Only the first may have begun. */
    struct change_list pause_changes, waiting_pauses, ended;
};

struct gate *gate_create(struct scheduler *scheduler, struct adapter_table *adapters,
                         const struct served_model *model, struct fingerprint base)
{
    struct gate *gate = NEW(struct gate);
    *gate = (struct gate){scheduler, adapters, model, .base = base};
    TAILQ_INIT(&gate->held);
    TAILQ_INIT(&gate->adapter_changes);
    TAILQ_INIT(&gate->pause_changes);
    TAILQ_INIT(&gate->waiting_pauses);
    TAILQ_INIT(&gate->ended);
    return gate;
}

void gate_destroy(struct gate *gate)
{
    CHECK(gate->held_count == 0 && gate->earlier_count == 0);
    free(gate);
}

struct fingerprint gate_base_fingerprint(const struct gate *gate)
{
    return gate->base;
}

struct fingerprint gate_model_fingerprint(const struct gate *gate)
{
    return adapter_fingerprint(adapter_table_find(gate->adapters, span_of(gate->model->name)), gate->base);
}

/* ---- Jobs */

static void set_hold(struct gate *gate, struct job *job, enum hold hold)
{
    if (job->hold == HOLD_NONE && hold != HOLD_NONE) TAILQ_INSERT_TAIL(&gate->held, job, link);
    if (job->hold != HOLD_NONE && hold == HOLD_NONE) TAILQ_REMOVE(&gate->held, job, link);
    gate->held_count += (uint32_t)(hold != HOLD_NONE) - (job->hold != HOLD_NONE);
    gate->earlier_count += (uint32_t)(hold != HOLD_PAUSE) - (job->hold != HOLD_PAUSE);
    job->hold = hold;
}

static void refuse(struct gate *gate, struct job *job, const struct error *cause)
{
    set_hold(gate, job, HOLD_NONE);
    scheduler_fail_job(gate->scheduler, job, cause);
}

static bool awaits_adapter(const struct gate *gate, const struct job *job)
{
    const struct change *change;
    TAILQ_FOREACH(change, &gate->adapter_changes, link)
        if (change->opened_seconds < job->asked_seconds && span_is(job->request->model_name, change->name))
            return true;
    return false;
}

/* The cause stays in the log, since it names files. */
static bool tell_of_loss(const struct adapter *adapter, struct error *err)
{
    return error_set(err, ERROR_UNAVAILABLE,
                     "model: the workers were restarted, and could not load the same adapter \"%s\" again; "
                     "the server's log says why",
                     adapter->name);
}

static bool take_adapter(struct gate *gate, struct job *job, struct error *err)
{
    const struct span name = job->request->model_name;
    job->adapter = adapter_table_find(gate->adapters, name);
    if (!job->adapter)
        return span_is(name, gate->model->name) || served_model_refuse_name(gate->model, name, err);
    job->adapter->job_count++;
    return job->adapter->failure.kind == ERROR_NONE || tell_of_loss(job->adapter, err);
}

/* The weights do not change while the scheduler has a job, so here it gets its fingerprint. */
static bool admit(struct gate *gate, struct job *job, struct error *err)
{
    const struct fingerprint fingerprint = adapter_fingerprint(job->adapter, gate->base);
    if (!fingerprint_check(fingerprint, job->request->fingerprint, err)) return false;
    job->fingerprint = fingerprint;
    if (job->adapter) job_set_adapter_key(job, &job->adapter->key);
    set_hold(gate, job, HOLD_NONE);
    scheduler_add(gate->scheduler, job);
    return true;
}

/* A job takes its adapter before it waits for weights, so no later call takes that from it. The prompts of a
 * batch have one time, so they are held together or not at all. */
static void pass_or_hold(struct gate *gate, struct job *job)
{
    struct error err;
    const bool has_chosen = job->hold == HOLD_WEIGHTS;
    if (!has_chosen && awaits_adapter(gate, job)) {
        set_hold(gate, job, HOLD_ADAPTER);
        return;
    }
    const bool may_run = has_chosen || take_adapter(gate, job, &err);
    if (may_run && gate->weights && gate->weights->opened_seconds < job->asked_seconds)
        set_hold(gate, job, HOLD_WEIGHTS);
    else if (!may_run || !admit(gate, job, &err))
        refuse(gate, job, &err);
}

static void review_jobs(struct gate *gate, enum hold hold)
{
    for (struct job *job = TAILQ_FIRST(&gate->held), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (job->hold == hold) pass_or_hold(gate, job);
    }
}

/* Ends the jobs of `adapter`, or with NULL all but those that a pause holds. */
static void end_jobs(struct gate *gate, const struct adapter *adapter, const struct error *cause)
{
    for (struct job *job = TAILQ_FIRST(&gate->held), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (adapter ? job->adapter == adapter : job->hold != HOLD_PAUSE) refuse(gate, job, cause);
    }
    if (adapter)
        scheduler_fail_adapter(gate->scheduler, adapter, cause);
    else
        scheduler_fail_all(gate->scheduler, cause);
}

void gate_add_job(struct gate *gate, struct job *job)
{
    gate->earlier_count++;
    job->asked_seconds = job->arrived_seconds;
    if (gate->paused)
        set_hold(gate, job, HOLD_PAUSE);
    else
        pass_or_hold(gate, job);
}

void gate_remove_job(struct gate *gate, struct job *job)
{
    set_hold(gate, job, HOLD_NONE);
    gate->earlier_count--;
    scheduler_remove(gate->scheduler, job);
    if (job->adapter) job->adapter->job_count--;
    job->adapter = NULL;
}

uint32_t gate_held_jobs(const struct gate *gate)
{
    return gate->held_count;
}

/* ---- Changes */

void gate_add_change(struct gate *gate, struct change *change)
{
    if (change->kind == CHANGE_WEIGHTS) {
        CHECK(!gate->weights);
        gate->weights = change;
    } else if (change->kind == CHANGE_PAUSE || change->kind == CHANGE_RESUME) {
        TAILQ_INSERT_TAIL(&gate->pause_changes, change, link);
    } else {
        TAILQ_INSERT_TAIL(&gate->adapter_changes, change, link);
    }
}

static bool has_failed(const struct change *change)
{
    return change->failure.kind != ERROR_NONE;
}

static void move_change(struct change_list *from, struct change *change, struct change_list *to)
{
    TAILQ_REMOVE(from, change, link);
    TAILQ_INSERT_TAIL(to, change, link);
}

struct change *gate_next_ended(struct gate *gate)
{
    struct change *change = TAILQ_FIRST(&gate->ended);
    if (change) TAILQ_REMOVE(&gate->ended, change, link);
    return change;
}

/* Both return whether it has taken effect. */

static bool load_adapter(struct gate *gate, struct change *change, bool between_batches)
{
    const struct adapter *coming = adapter_table_coming(gate->adapters);
    if (!coming) {
        if (change->checked)
            adapter_table_begin(gate->adapters, change->name, change->folder,
                                change->opened_seconds + change->drain_seconds, &change->failure);
        return false;
    }
    if (coming->failure.kind != ERROR_NONE) {
        change->failure = coming->failure;
        return error_prefix(&change->failure, "folder");
    }
    if (!between_batches || !adapter_table_may_commit(gate->adapters)) return false;
    adapter_table_commit(gate->adapters, change->files);
    change->files = NULL;
    change->fingerprint = adapter_fingerprint(coming, gate->base);
    change->rounded_values = coming->rounded_values;
    return true;
}

static bool unload_adapter(struct gate *gate, struct change *change, bool between_batches)
{
    struct adapter *adapter = adapter_table_find(gate->adapters, span_of(change->name));
    if (!adapter)
        return error_set(&change->failure, ERROR_NOT_FOUND, "name: no adapter \"%s\" is loaded",
                         change->name);
    if (between_batches) adapter_retire(adapter);
    return between_batches;
}

static void advance_adapters(struct gate *gate, bool between_batches)
{
    for (struct change *change = TAILQ_FIRST(&gate->adapter_changes), *next; change; change = next) {
        next = TAILQ_NEXT(change, link);
        const bool is_first = change == TAILQ_FIRST(&gate->adapter_changes);
        const bool done = is_first && !has_failed(change) &&
                          (change->kind == CHANGE_LOAD_ADAPTER ? load_adapter : unload_adapter)(
                              gate, change, between_batches);
        if (!done && !has_failed(change)) continue;
        if (is_first && adapter_table_coming(gate->adapters)) adapter_table_abandon(gate->adapters);
        move_change(&gate->adapter_changes, change, &gate->ended);
        review_jobs(gate, HOLD_ADAPTER);
    }
}

void gate_fail_loads(struct gate *gate, const struct error *cause)
{
    struct change *change;
    TAILQ_FOREACH(change, &gate->adapter_changes, link)
        if (change->kind == CHANGE_LOAD_ADAPTER && change->checked && !has_failed(change))
            change->failure = *cause;
}

struct adapter_event gate_next_event(struct gate *gate, bool has_workers, double now_seconds)
{
    const uint64_t next_step = scheduler_next_step_number(gate->scheduler);
    const struct open_steps steps = {next_step - scheduler_open_steps(gate->scheduler), next_step};
    const struct adapter_event event =
        adapter_table_next_event(gate->adapters, has_workers, steps, now_seconds);
    struct error cause;
    if (event.kind == ADAPTER_LOST)
        tell_of_loss(event.adapter, &cause);
    else if (event.kind == ADAPTER_EVICTED)
        error_set(&cause, ERROR_UNAVAILABLE,
                  "this request's adapter was replaced or unloaded, and it did not finish before another "
                  "needed the room");
    else
        return event;
    end_jobs(gate, event.adapter, &cause);
    return event;
}

/* ---- Pausing */

bool gate_is_paused(const struct gate *gate)
{
    return gate->paused;
}

static void end_waiting_pauses(struct gate *gate)
{
    for (struct change *change = TAILQ_FIRST(&gate->waiting_pauses), *next; change; change = next) {
        next = TAILQ_NEXT(change, link);
        if (gate->earlier_count > 0 && !gate->paused)
            error_set(&change->failure, ERROR_UNAVAILABLE, "the pause ended before the earlier requests did");
        if (gate->earlier_count == 0 || has_failed(change))
            move_change(&gate->waiting_pauses, change, &gate->ended);
    }
}

void gate_resume(struct gate *gate, double now_seconds)
{
    gate->paused = false;
    end_waiting_pauses(gate);
    struct job *job;
    TAILQ_FOREACH(job, &gate->held, link)
        if (job->hold == HOLD_PAUSE) job->asked_seconds = now_seconds;
    review_jobs(gate, HOLD_PAUSE);
}

static void begin_pause(struct gate *gate, const struct change *change)
{
    gate->paused = true;
    if (change->earlier_jobs != EARLIER_ARE_ENDED) return;
    struct error cause;
    error_set(&cause, ERROR_UNAVAILABLE, "the server was paused, and told to end its running requests");
    end_jobs(gate, NULL, &cause);
}

void gate_advance(struct gate *gate, bool between_batches, double now_seconds)
{
    advance_adapters(gate, between_batches);
    for (struct change *change; between_batches && (change = TAILQ_FIRST(&gate->pause_changes));) {
        if (change->kind == CHANGE_PAUSE && !has_failed(change)) begin_pause(gate, change);
        if (change->kind == CHANGE_RESUME && !has_failed(change)) gate_resume(gate, now_seconds);
        move_change(&gate->pause_changes, change,
                    change->earlier_jobs == EARLIER_GO_ON ? &gate->ended : &gate->waiting_pauses);
    }
    end_waiting_pauses(gate);
}

/* ---- New weights */

struct change *gate_weights_change(const struct gate *gate)
{
    return gate->weights;
}

static bool holds_earlier_job(const struct gate *gate)
{
    const struct job *job;
    TAILQ_FOREACH(job, &gate->held, link)
        if (job->hold == HOLD_ADAPTER && job->asked_seconds <= gate->weights->opened_seconds) return true;
    return false;
}

bool gate_may_switch(struct gate *gate, double now_seconds)
{
    const bool is_late = now_seconds >= gate->weights->opened_seconds + gate->weights->drain_seconds;
    if (is_late) {
        struct error cause;
        error_set(&cause, ERROR_UNAVAILABLE,
                  "the weights were replaced, and this request did not finish in the %u seconds that it had",
                  gate->weights->drain_seconds);
        scheduler_fail_all(gate->scheduler, &cause);
    }
    return scheduler_is_empty(gate->scheduler) && scheduler_open_steps(gate->scheduler) == 0 &&
           (is_late || !holds_earlier_job(gate));
}

void gate_end_weights_change(struct gate *gate, const struct fingerprint *base)
{
    CHECK(has_failed(gate->weights) == !base);
    if (base) gate->base = *base;
    gate->weights->fingerprint = gate_model_fingerprint(gate);
    TAILQ_INSERT_TAIL(&gate->ended, gate->weights, link);
    gate->weights = NULL;
    review_jobs(gate, HOLD_WEIGHTS);
}
