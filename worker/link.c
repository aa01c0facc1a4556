#include "worker/link.h"

#include <unistd.h>

#include "common/file.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/version.h"
#include "worker/channel.h"
#include "worker/hello.h"
#include "worker/plan_message.h"
#include "worker/staging.h"

enum { ROUTER_PATIENCE_MILLISECONDS = 2000 };

struct link {
    const struct settings *settings;
    const struct worker *worker;
    struct channel *channel;
    struct arena arena; /* The messages of one step. */
    char *folder;       /* The one that it has loaded. */
    bool sent_away, lost_router;
    uint64_t step;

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

static bool obey(struct link *link, const Lockstep__Worker__V1__Order *order, struct error *err)
{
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

/* ---- Listening */

/* Reports on new weights meanwhile. */
static bool receive_first_frame(struct link *link, struct span *frame, struct error *err)
{
    while (link->reading && channel_wait_with(link->channel, staging_descriptor(link->staging))) {
        if (link->next_folder)
            read_next_folder(link);
        else if (!report_staging(link, err))
            return false;
    }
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
        if (!receive_first_frame(link, &frame, err)) return false;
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
    if (!receive_first_frame(link, &frame, err)) return false;
    if (frame.size) return answer(link, frame, err);
    const Lockstep__Worker__V1__Order *order = receive_order(link, err);
    return order && obey(link, order, err);
}

bool link_serve(struct link *link, const struct worker *worker, struct error *err)
{
    link->worker = worker;
    /* The next router must not adopt the weights that this one named. */
    if (!channel_check(link->channel, err)) return true;
    bool ok = send_hello(link, err);
    while (ok && !link->sent_away) ok = serve_message(link, err);
    return link->sent_away || link->lost_router;
}
