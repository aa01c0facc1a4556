#include "worker/link.h"

#include <unistd.h>

#include "common/file.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/version.h"
#include "lockstep/worker/v1/step.pb-c.h"
#include "worker/channel.h"
#include "worker/model/config/match.h"
#include "worker/plan_message.h"
#include "worker/staging.h"

enum { ROUTER_PATIENCE_MILLISECONDS = 2000 };

struct link {
    const struct settings *settings;
    const struct worker *worker;
    struct channel *channel;
    struct arena arena; /* The messages of one step. */
    char *folder;       /* The one that it has loaded. */
    bool sent_away;

    struct staging *staging; /* NULL unless new weights are being read, or wait for their switch. */
    uint64_t staging_number; /* 0 once they have been discarded. */
    bool reading;
    char *next_folder; /* To read once an abandoned reading has ended, or NULL. */
};

struct link *link_open(const struct settings *settings, void *context, struct error *err)
{
    struct channel *channel =
        channel_open(context, settings->link_dir, "router", CHANNEL_CONNECT, "the router", err);
    if (!channel) return NULL;
    struct link *link = NEW(struct link);
    *link = (struct link){.settings = settings, .channel = channel};
    return link;
}

void link_close(struct link *link)
{
    if (!link) return;
    channel_close(link->channel);
    staging_destroy(link->staging);
    free(link->folder);
    free(link->next_folder);
    arena_free(&link->arena);
    free(link);
}

static bool send_reply(struct link *link, Lockstep__Worker__V1__Reply *reply, bool more_follow,
                       struct error *err)
{
    reply->rank = link->settings->rank;
    uint8_t *bytes = ARENA_ARRAY(&link->arena, uint8_t, protobuf_c_message_get_packed_size(&reply->base));
    const size_t size = protobuf_c_message_pack(&reply->base, bytes);
    return channel_send(link->channel, (struct span){(const char *)bytes, size}, more_follow, err);
}

static void describe_model(struct link *link, Lockstep__Worker__V1__Hello *hello)
{
    const struct worker *worker = link->worker;
    const struct model_config *config = &worker->config;
    struct buffer architecture = {0};
    spec_describe(&config->spec, &architecture);
    hello->architecture = message_bytes(arena_copy(&link->arena, buffer_span(&architecture)));
    buffer_free(&architecture);
    struct buffer configuration = {0};
    config_describe(config, &configuration);
    hello->configuration = message_bytes(arena_copy(&link->arena, buffer_span(&configuration)));
    buffer_free(&configuration);
    hello->served_types = message_bytes(span_of(worker->served_types));
    hello->weights_hash_low = worker->weights_hash.low;
    hello->weights_hash_high = worker->weights_hash.high;
    if (config->bos.count) hello->bos_id_presence_case = LOCKSTEP__WORKER__V1__HELLO__BOS_ID_PRESENCE_BOS_ID;
    hello->bos_id = config->bos.items[0];
    hello->eos_ids = (uint32_t *)config->eos.items;
    hello->n_eos_ids = config->eos.count;
    struct sparsity *sparsity = ARENA_NEW(&link->arena, struct sparsity);
    *sparsity = model_runner_decoder(worker->runner)->model->sparsity;
    if (sparsity->layers)
        sparsity->routed_share = sizing_routed_share(&config->spec, mode_weight_bits(&worker->mode));
    hello->sparsity = message_bytes((struct span){(const char *)sparsity, sizeof *sparsity});
}

static void describe_mode(struct link *link, Lockstep__Worker__V1__Hello *hello)
{
    const struct worker *worker = link->worker;
    const struct mode_names names = mode_names(&worker->mode);
    hello->quantize = message_bytes(span_of(names.quantize));
    hello->activations = message_bytes(span_of(names.activations));
    hello->stored_codes = message_bytes(arena_copy(&link->arena, span_of(names.stored_codes)));
    struct buffer arithmetic = {0};
    mode_describe_arithmetic(&worker->mode, worker->device->backend, &arithmetic);
    hello->arithmetic = message_bytes(arena_copy(&link->arena, buffer_span(&arithmetic)));
    buffer_free(&arithmetic);
}

static bool send_hello(struct link *link, struct error *err)
{
    const struct worker *worker = link->worker;
    const struct step_limits *limits = model_runner_limits(worker->runner);
    Lockstep__Worker__V1__Hello hello = LOCKSTEP__WORKER__V1__HELLO__INIT;
    describe_model(link, &hello);
    describe_mode(link, &hello);
    hello.folder = message_bytes(span_of(link->folder));
    hello.group = group_id(worker->group);
    hello.device = message_bytes(span_of(worker->device->backend->description));
    hello.drafter = message_bytes(span_of(worker->drafter ? worker->drafter->kind : ""));
    hello.vocabulary_size = limits->vocabulary;
    hello.context_tokens = limits->context_tokens;
    hello.kv_blocks = limits->kv_blocks;
    hello.full_pages = limits->cache.full_pages;
    hello.sliding_pages = limits->cache.sliding_pages;
    hello.window_blocks = limits->cache.window_blocks;
    hello.slots = limits->slots;
    hello.batch_rows = limits->batch_rows;
    hello.report_words = limits->report_words;

    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_HELLO;
    reply.hello = &hello;
    return send_reply(link, &reply, false, err);
}

static bool send_result(struct link *link, uint64_t step, const struct step_result *result,
                        size_t outcome_count, struct error *err)
{
    Lockstep__Worker__V1__Result message = LOCKSTEP__WORKER__V1__RESULT__INIT;
    message.step = step;
    message.n_drafted = message.n_accepted = outcome_count;
    message.drafted = ARENA_ARRAY(&link->arena, uint32_t, outcome_count);
    message.accepted = ARENA_ARRAY(&link->arena, uint32_t, outcome_count);
    for (size_t i = 0; i < outcome_count; i++) {
        message.drafted[i] = result->outcomes[i].drafted;
        message.accepted[i] = result->outcomes[i].accepted;
    }
    message.token_hash = result->token_hash;
    message.draft_nanoseconds = result->draft_nanoseconds;
    message.verify_nanoseconds = result->verify_nanoseconds;
    message.draft_passes = result->draft_passes;

    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_RESULT;
    reply.result = &message;
    const size_t words = link->settings->rank == 0 ? result->reports.count : 0;
    const struct span rows = {(const char *)result->reports.items, words * sizeof(uint32_t)};
    return send_reply(link, &reply, true, err) && channel_send(link->channel, rows, false, err);
}

static bool answer(struct link *link, struct span frame, struct error *err)
{
    uint64_t step = 0;
    struct plan plan;
    struct step_result result;
    if (plan_unpack(frame, &link->arena, &step, &plan, err) &&
        model_runner_run(link->worker->runner, &plan, &result, err))
        return send_result(link, step, &result, plan.work_count, err);
    return error_prefix(err, "step %ju", (uintmax_t)step);
}

/* ---- Orders */

/* Once the empty frame before it has been received. */
static const Lockstep__Worker__V1__Order *receive_order(struct link *link, struct error *err)
{
    struct span frame;
    if (!channel_receive(link->channel, CHANNEL_FOREVER, &frame, err)) return NULL;
    return message_unpack(&lockstep__worker__v1__order__descriptor, frame, &link->arena, err);
}

static const char *folder_of(struct link *link, const Lockstep__Worker__V1__Order *order)
{
    return arena_copy(&link->arena, message_span(order->folder)).data;
}

static bool send_question(struct link *link, struct error *err)
{
    Lockstep__Worker__V1__Question question = LOCKSTEP__WORKER__V1__QUESTION__INIT;
    question.version = message_bytes(span_of(lockstep_version()));
    question.ranks = link->settings->tensor_parallel;
    question.takes_new_weights = link->settings->weights_dir != NULL;
    if (link->folder) question.folder = message_bytes(span_of(link->folder));
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION;
    reply.question = &question;
    return send_reply(link, &reply, false, err);
}

/* Without a router the next start is a first one, so a folder that holds no model need not wait for it. */
static bool wait_for_router(struct link *link, struct error *err)
{
    struct span empty;
    if (channel_receive(link->channel, ROUTER_PATIENCE_MILLISECONDS, &empty, err)) return true;
    char *socket = string_format("%s/router", link->settings->link_dir);
    const bool has_router = access(socket, F_OK) == 0;
    free(socket);
    return (has_router ||
            config_read(link->settings->model, LONGROPE_SHORT, &(struct model_config){0}, err)) &&
           channel_receive(link->channel, CHANNEL_FOREVER, &empty, err);
}

bool link_ask(struct link *link, struct assignment *assignment, struct error *err)
{
    link->folder = realpath(link->settings->model, NULL);
    if (!send_question(link, err) || !wait_for_router(link, err)) return false;
    const Lockstep__Worker__V1__Order *order = receive_order(link, err);
    if (!order) return false;
    const char *named = folder_of(link, order);
    /* The router's container may have the model in another place. */
    if (order->again || !link->folder || folder_exists(named)) {
        free(link->folder);
        link->folder = string_format("%s", named);
    }
    *assignment = (struct assignment){
        .folder = link->folder,
        .again = order->again,
        .without_drafter = order->without_drafter,
        .context_tokens = order->context_tokens,
        .tokenizer_eos_id = order->tokenizer_eos_id,
        .served_types = arena_copy(&link->arena, message_span(order->served_types)).data,
        .configuration = arena_copy(&link->arena, message_span(order->configuration)).data,
    };
    return true;
}

bool link_report_unable(struct link *link, const struct error *cause)
{
    Lockstep__Worker__V1__Unable unable = LOCKSTEP__WORKER__V1__UNABLE__INIT;
    unable.error_kind = cause->kind;
    unable.error = message_bytes(span_of(cause->message));
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_UNABLE;
    reply.unable = &unable;
    struct span empty;
    struct error err;
    link->sent_away = send_reply(link, &reply, false, &err) &&
                      channel_receive(link->channel, CHANNEL_ARRIVAL_MILLISECONDS, &empty, &err);
    return link->sent_away;
}

bool link_was_sent_away(const struct link *link)
{
    return link->sent_away;
}

static void drop_staging(struct link *link)
{
    staging_destroy(link->staging);
    link->staging = NULL;
    link->reading = false;
}

/* Steps must not wait for a slow disk, so a reading that goes on is only told to end. */
static void discard_staging(struct link *link)
{
    link->staging_number = 0;
    free(link->next_folder);
    link->next_folder = NULL;
    if (link->reading)
        staging_abandon(link->staging);
    else
        drop_staging(link);
}

static void read_next_folder(struct link *link)
{
    drop_staging(link);
    link->staging = staging_start(link->worker, link->next_folder);
    link->reading = true;
    free(link->next_folder);
    link->next_folder = NULL;
}

static bool report_staging(struct link *link, struct error *err)
{
    struct staged_weights weights;
    struct error failure = {0};
    link->reading = false;
    if (!staging_finish(link->staging, &weights, &failure) || link->staging_number == 0) drop_staging(link);
    if (link->staging_number == 0) return true;

    Lockstep__Worker__V1__Staged staged = LOCKSTEP__WORKER__V1__STAGED__INIT;
    staged.staging = link->staging_number;
    staged.error_kind = failure.kind;
    staged.error = message_bytes(span_of(failure.message));
    staged.weights_hash_low = weights.hash.low;
    staged.weights_hash_high = weights.hash.high;
    staged.files_stamp = weights.files_stamp;
    staged.rounded_values = weights.rounded_values;
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_STAGED;
    reply.staged = &staged;
    return send_reply(link, &reply, false, err);
}

static bool switch_weights(struct link *link, struct error *err)
{
    if (!link->staging || link->reading) return error_set(err, ERROR_INTERNAL, "no weights to switch to");
    const bool ok = staging_apply(link->staging, err) || error_prefix(err, "switching the weights");
    drop_staging(link);
    /* Ranks wait for each other here, where that counts as progress, and not in a device's collective. */
    return ok && group_least(link->worker->group, &(uint64_t){0}, err);
}

static bool obey(struct link *link, struct error *err)
{
    const Lockstep__Worker__V1__Order *order = receive_order(link, err);
    if (!order) return false;
    switch (order->kind) {
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_STAGE:
        discard_staging(link);
        link->staging_number = order->staging;
        link->next_folder = string_format("%s", folder_of(link, order));
        if (!link->reading) read_next_folder(link);
        return true;
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_DISCARD: discard_staging(link); return true;
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_SWITCH: return switch_weights(link, err);
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_END: link->sent_away = true; return true;
    default: return error_set(err, ERROR_INTERNAL, "the router's order makes no sense");
    }
}

bool link_serve(struct link *link, const struct worker *worker, struct error *err)
{
    link->worker = worker;
    /* The next router must not adopt the weights that this one named. */
    if (!channel_check(link->channel, err)) return true;
    for (bool ok = send_hello(link, err); ok;) {
        if (link->sent_away) return true;
        arena_clear(&link->arena);
        const bool staged =
            link->reading && channel_wait_with(link->channel, staging_descriptor(link->staging));
        struct span frame = {0};
        if (!staged && !channel_receive(link->channel, CHANNEL_FOREVER, &frame, err))
            return err->kind == ERROR_UNAVAILABLE;
        if (staged && link->next_folder)
            read_next_folder(link);
        else if (staged)
            ok = report_staging(link, err);
        else
            ok = frame.size ? answer(link, frame, err) : obey(link, err);
    }
    return false;
}
