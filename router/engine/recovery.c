/* Gets a group of workers with the served weights back, or says why there is none.
 *
 * A round of starts tries the folder that the weights came from, and then wherever --model leads by now. A
 * start that the drafter may have spoilt is repeated without it. If the round fails, the server is stranded:
 * open requests end and new ones are refused, until a later round finds the old files or LoadWeights names
 * others. For that call the workers are started on its folder, and then stage it like any other, so that it
 * passes the same checks. */
#include <math.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/engine/model_description.h"
#include "router/engine/state.h"

/* docs/operations.md lists these. */
enum {
    MAX_LOST_STARTS = 5,
    USUAL_REST_SECONDS = 4,
    REST_PER_WORK = 4,             /* Rounds that read a large model must not keep its disk busy. */
    REST_AFTER_CRASH_SECONDS = 15, /* Keeps them under the number at which `serve` gives up. */
    LONGEST_REST_SECONDS = 300,
    ABSENT_SECONDS = 20,
    ABSENT_FOR_GOOD_SECONDS = 360, /* A kubelet waits up to 300 before it restarts a container. */
};

static bool same_weights(struct weights_sum a, struct weights_sum b)
{
    return a.low == b.low && a.high == b.high;
}

static void keep_text(char **kept, struct span text)
{
    char *copy = string_format("%.*s", (int)text.size, text.data);
    free(*kept);
    *kept = copy;
}

/* ---- Saying why */

/* No other thread writes it. */
static void publish_obstacle(struct engine *engine, const struct error *obstacle)
{
    pthread_mutex_lock(&engine->recovery_mutex);
    engine->obstacle = *obstacle;
    pthread_mutex_unlock(&engine->recovery_mutex);
}

/* A new one is in the log before /health can show it. */
static void set_obstacle(struct engine *engine, const struct error *obstacle)
{
    if (obstacle->kind != ERROR_NONE && strcmp(engine->obstacle.message, obstacle->message) != 0)
        log_error("%s", obstacle->message);
    publish_obstacle(engine, obstacle);
}

bool recovery_obstacle(struct engine *engine, struct error *err)
{
    pthread_mutex_lock(&engine->recovery_mutex);
    const bool known = engine->obstacle.kind != ERROR_NONE;
    if (known) *err = engine->obstacle;
    pthread_mutex_unlock(&engine->recovery_mutex);
    return known;
}

static void strand(struct engine *engine, const struct error *cause)
{
    struct error obstacle;
    error_set(&obstacle, ERROR_UNAVAILABLE,
              "the server cannot load its weights again: %.330s. It keeps trying, so undo that change, or %s",
              cause->message,
              engine->settings->weights_dir ? "name other weights with LoadWeights (POST /admin/weights)"
              : engine->settings->spool_dir ? "send other weights with UploadWeights"
                                            : "restart it; LoadWeights would need --weights-dir");
    set_obstacle(engine, &obstacle);
    engine->state = ENGINE_STRANDED;
}

/* ---- Starts */

static void start_group(struct engine *engine)
{
    struct recovery *recovery = &engine->recovery;
    recovery->starting = true;
    recovery->has_workers = false;
    uint32_t eos_id;
    if (!tokenizer_eos_id(engine->model->tokenizer, &eos_id)) eos_id = UINT32_MAX;
    link_start(engine->link, &(struct link_start){
                                 .folder = recovery->tried_folder,
                                 .again = engine->scheduler != NULL,
                                 .without_drafter = recovery->drafter_fault.kind != ERROR_NONE,
                                 .context_tokens = engine->model->context_tokens,
                                 .tokenizer_eos_id = eos_id,
                                 .lora_memory_mib = recovery->lora_memory_mib,
                                 .served_types = recovery->served_types,
                                 .configuration = recovery->configuration,
                             });
}

static void try_folder(struct engine *engine, enum weights_source source, const char *folder)
{
    struct recovery *recovery = &engine->recovery;
    recovery->source = source;
    keep_text(&recovery->tried_folder, span_of(folder));
    recovery->drafter_fault.kind = ERROR_NONE;
    /* After a round of crashes, one start shows whether they go on. */
    if (source != SOURCE_SERVED || engine->state != ENGINE_STRANDED) recovery->lost_starts = 0;
    start_group(engine);
}

void recovery_begin_round(struct engine *engine)
{
    struct recovery *recovery = &engine->recovery;
    recovery->work_seconds = 0;
    try_folder(engine, SOURCE_SERVED, recovery->folder ? recovery->folder : engine->settings->model);
}

static void rest(struct recovery *recovery)
{
    recovery->rest_seconds = fmin(fmax(2 * recovery->rest_seconds, 0.5), USUAL_REST_SECONDS);
    const double least_seconds = recovery->lost_starts ? REST_AFTER_CRASH_SECONDS : recovery->rest_seconds;
    recovery->next_round_seconds =
        clock_seconds() +
        fmin(fmax(least_seconds, REST_PER_WORK * recovery->work_seconds), LONGEST_REST_SECONDS);
}

/* As when --model is a link that has followed the files to another place. */
static bool own_folder_is_worth_a_try(const struct engine *engine)
{
    const struct recovery *recovery = &engine->recovery;
    const char *own_folder = link_own_folder(engine->link);
    return recovery->source == SOURCE_SERVED && recovery->lost_starts == 0 && own_folder[0] &&
           strcmp(own_folder, recovery->tried_folder) != 0 &&
           same_weights(engine->weights, recovery->first_weights);
}

static void give_folder_up(struct engine *engine, const struct error *cause)
{
    struct recovery *recovery = &engine->recovery;
    recovery->starting = false;
    if (recovery->source == SOURCE_RESCUE) {
        switchover_fail_rescue(engine, cause);
        return;
    }
    if (recovery->source == SOURCE_SERVED) recovery->cause = *cause;
    if (own_folder_is_worth_a_try(engine)) {
        try_folder(engine, SOURCE_OWN, link_own_folder(engine->link));
        return;
    }
    strand(engine, &recovery->cause);
    rest(recovery);
}

static void fail_start(struct engine *engine, const struct error *cause, bool drafter_may_be_at_fault)
{
    struct recovery *recovery = &engine->recovery;
    const struct span draft = span_of(engine->settings->draft);
    if (drafter_may_be_at_fault && recovery->drafter_fault.kind == ERROR_NONE && !span_is(draft, "none") &&
        !span_is(draft, "ngram")) {
        recovery->drafter_fault = *cause;
        start_group(engine);
    } else {
        give_folder_up(engine, cause);
    }
}

void recovery_hear_failure(struct engine *engine, const struct error *cause, bool blames_flag)
{
    engine->recovery.lost_starts = 0;
    /* At a first start only another host reports one. It then ends, and a better one may come. */
    if (!engine->scheduler) {
        start_group(engine);
        return;
    }
    /* Such a flag is --draft, or asks for memory that a drafter takes too. */
    fail_start(engine, cause, blames_flag);
}

void recovery_hear_lost_start(struct engine *engine)
{
    if (!engine->scheduler || ++engine->recovery.lost_starts < MAX_LOST_STARTS) {
        start_group(engine);
        return;
    }
    struct error cause;
    error_set(&cause, ERROR_UNAVAILABLE,
              "the workers keep ending while they load, as they do if memory has become short");
    fail_start(engine, &cause, true);
}

/* ---- Groups that have loaded */

void recovery_serve(struct engine *engine, struct span folder)
{
    struct recovery *recovery = &engine->recovery;
    if (engine->state != ENGINE_SERVING && recovery->drafter_fault.kind != ERROR_NONE)
        log_warning("the workers go on without their drafter, which changes speed and no bit: %s",
                    recovery->drafter_fault.message);
    pthread_mutex_lock(&engine->recovery_mutex);
    keep_text(&recovery->folder, folder);
    pthread_mutex_unlock(&engine->recovery_mutex);
    recovery->rest_seconds = 0;
    engine->state = ENGINE_SERVING;
    set_obstacle(engine, &(struct error){0});
}

static bool has_folder(const struct upload *upload, const char *folder)
{
    return upload && strcmp(upload_folder(upload), folder) == 0;
}

void recovery_offer_upload(struct engine *engine, struct upload *upload)
{
    struct recovery *recovery = &engine->recovery;
    struct upload *const uploads[] = {recovery->upload, upload};
    recovery->upload = NULL;
    for (size_t i = 0; i < COUNT_OF(uploads); i++) {
        if (has_folder(uploads[i], recovery->folder))
            recovery->upload = uploads[i];
        else
            upload_destroy(uploads[i]);
    }
}

char *recovery_served_files(struct engine *engine, const struct upload **upload)
{
    pthread_mutex_lock(&engine->recovery_mutex);
    char *folder = string_format("%s", engine->recovery.folder);
    pthread_mutex_unlock(&engine->recovery_mutex);
    *upload = has_folder(engine->recovery.upload, folder) ? engine->recovery.upload : NULL;
    return folder;
}

static void adopt_group(struct engine *engine, const Lockstep__Worker__V1__Hello *hello)
{
    struct recovery *recovery = &engine->recovery;
    recovery->starting = false;
    recovery->has_workers = true;
    recovery->lost_starts = 0;
    engine_fit_to_workers(engine, hello);
    const bool dropped = recovery->drafter_fault.kind != ERROR_NONE;
    const bool named = strcmp(engine->settings->draft, "auto") != 0;
    engine->model->draft = dropped && named ? "none" : recovery->draft_name;
}

void recovery_welcome_first(struct engine *engine, const Lockstep__Worker__V1__Hello *hello)
{
    struct recovery *recovery = &engine->recovery;
    recovery->first_weights = engine->weights;
    recovery->draft_name = engine->model->draft;
    recovery->adapter_places = hello->adapter_places;
    recovery->lora_memory_mib = hello->lora_memory_mib;
    keep_text(&recovery->served_types, message_span(hello->served_types));
    keep_text(&recovery->configuration, message_span(hello->configuration));
    adopt_group(engine, hello);
    recovery_serve(engine, message_span(hello->folder));
}

static bool has_enough_places(const struct engine *engine, const Lockstep__Worker__V1__Hello *hello,
                              struct error *err)
{
    return hello->adapter_places >= engine->recovery.adapter_places ||
           error_set(err, ERROR_PRECONDITION, "the restarted workers have places for %u adapters, not %u",
                     hello->adapter_places, engine->recovery.adapter_places);
}

void recovery_welcome(struct engine *engine, const Lockstep__Worker__V1__Hello *hello,
                      struct weights_sum weights)
{
    const struct span folder = message_span(hello->folder);
    struct error cause;
    if (!served_model_matches(engine->model, gate_base_fingerprint(engine->gate), hello, engine->weights,
                              &cause) ||
        !has_enough_places(engine, hello, &cause)) {
        link_send_away(engine->link);
        fail_start(engine, &cause, hello->drafter.len > 0 && cause.kind == ERROR_UNAVAILABLE);
        return;
    }
    adopt_group(engine, hello);
    if (same_weights(weights, engine->weights)) {
        log_info("the workers are back with the same weights, from %.*s", (int)folder.size, folder.data);
        recovery_serve(engine, folder);
    } else if (engine->recovery.source != SOURCE_RESCUE) {
        /* They run no plan, but stay, since they could stage new weights at once. */
        error_set(&cause, ERROR_PRECONDITION, "%.*s: the folder has other weights now", (int)folder.size,
                  folder.data);
        give_folder_up(engine, &cause);
    }
}

/* ---- As time passes */

bool recovery_rescue(struct engine *engine, const char *folder)
{
    if (engine->recovery.starting) return false;
    try_folder(engine, SOURCE_RESCUE, folder);
    return true;
}

static void miss_workers(struct engine *engine, double absent_seconds)
{
    struct error obstacle, trouble;
    error_set(
        &obstacle, ERROR_UNAVAILABLE, "the server has had no workers for over %d seconds: %s", ABSENT_SECONDS,
        link_trouble(engine->link, &trouble)
            ? trouble.message
            : "start `lockstep serve --part workers` if it runs apart, or see the log for why none starts");
    set_obstacle(engine, &obstacle);
    switchover_fail(engine, &obstacle);
    if (absent_seconds > ABSENT_FOR_GOOD_SECONDS) engine->state = ENGINE_STRANDED;
}

static void await_first_hosts(struct engine *engine)
{
    struct error trouble;
    if (!link_trouble(engine->link, &trouble)) trouble = (struct error){0};
    if (trouble.kind != ERROR_NONE && strcmp(trouble.message, engine->obstacle.message) != 0)
        log_info("%s", trouble.message);
    publish_obstacle(engine, &trouble);
}

void recovery_advance(struct engine *engine)
{
    if (engine->settings->hosts > 1) {
        if (!engine->scheduler) await_first_hosts(engine);
        /* A router that drains may still take requests, and lets all hosts go by ending. */
        const bool idle = !engine->draining && engine_open_requests(engine) == 0;
        engine->host_is_leaving = link_tend_leaving_hosts(engine->link, idle);
    }
    struct recovery *recovery = &engine->recovery;
    const double now_seconds = clock_seconds(), absent_seconds = now_seconds - recovery->heard_seconds;
    const bool searching = engine->state == ENGINE_RESTARTING || engine->state == ENGINE_STRANDED;
    if (!searching || link_has_ranks(engine->link)) {
        if (searching && absent_seconds > ABSENT_SECONDS) set_obstacle(engine, &(struct error){0});
        recovery->work_seconds += now_seconds - recovery->looked_seconds;
        recovery->heard_seconds = now_seconds;
    } else if (absent_seconds > ABSENT_SECONDS) {
        miss_workers(engine, absent_seconds);
    }
    recovery->looked_seconds = now_seconds;
    if (searching && !recovery->starting && now_seconds >= recovery->next_round_seconds &&
        !gate_weights_change(engine->gate))
        recovery_begin_round(engine);
}

void recovery_free(struct recovery *recovery)
{
    upload_destroy(recovery->upload);
    free(recovery->folder);
    free(recovery->served_types);
    free(recovery->configuration);
    free(recovery->tried_folder);
}
