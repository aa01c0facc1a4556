#include "worker/crossing.h"

#include <errno.h>
#include <netdb.h>
#include <poll.h>
#include <sodium.h>
#include <unistd.h>

#include "common/bounds.h"
#include "common/clock.h"
#include "common/hosts.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/progress.h"

enum {
    ANSWER_MILLISECONDS =
        3000, /* Less than a handshake may take, so that silence is not taken for a hang-up. */
    PAUSE_MILLISECONDS = 250,
    MOST_HANG_UPS = 8,    /* One alone may be a leader that was just ending. */
    VACANCY_SECONDS = 20, /* By then the router has noticed if the rank in this one's place is dead. */
    REMINDER_SECONDS = 60,
};

struct crossing {
    const struct settings *settings;
    void *context;
    struct link_key key;
    uint64_t process;
    struct address named;  /* By --leader. */
    struct address leader; /* Where that led. Other hosts only. */
    struct address own;    /* Where this rank listens. */
    struct channel *channels[MAX_RANKS];
    uint16_t ports[MAX_RANKS];
};

struct crossing *crossing_create(const struct settings *settings, void *context, struct error *err)
{
    struct crossing *crossing = NEW(struct crossing);
    *crossing = (struct crossing){.settings = settings, .context = context};
    if (!link_key_read(settings->link_key_file, &crossing->key, err) ||
        !address_parse(settings->leader, &crossing->named, err)) {
        free(crossing);
        return NULL;
    }
    link_key_guard(&crossing->key, context);
    crossing->own = crossing->named;
    return crossing;
}

static void close_channels(struct crossing *crossing)
{
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++) channel_close(crossing->channels[rank]);
    memset(crossing->channels, 0, sizeof crossing->channels);
}

void crossing_destroy(struct crossing *crossing)
{
    if (!crossing) return;
    close_channels(crossing);
    free(crossing);
}

/* ---- Addresses */

static bool spell_number(const struct sockaddr *socket_address, socklen_t size, struct address *address)
{
    return getnameinfo(socket_address, size, address->host, sizeof address->host, NULL, 0, NI_NUMERICHOST) ==
           0;
}

/* Connecting a datagram socket sends nothing, but picks the address from which this host would. */
static bool find_route(struct crossing *crossing, const struct addrinfo *leader, struct error *err)
{
    struct sockaddr_storage own;
    socklen_t size = sizeof own;
    const int probe = socket(leader->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const bool ok = probe >= 0 && connect(probe, leader->ai_addr, leader->ai_addrlen) == 0 &&
                    getsockname(probe, (struct sockaddr *)&own, &size) == 0 &&
                    spell_number((struct sockaddr *)&own, size, &crossing->own) &&
                    spell_number(leader->ai_addr, leader->ai_addrlen, &crossing->leader);
    if (!ok) error_set(err, ERROR_UNAVAILABLE, "%s", strerror(errno));
    if (probe >= 0) close(probe);
    crossing->leader.port = crossing->named.port;
    return ok;
}

/* Anew for each attempt, since a leader that is replaced may get another address. Several take turns. */
static bool find_leader(struct crossing *crossing, uint32_t attempt, struct error *err)
{
    char port[8];
    snprintf(port, sizeof port, "%u", crossing->named.port);
    struct addrinfo *found;
    const int status =
        getaddrinfo(crossing->named.host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status != 0) return error_set(err, ERROR_UNAVAILABLE, "%s", gai_strerror(status));
    const struct addrinfo *chosen = found;
    for (uint32_t i = 0; i < attempt; i++) chosen = chosen->ai_next ? chosen->ai_next : found;
    const bool ok = find_route(crossing, chosen, err);
    freeaddrinfo(found);
    return ok;
}

/* ---- Channels */

static bool is_of_another_host(const struct crossing *crossing, uint32_t rank)
{
    return host_of_rank(crossing->settings, rank) != crossing->settings->host_index;
}

static bool listen_for_ranks(struct crossing *crossing, struct error *err)
{
    close_channels(crossing);
    for (uint32_t rank = crossing->settings->rank + 1; rank < crossing->settings->tensor_parallel; rank++) {
        if (!is_of_another_host(crossing, rank)) continue;
        char peer[32];
        snprintf(peer, sizeof peer, "rank %u", rank);
        crossing->own.port = 0;
        crossing->channels[rank] =
            channel_open_tcp(crossing->context, &crossing->key, &crossing->own, CHANNEL_BIND, peer, err);
        if (!crossing->channels[rank]) return false;
        crossing->ports[rank] = crossing->own.port;
    }
    return true;
}

struct channel **crossing_reach_ranks(struct crossing *crossing, const Lockstep__Worker__V1__Order *start,
                                      struct error *err)
{
    for (uint32_t rank = 0; rank < crossing->settings->rank && rank < start->n_listeners; rank++) {
        if (!is_of_another_host(crossing, rank)) continue;
        const struct span host = message_span(start->listeners[rank]->host);
        struct address address = crossing->leader;
        if (host.size) snprintf(address.host, sizeof address.host, "%.*s", (int)host.size, host.data);
        address.port = (uint16_t)start->listeners[rank]->port;
        char peer[32 + sizeof address.host];
        snprintf(peer, sizeof peer, "rank %u at %s, port %u", rank, address.host, address.port);
        crossing->channels[rank] =
            channel_open_tcp(crossing->context, &crossing->key, &address, CHANNEL_CONNECT_ONCE, peer, err);
        if (!crossing->channels[rank]) return NULL;
    }
    return crossing->channels;
}

static struct channel *open_to_router(struct crossing *crossing, struct error *err)
{
    const struct settings *settings = crossing->settings;
    if (settings->host_index == 0)
        return channel_open(crossing->context, settings->link_dir, "router", CHANNEL_CONNECT, "the router",
                            err);
    return channel_open_tcp(crossing->context, &crossing->key, &crossing->leader, CHANNEL_CONNECT,
                            "the router", err);
}

struct channel *crossing_open_beats(struct crossing *crossing, uint64_t *process, struct error *err)
{
    *process = crossing->process;
    return open_to_router(crossing, err);
}

/* ---- Joining */

static bool send_question(struct crossing *crossing, struct channel *channel,
                          Lockstep__Worker__V1__Question question, struct error *err)
{
    const struct settings *settings = crossing->settings;
    Lockstep__Worker__V1__Listener listeners[MAX_RANKS], *listed[MAX_RANKS];
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++) {
        listeners[rank] = (Lockstep__Worker__V1__Listener)LOCKSTEP__WORKER__V1__LISTENER__INIT;
        if (settings->host_index > 0) listeners[rank].host = message_bytes(span_of(crossing->own.host));
        listeners[rank].port = crossing->ports[rank];
        listed[rank] = &listeners[rank];
    }
    question.listeners = listed;
    question.n_listeners = settings->tensor_parallel;
    randombytes_buf(&crossing->process, sizeof crossing->process);
    question.process = crossing->process;
    struct buffer flags = {0};
    hosts_describe_flags(settings, &flags);
    question.flags = message_bytes(buffer_span(&flags));

    Lockstep__Worker__V1__Reply reply = LOCKSTEP__WORKER__V1__REPLY__INIT;
    reply.rank = settings->rank;
    reply.kind_case = LOCKSTEP__WORKER__V1__REPLY__KIND_QUESTION;
    reply.question = &question;
    const bool ok = channel_send_message(channel, &reply.base, false, err);
    buffer_free(&flags);
    return ok;
}

bool crossing_check_order(const Lockstep__Worker__V1__Order *order, struct error *err)
{
    return order->kind != LOCKSTEP__WORKER__V1__ORDER__KIND__KIND_REFUSE ||
           error_set(err, ERROR_PRECONDITION, "the router refuses this host: %.*s", (int)order->error.len,
                     message_span(order->error).data);
}

enum outcome { ADMITTED, UNANSWERED, HUNG_UP, PLACE_TAKEN, FAILED };

static enum outcome await_answer(const struct crossing *crossing, struct channel *channel, struct error *err)
{
    struct span empty, frame;
    const int milliseconds = crossing->settings->host_index ? ANSWER_MILLISECONDS : CHANNEL_FOREVER;
    if (!channel_receive(channel, milliseconds, &empty, err) ||
        !channel_receive(channel, milliseconds, &frame, err)) {
        const bool hung_up = !channel_check(channel, err) && crossing->settings->host_index > 0;
        error_set(err, ERROR_UNAVAILABLE, hung_up ? "it hangs up" : "it does not answer");
        return hung_up ? HUNG_UP : UNANSWERED;
    }
    struct arena arena = {0};
    const Lockstep__Worker__V1__Order *order =
        message_unpack(&lockstep__worker__v1__order__descriptor, frame, &arena, err);
    const enum outcome outcome = !order                                   ? FAILED
                                 : crossing_check_order(order, err)       ? ADMITTED
                                 : order->error_kind == ERROR_UNAVAILABLE ? PLACE_TAKEN
                                                                          : FAILED;
    arena_free(&arena);
    return outcome;
}

static enum outcome try_joining(struct crossing *crossing, uint32_t attempt,
                                const Lockstep__Worker__V1__Question *question, struct channel **channel,
                                struct error *err)
{
    if (crossing->settings->host_index > 0 && !find_leader(crossing, attempt, err)) return UNANSWERED;
    if (!listen_for_ranks(crossing, err) || !(*channel = open_to_router(crossing, err)) ||
        !send_question(crossing, *channel, *question, err))
        return FAILED;
    return await_answer(crossing, *channel, err);
}

/* Of the attempts so far. Those that nobody answered say nothing of the leader. */
struct patience {
    double began_seconds, reminded_seconds, taken_seconds;
    uint32_t hang_ups;
};

/* `err` has the attempt's cause. */
static bool is_worth_retrying(const struct settings *settings, enum outcome outcome,
                              struct patience *patience, struct error *err)
{
    const double now_seconds = clock_seconds();
    if (outcome == FAILED) return false;
    if (outcome == PLACE_TAKEN && patience->taken_seconds == 0) patience->taken_seconds = now_seconds;
    if (outcome == PLACE_TAKEN) return now_seconds < patience->taken_seconds + VACANCY_SECONDS;
    /* CURVE gives no reason to someone who lacks the key. */
    if (outcome == HUNG_UP && ++patience->hang_ups == MOST_HANG_UPS)
        return error_set(
            err, ERROR_PRECONDITION,
            "--link-key-file: %s hangs up on this host, so it has another secret, or is no leader",
            settings->leader);
    const struct error cause = *err;
    if (settings->leader_seconds && now_seconds > patience->began_seconds + settings->leader_seconds)
        return error_set(err, ERROR_PRECONDITION,
                         "--leader: %s has been gone for %u seconds: %s; see --leader-seconds",
                         settings->leader, settings->leader_seconds, cause.message);
    const bool speaks_for_host = settings->rank == settings->host_index * ranks_per_host(settings);
    if (outcome == UNANSWERED && speaks_for_host && now_seconds > patience->reminded_seconds) {
        log_info("waiting for the leader at %s: %s", settings->leader, cause.message);
        patience->reminded_seconds = now_seconds + REMINDER_SECONDS;
    }
    return true;
}

struct channel *crossing_join(struct crossing *crossing, Lockstep__Worker__V1__Question question,
                              struct error *err)
{
    struct patience patience = {.began_seconds = clock_seconds()};
    for (uint32_t attempt = 0;; attempt++) {
        struct channel *channel = NULL;
        const enum outcome outcome = try_joining(crossing, attempt, &question, &channel, err);
        if (outcome == ADMITTED) return channel;
        channel_close(channel);
        if (!is_worth_retrying(crossing->settings, outcome, &patience, err)) return NULL;
        poll(NULL, 0, PAUSE_MILLISECONDS);
        progress_note();
    }
}
