/* The workers read the new weights while the earlier jobs finish, and later jobs are held. When both are
 * done, one decision here makes the switch: the fingerprint, the folder that new workers are told and the
 * empty cache change together, and a rank that cannot follow ends its group. */
#include "common/clock.h"
#include "common/log.h"
#include "common/numbers.h"
#include "router/engine/model_description.h"
#include "router/engine/state.h"

/* docs/operations.md lists these. */
enum { MAX_READING_SECONDS = 600, MAX_LOST_GROUPS = 3 };

void switchover_hear(struct engine *engine, const struct link_event *event)
{
    struct switchover *switchover = &engine->switchover;
    if (event->kind == LINK_NOT_STAGED) {
        switchover->failure = event->error;
        error_prefix(&switchover->failure, "folder");
        return;
    }
    switchover->staging = STAGING_READ;
    switchover->staged_weights = event->weights;
    switchover->result = (struct update_result){
        served_model_fingerprint_with(engine->model, event->hello, event->weights), event->rounded_values};
}

void switchover_fail(struct engine *engine, const struct error *cause)
{
    if (update_peek(engine->update, NULL)) engine->switchover.failure = *cause;
}

void switchover_fail_rescue(struct engine *engine, const struct error *cause)
{
    struct switchover *switchover = &engine->switchover;
    if (!switchover->rescuing) return;
    switchover->failure = *cause;
    if (cause->kind == ERROR_PRECONDITION) switchover->failure.kind = ERROR_INVALID;
    error_prefix(&switchover->failure, "folder");
}

void switchover_lose_workers(struct engine *engine)
{
    struct switchover *switchover = &engine->switchover;
    switchover->rescuing = false;
    if (switchover->staging == STAGING_NOT_BEGUN) return;
    switchover->staging = STAGING_NOT_BEGUN;
    switchover->lost_seconds = clock_seconds();
    if (++switchover->lost_groups == MAX_LOST_GROUPS)
        error_set(&switchover->failure, ERROR_INTERNAL, "the workers failed %d times during this call",
                  MAX_LOST_GROUPS);
}

/* `failure` is NULL after a switch. */
static void settle(struct engine *engine, const struct error *failure)
{
    update_settle(engine->update, engine->switchover.result, failure);
    engine->switchover = (struct switchover){0};
    admit_held_jobs(engine);
}

static void give_up(struct engine *engine, const struct error *cause)
{
    if (engine->switchover.staging != STAGING_NOT_BEGUN) link_discard(engine->link);
    log_warning("the weights were not replaced: %s", cause->message);
    metrics_add(engine->metrics, METRIC_FAILED_WEIGHT_LOADS, 1);
    settle(engine, cause);
}

static void make_switch(struct engine *engine, const char *folder)
{
    const struct switchover *switchover = &engine->switchover;
    link_switch(engine->link);
    scheduler_restart(engine->scheduler, engine->capacity);
    engine->weights = switchover->staged_weights;
    served_model_set_fingerprint(engine->model, switchover->result.fingerprint);
    recovery_serve(engine, span_of(folder));
    log_info("the weights are now those of %s, with the fingerprint %s; rounding changed %ju values", folder,
             switchover->result.fingerprint.text, (uintmax_t)switchover->result.rounded_values);
    metrics_add(engine->metrics, METRIC_WEIGHT_LOADS, 1);
    report_load(engine); /* The caller may read the metrics as soon as it has its answer. */
    settle(engine, NULL);
}

/* Whether no job is left on the old weights, and no batch could get some prompts on each side. */
static bool finish_earlier_jobs(struct engine *engine, const struct update_view *update)
{
    /* In this order: a batch that opens later is either seen in the mail, or wholly after the switch. */
    if (engine->open_batches > 0) return false;
    read_mail(engine);
    if (clock_seconds() >= update->opened_seconds + update->drain_seconds) {
        struct error cause;
        error_set(&cause, ERROR_UNAVAILABLE,
                  "the weights were replaced, and this request did not finish in the %u seconds that it had",
                  update->drain_seconds);
        scheduler_fail_all(engine->scheduler, &cause);
    }
    return scheduler_is_empty(engine->scheduler) && scheduler_open_steps(engine->scheduler) == 0;
}

static void begin_staging(struct engine *engine, const char *folder)
{
    struct switchover *switchover = &engine->switchover;
    if (engine->recovery.has_workers) {
        link_stage(engine->link, folder);
        switchover->staging = STAGING_READING;
    } else if (engine->state == ENGINE_STRANDED && !switchover->rescuing) {
        switchover->rescuing = recovery_rescue(engine, folder);
    }
}

void switchover_advance(struct engine *engine)
{
    struct update_view update;
    if (!update_peek(engine->update, &update)) return;
    struct switchover *switchover = &engine->switchover;
    const double began_seconds = MAX(update.opened_seconds, switchover->lost_seconds);
    if (switchover->staging != STAGING_READ && clock_seconds() > began_seconds + MAX_READING_SECONDS)
        error_set(&switchover->failure, ERROR_UNAVAILABLE, "folder: not read within %d seconds",
                  MAX_READING_SECONDS);

    if (update.refusal.kind != ERROR_NONE) {
        give_up(engine, &update.refusal);
    } else if (switchover->failure.kind != ERROR_NONE) {
        give_up(engine, &switchover->failure);
    } else if (switchover->staging == STAGING_NOT_BEGUN && update.checked) {
        begin_staging(engine, update.folder);
    } else if (switchover->staging == STAGING_READ && finish_earlier_jobs(engine, &update)) {
        make_switch(engine, update.folder);
    }
}
