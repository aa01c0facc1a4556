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
    if (link->greeted_count > 0 && !is_across_hosts(link) &&
        link_dir_restore(link->socket.folder, &link->trouble))
        heartbeat_dismiss(link->settings->link_dir, link->group);
    if (was_whole) link->hosts.refusal = (struct error){0}; /* It had nothing to do with this loss. */
    forget_group(link);
    return was_whole ? LINK_GROUP_LOST : LINK_START_LOST;
}

void link_send_away(struct link *link)
{
    order_group(link, order_of(ORDER_KIND(END)));
    forget_group(link);
}

static void start_waiting_ranks(struct link *link)
{
    if (!link->start.folder || (is_across_hosts(link) && !hosts_can_start(link))) return;
    Lockstep__Worker__V1__Order order = order_of(ORDER_KIND(START));
    order_folder(link, &order, link->start.folder);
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
        if (is_across_hosts(link))
            hosts_send_start(link, (uint32_t)(rank - link->ranks), order);
        else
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

static bool host_has_ranks(const struct link *link, uint32_t host)
{
    for (uint32_t i = 0; i < link->rank_count; i++)
        if (link->ranks[i].state != RANK_ABSENT && host_of_rank(link->settings, i) == host) return true;
    return false;
}

bool link_has_ranks(const struct link *link)
{
    for (uint32_t host = 0; host < link->settings->hosts; host++)
        if (!host_has_ranks(link, host)) return false;
    return true;
}

bool link_trouble(const struct link *link, struct error *err)
{
    *err = link->trouble;
    for (uint32_t host = 1; host < link->settings->hosts && err->kind == ERROR_NONE; host++) {
        if (host_has_ranks(link, host)) continue;
        const struct error *refusal = &link->hosts.refusal;
        error_set(err, ERROR_UNAVAILABLE, "waiting for host %u at %s%s%s", host, link->settings->leader,
                  refusal->kind == ERROR_NONE ? "" : "; it has refused ", refusal->message);
    }
    return err->kind != ERROR_NONE;
}

const char *link_own_folder(const struct link *link)
{
    return link->own_folder ? link->own_folder : "";
}

bool check_question(const struct link *link, const Lockstep__Worker__V1__Question *question,
                    struct error *err)
{
    if (!span_is(message_span(question->version), lockstep_link_version()))
        return error_set(err, ERROR_INTERNAL, "a worker has version %.*s, and the router %s",
                         SPAN_EXCERPT(message_span(question->version)), lockstep_link_version());
    if (question->ranks != link->rank_count)
        return error_set(err, ERROR_INVALID, "--tensor-parallel: %u for a worker, and %u for the router",
                         question->ranks, link->rank_count);
    if (question->hosts != link->settings->hosts)
        return error_set(err, ERROR_INVALID, "--hosts: %u for a worker, and %u for the router",
                         question->hosts, link->settings->hosts);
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
    if (reply->question->host_index == 0) {
        free(link->own_folder);
        link->own_folder = string_format("%.*s", (int)folder.size, folder.data);
    }
    if (is_across_hosts(link)) hosts_admit(link, rank, reply->question);
    start_waiting_ranks(link);
    return kind;
}

enum link_event_kind take_unable(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                 const struct received *received, struct link_event *event)
{
    send_end(link, received->frames[FRAME_IDENTITY]);
    if (!is_from(&link->ranks[reply->rank], RANK_LOADING, received)) return LINK_QUIET;
    take_error(link, reply->rank, reply->unable->error_kind, reply->unable->error, &event->error);
    /* An error begins with what is at fault. */
    event->blames_flag = span_starts_with(message_span(reply->unable->error), span_of("--"));
    if (!link->start.again) hosts_note_refusal(link, &event->error);
    link_send_away(link);
    return LINK_UNABLE;
}

enum link_event_kind take_hello(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                                const struct received *received, struct error *err)
{
    struct rank *rank = &link->ranks[reply->rank];
    if (!is_from(rank, RANK_LOADING, received)) {
        send_end(link, received->frames[FRAME_IDENTITY]);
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
    /* The hosts have compared theirs. */
    if (host_of_rank(link->settings, reply->rank) == 0) {
        link->weights.low += reply->hello->weights_hash_low;
        link->weights.high += reply->hello->weights_hash_high;
    }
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
            const uint32_t number = (uint32_t)(rank - link->ranks);
            if (!lost && rank->state != RANK_WAITING && is_across_hosts(link))
                log_warning("worker %u on host %u has ended or been cut off", number,
                            host_of_rank(link->settings, number));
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
    if (!is_whole(link)) link_socket_mend(&link->socket, host_has_ranks(link, 0), &link->trouble);
    return !is_across_hosts(link) && has_a_frozen_rank(link);
}

enum link_event_kind watch_group(struct link *link)
{
    return lost_a_rank(link) || look_at_folder(link) ? lose_group(link) : LINK_QUIET;
}

enum link_event_kind watch_beats(struct link *link)
{
    if (!is_across_hosts(link)) return LINK_QUIET;
    if (link->socket.met_other_key) {
        struct error cause;
        error_set(&cause, ERROR_PRECONDITION, "a host with another secret in its --link-key-file");
        hosts_note_refusal(link, &cause);
        link->socket.met_other_key = false;
    }
    const double now_seconds = clock_seconds();
    for (uint32_t number = 0; number < link->rank_count; number++) {
        struct rank *rank = &link->ranks[number];
        if (rank->state == RANK_ABSENT || now_seconds <= rank->until_seconds) continue;
        log_warning("worker %u on host %u is frozen or cut off", number,
                    host_of_rank(link->settings, number));
        if (rank->state != RANK_WAITING) return lose_group(link);
        send_end(link, buffer_span(&rank->identity));
        rank->state = RANK_ABSENT;
    }
    return LINK_QUIET;
}
