#include "router/grpc/relay.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/thread.h>
#include <grpc/grpc_posix.h>
#include <grpc/grpc_security.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "common/check.h"
#include "common/log.h"
#include "common/memory.h"
#include "router/grpc/passage.h"
#include "router/request/request.h"

enum { STOP_GRACE_SECONDS = 5 };

struct relay {
    const struct settings *settings;
    const struct budget *budget;
    struct tickets *tickets;
    struct event_base *base;
    struct event *told_to_drain, *asked_if_busy, *told_to_stop;
    sem_t answered;
    bool is_busy; /* The answer. */
    struct listener listener;
    atomic_bool is_open;
    pthread_t thread;
    pthread_mutex_t mutex;
    grpc_server *server;      /* Under the mutex. NULL once it takes no more connections. */
    struct passages passages; /* The relay's thread only. */
};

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
    const int server = relay->is_open ? connect_to_server(relay) : -1;
    if (server < 0)
        close(client);
    else
        passage_open(&relay->passages, client, server);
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
    passages_ask_to_leave(&relay->passages);
    sem_post(&relay->answered);
}

static void on_asked_if_busy(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct relay *relay = context;
    relay->is_busy = passages_are_busy(&relay->passages);
    sem_post(&relay->answered);
}

static void on_told_to_stop(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct relay *relay = context;
    listener_stop(&relay->listener);
    const bool is_idle = LIST_EMPTY(&relay->passages.open);
    event_base_loopexit(relay->base, &(struct timeval){.tv_sec = is_idle ? 0 : STOP_GRACE_SECONDS});
    passages_stop(&relay->passages);
}

static void *run(void *context)
{
    struct relay *relay = context;
    event_base_loop(relay->base, EVLOOP_NO_EXIT_ON_EMPTY);
    passages_close(&relay->passages);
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
                            .budget = budget,
                            .is_open = !settings->grpc_once_ready,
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
    relay->passages = (struct passages){settings, access_tls(access), relay->tickets, relay->base,
                                        .listener = &relay->listener};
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

void relay_open(struct relay *relay)
{
    relay->is_open = true;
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
