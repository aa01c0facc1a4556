#include "router/http/outlet.h"

#include <event2/bufferevent.h>
#include <stdio.h>
#include <strings.h>

#include "common/check.h"
#include "common/clock.h"
#include "router/http/errors.h"

static const char JSON_TYPE[] = "application/json";

void outlet_init(struct outlet *outlet, struct evhttp_request *request, struct reply_share empty_share,
                 void (*on_room)(void *context), void *context)
{
    *outlet = (struct outlet){request, evbuffer_new(), empty_share, on_room, .context = context};
    CHECK(outlet->unsent != NULL);
}

void outlet_free(struct outlet *outlet)
{
    if (outlet->unsent) evbuffer_free(outlet->unsent);
    outlet->unsent = NULL;
    reply_share_set(&outlet->share, 0);
}

static void add_header(struct evhttp_request *request, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), name, value);
}

/* libevent would send a body even in reply to HEAD. */
static bool wants_body(const struct evhttp_request *request)
{
    return evhttp_request_get_command(request) != EVHTTP_REQ_HEAD;
}

void send_error(struct evhttp_request *request, int status, const struct error *err)
{
    struct buffer json = {0};
    write_error(&json, err);
    if (!status) status = error_status(err);
    const struct retry_header retry = retry_header(status);
    if (!evhttp_find_header(evhttp_request_get_output_headers(request), "Retry-After"))
        add_header(request, retry.name, retry.value);
    add_header(request, "Content-Type", JSON_TYPE);
    if (wants_body(request)) evbuffer_add(evhttp_request_get_output_buffer(request), json.data, json.size);
    buffer_free(&json);
    evhttp_send_reply(request, status, NULL, NULL);
}

static size_t socket_bytes(const struct outlet *outlet)
{
    struct evhttp_connection *connection = evhttp_request_get_connection(outlet->request);
    return evbuffer_get_length(bufferevent_get_output(evhttp_connection_get_bufferevent(connection)));
}

static size_t unread_bytes(const struct outlet *outlet)
{
    return evbuffer_get_length(outlet->unsent) + socket_bytes(outlet);
}

bool outlet_is_backed_up(const struct outlet *outlet)
{
    return unread_bytes(outlet) > PIECE_BYTES;
}

static void on_drained(struct evhttp_connection *connection, void *context);

static void send_piece(struct outlet *outlet)
{
    if (evbuffer_get_length(outlet->unsent) > 0 && socket_bytes(outlet) < PIECE_BYTES) {
        struct evbuffer *piece = evhttp_request_get_output_buffer(outlet->request);
        evbuffer_remove_buffer(outlet->unsent, piece, PIECE_BYTES);
        outlet->moved_seconds = clock_seconds();
        evhttp_send_reply_chunk_with_cb(outlet->request, piece, on_drained, outlet);
    }
    reply_share_set(&outlet->share, unread_bytes(outlet));
}

/* A reply in pieces is ended only from here. Over TLS libevent defers this call, so it can come after more
 * has been written; had the reply been ended meanwhile, libevent would take it for sent and drop the rest. */
static void on_drained(struct evhttp_connection *connection, void *context)
{
    (void)connection;
    struct outlet *outlet = context;
    send_piece(outlet);
    if (unread_bytes(outlet) > 0) return;
    if (outlet->complete)
        evhttp_send_reply_end(outlet->request);
    else
        outlet->on_room(outlet->context);
}

void outlet_send_whole(struct outlet *outlet, const char *content_type, struct rope *body)
{
    if (!wants_body(outlet->request)) rope_free(body);
    const size_t size = rope_size(body);
    outlet->begun = outlet->complete = true;
    rope_hand_over(outlet->unsent, body);
    add_header(outlet->request, "Content-Type", content_type ? content_type : JSON_TYPE);
    if (size <= PIECE_BYTES) {
        reply_share_set(&outlet->share, size);
        evhttp_send_reply(outlet->request, HTTP_OK, NULL, outlet->unsent);
        return;
    }
    char length[24];
    snprintf(length, sizeof length, "%zu", size);
    add_header(outlet->request, "Content-Length", length); /* So the pieces go out unframed. */
    evhttp_send_reply_start(outlet->request, HTTP_OK, NULL);
    send_piece(outlet);
}

static void begin_events(struct evhttp_request *request)
{
    /* In HTTP/1.0 only closing can end a stream, and libevent would keep it alive with a length of 0. In
     * HTTP/1.1 this header changes nothing. */
    struct evkeyvalq *asked = evhttp_request_get_input_headers(request);
    const char *persistence = evhttp_find_header(asked, "Connection");
    if (persistence && strcasecmp(persistence, "close") != 0) evhttp_remove_header(asked, "Connection");

    add_header(request, "Content-Type", "text/event-stream");
    add_header(request, "Cache-Control", "no-cache");
    add_header(request, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(request, HTTP_OK, NULL);
}

void outlet_send_events(struct outlet *outlet, struct rope *events, bool are_last)
{
    CHECK(rope_size(events) > 0);
    if (!outlet->begun) begin_events(outlet->request);
    outlet->begun = true;
    outlet->complete = are_last;
    rope_hand_over(outlet->unsent, events);
    send_piece(outlet);
}
