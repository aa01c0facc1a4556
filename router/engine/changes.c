/* Takes the admin's calls through the gate: gives the workers their orders for adapters, and tells callers,
 * the front ends, the log and the metrics what has changed. */
#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "router/engine/state.h"

void read_updates(struct engine *engine)
{
    for (struct change *change; (change = update_queue_next(engine->updates));)
        gate_add_change(engine->gate, change);
}

static void list_adapters(struct engine *engine)
{
    const struct fingerprint base = gate_base_fingerprint(engine->gate);
    struct served_adapter *listed = NEW_ARRAY(struct served_adapter, engine->settings->max_loras);
    size_t count = 0;
    for (const struct adapter *adapter = NULL; (adapter = adapter_table_next(engine->adapters, adapter));) {
        if (adapter->state != ADAPTER_NAMED || strcmp(adapter->name, engine->model->name) == 0) continue;
        listed[count] =
            (struct served_adapter){.fingerprint = adapter_fingerprint(adapter, base), adapter->rank};
        snprintf(listed[count++].name, sizeof listed->name, "%s", adapter->name);
    }
    served_model_set_adapters(engine->model, listed, count);
}

/* Gateways split the list at commas, so a name that has one would pass for two others. */
static void name_ready_adapters(struct engine *engine)
{
    struct buffer names = {0};
    for (const struct adapter *adapter = NULL; (adapter = adapter_table_next(engine->adapters, adapter));)
        if (adapter->state == ADAPTER_NAMED && adapter->failure.kind == ERROR_NONE &&
            !strchr(adapter->name, ','))
            buffer_printf(&names, "%s%s", names.size ? "," : "", adapter->name);
    metrics_set_adapters(engine->metrics, buffer_span(&names));
    buffer_free(&names);
}

static void count_adapters(struct engine *engine)
{
    uint32_t named = 0, retiring = 0, lost = 0;
    for (const struct adapter *adapter = NULL; (adapter = adapter_table_next(engine->adapters, adapter));) {
        named += adapter->state == ADAPTER_NAMED;
        lost += adapter->state == ADAPTER_NAMED && adapter->failure.kind != ERROR_NONE;
        retiring += adapter->state == ADAPTER_RETIRING && adapter->job_count > 0;
    }
    const struct adapter *own = adapter_table_find(engine->adapters, span_of(engine->model->name));
    engine->model_is_lost = own && own->failure.kind != ERROR_NONE;
    metrics_set(engine->metrics, METRIC_ADAPTERS, named);
    metrics_set(engine->metrics, METRIC_RETIRING_ADAPTERS, retiring);
    metrics_set(engine->metrics, METRIC_LOST_ADAPTERS, lost);
    name_ready_adapters(engine);
}

/* Before any answer, since the caller may look as soon as it has one. */
static void publish(struct engine *engine)
{
    list_adapters(engine);
    count_adapters(engine);
    served_model_set_fingerprint(engine->model, gate_model_fingerprint(engine->gate));
    report_load(engine);
}

static void publish_pause(struct engine *engine)
{
    const bool paused = gate_is_paused(engine->gate);
    if (paused == engine->model->paused) return;
    engine->model->paused = paused;
    log_info(paused ? "paused: new requests wait" : "resumed");
}

static void report_weights(struct engine *engine, const struct change *change)
{
    const bool failed = change->failure.kind != ERROR_NONE;
    metrics_add(engine->metrics, failed ? METRIC_FAILED_WEIGHT_LOADS : METRIC_WEIGHT_LOADS, 1);
    if (failed)
        log_warning("the weights were not replaced: %s", change->failure.message);
    else
        log_info("the weights are now those of %s, with the fingerprint %s; rounding changed %ju values",
                 change->folder, change->fingerprint.text, (uintmax_t)change->rounded_values);
}

static void fail_start(struct engine *engine, const struct change *change)
{
    struct error cause = change->failure;
    const char *after_field = strstr(change->failure.message, ": ");
    if (after_field) error_set(&cause, cause.kind, "%s", after_field + strlen(": "));
    if (strcmp(change->name, engine->model->name) == 0)
        error_prefix(&cause, "--adapter");
    else
        error_prefix(&cause, "--lora-modules: %s", change->name);
    if (engine->state != ENGINE_FAILED) engine_fail(engine, &cause);
}

static void report_adapter(struct engine *engine, const struct change *change)
{
    const bool failed = change->failure.kind != ERROR_NONE, is_first = engine->first_loads > 0;
    metrics_add(engine->metrics, failed ? METRIC_FAILED_ADAPTER_LOADS : METRIC_ADAPTER_LOADS, 1);
    if (!failed)
        log_info("the adapter \"%s\" is now that of %s, with the fingerprint %s", change->name,
                 change->folder, change->fingerprint.text);
    else if (is_first)
        fail_start(engine, change);
    else
        log_warning("the adapter \"%s\" was not loaded: %s", change->name, change->failure.message);
    if (is_first) engine->first_loads--;
}

/* KV events tell of an adapter's blocks only under the names that it has now. */
static void note_name(struct engine *engine, const char *name)
{
    const struct adapter *adapter = adapter_table_find(engine->adapters, span_of(name));
    journal_named(publisher_journal(engine->publisher), name, adapter ? &adapter->key : NULL);
}

static void settle_changes(struct engine *engine)
{
    publish_pause(engine);
    struct change *change = gate_next_ended(engine->gate);
    if (change) publish(engine);
    for (; change; change = gate_next_ended(engine->gate)) {
        if (change->kind == CHANGE_WEIGHTS) report_weights(engine, change);
        if (change->kind == CHANGE_LOAD_ADAPTER) report_adapter(engine, change);
        if (change->kind == CHANGE_UNLOAD_ADAPTER && change->failure.kind == ERROR_NONE)
            log_info("the adapter \"%s\" is unloaded", change->name);
        if (change->kind == CHANGE_LOAD_ADAPTER || change->kind == CHANGE_UNLOAD_ADAPTER)
            note_name(engine, change->name);
        update_settle(change);
    }
}

static void follow(struct engine *engine, struct adapter_event event)
{
    const struct adapter *adapter = event.adapter;
    switch (event.kind) {
    case ADAPTER_TO_LOAD:
        link_load_adapter(engine->link, event.place, adapter->folder, adapter->state != ADAPTER_COMING,
                          event.leaving);
        break;
    case ADAPTER_TO_DROP: link_drop_adapter(engine->link, event.place); break;
    case ADAPTER_EVICTED:
        log_warning("ending the requests on a former version of the adapter \"%s\", for its room",
                    adapter->name);
        break;
    case ADAPTER_LOST:
        if (adapter->state == ADAPTER_NAMED)
            log_error(
                "the adapter \"%s\" is lost: %s. Its requests fail until that change is undone or it is "
                "loaded again",
                adapter->name, adapter->failure.message);
        else
            log_error("a former version of the adapter \"%s\" is lost, and its requests with it: %s",
                      adapter->name, adapter->failure.message);
        break;
    case ADAPTER_REGAINED:
        log_info("the adapter \"%s\" is back, from %s", adapter->name, adapter->folder);
        break;
    case ADAPTER_QUIET: break;
    }
}

/* Returns whether anything has happened. */
static bool tend_adapters(struct engine *engine, double now_seconds)
{
    const bool has_workers = engine->state == ENGINE_SERVING;
    bool eventful = false;
    for (struct adapter_event event;
         (event = gate_next_event(engine->gate, has_workers, now_seconds)).kind != ADAPTER_QUIET;
         eventful = true)
        follow(engine, event);
    if (eventful || (engine->restoring && has_workers)) count_adapters(engine);
    if (engine->restoring) engine->restoring = !adapter_table_is_restored(engine->adapters);
    return eventful;
}

/* In this order: what is left of a batch that had been read in part and has closed is in the mail. */
static bool is_between_batches(struct engine *engine)
{
    return engine->open_batches == 0 && mailbox_is_empty(engine->mailbox);
}

void changes_advance(struct engine *engine)
{
    const double now_seconds = clock_seconds();
    const bool between_batches = is_between_batches(engine);
    struct error obstacle;
    if (engine->state != ENGINE_SERVING && recovery_obstacle(engine, &obstacle))
        gate_fail_loads(engine->gate, &obstacle);
    switchover_advance(engine, between_batches);
    do {
        gate_advance(engine->gate, between_batches, now_seconds);
        /* Nobody can end the pause any more. */
        if (engine->draining && between_batches && gate_is_paused(engine->gate))
            gate_resume(engine->gate, now_seconds);
        settle_changes(engine);
    } while (tend_adapters(engine, now_seconds));
}
