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
#include "router/http/outlet.h"
#include "router/http/turn.h"
#include "router/request/task_pool.h"

struct exchange;

struct route {
    enum evhttp_cmd_type method;
    const char *path;
    /* Reads the request, and leaves the whole reply in `answer` or a `state` for one of the next two. A POST
     * runs it on the task pool, with its JSON; a GET runs it at once, with NULL. */
    bool (*prepare)(struct exchange *, struct json_object *body, struct error *);
    /* For a short answer that comes later. Called after `prepare`, and when woken. */
    void (*proceed)(struct exchange *);
    /* For a reply that the model makes. Adds to `built` as much as the turn affords. Called when woken, while
     * the client keeps up, and on any thread, as is `release` then. */
    bool (*build)(struct exchange *, struct turn *, struct error *);
    /* Frees `state`, however the exchange ends. Nothing may wake it afterwards. May be NULL. */
    void (*release)(struct exchange *);
    const char *content_type; /* Of `answer`. NULL is JSON. */
    bool needs_no_model;      /* It is answered while the server starts and drains too. */
    bool writes_last_event;   /* Of a stream, after a failure too, in place of the exchange. */
    bool needs_no_key, needs_admin_key;
    /* The query's parameters reach `prepare` as members of the body, whose values are strings. So a GET has a
     * body, and a POST needs none. */
    bool takes_query;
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

    /* A task has these to itself while it waits or runs: */
    void *state;
    struct buffer answer;
    struct rope built;        /* What has yet to go to the outlet. */
    struct reply_share share; /* For that and for `state`. */
    bool has_events;          /* The reply is a stream, sent as it is built. */
    bool is_heavy;            /* Releasing `state` takes long, however small the share is. */
    struct evbuffer *body;
    struct buffer query;
    struct claim claim; /* For the body, until it has been read. */
    struct turn turn;
    struct error error;
    bool prepared;

    struct outlet outlet;
    struct connection *connection;
    struct task task;
    void (*work)(struct exchange *); /* NULL unless the task waits or runs. */
    struct event *task_done, *woken;
    bool woken_meanwhile, concluded;
};

/* ---- For the server */

void exchange_begin(struct http_context *context, const struct route *route, struct evhttp_request *request,
                    struct connection *connection, const struct origin *origin);

/* ---- For routes */

/* Any thread. Has `proceed` or `build` called soon. */
void exchange_wake(void *exchange);

/* For a `prepare` whose answer is long: counts what `answer` has so far, and empties it for the rest. Fails
 * if the server has no room for it, or the client has gone. */
bool exchange_flush_answer(struct exchange *exchange, struct error *err);

/* For `build`: these surround a server-sent event in `built`. The exchange adds the last one itself. */
void exchange_begin_event(struct exchange *exchange);
void exchange_end_event(struct exchange *exchange);

/* For `proceed`: these end it, with `answer` or with an error, and release its `state`. */
void exchange_answer(struct exchange *exchange);
void exchange_fail(struct exchange *exchange, const struct error *err);
