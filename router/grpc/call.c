#include "router/grpc/call.h"

#include <grpc/byte_buffer_reader.h>
#include <stdio.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"

/* For health and reflection, which are read on the thread that sends every stream. */
enum { MAX_INLINE_MESSAGE_BYTES = 16 << 10 };

static void start_batch(struct call *call, const grpc_op *ops, size_t count, enum call_event event)
{
    call->awaited++;
    CHECK(grpc_call_start_batch(call->handle, ops, count, &call->tags[event], NULL) == GRPC_CALL_OK);
}

void call_await(struct call_context *context, grpc_server *server)
{
    struct call *call = NEW(struct call);
    call->context = context;
    call->queue = queues_choose(&context->queues);
    call->queue->call_count++;
    call->awaited = 1;
    call->claim.budget = &context->budget;
    for (enum call_event event = 0; event < CALL_EVENT_COUNT; event++)
        call->tags[event] = (struct call_tag){call, event};
    grpc_call_details_init(&call->details);
    grpc_metadata_array_init(&call->headers);
    TAILQ_INSERT_TAIL(&context->calls, call, link);
    CHECK(grpc_server_request_call(server, &call->handle, &call->details, &call->headers, call->queue->handle,
                                   context->queues.each[0].handle,
                                   &call->tags[CALL_ARRIVED]) == GRPC_CALL_OK);
}

static void drop_message(struct call *call)
{
    grpc_byte_buffer_destroy(call->received);
    call->received = NULL;
    claim_shrink(&call->claim, 0);
}

static void destroy(struct call *call)
{
    TAILQ_REMOVE(&call->context->calls, call, link);
    call->queue->call_count--;
    drop_message(call);
    for (size_t i = 0; i < call->trailer_count; i++) grpc_slice_unref(call->trailers[i].value);
    grpc_call_details_destroy(&call->details);
    grpc_metadata_array_destroy(&call->headers);
    if (call->handle) grpc_call_unref(call->handle);
    free(call->state);
    free(call);
}

static struct span slice_span(const grpc_slice *slice)
{
    return (struct span){(const char *)GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice)};
}

/* Empty if it is absent. The last counts, so that the meter's ticket beats one that the client made up. */
static struct span header(const struct call *call, const char *name)
{
    for (size_t i = call->headers.count; i-- > 0;)
        if (grpc_slice_str_cmp(call->headers.metadata[i].key, name) == 0)
            return slice_span(&call->headers.metadata[i].value);
    return (struct span){0};
}

struct span call_ticket(const struct call *call)
{
    return header(call, TICKET_HEADER);
}

void call_read(struct call *call)
{
    const grpc_op read = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->received};
    call->has_message = false;
    call->read_began_seconds = clock_seconds();
    start_batch(call, &read, 1, CALL_READ);
}

struct taken_message call_take_message(struct call *call)
{
    const struct taken_message message = {call->received, claim_move(&call->claim)};
    call->received = NULL;
    tickets_renew(relay_tickets(call->context->relay), call_ticket(call));
    return message;
}

void taken_message_drop(struct taken_message *message)
{
    grpc_byte_buffer_destroy(message->bytes);
    message->bytes = NULL;
    claim_shrink(&message->claim, 0);
}

void *unpack_message(grpc_byte_buffer *received, size_t most_bytes, const ProtobufCMessageDescriptor *type,
                     struct arena *arena, struct error *err)
{
    void *message = NULL;
    const size_t size = grpc_byte_buffer_length(received);
    grpc_byte_buffer_reader reader;
    if (size > most_bytes) {
        error_set(err, ERROR_INVALID, "message: %zu bytes, but the limit is %zu", size, most_bytes);
    } else if (grpc_byte_buffer_reader_init(&reader, received)) {
        grpc_slice bytes = grpc_byte_buffer_reader_readall(&reader);
        message = message_unpack(type, slice_span(&bytes), arena, err);
        grpc_slice_unref(bytes);
        grpc_byte_buffer_reader_destroy(&reader);
    } else {
        error_set(err, ERROR_INVALID, "message: cannot be read");
    }
    return message;
}

void *call_unpack(struct call *call, const ProtobufCMessageDescriptor *type, struct arena *arena,
                  struct error *err)
{
    const size_t most_bytes = call->task ? MAX_REQUEST_BYTES : MAX_INLINE_MESSAGE_BYTES;
    void *message = unpack_message(call->received, most_bytes, type, arena, err);
    drop_message(call);
    return message;
}

grpc_slice pack_message(const ProtobufCMessage *message)
{
    grpc_slice packed = grpc_slice_malloc(protobuf_c_message_get_packed_size(message));
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(packed));
    return packed;
}

/* Headers go out with the first message or the status, never sooner, so that a proxy may still retry. */
static void send_after_headers(struct call *call, grpc_op op, enum call_event event)
{
    const grpc_op ops[] = {{.op = GRPC_OP_SEND_INITIAL_METADATA}, op};
    start_batch(call, ops + call->headers_sent, call->headers_sent ? 1 : 2, event);
    call->headers_sent = true;
}

void call_write(struct call *call, grpc_slice message)
{
    CHECK(!call->sending && !call->finished);
    call->sending = grpc_raw_byte_buffer_create(&message, 1);
    grpc_slice_unref(message);
    call->write_began_seconds = clock_seconds();
    send_after_headers(call,
                       (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->sending},
                       CALL_WRITTEN);
}

void call_add_trailer(struct call *call, const char *key, const char *value)
{
    CHECK(call->trailer_count < COUNT_OF(call->trailers));
    grpc_metadata *trailer = &call->trailers[call->trailer_count++];
    *trailer = (grpc_metadata){.key = grpc_slice_from_static_string(key),
                               .value = grpc_slice_from_copied_string(value)};
    uint8_t *bytes = GRPC_SLICE_START_PTR(trailer->value);
    for (size_t i = 0; value[i]; i++)
        if (bytes[i] > '~') bytes[i] = '?';
}

static void finish_with_status(struct call *call, grpc_status_code code, const char *message)
{
    CHECK(!call->finished);
    call->finished = true;
    grpc_slice details = grpc_slice_from_copied_string(message);
    /* As a header it would keep a refusal from being trailers alone, which is what proxies retry. */
    call_add_trailer(call, "x-request-id", call->origin.request_id);
    const grpc_op status = {
        .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
        .data.send_status_from_server = {.status = code,
                                         .status_details = &details,
                                         .trailing_metadata = call->trailers,
                                         .trailing_metadata_count = call->trailer_count},
    };
    send_after_headers(call, status, CALL_FINISHED);
    grpc_slice_unref(details);
}

/* The second is what gRPC's own retries heed. */
static void tell_when_to_retry(struct call *call)
{
    const uint32_t seconds = engine_retry_seconds(call->context->engine, &call->origin.caller);
    char text[16];
    snprintf(text, sizeof text, "%u", seconds);
    call_add_trailer(call, "retry-after", text);
    snprintf(text, sizeof text, "%u000", seconds);
    call_add_trailer(call, "grpc-retry-pushback-ms", text);
}

void call_finish(struct call *call, const struct error *err)
{
    static const grpc_status_code codes[] = {
        [ERROR_NONE] = GRPC_STATUS_OK,
        [ERROR_INVALID] = GRPC_STATUS_INVALID_ARGUMENT,
        [ERROR_NOT_FOUND] = GRPC_STATUS_NOT_FOUND,
        [ERROR_PRECONDITION] = GRPC_STATUS_FAILED_PRECONDITION,
        [ERROR_UNSUPPORTED] = GRPC_STATUS_UNIMPLEMENTED,
        [ERROR_UNAVAILABLE] = GRPC_STATUS_UNAVAILABLE,
        [ERROR_EXHAUSTED] = GRPC_STATUS_RESOURCE_EXHAUSTED,
        [ERROR_INTERNAL] = GRPC_STATUS_INTERNAL,
    };
    if (err && err->kind == ERROR_EXHAUSTED) tell_when_to_retry(call);
    finish_with_status(call, codes[err ? err->kind : ERROR_NONE], err ? err->message : "");
}

/* For a limit of the port. */
static void refuse(struct call *call, grpc_status_code code, const struct error *err)
{
    engine_report_refusal(call->context->engine, &call->origin, outcome_of_error(err));
    finish_with_status(call, code, err->message);
}

/* Ends the call if the meter has refused it. A spare connection serves for health checks, and for the admin's
 * calls of one message, since a pause may be what fills the server. */
static bool passes_meter(struct call *call, const struct method *method)
{
    struct error err;
    const enum verdict verdict = relay_verdict(call->context->relay, call_ticket(call), &err);
    const bool takes_spare = method->needs_no_key || (method->needs_admin_key && !method->reads_ahead);
    if (verdict == VERDICT_NONE || (verdict == VERDICT_SPARE_CONNECTION && takes_spare)) return true;
    refuse(call, verdict == VERDICT_TOO_LARGE ? GRPC_STATUS_RESOURCE_EXHAUSTED : GRPC_STATUS_UNAVAILABLE,
           &err);
    return false;
}

/* Fails if the call lacks a key. */
static bool identify(struct call *call, const struct method *method, struct error *err)
{
    const struct access *access = call->context->access;
    if (method->needs_no_key) return true;
    if (!(method->needs_admin_key ? access_check_admin : access_check)(access, header(call, "authorization"),
                                                                       &call->origin, err))
        return false;
    const char *name = access_caller_header(access);
    char peer[MAX_CALLER_NAME_BYTES];
    access_identify(access, name ? header(call, name) : (struct span){0},
                    ticket_peer(call_ticket(call), peer), &call->origin);
    return true;
}

void call_begin(struct call *call, const struct method *method)
{
    /* In a batch of its own, or a cancellation would not be seen until the others complete. */
    const grpc_op await_close = {.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                                 .data.recv_close_on_server.cancelled = &call->cancelled};
    start_batch(call, &await_close, 1, CALL_CLOSED);
    call->origin = origin_from_headers("grpc", header(call, "x-request-id"), header(call, "traceparent"));
    struct error err;
    if (!method) {
        const struct span path = slice_span(&call->details.method);
        error_set(&err, ERROR_UNSUPPORTED, "%.*s: no such method", SPAN_EXCERPT(path));
        call_finish(call, &err);
    } else if (!identify(call, method, &err)) {
        engine_report_refusal(call->context->engine, &call->origin, OUTCOME_UNAUTHENTICATED);
        finish_with_status(call, GRPC_STATUS_UNAUTHENTICATED, err.message);
    } else if (passes_meter(call, method)) {
        call->method = method;
        call->state = memory_allocate(method->state_bytes, 1);
        call_read(call);
    }
}

/* An empty batch completes at once, which is the C core's way to reach the queue from another thread. */
void call_wake(struct call *call)
{
    start_batch(call, NULL, 0, CALL_WOKEN);
}

static void run_task(void *context)
{
    struct call *call = context;
    call->task(call);
    grpc_call *handle = call->handle;
    call->task_done = true;
    CHECK(grpc_call_start_batch(handle, NULL, 0, &call->tags[CALL_TASK_DONE], NULL) == GRPC_CALL_OK);
}

static void begin_task(struct call *call, void (*task)(struct call *))
{
    call->task = task;
    call->pool_task = (struct task){.run = run_task, .context = call, .caller = &call->origin.caller};
    call->awaited++;
}

static void forget_task(struct call *call)
{
    call->task = NULL;
    call->awaited--;
}

bool call_run_task(struct call *call, void (*task)(struct call *), struct error *err)
{
    begin_task(call, task);
    struct task_pool *tasks = call->context->tasks;
    if (claim_may_wait(&call->claim, task_pool_waiting_bytes(tasks, &call->origin.caller), err) &&
        task_pool_admit(tasks, &call->pool_task, grpc_byte_buffer_length(call->received), err))
        return true;
    forget_task(call);
    return false;
}

void call_run_later_task(struct call *call, void (*task)(struct call *), enum lane lane)
{
    begin_task(call, task);
    task_pool_run(call->context->tasks, &call->pool_task, lane);
}

static void take_message(struct call *call)
{
    struct error err;
    call->has_message = claim_grow(&call->claim, grpc_byte_buffer_length(call->received), &err);
    if (!call->has_message) {
        drop_message(call);
        refuse(call, GRPC_STATUS_UNAVAILABLE, &err);
    } else if (!call->method->reads_ahead) {
        /* The admin's call may wait for a drain, which outlasts a spare connection's time. */
        if (call->method->needs_admin_key)
            tickets_clear(relay_tickets(call->context->relay), call_ticket(call));
        call->method->on_message(call);
    }
}

static void handle_read(struct call *call)
{
    call->read_began_seconds = 0;
    struct error err;
    if (call->closed || call->finished) {
        drop_message(call);
    } else if (call->received) {
        take_message(call);
    } else if (passes_meter(call, call->method)) {
        call->has_ended = true;
        error_set(&err, ERROR_INVALID, "message: none was sent");
        if (!call->method->reads_ahead) call_finish(call, call->method->reads_many ? NULL : &err);
    }
}

void call_expire_reads(struct call_context *context, double now_seconds)
{
    struct call *call;
    TAILQ_FOREACH(call, &context->calls, link) {
        if (call->read_began_seconds == 0 || call->closed || call->finished ||
            now_seconds < call->read_began_seconds + context->receive_seconds)
            continue;
        struct error err;
        error_set(&err, ERROR_INVALID, "message: did not arrive within %u seconds", context->receive_seconds);
        refuse(call, GRPC_STATUS_DEADLINE_EXCEEDED, &err);
    }
}

void call_expire_writes(struct call_context *context)
{
    const struct memory_budget *budget = engine_budget(context->engine);
    struct call *call;
    TAILQ_FOREACH(call, &context->calls, link) {
        if (call->write_began_seconds == 0 ||
            !memory_budget_reclaims(budget, call->write_began_seconds, context->receive_seconds))
            continue;
        call->write_began_seconds = 0;
        /* A status sent in the usual way would wait behind the message. */
        grpc_call_cancel_with_status(call->handle, GRPC_STATUS_UNAVAILABLE,
                                     "the server is full, and this reply was not being read", NULL);
    }
}

static void notify(struct call *call, enum call_event event)
{
    if (!call->method || call->task) return;
    if (call->closed) {
        if (call->method->on_close && (event == CALL_CLOSED || event == CALL_TASK_DONE))
            call->method->on_close(call);
    } else if ((call->has_message || call->method->reads_ahead) && !call->sending && !call->finished) {
        call->method->on_ready(call);
    }
}

void call_handle(struct call_tag *tag, bool succeeded)
{
    struct call *call = tag->call;
    switch (tag->event) {
    case CALL_READ: handle_read(call); break;
    case CALL_WRITTEN:
        grpc_byte_buffer_destroy(call->sending);
        call->sending = NULL;
        call->write_began_seconds = 0;
        call->finished |= !succeeded; /* The client is gone, and CALL_CLOSED follows. */
        break;
    case CALL_TASK_DONE:
        CHECK(atomic_exchange(&call->task_done, false));
        call->task = NULL;
        break;
    case CALL_CLOSED:
        call->closed = true;
        if (call->task && task_pool_cancel(call->context->tasks, &call->pool_task)) forget_task(call);
        break;
    default: break;
    }
    if (tag->event != CALL_ARRIVED && (tag->event != CALL_READ || call->method->reads_ahead))
        notify(call, tag->event);
    if (--call->awaited == 0) destroy(call);
}
