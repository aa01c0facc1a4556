/* The workers read the new weights while the earlier jobs finish, and later jobs are held. When both are
 * done, one decision here makes the switch: the fingerprint, the folder that new workers are told and the
 * empty cache change together, and a rank that cannot follow ends its group. */
#include "common/clock.h"
#include "common/numbers.h"
#include "router/engine/model_description.h"
#include "router/engine/state.h"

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
    switchover->fingerprint = served_model_fingerprint_with(engine->model, event->hello, event->weights);
    switchover->rounded_values = event->rounded_values;
}

void switchover_fail(struct engine *engine, const struct error *cause)
{
    if (gate_weights_change(engine->gate)) engine->switchover.failure = *cause;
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

/* `base` is NULL after a failure. */
static void end_change(struct engine *engine, struct change *change, const struct fingerprint *base)
{
    recovery_offer_upload(engine, change->files);
    change->files = NULL;
    gate_end_weights_change(engine->gate, base);
    engine->switchover = (struct switchover){0};
}

static void give_up(struct engine *engine, struct change *change)
{
    if (engine->switchover.staging != STAGING_NOT_BEGUN) link_discard(engine->link);
    end_change(engine, change, NULL);
}

static void make_switch(struct engine *engine, struct change *change)
{
    const struct switchover *switchover = &engine->switchover;
    link_switch(engine->link);
    scheduler_restart(engine->scheduler, engine->capacity);
    engine->weights = switchover->staged_weights;
    change->rounded_values = switchover->rounded_values;
    engine->model->rounded_values = (int64_t)switchover->rounded_values;
    recovery_serve(engine, span_of(change->folder));
    end_change(engine, change, &switchover->fingerprint);
}

static void begin_staging(struct engine *engine, const struct change *change)
{
    struct switchover *switchover = &engine->switchover;
    const char *folder = change->folder;
    if (engine->state == ENGINE_STRANDED && change->files && upload_terms(change->files).partial) {
        error_set(&switchover->failure, ERROR_PRECONDITION,
                  "partial: the server has lost the weights that this would change; send the whole model");
    } else if (engine->recovery.has_workers) {
        link_stage(engine->link, folder);
        switchover->staging = STAGING_READING;
    } else if (engine->state == ENGINE_STRANDED && !switchover->rescuing) {
        switchover->rescuing = recovery_rescue(engine, folder);
    }
}

void switchover_advance(struct engine *engine, bool between_batches)
{
    struct change *change = gate_weights_change(engine->gate);
    if (!change || (!change->checked && change->failure.kind == ERROR_NONE)) return;
    struct switchover *switchover = &engine->switchover;
    const double now_seconds = clock_seconds();
    const double began_seconds = MAX(change->opened_seconds, switchover->lost_seconds);
    if (switchover->staging != STAGING_READ && now_seconds > began_seconds + MAX_READING_SECONDS)
        error_set(&switchover->failure, ERROR_UNAVAILABLE, "folder: not read within %d seconds",
                  MAX_READING_SECONDS);
    if (change->failure.kind == ERROR_NONE) change->failure = switchover->failure;

    if (change->failure.kind != ERROR_NONE)
        give_up(engine, change);
    else if (switchover->staging == STAGING_NOT_BEGUN)
        begin_staging(engine, change);
    else if (switchover->staging == STAGING_READ && between_batches &&
             gate_may_switch(engine->gate, now_seconds))
        make_switch(engine, change);
}
