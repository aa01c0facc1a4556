/* The limits that libevent's HTTP server lacks: on connections and their age, and on the time and the memory
 * of requests that are still arriving. The server's thread only. */
#pragma once

#include <event2/http.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "router/access/access.h"
#include "router/access/budget.h"
#include "router/access/listener.h"
#include "router/engine/engine.h"

enum { STATUS_UNAUTHORIZED = 401, STATUS_REQUEST_TIMEOUT = 408 };

/* The other spare connections are left to probes and refusals. */
enum { LENT_CONNECTIONS = SPARE_CONNECTIONS / 2, LENT_TO_ONE_CALLER = 4 };

struct connection;

/* What all connections share. */
struct connections {
    const struct settings *settings;
    const struct access *access;
    struct engine *engine;
    struct listener listener;
    struct budget budget;
    struct connection **by_descriptor; /* The owner frees it, after evhttp_free. */
    size_t capacity;
    LIST_HEAD(, connection) open;
    uint64_t borrowers[LENT_CONNECTIONS]; /* Callers' ids, or 0. */
    atomic_bool draining;                 /* Any thread may set it, and then has connections_drain called. */
    atomic_uint timely;                   /* The open ones that came before that. Any thread may read it. */
};

/* For evhttp_set_bevcb, with a `struct connections`. */
struct bufferevent *connection_accept(struct event_base *base, void *connections);

/* Has every connection end after its next reply, or once it has been idle for FAREWELL_SECONDS. */
void connections_drain(struct connections *connections);

/* Call it first for every request that has arrived whole. */
struct connection *connection_take_request(struct connections *connections, struct evhttp_request *request);

/* Whether it is over the limit, and so is closed after this reply. */
bool connection_is_spare(const struct connection *connection);

/* Whether it was made during the drain. */
bool connection_is_late(const struct connection *connection);

/* Whether a spare connection may serve this request all the same, so that a caller who has filled the port
 * shuts no other out. Never for the anonymous caller, who cannot be told from the flood. */
bool connection_lend(struct connection *connection, uint64_t caller);

/* Hands over the request's share of the budget, which would otherwise end with the reply. */
struct claim connection_take_claim(struct connection *connection);

/* Has `on_end` called once: when the reply has been sent, or when the client has gone. */
void connection_await_end(struct connection *connection, void (*on_end)(void *context, bool sent),
                          void *context);

/* Whether a client that reads nothing of this reply for --receive-seconds is cut off, as it is at first. */
void connection_demand_reading(struct connection *connection, bool demanded);

/* Fails with ERROR_INVALID, for the status 413. */
bool check_body_size(uint64_t bytes, struct error *err);

/* Closes it in the middle of a reply, in a later turn of the loop. */
void connection_drop(struct connection *connection);
