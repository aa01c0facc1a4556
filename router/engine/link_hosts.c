/* What only a group across hosts needs: who may join, where the ranks find each other, and their beats. */
#include "common/clock.h"
#include "common/link_key.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "router/engine/link_state.h"

enum {
    FIRST_BEAT_SECONDS = 15,
    REPEAT_SECONDS = 60, /* Before the log has the same refusal again. */
};

bool hosts_open(struct link *link, struct error *err)
{
    if (!is_across_hosts(link)) return true;
    struct hosts *hosts = &link->hosts;
    hosts->folder_count = FOLDER_FIRST_LORA_MODULE + link->settings->lora_modules.count;
    hosts->folders = NEW_ARRAY(char *, hosts->folder_count);
    for (uint32_t number = FOLDER_MODEL; number < hosts->folder_count; number++) {
        const char *given = hosts_folder(link->settings, number);
        if (given) hosts->folders[number] = realpath(given, NULL);
    }
    return link_socket_open_to_hosts(&link->socket, link->settings, err);
}

void hosts_close(struct link *link)
{
    for (uint32_t i = 0; i < link->hosts.folder_count; i++) free(link->hosts.folders[i]);
    free(link->hosts.folders);
    for (uint32_t i = 0; i < link->rank_count; i++) arena_free(&link->ranks[i].arena);
}

void hosts_translate_folder(const struct link *link, Lockstep__Worker__V1__Order *order, const char *folder)
{
    char *const *folders = link->hosts.folders;
    if (strcmp(folder, link_own_folder(link)) == 0) order->base_folder = FOLDER_MODEL;
    for (uint32_t number = FOLDER_MODEL; number < link->hosts.folder_count && !order->base_folder; number++)
        if (folders[number] && strcmp(folder, folders[number]) == 0) order->base_folder = number;
    const char *root = folders[FOLDER_WEIGHTS_DIR];
    if (order->base_folder || !root || !span_starts_with(span_of(folder), span_of(root)) ||
        folder[strlen(root)] != '/')
        return;
    order->base_folder = FOLDER_WEIGHTS_DIR;
    order->below = message_bytes(span_of(folder + strlen(root)));
}

/* ---- Joining */

void hosts_note_refusal(struct link *link, const struct error *cause)
{
    struct hosts *hosts = &link->hosts;
    const double now_seconds = clock_seconds();
    const bool is_new = strcmp(cause->message, hosts->refusal.message) != 0;
    if (!is_new && now_seconds < hosts->logged_seconds + REPEAT_SECONDS) return;
    hosts->refusal = *cause;
    hosts->logged_seconds = now_seconds;
    log_error("refused %s", cause->message);
}

static void refuse(struct link *link, struct span identity, uint32_t host, struct error cause)
{
    Lockstep__Worker__V1__Order order = order_of(ORDER_KIND(REFUSE));
    order.error_kind = cause.kind;
    order.error = message_bytes(span_of(cause.message));
    send_order(link, identity, &order);
    error_prefix(&cause, "host %u", host);
    hosts_note_refusal(link, &cause);
}

static bool is_of_another_host(const struct link *link, uint32_t rank)
{
    return rank < link->rank_count && host_of_rank(link->settings, rank) > 0;
}

/* A newcomer must not end a group that works. If it replaces a host that has died, it has only to wait. */
static bool check_place(const struct link *link, const Lockstep__Worker__V1__Reply *reply, struct error *err)
{
    const uint32_t host = reply->question->host_index;
    if (!is_of_another_host(link, reply->rank) || host_of_rank(link->settings, reply->rank) != host)
        return error_set(err, ERROR_INVALID, "--rank: %u is not a rank of that host", reply->rank);
    return link->ranks[reply->rank].state == RANK_ABSENT ||
           error_set(err, ERROR_UNAVAILABLE, "--host-index: another host has joined as %u", host);
}

bool hosts_screen(struct link *link, const Lockstep__Worker__V1__Reply *reply,
                  const struct received *received)
{
    if (!link_key_was_shown(&received->parts[FRAME_REPLY])) return true;
    struct error cause;
    if (reply && reply->kind_case == LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION) {
        if (check_question(link, reply->question, &cause) && check_place(link, reply, &cause)) return true;
        refuse(link, received->frames[FRAME_IDENTITY], reply->question->host_index, cause);
        return false;
    }
    if (reply && reply->kind_case != LOCKSTEP__WORKER__V1__REPLY__KIND__NOT_SET &&
        is_of_another_host(link, reply->rank))
        return true;
    send_end(link, received->frames[FRAME_IDENTITY]);
    error_set(&cause, ERROR_INVALID, "a message from another host that makes no sense");
    hosts_note_refusal(link, &cause);
    return false;
}

void hosts_admit(struct link *link, struct rank *rank, Lockstep__Worker__V1__Question *question)
{
    rank->question = question;
    keep_reply(link, &rank->arena);
    rank->until_seconds = clock_seconds() + FIRST_BEAT_SECONDS;
    rank->leaving = false;
    const Lockstep__Worker__V1__Order order = order_of(ORDER_KIND(ADMIT));
    send_order(link, buffer_span(&rank->identity), &order);
}

/* Only workers have these flags, so rank 0's are the measure. */
static void refuse_other_flags(struct link *link)
{
    const struct span flags = message_span(link->ranks[0].question->flags);
    for (struct rank *rank = link->ranks + 1; rank < link->ranks + link->rank_count; rank++) {
        struct error cause;
        if (rank->state != RANK_WAITING ||
            hosts_compare_flags(message_span(rank->question->flags), flags, &cause))
            continue;
        refuse(link, buffer_span(&rank->identity), rank->question->host_index, cause);
        rank->state = RANK_ABSENT;
    }
}

bool hosts_can_start(struct link *link)
{
    if (link->ranks[0].state == RANK_WAITING) refuse_other_flags(link);
    for (uint32_t i = 0; i < link->rank_count; i++)
        if (link->ranks[i].state != RANK_WAITING) return false;
    return true;
}

void hosts_send_start(struct link *link, uint32_t rank, Lockstep__Worker__V1__Order order)
{
    Lockstep__Worker__V1__Listener none = LOCKSTEP__WORKER__V1__LISTENER__INIT, *listeners[MAX_RANKS];
    for (uint32_t i = 0; i < link->rank_count; i++) {
        const Lockstep__Worker__V1__Question *question = link->ranks[i].question;
        listeners[i] = rank < question->n_listeners ? question->listeners[rank] : &none;
    }
    order.listeners = listeners;
    order.n_listeners = link->rank_count;
    send_order(link, buffer_span(&link->ranks[rank].identity), &order);
}

/* ---- Beats */

void take_beat(struct link *link, const Lockstep__Worker__V1__Reply *reply, const struct received *received)
{
    struct rank *rank = &link->ranks[reply->rank];
    const Lockstep__Worker__V1__Beat *beat = reply->beat;
    const bool belongs =
        rank->state != RANK_ABSENT && rank->question && rank->question->process == beat->process;
    if (!belongs || (rank->leaving && link->hosts.may_leave)) {
        send_end(link, received->frames[FRAME_IDENTITY]);
        return;
    }
    rank->until_seconds = clock_seconds() + beat->milliseconds_left * 1e-3;
    rank->leaving = beat->leaving;
}

bool link_tend_leaving_hosts(struct link *link, bool idle)
{
    link->hosts.may_leave = idle;
    for (const struct rank *rank = link->ranks; rank < link->ranks + link->rank_count; rank++)
        if (rank->state != RANK_ABSENT && rank->leaving) return true;
    return false;
}
