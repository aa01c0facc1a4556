#include "common/check.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "router/engine/model_description.h"
#include "router/engine/state.h"
#include "router/observe/gateway_gauges.h"

/* The scheduler has rules that depend on the time, so an idle engine still looks now and then. */
enum { IDLE_MILLISECONDS = 100 };

static bool draft_is(const struct engine *engine, const char *name)
{
    return strcmp(engine->settings->draft, name) == 0;
}

void report_load(struct engine *engine)
{
    const struct scheduler_load load = scheduler_count_load(engine->scheduler);
    const struct cache_census blocks = scheduler_count_blocks(engine->scheduler);
    metrics_set(engine->metrics, METRIC_WAITING_REQUESTS, load.waiting_jobs + gate_held_jobs(engine->gate));
    metrics_set(engine->metrics, METRIC_RUNNING_SEQUENCES, load.running_sequences);
    metrics_set(engine->metrics, METRIC_MEMORY_BUDGET, engine->budget.most_bytes);
    metrics_set(engine->metrics, METRIC_KV_BLOCKS, blocks.total);
    metrics_set(engine->metrics, METRIC_KV_USED_BLOCKS, blocks.referenced);
    metrics_set(engine->metrics, METRIC_KV_CACHED_BLOCKS, blocks.cached);
    const struct cache_census states = scheduler_count_states(engine->scheduler);
    metrics_set(engine->metrics, METRIC_STATES, states.total);
    metrics_set(engine->metrics, METRIC_USED_STATES, states.referenced);
    metrics_set(engine->metrics, METRIC_CACHED_STATES, states.cached);
}

static bool step_is_open(const struct engine *engine)
{
    return engine->scheduler && scheduler_open_steps(engine->scheduler) > 0;
}

static void begin_step(struct engine *engine)
{
    const Lockstep__Worker__V1__Plan *plan = scheduler_plan(engine->scheduler, clock_seconds());
    if (!plan) return;
    link_send(engine->link, plan);
    if (scheduler_open_steps(engine->scheduler) > 1) metrics_add(engine->metrics, METRIC_STEPS_AHEAD, 1);
}

static void send_masks(struct engine *engine)
{
    struct span words;
    const Lockstep__Worker__V1__Masks *masks = scheduler_masks(engine->scheduler, &words);
    if (masks) link_send_masks(engine->link, masks, words);
}

/* Gives up on the open steps. The workers hold nothing that can be used any more. */
static void lose_workers(struct engine *engine, enum engine_state state)
{
    /* A load is the likelier cause, and has a limit of its own. */
    const bool was_loading = engine->switchover.staging == STAGING_READING ||
                             (engine->adapters && adapter_table_is_reading(engine->adapters));
    /* The state changes first, so that whoever sees the count rise gets no stale answer from /health. */
    if (atomic_exchange(&engine->state, state) == ENGINE_SERVING && state == ENGINE_RESTARTING)
        metrics_add(engine->metrics, METRIC_WORKER_RESTARTS, 1);
    engine->recovery.has_workers = false;
    if (engine->scheduler) {
        if (!was_loading) scheduler_blame_open_steps(engine->scheduler);
        scheduler_restart(engine->scheduler, engine->capacity);
        adapter_table_lose_workers(engine->adapters);
        engine->restoring = !adapter_table_is_restored(engine->adapters);
    }
    switchover_lose_workers(engine);
}

void engine_fail(struct engine *engine, const struct error *cause)
{
    engine->failure = *cause;
    lose_workers(engine, ENGINE_FAILED);
}

static struct capacity capacity_of(const Lockstep__Worker__V1__Hello *hello)
{
    return (struct capacity){
        .kv_blocks = hello->kv_blocks,
        .slots = hello->slots,
        .batch_rows = hello->batch_rows,
        .report_words = hello->report_words,
        .vocabulary_size = hello->vocabulary_size,
        .cache = {hello->full_pages, hello->sliding_pages, hello->window_blocks},
        .mask_places = hello->mask_places,
        .states = hello->states,
    };
}

void engine_fit_to_workers(struct engine *engine, const Lockstep__Worker__V1__Hello *hello)
{
    const bool drafts = hello->drafter.len > 0;
    engine->capacity = capacity_of(hello);
    scheduler_restart(engine->scheduler, engine->capacity);
    scheduler_set_worker_drafter(engine->scheduler, drafts, drafts && !draft_is(engine, "auto"),
                                 span_is(message_span(hello->drafter), "self"));
}

static void release_upload(void *upload)
{
    upload_destroy(upload);
}

static void welcome_first_workers(struct engine *engine, const Lockstep__Worker__V1__Hello *hello,
                                  struct weights_sum weights)
{
    engine->weights = weights;
    served_model_complete(engine->model, hello, weights);
    const struct scheduler_options options = {
        .prefix_cache = !engine->settings->no_prefix_cache,
        .plan_ahead = engine->settings->plan_ahead,
        .draft_tokens = engine->settings->draft_tokens,
        .forced_drafts = !draft_is(engine, "none"),
        .sparsity = engine->model->sparsity,
        .journal = publisher_journal(engine->publisher),
    };
    engine->scheduler = scheduler_create(capacity_of(hello), options);
    engine->adapters =
        adapter_table_create(hello->adapter_places, engine->settings->max_loras, release_upload);
    engine->gate = gate_create(engine->scheduler, engine->adapters, engine->model,
                               served_model_fingerprint(engine->model));
    recovery_welcome_first(engine, hello);
    load_first_adapters(engine);
}

static void replace_workers(struct engine *engine)
{
    lose_workers(engine, engine->state == ENGINE_STRANDED ? ENGINE_STRANDED : ENGINE_RESTARTING);
    recovery_begin_round(engine);
}

static void end_step(struct engine *engine, struct link_event *event)
{
    if (event->kind == LINK_MISMATCH) {
        error_set(&event->error, ERROR_INTERNAL,
                  "the ranks of the tensor-parallel group drew different tokens");
        log_error("%s", event->error.message);
        scheduler_fail_step(engine->scheduler, &event->error);
    } else if (!scheduler_commit(engine->scheduler, event->result, event->rows, &event->error)) {
        engine_fail(engine, &event->error);
    }
    metrics_add(engine->metrics, METRIC_STEPS, 1);
}

static void hear_drafts(struct engine *engine, struct link_event *event)
{
    if (!scheduler_take_drafts(engine->scheduler, event->drafts, &event->error))
        engine_fail(engine, &event->error);
}

static void hear_workers(struct engine *engine)
{
    struct link_event event;
    for (link_receive(engine->link, &event); event.kind != LINK_QUIET; link_receive(engine->link, &event)) {
        if (engine->state == ENGINE_FAILED) continue;
        if (event.kind == LINK_BROKEN)
            engine_fail(engine, &event.error);
        else if (event.kind == LINK_GROUP_LOST)
            replace_workers(engine);
        else if (event.kind == LINK_START_LOST)
            recovery_hear_lost_start(engine);
        else if (event.kind == LINK_UNABLE)
            recovery_hear_failure(engine, &event.error, event.blames_flag);
        else if (event.kind == LINK_GROUP_READY)
            (engine->scheduler ? recovery_welcome : welcome_first_workers)(engine, event.hello,
                                                                           event.weights);
        else if (event.kind == LINK_STAGED || event.kind == LINK_NOT_STAGED)
            switchover_hear(engine, &event);
        else if (event.kind == LINK_ADAPTER_REPORT)
            adapter_table_hear(engine->adapters, event.adapter, clock_seconds());
        else if (step_is_open(engine))
            (event.kind == LINK_DRAFTS ? hear_drafts : end_step)(engine, &event);
    }
}

static void tend_jobs(struct engine *engine)
{
    read_mail(engine);
    recovery_advance(engine);
    changes_advance(engine);
    struct error cause;
    if (engine->state != ENGINE_STRANDED || scheduler_is_empty(engine->scheduler)) return;
    if (!recovery_obstacle(engine, &cause))
        error_set(&cause, ERROR_UNAVAILABLE, "the server is restarting its workers");
    scheduler_fail_all(engine->scheduler, &cause);
}

static void wait_for_news(struct engine *engine)
{
    const uint32_t warm_milliseconds = engine->scheduler ? scheduler_keep_warm(engine->scheduler) : 0;
    link_wait(engine->link, mailbox_descriptor(engine->mailbox),
              warm_milliseconds ? (int)warm_milliseconds : IDLE_MILLISECONDS);
    mailbox_silence(engine->mailbox);
}

static void *run(void *context)
{
    struct engine *engine = context;
    recovery_begin_round(engine);
    while (!engine->stopping) {
        wait_for_news(engine);
        hear_workers(engine);
        if (!engine->scheduler) {
            recovery_advance(engine);
            continue;
        }
        tend_jobs(engine);
        /* The next plan goes out first, so that the workers run while the last result is handed on. */
        if (!step_is_open(engine) && engine->state == ENGINE_SERVING && !engine->restoring)
            begin_step(engine);
        send_masks(engine);
        deliver_chunks(engine);
        /* One planned ahead can wait until then, and so leaves out the streams that have become full. */
        if (step_is_open(engine)) begin_step(engine);
        report_load(engine);
    }
    if (engine->scheduler) {
        scheduler_restart(engine->scheduler, engine->capacity);
        read_mail(engine);
    }
    return NULL;
}

static void free_engine(struct engine *engine)
{
    if (engine->gate) gate_destroy(engine->gate);
    if (engine->adapters) adapter_table_destroy(engine->adapters);
    scheduler_destroy(engine->scheduler);
    publisher_stop(engine->publisher);
    update_queue_destroy(engine->updates);
    mailbox_destroy(engine->mailbox);
    metrics_destroy(engine->metrics);
    usage_table_destroy(engine->usage);
    rates_destroy(engine->rates);
    link_destroy(engine->link);
    recovery_free(&engine->recovery);
    free_admin_flags(engine);
    pthread_mutex_destroy(&engine->recovery_mutex);
    served_model_destroy(engine->model);
    free(engine);
}

struct engine *engine_create(const struct settings *settings, struct error *err)
{
    struct engine *engine = NEW(struct engine);
    engine->settings = settings;
    engine->model = served_model_load(settings, err);
    engine->budget = (struct memory_budget)MEMORY_BUDGET((size_t)settings->max_open_mib << 20);
    engine->mailbox = mailbox_create(&engine->budget);
    engine->updates = update_queue_create(engine->model, engine->mailbox);
    engine->metrics = metrics_create();
    engine->usage = usage_table_create();
    engine->rates = rates_create();
    pthread_mutex_init(&engine->recovery_mutex, NULL);
    if (engine->model && read_admin_flags(engine, err) &&
        publisher_start(settings, engine->model->name, PUBLISHER_LIMITS, &engine->publisher, err))
        engine->link = link_create(settings, err);
    if (!engine->link) {
        free_engine(engine);
        return NULL;
    }
    CHECK(pthread_create(&engine->thread, NULL, run, engine) == 0);
    return engine;
}

void engine_destroy(struct engine *engine)
{
    engine->stopping = true;
    mailbox_ring(engine->mailbox);
    pthread_join(engine->thread, NULL);
    free_engine(engine);
}

/* The state as a client should see it: adapters are part of a start. */
static enum engine_state apparent_state(struct engine *engine)
{
    const bool loads_first = engine->first_loads > 0;
    const enum engine_state state = engine->state;
    if (state != ENGINE_FAILED && loads_first) return ENGINE_STARTING;
    return state == ENGINE_SERVING && engine->restoring ? ENGINE_RESTARTING : state;
}

const struct served_model *engine_running_model(struct engine *engine, struct error *err)
{
    static const char *const reasons[] = {
        [ENGINE_STARTING] = "the server is starting",
        [ENGINE_RESTARTING] = "the server is restarting its workers",
        [ENGINE_STRANDED] = "the server is restarting its workers",
        [ENGINE_FAILED] = "the server has failed",
    };
    const char *reason = reasons[apparent_state(engine)];
    /* When the whole group is told to end, this host's own drain decides. */
    if (!reason && engine->host_is_leaving && !engine->draining)
        reason = "a host of the server's group is shutting down";
    if (!reason && engine->model_is_lost)
        reason = "the server cannot load the adapter that it serves again, and its log says why. It keeps "
                 "trying, so undo that change, or give the model's name another with LoadAdapter";
    if (!reason) return engine->model;
    if (!recovery_obstacle(engine, err)) error_set(err, ERROR_UNAVAILABLE, "%s", reason);
    return NULL;
}

const struct served_model *engine_model(struct engine *engine, struct error *err)
{
    if (!engine->draining) return engine_running_model(engine, err);
    error_set(err, ERROR_UNAVAILABLE, "the server is shutting down");
    return NULL;
}

/* The first of a batch stands for all. A request that finds no place costs none of its caller's allowance. */
static bool admit(struct engine *engine, const struct request *request, struct error *err)
{
    const struct caller *caller = &request->origin.caller;
    const uint32_t count = 1 + request->follower_count;
    const uint64_t tokens = request->prompt.count + request->follower_tokens;
    return request->follows || (mailbox_has_room(engine->mailbox, caller, count, err) &&
                                rates_admit(engine->rates, caller, count, tokens, clock_seconds(), err));
}

struct stream *engine_submit(struct engine *engine, struct request *request, const struct origin *origin,
                             struct stream_waker waker, struct error *err)
{
    request_set_origin(request, origin);
    const struct served_model *model = engine_running_model(engine, err);
    struct job *job = model && admit(engine, request, err)
                          ? job_create(request, model, draft_is(engine, "auto") || draft_is(engine, "ngram"))
                          : NULL;
    struct stream *stream = job ? mailbox_open(engine->mailbox, request, job, waker, err) : NULL;
    if (stream) return stream;
    if (job) job_destroy(job);
    request_destroy(request);
    return NULL;
}

uint32_t engine_retry_seconds(struct engine *engine, const struct caller *caller)
{
    return rates_retry_seconds(engine->rates, caller, clock_seconds());
}

struct memory_budget *engine_budget(struct engine *engine)
{
    return &engine->budget;
}

void engine_begin_batch(struct engine *engine)
{
    engine->open_batches++;
}

void engine_end_batch(struct engine *engine)
{
    /* A change may wait for it. */
    if (--engine->open_batches == 0 && engine->model->weights_may_change) mailbox_ring(engine->mailbox);
}

void engine_report_refusal(struct engine *engine, const struct origin *origin, enum outcome outcome)
{
    report_refusal(engine->metrics, engine->usage, origin, outcome);
}

void engine_write_metrics(struct engine *engine, struct buffer *out)
{
    struct error why_not;
    metrics_set(engine->metrics, METRIC_PAUSED, engine->model->paused);
    metrics_set(engine->metrics, METRIC_READY, engine_model(engine, &why_not) != NULL);
    metrics_set(engine->metrics, METRIC_STRANDED, engine->state == ENGINE_STRANDED);
    metrics_set(engine->metrics, METRIC_OPEN_REQUESTS, mailbox_open_count(engine->mailbox));
    metrics_set(engine->metrics, METRIC_LOADING_WEIGHTS, update_queue_count(engine->updates, CHANGE_WEIGHTS));
    metrics_set(engine->metrics, METRIC_MEMORY_BUDGET_USED, engine->budget.used_bytes);
    metrics_set(engine->metrics, METRIC_REPLY_BYTES, engine->budget.reply_bytes);
    metrics_write(engine->metrics, out);
    usage_table_write(engine->usage, out);
    gateway_gauges_write(engine->metrics, engine->settings, engine->model->name, out);
}

void engine_drain(struct engine *engine)
{
    engine->draining = true;
    mailbox_ring(engine->mailbox);
}

uint32_t engine_open_requests(struct engine *engine)
{
    return mailbox_open_count(engine->mailbox) + update_queue_total(engine->updates);
}

bool engine_failed(struct engine *engine, struct error *err)
{
    if (engine->state != ENGINE_FAILED) return false;
    *err = engine->failure;
    return true;
}
