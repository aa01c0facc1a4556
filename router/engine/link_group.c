/* Gathers the ranks into a group, and notices when one of them has gone. */
#include "common/clock.h"
#include "common/heartbeat.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/version.h"
#include "router/engine/link_state.h"

static bool is_whole(const struct link *link)
{
    return link->greeted_count == link->rank_count;
}

/* Ranks that wait have been told nothing, so they can be part of the next. */
static void forget_group(struct link *link)
{
    for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++)
        if (rank->state != RANK_WAITING) rank->state = RANK_ABSENT;
    link->start.folder = NULL;
    link->greeted_count = 0;
    buffer_truncate(&link->arithmetic, 0);
    link->weights = (struct weights_sum){0};
    link->staged.awaited_count = link->adapter_load.awaited_count = 0;
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) link->answers[i].step = 0;
}

static enum link_event_kind lose_group(struct link *link)
{
    const bool was_whole = is_whole(link);
    if (link->greeted_count > 0 && link_dir_restore(link->socket.folder, &link->trouble))
        heartbeat_dismiss(link->settings->link_dir, link->group);
    forget_group(link);
    return was_whole ? LINK_GROUP_LOST : LINK_START_LOST;
}

void link_send_away(struct link *link)
{
    order_group(link, order_of(ORDER_KIND(END), NULL));
    forget_group(link);
}

static void start_waiting_ranks(struct link *link)
{
    if (!link->start.folder) return;
    Lockstep__Worker__V1__Order order = order_of(ORDER_KIND(START), link->start.folder);
    order.again = link->start.again;
    order.without_drafter = link->start.without_drafter;
    order.context_tokens = link->start.context_tokens;
    order.lora_memory_mib = link->start.lora_memory_mib;
    order.tokenizer_eos_id = link->start.tokenizer_eos_id;
    if (order.again) {
        order.served_types = message_bytes(span_of(link->start.served_types));
        order.configuration = message_bytes(span_of(link->start.configuration));
    }
    for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++) {
        if (rank->state != RANK_WAITING) continue;
        send_order(link, buffer_span(&rank->identity), &order);
        rank->state = RANK_LOADING;
    }
}

void link_start(struct link *link, const struct link_start *start)
{
    link_send_away(link);
    link->start = *start;
    start_waiting_ranks(link);
}

bool link_has_ranks(const struct link *link)
{
    for (uint32_t i = 0; i < link->rank_count; i++)
        if (link->ranks[i].state != RANK_ABSENT) return true;
    return false;
}

bool link_trouble(const struct link *link, struct error *err)
{
    *err = link->trouble;
    return err->kind != ERROR_NONE;
}

const char *link_own_folder(const struct link *link)
{
    return link->own_folder ? link->own_folder : "";
}

bool check_question(const struct link *link, const Lockstep__Worker__V1__Question *question,
                    struct error *err)
{
    if (!span_is(message_span(question->version), lockstep_version()))
        return error_set(err, ERROR_INTERNAL, "a worker has version %.*s, and the router %s",
                         SPAN_EXCERPT(message_span(question->version)), lockstep_version());
    if (question->ranks != link->rank_count)
        return error_set(err, ERROR_INVALID, "--tensor-parallel: %u for a worker, and %u for the router",
                         question->ranks, link->rank_count);
    return !settings_takes_new_weights(link->settings) || question->takes_new_weights ||
           error_set(err, ERROR_INVALID, "%s: the router has it, so the workers need it too",
                     link->settings->weights_dir ? "--weights-dir" : "--spool-dir");
}

enum link_event_kind take_question(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                   struct received *received)
{
    struct rank *rank = &link->ranks[reply->rank];
    const enum link_event_kind kind = rank->state >= RANK_LOADING ? lose_group(link) : LINK_QUIET;
    rank->state = RANK_WAITING;
    buffer_truncate(&rank->identity, 0);
    buffer_append(&rank->identity, received->frames[FRAME_IDENTITY]);
    rank->descriptor = zmq_msg_get(&received->parts[FRAME_REPLY], ZMQ_SRCFD);
    const struct span folder = message_span(reply->question->folder);
    free(link->own_folder);
    link->own_folder = string_format("%.*s", (int)folder.size, folder.data);
    start_waiting_ranks(link);
    return kind;
}

static void send_sender_away(struct link *link, const struct received *received)
{
    const Lockstep__Worker__V1__Order end = order_of(ORDER_KIND(END), NULL);
    send_order(link, received->frames[FRAME_IDENTITY], &end);
}

enum link_event_kind take_unable(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 const struct received *received, struct error *err)
{
    send_sender_away(link, received);
    if (!is_from(&link->ranks[reply->rank], RANK_LOADING, received)) return LINK_QUIET;
    take_error(reply->unable->error_kind, reply->unable->error, err);
    link_send_away(link);
    return LINK_UNABLE;
}

enum link_event_kind take_hello(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                const struct received *received, struct error *err)
{
    struct rank *rank = &link->ranks[reply->rank];
    if (!is_from(rank, RANK_LOADING, received)) {
        send_sender_away(link, received);
        return LINK_QUIET;
    }
    const struct span arithmetic = message_span(reply->hello->arithmetic);
    if (link->greeted_count == 0) buffer_append(&link->arithmetic, arithmetic);
    if (!span_equal(arithmetic, buffer_span(&link->arithmetic))) {
        error_set(err, ERROR_INVALID,
                  "the ranks' devices compute differently (%s, %.*s); give them GPUs of one kind",
                  link->arithmetic.data, SPAN_EXCERPT(arithmetic));
        return LINK_BROKEN;
    }
    rank->state = RANK_GREETED;
    link->group = reply->hello->group;
    link->weights.low += reply->hello->weights_hash_low;
    link->weights.high += reply->hello->weights_hash_high;
    if (reply->rank == 0) {
        link->hello = reply->hello;
        keep_reply(link, &link->hello_arena);
    }
    if (++link->greeted_count < link->rank_count) return LINK_QUIET;
    link->start.folder = NULL;
    return LINK_GROUP_READY;
}

/* Whether a rank of the present group has died or fallen silent. */
static bool lost_a_rank(struct link *link)
{
    bool lost = false;
    for (int descriptor; (descriptor = link_socket_next_loss(&link->socket)) >= 0;) {
        for (struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++) {
            if (rank->state == RANK_ABSENT || rank->descriptor != descriptor) continue;
            lost |= rank->state != RANK_WAITING;
            rank->state = RANK_ABSENT;
        }
    }
    return lost;
}

/* It will never answer, though the kernel may keep its connection open, or the process from ending. */
static bool has_a_frozen_rank(struct link *link)
{
    for (uint32_t rank = 0; rank < link->rank_count; rank++) {
        if (link->ranks[rank].state != RANK_GREETED || !heartbeat_has_stopped(link->settings->link_dir, rank))
            continue;
        log_warning("worker %u is frozen; waiting for new workers", rank);
        return true;
    }
    return false;
}

/* Returns whether a rank is frozen. */
static bool look_at_folder(struct link *link)
{
    const double now_seconds = clock_seconds();
    if (now_seconds < link->next_heartbeat_seconds) return false;
    link->next_heartbeat_seconds = now_seconds + HEARTBEAT_MILLISECONDS * 1e-3;
    link->trouble.kind = ERROR_NONE;
    if (!is_whole(link)) link_socket_mend(&link->socket, link_has_ranks(link), &link->trouble);
    return has_a_frozen_rank(link);
}

enum link_event_kind watch_group(struct link *link)
{
    return lost_a_rank(link) || look_at_folder(link) ? lose_group(link) : LINK_QUIET;
}
