#include "router/http/connection.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <inttypes.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "router/http/arrival.h"
#include "router/http/errors.h"

enum { READ_AHEAD_BYTES = 64 << 10 };

enum stage {
    ACCEPTED, /* libevent has yet to make its own connection of the socket. */
    IDLE,
    ARRIVING,
    ANSWERING,
    REFUSING, /* The refusal has yet to be written. */
    REFUSED,
};

struct connection {
    LIST_ENTRY(connection) link;
    struct connections *all;
    struct bufferevent *socket;
    struct evhttp_connection *http;
    struct evbuffer_cb_entry *on_input;
    struct event *alarm; /* Ends any stage; ANSWERING has no time limit. */
    enum stage stage;
    double old_age_seconds;
    bool spare, late;

    /* Of the request at hand: */
    struct evhttp_request *request; /* While ANSWERING. */
    struct arrival arrival;
    struct claim claim;
    bool admitted;
    uint64_t *borrower; /* Its place among the borrowers, or NULL. */
    int refusal_status;
    struct error refusal;
    void (*on_end)(void *context, bool sent);
    void *on_end_context;
};

static void set_alarm(struct connection *connection, uint32_t seconds)
{
    event_del(connection->alarm); /* It may be due already. */
    event_add(connection->alarm, &(struct timeval){.tv_sec = seconds});
}

static uint32_t receive_seconds(const struct connection *connection)
{
    return connection->spare ? SPARE_SECONDS : connection->all->settings->receive_seconds;
}

static void end_request(struct connection *connection, bool sent)
{
    if (connection->on_end) connection->on_end(connection->on_end_context, sent);
    connection->on_end = NULL;
    connection->admitted = false;
    if (connection->borrower) *connection->borrower = 0;
    connection->borrower = NULL;
    arrival_reset(&connection->arrival);
    claim_shrink(&connection->claim, 0);
}

static void on_closed(struct evhttp_connection *http, void *context)
{
    (void)http;
    struct connection *connection = context;
    end_request(connection, false);
    evbuffer_remove_cb_entry(bufferevent_get_input(connection->socket), connection->on_input);
    bufferevent_decref(connection->socket);
    event_free(connection->alarm);
    listener_leave(&connection->all->listener, connection->spare);
    LIST_REMOVE(connection, link);
    connection->all->timely -= !connection->late;
    free(connection);
}

/* ---- Refusing a request that libevent has yet to show */

static void discard_input(struct bufferevent *socket, void *context)
{
    (void)context;
    evbuffer_drain(bufferevent_get_input(socket), evbuffer_get_length(bufferevent_get_input(socket)));
}

static void on_refusal_sent(struct bufferevent *socket, void *context)
{
    (void)context;
    if (evbuffer_get_length(bufferevent_get_output(socket)) == 0)
        shutdown(bufferevent_getfd(socket), SHUT_WR);
}

static void on_refused_client_gone(struct bufferevent *socket, short what, void *context)
{
    (void)socket;
    (void)what;
    evhttp_connection_free(((struct connection *)context)->http);
}

static const char *reason_phrase(int status)
{
    switch (status) {
    case STATUS_UNAUTHORIZED: return "Unauthorized";
    case STATUS_REQUEST_TIMEOUT: return "Request Timeout";
    case HTTP_ENTITYTOOLARGE: return "Request Entity Too Large";
    case HTTP_SERVUNAVAIL: return "Service Unavailable";
    default: return "Bad Request";
    }
}

static void write_refusal(struct connection *connection)
{
    const int status = connection->refusal_status;
    const struct origin origin = origin_from_headers("http", buffer_span(&connection->arrival.request_id),
                                                     buffer_span(&connection->arrival.traceparent));
    engine_report_refusal(connection->all->engine, &origin,
                          status == STATUS_UNAUTHORIZED ? OUTCOME_UNAUTHENTICATED
                                                        : outcome_of_error(&connection->refusal));
    struct buffer json = {0};
    write_error(&json, &connection->refusal);
    const struct retry_header retry = retry_header(status);
    evbuffer_add_printf(bufferevent_get_output(connection->socket),
                        "HTTP/1.1 %d %s\r\nConnection: close\r\nX-Request-Id: %s\r\n%s: %s\r\n%s"
                        "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                        status, reason_phrase(status), origin.request_id, retry.name, retry.value,
                        status == STATUS_UNAUTHORIZED ? "WWW-Authenticate: Bearer\r\n" : "", json.size,
                        json.data);
    buffer_free(&json);
}

/* Takes the socket from libevent, which keeps the chunks that it has read until the connection is freed. */
static void send_refusal(struct connection *connection)
{
    struct bufferevent *socket = connection->socket;
    connection->stage = REFUSED;
    bufferevent_setcb(socket, discard_input, on_refusal_sent, on_refused_client_gone, connection);
    const size_t unread_bytes = evbuffer_get_length(bufferevent_get_input(socket));
    claim_shrink(&connection->claim,
                 connection->claim.bytes > unread_bytes ? connection->claim.bytes - unread_bytes : 0);
    discard_input(socket, NULL);
    write_refusal(connection);
    bufferevent_enable(socket, EV_READ | EV_WRITE);
    set_alarm(connection, connection->spare ? SPARE_LINGER_SECONDS : LINGER_SECONDS);
}

/* ---- Receiving */

bool check_body_size(uint64_t bytes, struct error *err)
{
    return bytes <= MAX_REQUEST_BYTES ||
           error_set(err, ERROR_INVALID, "the request has %" PRIu64 " bytes, but the limit is %d", bytes,
                     MAX_REQUEST_BYTES);
}

/* Returns the status of a refusal, or 0. A small request is left to arrive, which keeps its connection. */
static int judge_bytes(struct connection *connection, struct span bytes, struct error *err)
{
    struct arrival *arrival = &connection->arrival;
    if (!arrival_feed(arrival, bytes, err)) return HTTP_BADREQUEST;
    const uint64_t declared_bytes = arrival_declared_bytes(arrival);
    const size_t arrived_bytes = connection->claim.bytes + bytes.size;
    if (!connection->admitted &&
        (declared_bytes > SMALL_REQUEST_BYTES || arrived_bytes > SMALL_REQUEST_BYTES)) {
        struct origin origin = {0};
        if (!access_check(connection->all->access, buffer_span(&arrival->authorization), &origin, err))
            return STATUS_UNAUTHORIZED;
        if (connection->spare && !listener_refuse(&connection->all->listener, err)) return HTTP_SERVUNAVAIL;
        connection->admitted = true;
    }
    if (!check_body_size(arrived_bytes > MAX_TRANSPORT_BYTES ? arrived_bytes : declared_bytes, err))
        return HTTP_ENTITYTOOLARGE;
    return claim_grow(&connection->claim, bytes.size, err) ? 0 : HTTP_SERVUNAVAIL;
}

static void stop_parsing(struct bufferevent *socket)
{
    bufferevent_data_cb on_written;
    bufferevent_event_cb on_event;
    void *http;
    bufferevent_getcb(socket, NULL, &on_written, &on_event, &http);
    bufferevent_setcb(socket, NULL, on_written, on_event, http);
}

/* Looks at the input from `offset` on, before libevent does. */
static void receive(struct connection *connection, size_t offset)
{
    struct evbuffer *input = bufferevent_get_input(connection->socket);
    struct evbuffer_ptr position;
    struct evbuffer_iovec piece;
    evbuffer_ptr_set(input, &position, offset, EVBUFFER_PTR_SET);
    while ((size_t)position.pos < evbuffer_get_length(input) &&
           evbuffer_peek(input, -1, &position, &piece, 1) > 0) {
        if (connection->stage == IDLE && !connection->spare)
            set_alarm(connection, receive_seconds(connection));
        connection->stage = ARRIVING;
        connection->refusal_status =
            judge_bytes(connection, (struct span){piece.iov_base, piece.iov_len}, &connection->refusal);
        if (connection->refusal_status) {
            connection->stage = REFUSING;
            stop_parsing(connection->socket);
            event_active(connection->alarm, 0, 0); /* libevent is in the middle of using the socket. */
            return;
        }
        evbuffer_ptr_set(input, &position, piece.iov_len, EVBUFFER_PTR_ADD);
    }
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context)
{
    struct connection *connection = context;
    if (change->n_added > 0 && (connection->stage == IDLE || connection->stage == ARRIVING))
        receive(connection, evbuffer_get_length(input) - change->n_added);
}

static void await_request(struct connection *connection)
{
    connection->stage = IDLE;
    const bool holds_up_drain = connection->all->draining && !connection->late;
    set_alarm(connection, holds_up_drain ? FAREWELL_SECONDS : receive_seconds(connection));
    receive(connection, 0);
}

/* libevent 2.1 shows its new connection only as the argument of the socket's callbacks. */
static void adopt(struct connection *connection)
{
    void *http;
    bufferevent_getcb(connection->socket, NULL, NULL, NULL, &http);
    if (!http) { /* It has failed, and freed the socket but for our reference. */
        on_closed(NULL, connection);
        return;
    }
    struct connections *all = connection->all;
    const size_t descriptor = (size_t)bufferevent_getfd(connection->socket);
    RESERVE(all->by_descriptor, all->capacity, descriptor + 1); // NOLINT(bugprone-sizeof-expression)
    all->by_descriptor[descriptor] = connection;
    connection->http = http;
    evhttp_connection_set_closecb(http, on_closed, connection);
    await_request(connection);
}

static void on_alarm(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct connection *connection = context;
    switch (connection->stage) {
    case ACCEPTED: adopt(connection); break;
    case ARRIVING:
        connection->refusal_status = STATUS_REQUEST_TIMEOUT;
        error_set(&connection->refusal, ERROR_INVALID, "the request did not arrive within %u seconds",
                  receive_seconds(connection));
        send_refusal(connection);
        break;
    case REFUSING: send_refusal(connection); break;
    default: evhttp_connection_free(connection->http); break;
    }
}

struct bufferevent *connection_accept(struct event_base *base, void *connections)
{
    struct connections *all = connections;
    struct connection *connection = NEW(struct connection);
    connection->all = all;
    connection->spare = listener_enter(&all->listener);
    connection->old_age_seconds = clock_seconds() + connection_life_seconds(all->settings);
    connection->late = all->draining;
    all->timely += !connection->late;
    LIST_INSERT_HEAD(&all->open, connection, link);
    connection->claim.budget = &all->budget;
    connection->socket = server_socket_create(base, -1, access_tls(all->access), "http/1.1");
    connection->on_input = evbuffer_add_cb(bufferevent_get_input(connection->socket), on_input, connection);
    connection->alarm = evtimer_new(base, on_alarm, connection);
    CHECK(connection->on_input && connection->alarm);
    bufferevent_incref(connection->socket);
    event_active(connection->alarm, 0, 0); /* It runs before the socket is first polled. */
    return connection->socket;
}

/* ---- Answering */

static void on_sent(struct evhttp_request *request, void *context)
{
    (void)request;
    struct connection *connection = context;
    end_request(connection, true);
    connection_demand_reading(connection, false);
    bufferevent_setwatermark(connection->socket, EV_READ, 0, 0);
    await_request(connection);
}

/* Once a reply has begun it is too late: closing without notice would cross the client's next request. */
static void close_after_reply(struct evhttp_request *request)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    if (evhttp_request_get_response_code(request) != 0 || evhttp_find_header(headers, "Connection")) return;
    evhttp_add_header(headers, "Connection", "close");
    /* libevent would echo HTTP/1.0's keep-alive. */
    evhttp_remove_header(evhttp_request_get_input_headers(request), "Connection");
}

void connections_drain(struct connections *connections)
{
    struct connection *connection;
    LIST_FOREACH(connection, &connections->open, link)
    {
        if (connection->stage == ANSWERING) close_after_reply(connection->request);
        if (connection->stage == IDLE && !connection->late) set_alarm(connection, FAREWELL_SECONDS);
    }
}

/* Then no connection is kept alive, or the idle ones that a flood leaves behind would shut others out. */
static bool is_crowded(const struct listener *listener)
{
    return listener->regular > listener->most - listener->most / 4;
}

struct connection *connection_take_request(struct connections *connections, struct evhttp_request *request)
{
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    struct connection *connection = connections->by_descriptor[bufferevent_getfd(socket)];
    connection->stage = ANSWERING;
    connection->request = request;
    event_del(connection->alarm);
    evhttp_request_set_on_complete_cb(request, on_sent, connection);
    if (connection->spare || connections->draining || is_crowded(&connections->listener) ||
        clock_seconds() >= connection->old_age_seconds)
        close_after_reply(request);
    /* libevent stops reading once it has a request, and so would not see the client leave. Reading goes on
     * without its callback, which would take a pipelined request for a broken invariant. */
    stop_parsing(socket);
    bufferevent_setwatermark(socket, EV_READ, 0, READ_AHEAD_BYTES);
    bufferevent_enable(socket, EV_READ);
    connection_demand_reading(connection, true);
    return connection;
}

bool connection_is_spare(const struct connection *connection)
{
    return connection->spare;
}

bool connection_is_late(const struct connection *connection)
{
    return connection->late;
}

bool connection_lend(struct connection *connection, uint64_t caller)
{
    uint64_t *borrowers = connection->all->borrowers, *unused = NULL;
    uint32_t own_count = 0;
    for (uint64_t *each = borrowers; each < borrowers + LENT_CONNECTIONS; each++) {
        if (*each == 0) unused = each;
        own_count += *each == caller;
    }
    if (caller == 0 || !unused || own_count == LENT_TO_ONE_CALLER) return false;
    *unused = caller;
    connection->borrower = unused;
    return true;
}

struct claim connection_take_claim(struct connection *connection)
{
    return claim_move(&connection->claim);
}

void connection_await_end(struct connection *connection, void (*on_end)(void *context, bool sent),
                          void *context)
{
    connection->on_end = on_end;
    connection->on_end_context = context;
}

void connection_demand_reading(struct connection *connection, bool demanded)
{
    const struct timeval patience = {.tv_sec = receive_seconds(connection)};
    bufferevent_set_timeouts(connection->socket, NULL, demanded ? &patience : NULL);
}

void connection_drop(struct connection *connection)
{
    event_active(connection->alarm, 0, 0);
}
