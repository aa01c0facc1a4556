#include "router/http/exchange.h"

#include <event2/keyvalq_struct.h>
#include <stdio.h>

#include "common/check.h"
#include "common/memory.h"
#include "router/http/errors.h"

/* The server's thread does only what a step gives an ordinary stream, which a task would delay. */
enum { INLINE_WORK = 128, SHORT_TURN_WORK = 4096, LONG_TURN_WORK = 32768 };

enum { PAUSED_LOOK_MICROSECONDS = 500 * 1000 };

static bool has_failed(const struct exchange *exchange)
{
    return exchange->error.kind != ERROR_NONE;
}

/* ---- What a task may do */

static void release_state(struct exchange *exchange)
{
    if (exchange->state) exchange->route->release(exchange);
    exchange->state = NULL;
    if (has_failed(exchange) && !exchange->has_events) rope_free(&exchange->built);
    reply_share_set(&exchange->share, rope_size(&exchange->built));
}

static void free_all(struct exchange *exchange)
{
    rope_free(&exchange->built);
    release_state(exchange);
    outlet_free(&exchange->outlet);
    buffer_free(&exchange->answer);
    buffer_free(&exchange->query);
    evbuffer_drain(exchange->body, evbuffer_get_length(exchange->body));
    claim_shrink(&exchange->claim, 0);
    exchange->is_heavy = false;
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

static bool has_body(const struct exchange *exchange)
{
    return exchange->route->method == EVHTTP_REQ_POST;
}

static bool add_query(struct json_object *members, const char *query, struct error *err)
{
    struct evkeyvalq parameters;
    if (evhttp_parse_query_str(query, &parameters) != 0)
        return error_set(err, ERROR_INVALID, "the request's query must be NAME=VALUE&NAME=VALUE");
    bool ok = true;
    for (const struct evkeyval *each = parameters.tqh_first; ok && each; each = each->next.tqe_next) {
        if (json_member(members, each->key))
            ok = error_set(err, ERROR_INVALID, "%.*s: given twice", SPAN_EXCERPT(span_of(each->key)));
        else
            json_object_object_add(members, each->key, json_object_new_string(each->value));
    }
    evhttp_clear_headers(&parameters);
    return ok;
}

/* Leaves `*members` NULL for a route that takes none. The caller releases it, after a failure too. */
static bool read_members(struct exchange *exchange, struct json_object **members, struct error *err)
{
    if (!exchange->route->takes_query)
        return !has_body(exchange) || (*members = read_body(exchange->body, err)) != NULL;
    *members =
        evbuffer_get_length(exchange->body) ? read_body(exchange->body, err) : json_object_new_object();
    return *members && (exchange->query.size == 0 || add_query(*members, exchange->query.data, err));
}

bool exchange_flush_answer(struct exchange *exchange, struct error *err)
{
    /* A GET's answer has a size that the server chose, and is never refused. */
    const size_t bytes = rope_size(&exchange->built) + exchange->answer.size;
    if (!check_not_cancelled(err) || (has_body(exchange) && !reply_share_ask(&exchange->share, bytes, err)))
        return false;
    rope_append(&exchange->built, buffer_span(&exchange->answer));
    buffer_truncate(&exchange->answer, 0);
    return true;
}

static bool take_answer(struct exchange *exchange, struct error *err)
{
    if (exchange->route->build || exchange->route->proceed) return true;
    exchange->turn.ends_reply = true;
    return exchange_flush_answer(exchange, err);
}

static void prepare(struct exchange *exchange)
{
    struct error err;
    struct json_object *body = NULL;
    exchange->prepared = read_members(exchange, &body, &err) && check_not_cancelled(&err) &&
                         exchange->route->prepare(exchange, body, &err) && take_answer(exchange, &err);
    if (!exchange->prepared) exchange->error = err;
    json_object_put(body);
    buffer_free(&exchange->answer);
    if (has_body(exchange)) claim_shrink(&exchange->claim, 0);
}

static void take_turn(struct exchange *exchange)
{
    struct error err;
    if (!exchange->route->build(exchange, &exchange->turn, &err)) exchange->error = err;
}

static bool is_over(const struct exchange *exchange)
{
    return has_failed(exchange) || exchange->turn.ends_reply;
}

static void run_task(void *context)
{
    struct exchange *exchange = context;
    exchange->work(exchange);
    if (exchange->route->build && (is_over(exchange) || work_is_cancelled())) release_state(exchange);
    event_active(exchange->task_done, 0, 0);
}

/* ---- The server's thread */

static void start_task(struct exchange *exchange, void (*work)(struct exchange *), enum lane lane)
{
    exchange->work = work;
    task_pool_run(exchange->context->tasks, &exchange->task, lane);
}

static bool is_slow_to_free(const struct exchange *exchange)
{
    return exchange->is_heavy ||
           exchange->share.bytes + exchange->outlet.share.bytes + exchange->claim.bytes >
               MOST_INLINE_FREED_BYTES;
}

/* Only requests that run the model are counted, and the engine counts those that it has taken. */
static void report_unless_prepared(struct exchange *exchange, enum outcome outcome)
{
    if (exchange->route->build && !exchange->prepared && !exchange->concluded)
        engine_report_refusal(exchange->context->engine, &exchange->origin, outcome);
}

static void destroy(struct exchange *exchange)
{
    if (is_slow_to_free(exchange)) {
        start_task(exchange, free_all, LANE_FREEING);
        return;
    }
    report_unless_prepared(exchange, OUTCOME_CANCELLED);
    free_all(exchange);
    exchange->context->open_exchanges--;
    event_free(exchange->task_done);
    event_free(exchange->woken);
    evbuffer_free(exchange->body);
    free(exchange);
}

static void on_end(void *context, bool sent)
{
    struct exchange *exchange = context;
    struct evhttp_request *request = exchange->outlet.request;
    /* libevent leaves a request that has not been answered to whoever handles it. */
    if (!sent && !evhttp_request_get_connection(request)) evhttp_request_free(request);
    exchange->outlet.request = NULL;
    if (exchange->work && !task_pool_cancel(exchange->context->tasks, &exchange->task)) return;
    exchange->work = NULL;
    destroy(exchange);
}

void exchange_begin_event(struct exchange *exchange)
{
    buffer_append_string(rope_tail(&exchange->built), "data: ");
}

void exchange_end_event(struct exchange *exchange)
{
    buffer_append_string(rope_tail(&exchange->built), "\n\n");
}

static void write_last_event(struct exchange *exchange)
{
    exchange_begin_event(exchange);
    if (has_failed(exchange))
        write_error(rope_tail(&exchange->built), &exchange->error);
    else
        buffer_append_string(rope_tail(&exchange->built), "[DONE]");
    exchange_end_event(exchange);
}

static void send_last_event(struct exchange *exchange)
{
    if (!exchange->route->writes_last_event) write_last_event(exchange);
    outlet_send_events(&exchange->outlet, &exchange->built, true);
}

static void send_failure(struct exchange *exchange)
{
    struct evhttp_request *request = exchange->outlet.request;
    if (exchange->error.kind == ERROR_EXHAUSTED) {
        char seconds[16];
        snprintf(seconds, sizeof seconds, "%u",
                 engine_retry_seconds(exchange->context->engine, &exchange->origin.caller));
        evhttp_add_header(evhttp_request_get_output_headers(request), "Retry-After", seconds);
    }
    send_error(request, 0, &exchange->error);
}

/* The route is done. The exchange lives on until its last byte is sent, so that a drain waits for that. */
static void conclude(struct exchange *exchange)
{
    report_unless_prepared(exchange, outcome_of_error(&exchange->error));
    release_state(exchange);
    exchange->concluded = true;
    exchange->is_heavy = false;
    connection_demand_reading(exchange->connection, true);
    if (exchange->has_events && (exchange->outlet.begun || rope_size(&exchange->built) > 0))
        send_last_event(exchange);
    else if (has_failed(exchange))
        send_failure(exchange);
    else
        outlet_send_whole(&exchange->outlet, exchange->route->content_type, &exchange->built);
    reply_share_set(&exchange->share, 0);
}

void exchange_answer(struct exchange *exchange)
{
    rope_append(&exchange->built, buffer_span(&exchange->answer));
    conclude(exchange);
}

void exchange_fail(struct exchange *exchange, const struct error *err)
{
    exchange->error = *err;
    conclude(exchange);
}

void exchange_wake(void *exchange)
{
    event_active(((struct exchange *)exchange)->woken, 0, 0);
}

/* A reply that had more to build goes on as a task, and one that waited for the engine has a try here. */
static void start_turn(struct exchange *exchange)
{
    const size_t work = exchange->turn.next_work;
    if (work > SHORT_TURN_WORK) {
        exchange->turn = (struct turn){.work_left = LONG_TURN_WORK, .takes_any = true};
        start_task(exchange, take_turn, LANE_LONG_TURNS);
    } else if (work > 0) {
        exchange->turn = (struct turn){.work_left = SHORT_TURN_WORK};
        start_task(exchange, take_turn, LANE_SHORT_TURNS);
    } else {
        exchange->turn = (struct turn){.work_left = INLINE_WORK};
        take_turn(exchange);
    }
}

/* Acts on what a task or a turn has left. */
static void settle(struct exchange *exchange)
{
    if (!exchange->outlet.request) {
        destroy(exchange);
    } else if (is_over(exchange) && exchange->state && is_slow_to_free(exchange)) {
        start_task(exchange, release_state, LANE_FREEING);
    } else if (is_over(exchange)) {
        conclude(exchange);
    } else {
        if (exchange->has_events && rope_size(&exchange->built) > 0)
            outlet_send_events(&exchange->outlet, &exchange->built, false);
        if (exchange->turn.next_work > 0 || exchange->woken_meanwhile) exchange_wake(exchange);
        exchange->woken_meanwhile = false;
    }
}

/* A paused stream looks now and then whether others need its memory. */
static void wait_for_reader(struct exchange *exchange)
{
    if (memory_budget_reclaims(exchange->share.budget, exchange->outlet.moved_seconds,
                               exchange->context->settings->receive_seconds))
        connection_drop(exchange->connection);
    else
        event_add(exchange->woken, &(struct timeval){.tv_usec = PAUSED_LOOK_MICROSECONDS});
}

static void on_woken(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct exchange *exchange = context;
    if (exchange->concluded) return;
    if (exchange->work) {
        exchange->woken_meanwhile = true;
    } else if (exchange->route->proceed) {
        exchange->route->proceed(exchange);
    } else if (outlet_is_backed_up(&exchange->outlet)) {
        wait_for_reader(exchange);
    } else {
        start_turn(exchange);
        if (!exchange->work) settle(exchange);
    }
}

static void on_task_done(evutil_socket_t none, short what, void *context)
{
    (void)none;
    (void)what;
    struct exchange *exchange = context;
    exchange->woken_meanwhile |= exchange->route->proceed != NULL;
    exchange->work = NULL;
    settle(exchange);
}

/* Returns whether a task has been started. */
static bool start_preparing(struct exchange *exchange)
{
    if (!exchange->route->needs_no_model) {
        exchange->model = engine_running_model(exchange->context->engine, &exchange->error);
        if (!exchange->model) return false;
    }
    if (!has_body(exchange)) {
        prepare(exchange);
        return false;
    }
    evbuffer_add_buffer(exchange->body, evhttp_request_get_input_buffer(exchange->outlet.request));
    exchange->work = prepare;
    struct task_pool *tasks = exchange->context->tasks;
    if (claim_may_wait(&exchange->claim, task_pool_waiting_bytes(tasks, &exchange->origin.caller),
                       &exchange->error) &&
        task_pool_admit(tasks, &exchange->task, evbuffer_get_length(exchange->body), &exchange->error))
        return true;
    exchange->work = NULL;
    return false;
}

void exchange_begin(struct http_context *context, const struct route *route, struct evhttp_request *request,
                    struct connection *connection, const struct origin *origin)
{
    struct memory_budget *budget = engine_budget(context->engine);
    struct exchange *exchange = NEW(struct exchange);
    const struct caller *caller = &exchange->origin.caller;
    *exchange = (struct exchange){
        .context = context,
        .route = route,
        .origin = *origin,
        .share = {.budget = budget, .caller = caller, .assured_bytes = SMALL_REQUEST_BYTES},
        .connection = connection,
        .body = evbuffer_new(),
        .claim = connection_take_claim(connection),
        .task = {.run = run_task, .context = exchange, .caller = caller},
        .task_done = event_new(context->base, -1, 0, on_task_done, exchange),
        .woken = event_new(context->base, -1, 0, on_woken, exchange),
    };
    CHECK(exchange->body && exchange->task_done && exchange->woken);
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request));
    if (query && route->takes_query) buffer_append_string(&exchange->query, query);
    outlet_init(&exchange->outlet, request, (struct reply_share){budget, .caller = caller}, exchange_wake,
                exchange);
    context->open_exchanges++;
    connection_await_end(connection, on_end, exchange);
    connection_demand_reading(connection, false);
    if (!start_preparing(exchange)) conclude(exchange);
}
