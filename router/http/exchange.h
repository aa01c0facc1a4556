/* One HTTP request and its reply, over libevent. All is done on the server's thread, unless it says
 * otherwise. */
#pragma once

#include <event2/event.h>
#include <event2/http.h>
#include <stdatomic.h>

#include "common/json.h"
#include "router/access/access.h"
#include "router/engine/engine.h"
#include "router/http/connection.h"
#include "router/request/task_pool.h"

struct exchange;

struct route {
    enum evhttp_cmd_type method;
    const char *path;
    /* Reads the request, and leaves the whole reply in `answer` or a `state` for `proceed`. A POST runs it
     * on the task pool, with its JSON; a GET runs it at once, with NULL. */
    bool (*prepare)(struct exchange *, struct json_object *body, struct error *);
    /* Called after `prepare`, when woken, and when the client has read what was sent. May be NULL. */
    void (*proceed)(struct exchange *);
    /* Frees `state`, however the exchange ends. Nothing may wake it afterwards. May be NULL. */
    void (*release)(struct exchange *);
    const char *content_type; /* Of `answer`. NULL is JSON. */
    bool needs_no_model;      /* It is answered while the server starts and drains too. */
    bool needs_no_key, needs_admin_key;
};

/* What all exchanges share. */
struct http_context {
    const struct settings *settings;
    const struct access *access;
    struct engine *engine;
    struct task_pool *tasks;
    struct event_base *base;
    struct token_names *token_names;
    int64_t started_unix_seconds;
    atomic_uint open_exchanges; /* Any thread may read it. */
};

struct exchange {
    struct http_context *context;
    const struct route *route;
    const struct served_model *model;
    struct origin origin;
    void *state;
    struct buffer answer;
    atomic_bool abandoned; /* The client has gone. `prepare` may read this. */

    struct evhttp_request *request; /* NULL once the client has gone. */
    struct connection *connection;
    struct evbuffer *body;
    struct claim claim; /* For the body, until it has been read. */
    struct task task;
    struct event *prepared, *woken;
    struct error error;
    bool preparing, streaming, concluded;
};

/* ---- For the server */

void exchange_begin(struct http_context *context, const struct route *route, struct evhttp_request *request,
                    struct connection *connection, const struct origin *origin);

/* An error in OpenAI's shape. A status of 0 is the one for the error's kind. */
void send_error(struct evhttp_request *request, int status, const struct error *err);

/* ---- For routes. The three that end the exchange also release its `state`. */

/* Any thread. Has `proceed` called soon. */
void exchange_wake(void *exchange);

/* The same, but only after the sockets have been polled. */
void exchange_wake_later(struct exchange *exchange);

/* Ends it with `answer`. */
void exchange_answer(struct exchange *exchange);

/* Sends a server-sent event. The first one sends the headers. */
void exchange_send_event(struct exchange *exchange, struct span json);

/* Whether the client has yet to read much. `proceed` is called when it has. */
bool exchange_is_backed_up(const struct exchange *exchange);

void exchange_end_events(struct exchange *exchange);

/* Ends it with an error: as a status if nothing has been sent, and else as the last event. */
void exchange_fail(struct exchange *exchange, const struct error *err);
