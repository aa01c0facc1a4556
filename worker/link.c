#include "worker/link.h"

#include <unistd.h>

#include "common/file.h"
#include "common/hosts.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/version.h"
#include "worker/adapter_loader.h"
#include "worker/channel.h"
#include "worker/crossing.h"
#include "worker/hello.h"
#include "worker/plan_message.h"
#include "worker/weights_loader.h"

enum { ROUTER_PATIENCE_MILLISECONDS = 2000 };

struct link {
    const struct settings *settings;
    const struct worker *worker;
    struct crossing *crossing; /* NULL on one host. */
    struct channel *channel;   /* Across hosts, NULL until it has joined. */
    struct arena arena;        /* The messages of one step. */
    char *folder;              /* The one that it has loaded. */
    bool sent_away, lost_router;
    uint64_t step;

    struct weights_loader weights;
    struct adapter_loader *adapters; /* NULL until it serves. */
};

struct link *link_open(const struct settings *settings, void *context, struct error *err)
{
    struct link link = {.settings = settings};
    if (settings->hosts > 1)
        link.crossing = crossing_create(settings, context, err);
    else
        link.channel =
            channel_open(context, settings->link_dir, "router", CHANNEL_CONNECT, "the router", err);
    return link.crossing || link.channel ? memory_duplicate(&link, sizeof link) : NULL;
}

void link_close(struct link *link)
{
    if (!link) return;
    channel_close(link->channel);
    crossing_destroy(link->crossing);
    weights_loader_free(&link->weights);
    adapter_loader_destroy(link->adapters);
    free(link->folder);
    arena_free(&link->arena);
    free(link);
}

static bool send_reply(struct link *link, Lockstep__Worker__V1__Reply *reply, bool more_follow,
                       struct error *err)
{
    reply->rank = link->settings->rank;
    return channel_send_message(link->channel, &reply->base, more_follow, err);
}

static bool send_hello(struct link *link, struct error *err)
{
    Lockstep__Worker__V1__Hello hello = hello_describe(link->worker, link->folder, &link->arena);
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_HELLO;
    reply.hello = &hello;
    return send_reply(link, &reply, false, err);
}

static bool send_result(struct link *link, const struct step_result *result, size_t outcome_count,
                        struct error *err)
{
    Lockstep__Worker__V1__Result message = LOCKSTEP__WORKER__V1__RESULT__INIT;
    message.step = link->step;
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

/* ---- Orders */

static const Lockstep__Worker__V1__Order *unpack_order(struct link *link, struct span frame,
                                                       struct error *err)
{
    return message_unpack(&lockstep__worker__v1__order__descriptor, frame, &link->arena, err);
}

/* Once the empty frame before it has been received. */
static const Lockstep__Worker__V1__Order *receive_order(struct link *link, struct error *err)
{
    struct span frame;
    if (!channel_receive(link->channel, CHANNEL_FOREVER, &frame, err)) return NULL;
    if (!channel_has_more(link->channel)) return unpack_order(link, frame, err);
    error_set(err, ERROR_INVALID, "masks came that no plan waits for");
    return NULL;
}

static const char *folder_of(struct link *link, const Lockstep__Worker__V1__Order *order)
{
    const char *base = link->settings->host_index ? hosts_folder(link->settings, order->base_folder) : NULL;
    if (!base) return arena_copy(&link->arena, message_span(order->folder)).data;
    char *joined = string_format("%s%.*s", base, (int)order->below.len, message_span(order->below).data);
    char *resolved = realpath(joined, NULL);
    const char *folder = arena_copy(&link->arena, span_of(resolved ? resolved : joined)).data;
    free(resolved);
    free(joined);
    return folder;
}

static Lockstep__Worker__V1__Question question_of(const struct link *link)
{
    Lockstep__Worker__V1__Question question = LOCKSTEP__WORKER__V1__QUESTION__INIT;
    question.version = message_bytes(span_of(lockstep_link_version()));
    question.ranks = link->settings->tensor_parallel;
    question.hosts = link->settings->hosts;
    question.host_index = link->settings->host_index;
    question.takes_new_weights = settings_takes_new_weights(link->settings);
    if (link->folder) question.folder = message_bytes(span_of(link->folder));
    return question;
}

static bool send_question(struct link *link, struct error *err)
{
    Lockstep__Worker__V1__Question question = question_of(link);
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

static bool join_across_hosts(struct link *link, struct watchdog *watchdog, struct error *err)
{
    uint64_t process;
    link->channel = crossing_join(link->crossing, question_of(link), err);
    struct channel *beats = link->channel ? crossing_open_beats(link->crossing, &process, err) : NULL;
    if (!beats) return false;
    watchdog_report_to(watchdog, beats, process);
    struct span empty;
    return channel_receive(link->channel, CHANNEL_FOREVER, &empty, err);
}

static const Lockstep__Worker__V1__Order *await_start(struct link *link, struct watchdog *watchdog,
                                                      struct error *err)
{
    if (!(link->crossing ? join_across_hosts(link, watchdog, err)
                         : send_question(link, err) && wait_for_router(link, err)))
        return NULL;
    const Lockstep__Worker__V1__Order *order = receive_order(link, err);
    if (!order || !crossing_check_order(order, err)) return NULL;
    if (order->kind == LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_START) return order;
    error_set(err, ERROR_UNAVAILABLE, "the router has sent the rank away");
    return NULL;
}

bool link_ask(struct link *link, struct watchdog *watchdog, struct assignment *assignment, struct error *err)
{
    link->folder = realpath(link->settings->model, NULL);
    const Lockstep__Worker__V1__Order *order = await_start(link, watchdog, err);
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
        .adapter_mib = order->lora_memory_mib,
        .tokenizer_eos_id = order->tokenizer_eos_id,
        .served_types = arena_copy(&link->arena, message_span(order->served_types)).data,
        .configuration = arena_copy(&link->arena, message_span(order->configuration)).data,
    };
    return !link->crossing || (assignment->remote = crossing_reach_ranks(link->crossing, order, err));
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

static bool load_adapter(struct link *link, const Lockstep__Worker__V1__Order *order, struct error *err)
{
    const struct adapter_order load = {.place = order->adapter,
                                       .number = order->staging,
                                       .folder = folder_of(link, order),
                                       .served_folder = link->folder,
                                       .leaving = {order->leaving, order->n_leaving},
                                       .again = order->again};
    return adapter_loader_load(link->adapters, &load, err);
}

static bool obey(struct link *link, const Lockstep__Worker__V1__Order *order, struct error *err)
{
    switch (order->kind) {
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_STAGE:
        weights_loader_stage(&link->weights, order->staging, folder_of(link, order));
        return true;
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_DISCARD: weights_loader_discard(&link->weights); return true;
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_SWITCH:
        return weights_loader_switch(&link->weights, &link->folder, err);
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_LOAD_ADAPTER: return load_adapter(link, order, err);
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_DROP_ADAPTER:
        return adapter_loader_drop(link->adapters, order->adapter, err);
    case LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_END: link->sent_away = true; return true;
    default: return error_set(err, ERROR_INTERNAL, "the router's order makes no sense");
    }
}

/* ---- Listening */

static bool report_weights(struct link *link, struct error *err)
{
    struct read_weights read;
    if (!weights_loader_end_reading(&link->weights, &read)) return true;
    Lockstep__Worker__V1__Staged staged = LOCKSTEP__WORKER__V1__STAGED__INIT;
    staged.staging = read.number;
    staged.error_kind = read.refusal.kind;
    staged.error = message_bytes(span_of(read.refusal.message));
    staged.weights_hash_low = read.weights.hash.low;
    staged.weights_hash_high = read.weights.hash.high;
    staged.files_stamp = read.weights.files_stamp;
    staged.rounded_values = read.weights.rounded_values;
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_STAGED;
    reply.staged = &staged;
    return send_reply(link, &reply, false, err);
}

static bool advance_adapter(struct link *link, struct error *err)
{
    struct loaded_adapter loaded;
    if (!adapter_loader_take_turn(link->adapters, &loaded, err))
        return error_prefix(err, "loading an adapter");
    if (!loaded.is_known) return true;
    Lockstep__Worker__V1__AdapterLoaded message = LOCKSTEP__WORKER__V1__ADAPTER_LOADED__INIT;
    message.staging = loaded.number;
    message.error_kind = loaded.refusal.kind;
    message.error = message_bytes(span_of(loaded.refusal.message));
    message.lacks_room = loaded.lacks_room;
    message.hash_low = loaded.summary.hash_low;
    message.hash_high = loaded.summary.hash_high;
    message.rank = loaded.summary.rank;
    message.rounded_values = loaded.summary.rounded_values;
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_ADAPTER_LOADED;
    reply.adapter_loaded = &message;
    return send_reply(link, &reply, false, err);
}

enum moment { BETWEEN_STEPS, WITHIN_STEP };

/* Attends to what is being loaded, until that has ended or a message has come. */
static bool load_meanwhile(struct link *link, enum moment moment, struct error *err)
{
    for (struct awakening woken = {0}; !woken.by_channel;) {
        const int weights = weights_loader_descriptor(&link->weights);
        const int adapter = moment == BETWEEN_STEPS ? adapter_loader_watch(link->adapters) : -1;
        if (weights < 0 && adapter < 0) break;
        woken = channel_wait_with(link->channel, weights, adapter);
        if (woken.by_descriptor[0] && !report_weights(link, err)) return false;
        if (woken.by_descriptor[1] && !advance_adapter(link, err)) return false;
    }
    return true;
}

static bool receive_first_frame(struct link *link, enum moment moment, struct span *frame, struct error *err)
{
    if (!load_meanwhile(link, moment, err)) return false;
    if (channel_receive(link->channel, CHANNEL_FOREVER, frame, err)) return true;
    link->lost_router = err->kind == ERROR_UNAVAILABLE;
    return false;
}

/* ---- Steps */

static bool send_drafts(void *context, const struct drafts *drafts, struct error *err)
{
    struct link *link = context;
    Lockstep__Worker__V1__Drafts message = LOCKSTEP__WORKER__V1__DRAFTS__INIT;
    message.step = link->step;
    message.counts = (uint32_t *)drafts->counts.items;
    message.n_counts = drafts->counts.count;
    message.ids = (uint32_t *)drafts->ids.items;
    message.n_ids = drafts->ids.count;
    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_DRAFTS;
    reply.drafts = &message;
    return send_reply(link, &reply, false, err);
}

static bool wait_for_masks(void *context, uint32_t milliseconds)
{
    const struct link *link = context;
    return channel_wait(link->channel, milliseconds);
}

/* Returns false if the step cannot go on. */
static bool obey_within_step(struct link *link, struct span frame, struct error *err)
{
    const Lockstep__Worker__V1__Order *order = unpack_order(link, frame, err);
    if (!order) return false;
    if (order->kind == LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_SWITCH)
        return error_set(err, ERROR_INVALID, "a switch of weights came in place of the masks");
    return obey(link, order, err) &&
           (!link->sent_away || error_set(err, ERROR_UNAVAILABLE, "the router has sent the rank away"));
}

static bool read_masks(struct link *link, struct span frame, struct masks *masks, struct error *err)
{
    const struct span message = arena_copy(&link->arena, frame);
    struct span words;
    uint64_t step;
    return channel_receive(link->channel, CHANNEL_FOREVER, &words, err) &&
           masks_unpack(message, words, &link->arena, &step, masks, err) &&
           (step == link->step ||
            error_set(err, ERROR_INVALID, "the masks are for step %ju", (uintmax_t)step));
}

static bool receive_masks(void *context, struct masks *masks, struct error *err)
{
    struct link *link = context;
    for (struct span frame;;) {
        if (!receive_first_frame(link, WITHIN_STEP, &frame, err)) return false;
        if (frame.size) return error_set(err, ERROR_INVALID, "a plan came in place of the masks");
        if (!channel_receive(link->channel, CHANNEL_FOREVER, &frame, err)) return false;
        if (channel_has_more(link->channel)) return read_masks(link, frame, masks, err);
        if (!obey_within_step(link, frame, err)) return false;
    }
}

static bool answer(struct link *link, struct span frame, struct error *err)
{
    const struct mask_source mask_source = {link, send_drafts, wait_for_masks, receive_masks};
    struct plan plan;
    struct step_result result;
    if (!plan_unpack(frame, &link->arena, &link->step, &plan, err))
        return error_prefix(err, "step %ju", (uintmax_t)link->step);
    plan.mask_source = &mask_source;
    if (!model_runner_run(link->worker->runner, &plan, &result, err))
        return error_prefix(err, "step %ju", (uintmax_t)link->step);
    return send_result(link, &result, plan.work_count, err);
}

static bool serve_message(struct link *link, struct error *err)
{
    arena_clear(&link->arena);
    struct span frame;
    if (!receive_first_frame(link, BETWEEN_STEPS, &frame, err)) return false;
    if (frame.size) return answer(link, frame, err);
    const Lockstep__Worker__V1__Order *order = receive_order(link, err);
    return order && obey(link, order, err);
}

bool link_serve(struct link *link, struct worker *worker, struct error *err)
{
    link->worker = link->weights.worker = worker;
    link->adapters = adapter_loader_create(worker);
    /* The next router must not adopt the weights that this one named. */
    if (!channel_check(link->channel, err)) return true;
    bool ok = send_hello(link, err);
    while (ok && !link->sent_away) ok = serve_message(link, err);
    return link->sent_away || link->lost_router;
}
