#include "router/http/exchange.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <strings.h>

#include "common/check.h"
#include "common/memory.h"
#include "router/http/errors.h"

enum { BACKED_UP_BYTES = 256 << 10 };

static const char JSON_TYPE[] = "application/json";

static struct bufferevent *socket_of(const struct exchange *exchange)
{
    return evhttp_connection_get_bufferevent(evhttp_request_get_connection(exchange->request));
}

static void release_state(struct exchange *exchange)
{
    if (exchange->state) exchange->route->release(exchange);
    exchange->state = NULL;
}

static void destroy(struct exchange *exchange)
{
    release_state(exchange);
    exchange->context->open_exchanges--;
    event_free(exchange->prepared);
    event_free(exchange->woken);
    evbuffer_free(exchange->body);
    claim_shrink(&exchange->claim, 0);
    buffer_free(&exchange->answer);
    free(exchange);
}

static void on_end(void *context, bool sent)
{
    struct exchange *exchange = context;
    /* libevent leaves a request that has not been answered to whoever handles it. */
    if (!sent && !evhttp_request_get_connection(exchange->request)) evhttp_request_free(exchange->request);
    exchange->request = NULL;
    exchange->abandoned = true;
    if (!exchange->preparing || task_pool_cancel(exchange->context->tasks, &exchange->task))
        destroy(exchange);
}

/* The route is done. The exchange lives on until its last byte is sent, so that a drain waits for that. */
static void conclude(struct exchange *exchange)
{
    release_state(exchange);
    event_del(exchange->woken);
    exchange->preparing = false;
    exchange->concluded = true;
    connection_demand_reading(exchange->connection, true);
}

static void free_sent(const void *data, size_t size, void *context)
{
    (void)size;
    (void)context;
    free((void *)data);
}

/* Takes over the buffer. */
static void send_body(struct evhttp_request *request, int status, const char *content_type,
                      struct buffer body)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", content_type);
    /* libevent would send a body even in reply to HEAD. */
    if (evhttp_request_get_command(request) == EVHTTP_REQ_HEAD)
        buffer_free(&body);
    else
        evbuffer_add_reference(evhttp_request_get_output_buffer(request), body.data, body.size, free_sent,
                               NULL);
    evhttp_send_reply(request, status, NULL, NULL);
}

void send_error(struct evhttp_request *request, int status, const struct error *err)
{
    struct buffer json = {0};
    write_error(&json, err);
    if (!status) status = error_status(err);
    const struct retry_header retry = retry_header(status);
    evhttp_add_header(evhttp_request_get_output_headers(request), retry.name, retry.value);
    send_body(request, status, JSON_TYPE, json);
}

void exchange_answer(struct exchange *exchange)
{
    const char *content_type = exchange->route->content_type;
    conclude(exchange);
    send_body(exchange->request, HTTP_OK, content_type ? content_type : JSON_TYPE, exchange->answer);
    exchange->answer = (struct buffer){0};
}

static size_t unsent_bytes(const struct exchange *exchange)
{
    return evbuffer_get_length(bufferevent_get_output(socket_of(exchange)));
}

/* A stream is ended only from here. Over TLS libevent defers this call, so it can come after more has been
 * written; had the reply been ended meanwhile, libevent would take it for sent and drop the rest. */
static void on_drained(struct evhttp_connection *connection, void *context)
{
    (void)connection;
    struct exchange *exchange = context;
    if (!exchange->concluded)
        exchange_wake(exchange);
    else if (unsent_bytes(exchange) == 0)
        evhttp_send_reply_end(exchange->request);
}

static void begin_events(struct evhttp_request *request)
{
    /* In HTTP/1.0 only closing can end a stream, and libevent would keep it alive with a length of 0. In
     * HTTP/1.1 this header changes nothing. */
    struct evkeyvalq *asked = evhttp_request_get_input_headers(request);
    const char *persistence = evhttp_find_header(asked, "Connection");
    if (persistence && strcasecmp(persistence, "close") != 0) evhttp_remove_header(asked, "Connection");

    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", "text/event-stream");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_add_header(headers, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(request, HTTP_OK, NULL);
}

void exchange_send_event(struct exchange *exchange, struct span json)
{
    if (!exchange->streaming) begin_events(exchange->request);
    exchange->streaming = true;
    struct evbuffer *event = exchange->body; /* It has been read, and is empty. */
    evbuffer_add(event, "data: ", 6);
    evbuffer_add(event, json.data, json.size);
    evbuffer_add(event, "\n\n", 2);
    evhttp_send_reply_chunk_with_cb(exchange->request, event, on_drained, exchange);
}

bool exchange_is_backed_up(const struct exchange *exchange)
{
    return unsent_bytes(exchange) > BACKED_UP_BYTES;
}

void exchange_end_events(struct exchange *exchange)
{
    exchange_send_event(exchange, span_of("[DONE]"));
    conclude(exchange);
}

void exchange_fail(struct exchange *exchange, const struct error *err)
{
    conclude(exchange);
    if (!exchange->streaming) {
        send_error(exchange->request, 0, err);
        return;
    }
    buffer_truncate(&exchange->answer, 0);
    write_error(&exchange->answer, err);
    exchange_send_event(exchange, buffer_span(&exchange->answer));
}

void exchange_wake(void *exchange)
{
    event_active(((struct exchange *)exchange)->woken, 0, 0);
}

void exchange_wake_later(struct exchange *exchange)
{
    event_add(exchange->woken, &(struct timeval){0});
}

static void on_woken(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct exchange *exchange = context;
    if (!exchange->preparing) exchange->route->proceed(exchange);
}

/* Ends it with `error`, before the route has proceeded. Only requests that run the model are counted. */
static void refuse(struct exchange *exchange)
{
    if (exchange->route->proceed && !exchange->route->needs_no_model)
        engine_report_refusal(exchange->context->engine, &exchange->origin,
                              outcome_of_error(&exchange->error));
    exchange_fail(exchange, &exchange->error);
}

static void on_prepared(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct exchange *exchange = context;
    exchange->preparing = false;
    if (!exchange->request)
        destroy(exchange);
    else if (exchange->error.kind != ERROR_NONE)
        refuse(exchange);
    else if (exchange->route->proceed)
        exchange->route->proceed(exchange);
    else
        exchange_answer(exchange);
}

static struct json_object *read_body(struct evbuffer *body, struct error *err)
{
    const size_t size = evbuffer_get_length(body);
    struct span text = {(const char *)evbuffer_pullup(body, -1), size};
    /* A request that curl reads from a file saved on Windows begins with a byte order mark. */
    if (span_starts_with(text, span_of("\xef\xbb\xbf"))) text = span_from(text, 3);
    struct json_object *json = json_parse_object(text, err);
    if (!json) error_prefix(err, "the request's body");
    evbuffer_drain(body, size);
    return json;
}

static void prepare(void *context)
{
    struct exchange *exchange = context;
    const bool has_body = exchange->route->method == EVHTTP_REQ_POST;
    struct error err;
    struct json_object *body = has_body ? read_body(exchange->body, &err) : NULL;
    if ((has_body && !body) || !exchange->route->prepare(exchange, body, &err)) exchange->error = err;
    json_object_put(body);
    if (has_body) claim_shrink(&exchange->claim, 0);
    event_active(exchange->prepared, 0, 0);
}

static bool start_preparing(struct exchange *exchange)
{
    if (!exchange->route->needs_no_model) {
        exchange->model = engine_model(exchange->context->engine, &exchange->error);
        if (!exchange->model) return false;
    }
    if (exchange->route->method != EVHTTP_REQ_POST) {
        prepare(exchange);
        return true;
    }
    evbuffer_add_buffer(exchange->body, evhttp_request_get_input_buffer(exchange->request));
    exchange->task = (struct task){.run = prepare, .context = exchange};
    return task_pool_admit(exchange->context->tasks, &exchange->task, evbuffer_get_length(exchange->body),
                           &exchange->error);
}

void exchange_begin(struct http_context *context, const struct route *route, struct evhttp_request *request,
                    struct connection *connection, const struct origin *origin)
{
    struct exchange *exchange = NEW(struct exchange);
    *exchange = (struct exchange){
        .context = context,
        .route = route,
        .origin = *origin,
        .request = request,
        .connection = connection,
        .body = evbuffer_new(),
        .claim = connection_take_claim(connection),
        .prepared = event_new(context->base, -1, 0, on_prepared, exchange),
        .woken = event_new(context->base, -1, 0, on_woken, exchange),
        .preparing = true,
    };
    CHECK(exchange->body && exchange->prepared && exchange->woken);
    context->open_exchanges++;
    connection_await_end(connection, on_end, exchange);
    connection_demand_reading(connection, false);
    if (!start_preparing(exchange)) refuse(exchange);
}
