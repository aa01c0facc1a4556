#include "router/grpc/relay.h"

#include <errno.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <event2/thread.h>
#include <grpc/grpc_posix.h>
#include <grpc/grpc_security.h>
#include <linux/sockios.h>
#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/ioctl.h>
#include <sys/queue.h>
#include <unistd.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "common/check.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "router/access/listener.h"
#include "router/access/names.h"
#include "router/request/request.h"

enum {
    BACKED_UP_BYTES = 64 << 10,
    READ_BYTES = 64 << 10,
    UPLOAD_READ_BYTES = 1 << 20,
    STOP_GRACE_SECONDS = 5
};

struct relay {
    const struct settings *settings;
    const struct tls *tls;
    const struct budget *budget;
    struct tickets *tickets;
    struct event_base *base;
    struct event *told_to_drain, *asked_if_busy, *told_to_stop;
    sem_t answered;
    bool is_busy; /* The answer. */
    struct listener listener;
    pthread_t thread;
    pthread_mutex_t mutex;
    grpc_server *server; /* Under the mutex. NULL once it takes no more connections. */

    /* The relay's thread only: */
    LIST_HEAD(, passage) passages;
    bool stopping;
};

/* One connection: the client's socket, and our end of a pair whose other end gRPC has. */
struct passage {
    LIST_ENTRY(passage) link;
    struct relay *relay;
    struct bufferevent *client, *to_server;
    struct event *server_readable; /* A bufferevent would read only 4 KiB at a time. */
    struct evbuffer *from_server;
    struct meter *meter; /* NULL once gRPC's side has been closed. */
    struct event *timeout, *old_age;
    enum { FAREWELL_NONE, FAREWELL_DUE, FAREWELL_SAID } farewell;
    double farewell_seconds; /* When it fell due. */
    bool owes_only_farewell; /* A client that has vanished never acknowledges it. */
    bool spare, is_widened;
};

static void close_server_side(struct passage *passage)
{
    if (!passage->meter) return;
    meter_destroy(passage->meter);
    passage->meter = NULL;
    event_free(passage->server_readable);
    evbuffer_free(passage->from_server);
    /* libevent closes the socket only in a later turn of its loop, which never comes at the end. */
    shutdown(bufferevent_getfd(passage->to_server), SHUT_RDWR);
    bufferevent_free(passage->to_server);
}

static void destroy_passage(struct passage *passage)
{
    struct relay *relay = passage->relay;
    close_server_side(passage);
    bufferevent_free(passage->client);
    event_free(passage->timeout);
    event_free(passage->old_age);
    LIST_REMOVE(passage, link);
    listener_leave(&relay->listener, passage->spare);
    free(passage);
    if (relay->stopping && LIST_EMPTY(&relay->passages)) event_base_loopbreak(relay->base);
}

static size_t unsent_bytes(struct bufferevent *socket)
{
    return evbuffer_get_length(bufferevent_get_output(socket));
}

/* `request` is SIOCINQ or SIOCOUTQ. */
static bool kernel_holds_bytes(struct bufferevent *socket, unsigned long request)
{
    int bytes = 0;
    return ioctl(bufferevent_getfd(socket), request, &bytes) == 0 && bytes > 0;
}

/* Whether gRPC has written something that the client's machine has not acknowledged. */
static bool is_sending(const struct passage *passage)
{
    if (passage->meter && kernel_holds_bytes(passage->to_server, SIOCINQ)) return true;
    return !passage->owes_only_farewell &&
           (unsent_bytes(passage->client) > 0 || kernel_holds_bytes(passage->client, SIOCOUTQ));
}

static void set_timeout(struct passage *passage, uint32_t seconds)
{
    event_add(passage->timeout, &(struct timeval){.tv_sec = seconds});
}

static void linger(struct passage *passage)
{
    struct evbuffer *input = bufferevent_get_input(passage->client);
    evbuffer_drain(input, evbuffer_get_length(input));
    bufferevent_enable(passage->client, EV_READ);
    if (unsent_bytes(passage->client) > 0) return;
    if (passage->relay->stopping && !is_sending(passage))
        destroy_passage(passage);
    else
        shutdown(bufferevent_getfd(passage->client), SHUT_WR);
}

static void hang_up(struct passage *passage)
{
    close_server_side(passage);
    set_timeout(passage, passage->spare ? SPARE_LINGER_SECONDS : LINGER_SECONDS);
    linger(passage);
}

static void send_away(struct passage *passage)
{
    meter_write_goaway(passage->meter, bufferevent_get_output(passage->client));
    hang_up(passage);
}

static void say_farewell_if_due(struct passage *passage)
{
    if (passage->farewell != FAREWELL_DUE) return;
    const bool was_sending = is_sending(passage);
    if (!meter_write_farewell(passage->meter, bufferevent_get_output(passage->client))) return;
    passage->farewell = FAREWELL_SAID;
    passage->owes_only_farewell = !was_sending;
}

/* The client closes the connection when its calls have ended. */
static void ask_to_leave(struct passage *passage)
{
    if (!passage->meter || passage->farewell != FAREWELL_NONE) return;
    passage->farewell = FAREWELL_DUE;
    passage->farewell_seconds = clock_seconds();
    say_farewell_if_due(passage);
}

/* The client's first bytes come after the handshake, and before any call. */
static void introduce_client(struct passage *passage)
{
    char name[MAX_CALLER_NAME_BYTES + 1];
    read_peer_name(bufferevent_openssl_get_ssl(passage->client), name);
    meter_set_peer(passage->meter, name);
}

/* Moves what can be moved, and reads from each side only while the other keeps up. May end the passage. */
static void pump(struct passage *passage)
{
    struct bufferevent *client = passage->client;
    struct meter *meter = passage->meter;
    const bool had_calls = meter_has_calls(meter);
    if (!meter_has_preface(meter)) introduce_client(passage);
    meter_pass_replies(meter, passage->from_server, bufferevent_get_output(client));
    say_farewell_if_due(passage);
    const enum meter_state state =
        meter_pass_requests(meter, bufferevent_get_input(client), bufferevent_get_output(passage->to_server));

    const bool wants_requests =
        state == METER_NEEDS_BYTES && unsent_bytes(passage->to_server) < BACKED_UP_BYTES;
    if (wants_requests != ((bufferevent_get_enabled(client) & EV_READ) != 0))
        (wants_requests ? bufferevent_enable : bufferevent_disable)(client, EV_READ);
    if (unsent_bytes(client) < BACKED_UP_BYTES)
        event_add(passage->server_readable, NULL);
    else
        event_del(passage->server_readable);

    if (state == METER_BROKEN)
        hang_up(passage);
    else if (passage->spare && meter_had_calls(meter) && !meter_has_calls(meter))
        send_away(passage);
    else if (!passage->spare && meter_has_calls(meter))
        event_del(passage->timeout);
    else if (!passage->spare && had_calls)
        set_timeout(passage, passage->relay->settings->receive_seconds);
}

static void on_socket_ready(struct bufferevent *socket, void *context)
{
    (void)socket;
    struct passage *passage = context;
    (passage->meter ? pump : linger)(passage);
}

/* libevent has read 4 KiB. Its next read finds any error or end that this one meets. */
static void read_more(struct bufferevent *client)
{
    struct evbuffer *input = bufferevent_get_input(client);
    struct evbuffer_iovec room;
    evbuffer_unfreeze(input, 0);
    CHECK(evbuffer_reserve_space(input, UPLOAD_READ_BYTES, &room, 1) == 1);
    const ssize_t size = read(bufferevent_getfd(client), room.iov_base, UPLOAD_READ_BYTES);
    room.iov_len = size > 0 ? (size_t)size : 0;
    evbuffer_commit_space(input, &room, 1);
    evbuffer_freeze(input, 0);
}

/* gRPC then takes a whole window in one turn. */
static void widen(struct passage *passage)
{
    const int bytes = UPLOAD_READ_BYTES;
    setsockopt(bufferevent_getfd(passage->to_server), SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
    passage->is_widened = true;
}

/* Strangers' connections keep their small buffers. */
static void on_client_readable(struct bufferevent *client, void *context)
{
    struct passage *passage = context;
    if (!passage->is_widened && passage->meter && meter_had_upload(passage->meter)) widen(passage);
    if (passage->is_widened && passage->meter && !passage->relay->tls) read_more(client);
    on_socket_ready(client, passage);
}

static void on_client_event(struct bufferevent *socket, short what, void *passage)
{
    (void)socket;
    if (what != BEV_EVENT_CONNECTED) destroy_passage(passage);
}

static void on_server_readable(evutil_socket_t descriptor, short what, void *context)
{
    (void)what;
    struct passage *passage = context;
    char bytes[READ_BYTES];
    const ssize_t size = read(descriptor, bytes, sizeof bytes);
    if (size > 0) {
        evbuffer_add(passage->from_server, bytes, (size_t)size);
        passage->owes_only_farewell = false;
        pump(passage);
    } else if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
        hang_up(passage);
    }
}

static void on_timeout(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct passage *passage = context;
    if (passage->spare && passage->meter && meter_has_cleared_call(passage->meter))
        set_timeout(passage, SPARE_SECONDS);
    else
        (passage->meter && meter_has_preface(passage->meter) ? send_away : destroy_passage)(passage);
}

static void on_old_age(evutil_socket_t none, short what, void *passage)
{
    (void)none;
    (void)what;
    ask_to_leave(passage);
}

static void start_ageing(struct passage *passage)
{
    const double seconds = connection_life_seconds(passage->relay->settings);
    if (isinf(seconds)) return;
    event_add(passage->old_age, &(struct timeval){(time_t)seconds, (suseconds_t)(fmod(seconds, 1) * 1e6)});
}

/* Returns our end of a new connection to gRPC, or -1. */
static int connect_to_server(struct relay *relay)
{
    int pair[2] = {-1, -1};
    pthread_mutex_lock(&relay->mutex);
    if (relay->server && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair) == 0) {
        grpc_server_credentials *plain_text = grpc_insecure_server_credentials_create();
        grpc_server_add_channel_from_fd(relay->server, pair[1], plain_text);
        grpc_server_credentials_release(plain_text);
    } else if (relay->server) {
        log_warning("cannot accept a connection: %s", strerror(errno));
        evconnlistener_disable(relay->listener.socket); /* The listener tries again later. */
    }
    pthread_mutex_unlock(&relay->mutex);
    return pair[0];
}

static void open_passage(int client, void *context)
{
    struct relay *relay = context;
    const int server = connect_to_server(relay);
    if (server < 0) {
        close(client);
        return;
    }
    const bool spare = listener_enter(&relay->listener);
    struct passage *passage = NEW(struct passage);
    *passage = (struct passage){
        .relay = relay,
        .client = server_socket_create(relay->base, client, relay->tls, "h2"),
        .to_server = server_socket_create(relay->base, server, NULL, NULL),
        .server_readable = event_new(relay->base, server, EV_READ | EV_PERSIST, on_server_readable, passage),
        .from_server = evbuffer_new(),
        .meter = meter_create(relay->tickets, spare),
        .timeout = evtimer_new(relay->base, on_timeout, passage),
        .old_age = evtimer_new(relay->base, on_old_age, passage),
        .spare = spare,
    };
    CHECK(passage->server_readable && passage->from_server && passage->timeout && passage->old_age);
    LIST_INSERT_HEAD(&relay->passages, passage, link);
    bufferevent_setcb(passage->client, on_client_readable, on_socket_ready, on_client_event, passage);
    /* If gRPC closes its end, reading finds that out, after gRPC's last words. */
    bufferevent_setcb(passage->to_server, NULL, on_socket_ready, NULL, passage);
    set_timeout(passage, spare ? SPARE_SECONDS : relay->settings->receive_seconds);
    start_ageing(passage);
    pump(passage);
}

static void on_accepted(struct evconnlistener *listener, evutil_socket_t client, struct sockaddr *peer,
                        int peer_bytes, void *relay)
{
    (void)listener;
    (void)peer;
    (void)peer_bytes;
    open_passage(client, relay);
}

static void on_told_to_drain(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct relay *relay = context;
    listener_close(&relay->listener, open_passage, relay);
    struct passage *passage;
    LIST_FOREACH(passage, &relay->passages, link) ask_to_leave(passage);
    sem_post(&relay->answered);
}

static bool is_busy(const struct passage *passage)
{
    return (passage->meter && (clock_seconds() < passage->farewell_seconds + FAREWELL_SECONDS ||
                               meter_has_awaited_call(passage->meter))) ||
           is_sending(passage);
}

static void on_asked_if_busy(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct relay *relay = context;
    const struct passage *passage = LIST_FIRST(&relay->passages);
    while (passage && !is_busy(passage)) passage = LIST_NEXT(passage, link);
    relay->is_busy = passage != NULL;
    sem_post(&relay->answered);
}

static void on_told_to_stop(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct relay *relay = context;
    relay->stopping = true;
    listener_stop(&relay->listener);
    event_base_loopexit(relay->base,
                        &(struct timeval){.tv_sec = LIST_EMPTY(&relay->passages) ? 0 : STOP_GRACE_SECONDS});
    for (struct passage *passage = LIST_FIRST(&relay->passages), *next; passage; passage = next) {
        next = LIST_NEXT(passage, link);
        if (!passage->meter) linger(passage);
    }
}

static void *run(void *context)
{
    struct relay *relay = context;
    event_base_loop(relay->base, EVLOOP_NO_EXIT_ON_EMPTY);
    for (struct passage *passage = LIST_FIRST(&relay->passages), *next; passage; passage = next) {
        next = LIST_NEXT(passage, link);
        destroy_passage(passage);
    }
    return NULL;
}

/* As in gRPC's own servers, either wildcard means every address, of IPv6 too if the machine has it. */
static bool listen_like_grpc(struct relay *relay, struct error *err)
{
    struct address address;
    uint32_t most;
    if (!connection_limit(relay->settings, &most, err)) return false;
    if (!address_parse(relay->settings->grpc_listen, &address, err))
        return error_prefix(err, "--grpc-listen");
    if (strcmp(address.host, "0.0.0.0") == 0 || strcmp(address.host, "::") == 0) {
        if (listener_open(&relay->listener, relay->base, &(struct address){"::", address.port}, most, err))
            return true;
        address = (struct address){"0.0.0.0", address.port};
    }
    return listener_open(&relay->listener, relay->base, &address, most, err) ||
           error_prefix(err, "--grpc-listen");
}

struct relay *relay_start(const struct settings *settings, const struct access *access, struct budget *budget,
                          grpc_server *server, struct error *err)
{
    CHECK(evthread_use_pthreads() == 0);
    struct relay *relay = NEW(struct relay);
    *relay = (struct relay){.settings = settings,
                            .tls = access_tls(access),
                            .budget = budget,
                            .base = event_base_new(),
                            .mutex = PTHREAD_MUTEX_INITIALIZER,
                            .server = server};
    CHECK(relay->base != NULL);
    if (!listen_like_grpc(relay, err)) {
        event_base_free(relay->base);
        free(relay);
        return NULL;
    }
    relay->tickets = tickets_create(relay->listener.most + SPARE_CONNECTIONS, budget);
    relay->told_to_stop = event_new(relay->base, -1, 0, on_told_to_stop, relay);
    relay->told_to_drain = event_new(relay->base, -1, 0, on_told_to_drain, relay);
    relay->asked_if_busy = event_new(relay->base, -1, 0, on_asked_if_busy, relay);
    CHECK(relay->told_to_stop && relay->told_to_drain && relay->asked_if_busy);
    CHECK(sem_init(&relay->answered, 0, 0) == 0);
    evconnlistener_set_cb(relay->listener.socket, on_accepted, relay);
    CHECK(pthread_create(&relay->thread, NULL, run, relay) == 0);
    return relay;
}

uint16_t relay_port(const struct relay *relay)
{
    return relay->listener.port;
}

enum verdict relay_verdict(const struct relay *relay, struct span ticket, struct error *err)
{
    const enum verdict verdict = tickets_verdict(relay->tickets, ticket);
    switch (verdict) {
    case VERDICT_NONE: break;
    case VERDICT_SPARE_CONNECTION: listener_refuse(&relay->listener, err); break;
    case VERDICT_CONNECTION_CALLS:
        error_set(err, ERROR_UNAVAILABLE, "this connection is full: %d calls are open", MAX_CONNECTION_CALLS);
        break;
    case VERDICT_CALLS:
        error_set(err, ERROR_UNAVAILABLE, "the server is full: %d calls are open", MAX_CALLS);
        break;
    case VERDICT_TOO_LARGE:
        error_set(err, ERROR_INVALID, "message: far over the limit of %d bytes", MAX_REQUEST_BYTES);
        break;
    case VERDICT_NO_BUDGET: budget_refuse(relay->budget, err); break;
    }
    return verdict;
}

struct tickets *relay_tickets(const struct relay *relay)
{
    return relay->tickets;
}

static void run_and_wait(struct relay *relay, struct event *event)
{
    event_active(event, 0, 0);
    while (sem_wait(&relay->answered) != 0) continue;
}

void relay_drain(struct relay *relay)
{
    run_and_wait(relay, relay->told_to_drain);
}

bool relay_is_busy(struct relay *relay)
{
    run_and_wait(relay, relay->asked_if_busy);
    return relay->is_busy;
}

void relay_stop(struct relay *relay)
{
    pthread_mutex_lock(&relay->mutex);
    relay->server = NULL;
    pthread_mutex_unlock(&relay->mutex);
    event_active(relay->told_to_stop, 0, 0);
}

void relay_destroy(struct relay *relay)
{
    pthread_join(relay->thread, NULL);
    evconnlistener_free(relay->listener.socket);
    event_free(relay->told_to_stop);
    event_free(relay->told_to_drain);
    event_free(relay->asked_if_busy);
    sem_destroy(&relay->answered);
    event_base_free(relay->base);
    tickets_destroy(relay->tickets);
    pthread_mutex_destroy(&relay->mutex);
    free(relay);
}
