#include "router/http/server.h"

#include <event2/buffer.h>
#include <event2/bufferevent_ssl.h>
#include <event2/keyvalq_struct.h>
#include <event2/thread.h>
#include <pthread.h>
#include <strings.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/access/names.h"
#include "router/http/arrival.h"
#include "router/http/routes.h"
#include "router/http/token_names.h"

enum { STOP_GRACE_MICROSECONDS = 100 * 1000 };

struct http_server {
    struct http_context context;
    struct evhttp *http;
    struct connections connections;
    pthread_t thread;
};

static const struct route *const routes[] = {
    &chat_completions_route, &completions_route, &responses_route,      &tokens_route,
    &classify_route,         &models_route,      &model_route,          &health_route,
    &tokenize_route,         &detokenize_route,  &tokenizer_info_route, &metrics_route,
};

/* A route whose path ends in a slash takes all below it. */
static bool takes_path(const struct route *route, struct span path)
{
    const struct span own = span_of(route->path);
    return own.data[own.size - 1] == '/' ? span_starts_with(path, own) : span_equal(path, own);
}

static const struct route *find_in_table(const struct route *table, struct span path)
{
    while (table->path && !takes_path(table, path)) table++;
    return table->path ? table : NULL;
}

static const struct route *find_route(struct span path)
{
    for (size_t i = 0; i < COUNT_OF(routes); i++)
        if (takes_path(routes[i], path)) return routes[i];
    const struct route *route = find_in_table(admin_routes, path);
    return route ? route : find_in_table(info_routes, path);
}

/* The requests that a pause holds may have taken every connection, and only the admin can let them go. */
static bool may_use_spare_connection(const struct route *route)
{
    return route->needs_no_key || route->needs_admin_key;
}

static bool takes_method(const struct route *route, enum evhttp_cmd_type method)
{
    return route->method == (method == EVHTTP_REQ_HEAD ? EVHTTP_REQ_GET : method);
}

/* Empty if it is absent. */
static struct span header(struct evhttp_request *request, const char *name)
{
    const char *value = evhttp_find_header(evhttp_request_get_input_headers(request), name);
    return span_of(value ? value : "");
}

/* A proxy that adds its own header to the client's puts it last. `name` may be NULL. */
static struct span last_header(struct evhttp_request *request, const char *name)
{
    struct span value = {0};
    const struct evkeyval *each = name ? evhttp_request_get_input_headers(request)->tqh_first : NULL;
    for (; each; each = each->next.tqe_next)
        if (strcasecmp(each->key, name) == 0) value = span_of(each->value);
    return value;
}

static void identify(const struct access *access, struct evhttp_request *request, struct origin *origin)
{
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    char peer[MAX_CALLER_NAME_BYTES + 1];
    read_peer_name(bufferevent_openssl_get_ssl(socket), peer);
    access_identify(access, last_header(request, access_caller_header(access)), span_of(peer), origin);
}

static bool borrow_spare_connection(const struct access *access, struct evhttp_request *request,
                                    struct connection *connection)
{
    struct origin origin = {0};
    struct error err;
    if (!access_check(access, header(request, "authorization"), &origin, &err)) return false;
    identify(access, request, &origin);
    return connection_lend(connection, origin.caller.id);
}

/* Answers the request if it lacks a key. */
static bool admit(const struct http_context *context, const struct route *route,
                  struct evhttp_request *request, struct origin *origin)
{
    struct error err;
    if ((route->needs_admin_key ? access_check_admin : access_check)(
            context->access, header(request, "authorization"), origin, &err))
        return true;
    engine_report_refusal(context->engine, origin, OUTCOME_UNAUTHENTICATED);
    evhttp_add_header(evhttp_request_get_output_headers(request), "WWW-Authenticate", "Bearer");
    send_error(request, STATUS_UNAUTHORIZED, &err);
    return false;
}

static void refuse_late_request(const struct http_context *context, const struct route *route,
                                struct evhttp_request *request, const struct origin *origin)
{
    struct error err;
    error_set(&err, ERROR_UNAVAILABLE, "the server is shutting down");
    if (route->build) engine_report_refusal(context->engine, origin, OUTCOME_UNAVAILABLE);
    send_error(request, 0, &err);
}

static void on_request(struct evhttp_request *request, void *context)
{
    struct http_server *server = context;
    struct connection *connection = connection_take_request(&server->connections, request);
    struct origin origin =
        origin_from_headers("http", header(request, "x-request-id"), header(request, "traceparent"));
    evhttp_add_header(evhttp_request_get_output_headers(request), "X-Request-Id", origin.request_id);
    const char *given = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const struct span path = span_of(given ? given : "");
    const struct route *route = find_route(path);
    const size_t body_bytes = evbuffer_get_length(evhttp_request_get_input_buffer(request));
    struct error err;
    if (!route) {
        error_set(&err, ERROR_NOT_FOUND, "%.*s: no such route", SPAN_EXCERPT(path));
        send_error(request, 0, &err);
    } else if (!takes_method(route, evhttp_request_get_command(request))) {
        const char *method = route->method == EVHTTP_REQ_POST ? "POST" : "GET";
        evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", method);
        error_set(&err, ERROR_INVALID, "%s takes only %s", route->path, method);
        send_error(request, HTTP_BADMETHOD, &err);
    } else if (!check_body_size(body_bytes, &err)) {
        send_error(request, HTTP_ENTITYTOOLARGE, &err);
    } else if (connection_is_spare(connection) && !may_use_spare_connection(route) &&
               !borrow_spare_connection(server->context.access, request, connection)) {
        listener_refuse(&server->connections.listener, &err);
        engine_report_refusal(server->context.engine, &origin, OUTCOME_UNAVAILABLE);
        send_error(request, 0, &err);
    } else if (route->needs_no_key || admit(&server->context, route, request, &origin)) {
        identify(server->context.access, request, &origin);
        if (connection_is_late(connection) && !route->needs_no_model)
            refuse_late_request(&server->context, route, request, &origin);
        else
            exchange_begin(&server->context, route, request, connection, &origin);
    }
}

static bool bind_server(struct http_server *server, const struct settings *settings, struct error *err)
{
    struct listener *listener = &server->connections.listener;
    struct address address;
    uint32_t most;
    if (!connection_limit(settings, &most, err)) return false;
    if (!address_parse(settings->http_listen, &address, err) ||
        !listener_open(listener, server->context.base, &address, most, err))
        return error_prefix(err, "--http-listen");
    CHECK(evhttp_bind_listener(server->http, listener->socket) != NULL);
    return true;
}

static void *run(void *context)
{
    struct http_server *server = context;
    event_base_loop(server->context.base, EVLOOP_NO_EXIT_ON_EMPTY);
    /* Closing the connections ends every exchange, but for those whose task has yet to return. */
    evhttp_free(server->http);
    while (server->context.open_exchanges > 0)
        event_base_loop(server->context.base, EVLOOP_ONCE | EVLOOP_NO_EXIT_ON_EMPTY);
    return NULL;
}

static void destroy(struct http_server *server)
{
    token_names_destroy(server->context.token_names);
    event_base_free(server->context.base);
    free(server->connections.by_descriptor);
    free(server);
}

struct http_server *http_server_start(const struct settings *settings, const struct access *access,
                                      struct engine *engine, struct task_pool *tasks, struct error *err)
{
    CHECK(evthread_use_pthreads() == 0);
    struct http_server *server = NEW(struct http_server);
    server->context = (struct http_context){
        .settings = settings,
        .access = access,
        .engine = engine,
        .tasks = tasks,
        .base = event_base_new(),
        .token_names = token_names_create(),
        .started_unix_seconds = time(NULL),
    };
    server->http = server->context.base ? evhttp_new(server->context.base) : NULL;
    CHECK(server->http != NULL);
    server->connections = (struct connections){.settings = settings,
                                               .access = access,
                                               .engine = engine,
                                               .budget.most_bytes = (size_t)settings->max_arriving_mib << 20};
    evhttp_set_bevcb(server->http, connection_accept, &server->connections);
    evhttp_set_gencb(server->http, on_request, server);
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST |
                                                 EVHTTP_REQ_PUT | EVHTTP_REQ_DELETE | EVHTTP_REQ_PATCH |
                                                 EVHTTP_REQ_OPTIONS);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(server->http, MAX_TRANSPORT_BYTES);
    if (!bind_server(server, settings, err)) {
        evhttp_free(server->http);
        destroy(server);
        return NULL;
    }
    CHECK(pthread_create(&server->thread, NULL, run, server) == 0);
    return server;
}

uint16_t http_server_port(const struct http_server *server)
{
    return server->connections.listener.port;
}

static void on_told_to_drain(evutil_socket_t none, short what, void *connections)
{
    (void)none;
    (void)what;
    connections_drain(connections);
}

void http_server_drain(struct http_server *server)
{
    server->connections.draining = true;
    CHECK(event_base_once(server->context.base, -1, EV_TIMEOUT, on_told_to_drain, &server->connections,
                          NULL) == 0);
}

bool http_server_is_busy(const struct http_server *server)
{
    return server->connections.timely > 0 || server->context.open_exchanges > 0;
}

/* The port closes first, so that the last connections that it took still get their answers. */
static void on_told_to_stop(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct http_server *server = context;
    listener_stop(&server->connections.listener);
    event_base_loopexit(server->context.base, &(struct timeval){.tv_usec = STOP_GRACE_MICROSECONDS});
}

void http_server_stop(struct http_server *server)
{
    CHECK(event_base_once(server->context.base, -1, EV_TIMEOUT, on_told_to_stop, server, NULL) == 0);
    pthread_join(server->thread, NULL);
    destroy(server);
}
