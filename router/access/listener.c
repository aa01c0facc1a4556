#include "router/access/listener.h"

#include <errno.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <math.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <sodium.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/check.h"
#include "common/log.h"

enum {
    DEFAULT_CONNECTIONS = 8192, /* Well above the limit on open requests, which is then met first. */
    LISTEN_BACKLOG = 4096,
    MAX_WRITE_BYTES = 1 << 20,
    DESCRIPTORS_PER_PAIR = 4, /* One for a connection to the HTTP port, and three for one to gRPC. */
    OTHER_DESCRIPTORS = 256,
};

static rlim_t descriptors_needed(uint32_t most)
{
    return OTHER_DESCRIPTORS + DESCRIPTORS_PER_PAIR * ((rlim_t)most + SPARE_CONNECTIONS);
}

bool connection_limit(const struct settings *settings, uint32_t *most, struct error *err)
{
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    const uint32_t least = settings->max_connections ? settings->max_connections : 1;
    if (files.rlim_cur < descriptors_needed(least))
        return error_set(err, ERROR_INVALID,
                         "--max-connections: %u need %ju open files, but `ulimit -Hn` allows %ju", least,
                         (uintmax_t)descriptors_needed(least), (uintmax_t)files.rlim_cur);
    const rlim_t fitting = (files.rlim_cur - descriptors_needed(0)) / DESCRIPTORS_PER_PAIR;
    const uint32_t chosen = fitting < DEFAULT_CONNECTIONS ? (uint32_t)fitting : DEFAULT_CONNECTIONS;
    *most = settings->max_connections ? settings->max_connections : chosen;
    return true;
}

double connection_life_seconds(const struct settings *settings)
{
    if (settings->max_connection_seconds == 0) return INFINITY;
    return settings->max_connection_seconds * (0.9 + 0.2 * randombytes_random() / UINT32_MAX);
}

static bool has_room(const struct listener *listener)
{
    return listener->regular < listener->most || listener->spare < SPARE_CONNECTIONS;
}

static void accept_if_there_is_room(struct listener *listener)
{
    if (!listener->retry) return;
    if (has_room(listener))
        evconnlistener_enable(listener->socket);
    else
        evconnlistener_disable(listener->socket);
}

static void on_retry(evutil_socket_t none, short what, void *listener)
{
    (void)none;
    (void)what;
    accept_if_there_is_room(listener);
}

/* The connection stays in the backlog, so libevent would try again at once, and for ever. */
static void on_accept_error(struct evconnlistener *socket, void *context)
{
    (void)context;
    log_warning("cannot accept a connection: %s", strerror(errno));
    evconnlistener_disable(socket);
}

/* libevent's own function cannot make `::` take IPv4 too where the system's default is not to. */
static struct evconnlistener *bind_and_listen(struct event_base *base, const struct addrinfo *address)
{
    const int descriptor = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0) return NULL;
    setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    setsockopt(descriptor, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    if (address->ai_family == AF_INET6)
        setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    const unsigned options = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC;
    struct evconnlistener *listener =
        bind(descriptor, address->ai_addr, address->ai_addrlen) == 0
            ? evconnlistener_new(base, NULL, NULL, options, LISTEN_BACKLOG, descriptor)
            : NULL;
    const int cause = errno;
    if (!listener) close(descriptor);
    errno = cause;
    return listener;
}

static struct evconnlistener *listen_on(struct event_base *base, const struct address *address,
                                        struct error *err)
{
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo *found;
    const int status = getaddrinfo(
        address->host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE}, &found);
    if (status != 0) {
        error_set(err, ERROR_INVALID, "%s: %s", address->host, gai_strerror(status));
        return NULL;
    }
    const struct addrinfo *chosen = found;
    while (chosen->ai_family != AF_INET && chosen->ai_next) chosen = chosen->ai_next;
    struct evconnlistener *socket = bind_and_listen(base, chosen);
    if (!socket)
        error_set(err, ERROR_INVALID, "cannot listen on %s port %s: %s", address->host, port,
                  strerror(errno));
    freeaddrinfo(found);
    return socket;
}

bool listener_open(struct listener *listener, struct event_base *base, const struct address *address,
                   uint32_t most, struct error *err)
{
    listener->socket = listen_on(base, address, err);
    if (!listener->socket) return false;
    evconnlistener_set_error_cb(listener->socket, on_accept_error);
    /* Connections inherit it. Otherwise a token could wait for the acknowledgement of the last. */
    const int descriptor = evconnlistener_get_fd(listener->socket);
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct sockaddr_in6 bound = {0}; /* The port lies at the same place for IPv4. */
    CHECK(getsockname(descriptor, (struct sockaddr *)&bound, &(socklen_t){sizeof bound}) == 0);
    listener->port = ntohs(bound.sin6_port);
    listener->most = most;
    listener->retry = event_new(base, -1, EV_PERSIST, on_retry, listener);
    CHECK(listener->retry && event_add(listener->retry, &(struct timeval){.tv_sec = 1}) == 0);
    return true;
}

void listener_stop(struct listener *listener)
{
    if (!listener->retry) return;
    evconnlistener_disable(listener->socket);
    shutdown(evconnlistener_get_fd(listener->socket), SHUT_RD);
    event_free(listener->retry);
    listener->retry = NULL;
}

void listener_close(struct listener *listener, void (*on_accepted)(int descriptor, void *context),
                    void *context)
{
    const int own = evconnlistener_get_fd(listener->socket);
    for (int client;
         has_room(listener) && (client = accept4(own, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;)
        on_accepted(client, context);
    listener_stop(listener);
}

bool listener_enter(struct listener *listener)
{
    const bool spare = listener->regular == listener->most;
    ++*(spare ? &listener->spare : &listener->regular);
    accept_if_there_is_room(listener);
    return spare;
}

void listener_leave(struct listener *listener, bool spare)
{
    --*(spare ? &listener->spare : &listener->regular);
    accept_if_there_is_room(listener);
}

bool listener_refuse(const struct listener *listener, struct error *err)
{
    return error_set(err, ERROR_UNAVAILABLE, "the server is full: %u connections are open", listener->most);
}

static struct bufferevent *create_tls_socket(struct event_base *base, int descriptor, const struct tls *tls,
                                             const char *protocol)
{
    SSL *session = SSL_new(tls->context);
    CHECK(session != NULL);
    SSL_set_app_data(session, protocol); /* For choose_protocol, in access.c. */
    return bufferevent_openssl_socket_new(base, descriptor, session, BUFFEREVENT_SSL_ACCEPTING,
                                          BEV_OPT_CLOSE_ON_FREE);
}

struct bufferevent *server_socket_create(struct event_base *base, int descriptor, const struct tls *tls,
                                         const char *protocol)
{
    struct bufferevent *socket = tls ? create_tls_socket(base, descriptor, tls, protocol)
                                     : bufferevent_socket_new(base, descriptor, BEV_OPT_CLOSE_ON_FREE);
    CHECK(socket != NULL);
    bufferevent_set_max_single_write(socket, MAX_WRITE_BYTES);
    return socket;
}
