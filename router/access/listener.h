/* A listening socket, and the limit on its connections. The thread of its event base only. */
#pragma once

#include <event2/bufferevent.h>
#include <event2/listener.h>

#include "common/address.h"
#include "common/settings.h"
#include "common/tls.h"

/* Past the limit, a few more connections are taken for a short time, so that a client hears why it is
 * refused and a probe is still answered. Any others wait in the kernel's backlog for their turn. */
enum { SPARE_CONNECTIONS = 64, SPARE_SECONDS = 5 };

/* Closing a socket with unread bytes resets it, which can destroy the reply. So after the last reply, what
 * the client still sends is discarded for up to this long. */
enum { LINGER_SECONDS = 10, SPARE_LINGER_SECONDS = 1 };

/* In a drain, a client that may not have heard of it yet has this long to send what it was about to. */
enum { FAREWELL_SECONDS = 1 };

struct listener {
    struct evconnlistener *socket; /* The caller gives it a callback, and frees it after listener_stop. */
    uint16_t port;
    uint32_t most, regular, spare; /* Connections. */
    struct event *retry;
};

/* --max-connections, or its default. Fails if the limit on open files does not hold that many on both
 * ports. */
bool connection_limit(const struct settings *settings, uint32_t *most, struct error *err);

/* For a new connection: --max-connection-seconds, give or take a tenth, so that clients which came together
 * do not all come back together. Infinite if there is no limit. */
double connection_life_seconds(const struct settings *settings);

/* Fills a zeroed `listener`, which must not move. A name with several addresses means its first of IPv4. */
bool listener_open(struct listener *listener, struct event_base *base, const struct address *address,
                   uint32_t most, struct error *err);

/* Accepts no more, and has the kernel refuse them. */
void listener_stop(struct listener *listener);

/* The same, but those that wait in the backlog go to `on_accepted` first, as far as there is room, since
 * their clients may have sent a request. */
void listener_close(struct listener *listener, void (*on_accepted)(int descriptor, void *context),
                    void *context);

/* Counts a connection that was accepted. Returns whether it is a spare one. */
bool listener_enter(struct listener *listener);
void listener_leave(struct listener *listener, bool spare);

/* Fills `err` with what a request on a spare connection is told, and returns false. Any thread. */
bool listener_refuse(const struct listener *listener, struct error *err);

/* The server's end of a connection, which closes `descriptor` when it is freed; never NULL. `tls` is NULL
 * for plain text. `protocol` is for ALPN, and must be static. */
struct bufferevent *server_socket_create(struct event_base *base, int descriptor, const struct tls *tls,
                                         const char *protocol);
