#include "cli/client/connection.h"

#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <sys/queue.h>
#include <unistd.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

#include "cli/client/credentials.h"
#include "common/address.h"
#include "common/buffer.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/numbers.h"

enum { MAX_RESPONSE_BYTES = 256 << 20, RECONNECT_MILLISECONDS = 200, KEEPALIVE_MILLISECONDS = 30000 };

static const struct {
    const char *path;
    const ProtobufCMessageDescriptor *response;
} methods[] = {
    [METHOD_GENERATE] = {"/lockstep.v1.InferenceService/Generate",
                         &lockstep__v1__generate_response__descriptor},
    [METHOD_SCORE] = {"/lockstep.v1.InferenceService/Score", &lockstep__v1__score_response__descriptor},
    [METHOD_CLASSIFY] = {"/lockstep.v1.InferenceService/Classify",
                         &lockstep__v1__classify_response__descriptor},
    [METHOD_TOKENIZE] = {"/lockstep.v1.InferenceService/Tokenize",
                         &lockstep__v1__tokenize_response__descriptor},
    [METHOD_GET_MODEL] = {"/lockstep.v1.InferenceService/GetModel",
                          &lockstep__v1__get_model_response__descriptor},
};

/* A call always has one batch of operations outstanding, whose tag it is. */
struct call {
    LIST_ENTRY(call) link;
    enum { CALL_SENDING, CALL_RECEIVING, CALL_ENDING } phase;
    enum method method;
    struct arena *arena;
    void *tag;

    grpc_call *handle;
    grpc_byte_buffer *request, *response;
    grpc_metadata_array headers, trailers;
    grpc_status_code status;
    grpc_slice details;
    bool was_answered;
    struct error unreadable; /* Why a response could not be unpacked. */
};

struct connection {
    const char *server;
    struct span model;
    struct credentials credentials;
    grpc_metadata authorization; /* Sent if the credentials have a key. */
    grpc_channel *channel;
    grpc_completion_queue *queue;
    LIST_HEAD(, call) calls;
    uint32_t patience_seconds;
    double retry_seconds; /* When a limit of the caller's lets it in again. */
    enum reach reach;
    struct buffer fingerprint;
};

static grpc_arg integer_argument(const char *key, int value)
{
    return (grpc_arg){.type = GRPC_ARG_INTEGER, .key = (char *)key, .value.integer = value};
}

static grpc_channel_credentials *create_transport_credentials(const struct credentials *credentials)
{
    if (!credentials->uses_tls) return grpc_insecure_credentials_create();
    const struct tls *tls = &credentials->tls;
    grpc_ssl_pem_key_cert_pair identity = {tls->key.data, tls->certificate.data};
    return grpc_ssl_credentials_create_ex(tls->authority.data, tls->key.data ? &identity : NULL, NULL, NULL);
}

static grpc_channel *create_channel(const struct connection *connection)
{
    grpc_arg arguments[] = {
        integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_RESPONSE_BYTES),
        integer_argument(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, RECONNECT_MILLISECONDS),
        integer_argument(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, RECONNECT_MILLISECONDS),
        integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MILLISECONDS),
        /* A proxy that is set for downloads would otherwise get calls to 127.0.0.1 too. */
        integer_argument(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
    };
    char *target = string_format("dns:///%s", connection->server);
    grpc_channel_credentials *credentials = create_transport_credentials(&connection->credentials);
    grpc_channel *channel =
        grpc_channel_create(target, credentials, &(grpc_channel_args){COUNT_OF(arguments), arguments});
    grpc_channel_credentials_release(credentials);
    free(target);
    return channel;
}

struct connection *connection_open(const struct client_options *options, struct error *err)
{
    struct address address;
    if (!address_parse(options->server, &address, err)) {
        error_prefix(err, "--server");
        return NULL;
    }
    struct credentials credentials = {0};
    if (!credentials_load(options, &credentials, err)) {
        credentials_free(&credentials);
        return NULL;
    }
    grpc_init();
    struct connection *connection = NEW(struct connection);
    connection->server = options->server;
    connection->model = span_of(options->model ? options->model : "");
    connection->patience_seconds = options->resume_seconds;
    connection->credentials = credentials;
    if (credentials.authorization)
        connection->authorization =
            (grpc_metadata){.key = grpc_slice_from_static_string("authorization"),
                            .value = grpc_slice_from_copied_string(credentials.authorization)};
    connection->channel = create_channel(connection);
    connection->queue = grpc_completion_queue_create_for_next(NULL);
    return connection;
}

static grpc_event next_completion(struct connection *connection)
{
    return grpc_completion_queue_next(connection->queue, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
}

static void destroy_call(struct call *call)
{
    LIST_REMOVE(call, link);
    grpc_byte_buffer_destroy(call->request);
    grpc_byte_buffer_destroy(call->response);
    grpc_metadata_array_destroy(&call->headers);
    grpc_metadata_array_destroy(&call->trailers);
    grpc_slice_unref(call->details);
    grpc_call_unref(call->handle);
    free(call);
}

void connection_cancel_calls(struct connection *connection)
{
    for (struct call *call = LIST_FIRST(&connection->calls); call; call = LIST_NEXT(call, link))
        grpc_call_cancel(call->handle, NULL);
    while (!LIST_EMPTY(&connection->calls)) destroy_call(next_completion(connection).tag);
}

void connection_close(struct connection *connection)
{
    connection_cancel_calls(connection);
    buffer_free(&connection->fingerprint);
    grpc_channel_destroy(connection->channel);
    grpc_completion_queue_destroy(connection->queue);
    grpc_slice_unref(connection->authorization.value);
    credentials_free(&connection->credentials);
    free(connection);
    grpc_shutdown();
}

enum reach connection_reach(const struct connection *connection)
{
    return connection->reach;
}

void connection_pin(struct connection *connection, struct span fingerprint)
{
    buffer_truncate(&connection->fingerprint, 0);
    buffer_append(&connection->fingerprint, fingerprint);
}

struct span connection_fingerprint(const struct connection *connection)
{
    return buffer_span(&connection->fingerprint);
}

struct span connection_model(const struct connection *connection)
{
    return connection->model;
}

static void start_batch(struct call *call, const grpc_op *operations, size_t count)
{
    CHECK(grpc_call_start_batch(call->handle, operations, count, call, NULL) == GRPC_CALL_OK);
}

static grpc_byte_buffer *pack(const ProtobufCMessage *message)
{
    grpc_slice slice = grpc_slice_malloc(protobuf_c_message_get_packed_size(message));
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(slice));
    grpc_byte_buffer *bytes = grpc_raw_byte_buffer_create(&slice, 1);
    grpc_slice_unref(slice);
    return bytes;
}

/* A channel that has failed refuses calls at once, and connects again only while its queue is being read. */
static void let_reconnect(struct connection *connection)
{
    if (grpc_channel_check_connectivity_state(connection->channel, 0) != GRPC_CHANNEL_TRANSIENT_FAILURE)
        return;
    const gpr_timespec deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                               gpr_time_from_millis(RECONNECT_MILLISECONDS, GPR_TIMESPAN));
    grpc_channel_watch_connectivity_state(connection->channel, GRPC_CHANNEL_TRANSIENT_FAILURE, deadline,
                                          connection->queue, NULL);
    next_completion(connection);
}

static void await_retry_time(const struct connection *connection)
{
    while (clock_seconds() < connection->retry_seconds) usleep(RECONNECT_MILLISECONDS * 1000);
}

void connection_start(struct connection *connection, enum method method, const ProtobufCMessage *request,
                      struct arena *arena, void *tag)
{
    if (LIST_EMPTY(&connection->calls)) {
        await_retry_time(connection);
        let_reconnect(connection);
    }
    struct call *call = NEW(struct call);
    *call = (struct call){.method = method, .arena = arena, .tag = tag, .request = pack(request)};
    call->handle = grpc_channel_create_call(
        connection->channel, NULL, GRPC_PROPAGATE_DEFAULTS, connection->queue,
        grpc_slice_from_static_string(methods[method].path), NULL, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    LIST_INSERT_HEAD(&connection->calls, call, link);
    const grpc_op operations[] = {
        {.op = GRPC_OP_SEND_INITIAL_METADATA,
         .data.send_initial_metadata = {.count = connection->credentials.authorization ? 1 : 0,
                                        .metadata = &connection->authorization}},
        {.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = call->request},
        {.op = GRPC_OP_SEND_CLOSE_FROM_CLIENT},
    };
    start_batch(call, operations, COUNT_OF(operations));
}

static void receive_response(struct call *call)
{
    const grpc_op operations[] = {
        {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &call->response},
        {.op = GRPC_OP_RECV_INITIAL_METADATA,
         .data.recv_initial_metadata.recv_initial_metadata = &call->headers},
    };
    const size_t count = call->phase == CALL_SENDING ? 2 : 1; /* Headers come once. */
    call->phase = CALL_RECEIVING;
    start_batch(call, operations, count);
}

static void receive_status(struct call *call)
{
    const grpc_op operation = {.op = GRPC_OP_RECV_STATUS_ON_CLIENT,
                               .data.recv_status_on_client = {.trailing_metadata = &call->trailers,
                                                              .status = &call->status,
                                                              .status_details = &call->details}};
    call->phase = CALL_ENDING;
    start_batch(call, &operation, 1);
}

static struct span slice_span(const grpc_slice *slice)
{
    return (struct span){(const char *)GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice)};
}

static const ProtobufCMessage *unpack_response(struct call *call)
{
    grpc_byte_buffer_reader reader;
    CHECK(grpc_byte_buffer_reader_init(&reader, call->response));
    const grpc_slice bytes = grpc_byte_buffer_reader_readall(&reader);
    const ProtobufCMessage *response =
        message_unpack(methods[call->method].response, slice_span(&bytes), call->arena, &call->unreadable);
    grpc_slice_unref(bytes);
    grpc_byte_buffer_reader_destroy(&reader);
    grpc_byte_buffer_destroy(call->response);
    call->response = NULL;
    if (!response) grpc_call_cancel(call->handle, NULL);
    return response;
}

static enum error_kind kind_of_status(grpc_status_code status)
{
    switch (status) {
    case GRPC_STATUS_INVALID_ARGUMENT: return ERROR_INVALID;
    case GRPC_STATUS_NOT_FOUND: return ERROR_NOT_FOUND;
    case GRPC_STATUS_FAILED_PRECONDITION: return ERROR_PRECONDITION;
    case GRPC_STATUS_UNIMPLEMENTED: return ERROR_UNSUPPORTED;
    case GRPC_STATUS_UNAVAILABLE:
    case GRPC_STATUS_CANCELLED: return ERROR_UNAVAILABLE; /* By a server that is shutting down. */
    default: return ERROR_INTERNAL;
    }
}

/* Empty if it is absent. */
static struct span trailer(const struct call *call, const char *name)
{
    for (size_t i = 0; i < call->trailers.count; i++)
        if (span_is(slice_span(&call->trailers.metadata[i].key), name))
            return slice_span(&call->trailers.metadata[i].value);
    return (struct span){0};
}

/* A proxy that loses its server in mid-stream resets the stream or ends it with no status, which gRPC reports
 * as INTERNAL or UNKNOWN. A server's own failure comes with its trailer. */
static bool was_cut_off(const struct call *call)
{
    return call->was_answered && trailer(call, "x-request-id").size == 0 &&
           (call->status == GRPC_STATUS_INTERNAL || call->status == GRPC_STATUS_UNKNOWN);
}

/* gRPC tells why it could not connect in words alone. */
static void note_reach(struct connection *connection, struct span details)
{
    const struct span refused = span_of("Connection refused");
    if (grpc_channel_check_connectivity_state(connection->channel, 0) == GRPC_CHANNEL_READY)
        connection->reach = REACH_SERVER;
    if (connection->reach == REACH_NOTHING && memmem(details.data, details.size, refused.data, refused.size))
        connection->reach = REACH_HOST;
}

static bool note_limit(struct connection *connection, const struct call *call, struct error *err)
{
    const struct span details = slice_span(&call->details), asked = trailer(call, "retry-after");
    char digits[16];
    snprintf(digits, sizeof digits, "%.*s", (int)asked.size, asked.data);
    const unsigned long seconds = strtoul(digits, NULL, 10);
    connection->reach = REACH_SERVER;
    if (seconds > connection->patience_seconds)
        return error_set(err, ERROR_EXHAUSTED, "%s: %.*s; the wait of %lu s is longer than --resume-seconds",
                         connection->server, (int)details.size, details.data, seconds);
    connection->retry_seconds = clock_seconds() + (double)seconds;
    return error_set(err, ERROR_UNAVAILABLE, "%s: %.*s", connection->server, (int)details.size, details.data);
}

static bool check_status(struct connection *connection, const struct call *call, struct error *err)
{
    if (call->unreadable.kind != ERROR_NONE)
        return error_set(err, ERROR_INTERNAL, "%s: %s", connection->server, call->unreadable.message);
    if (call->status == GRPC_STATUS_OK) {
        connection->retry_seconds = 0; /* It may have held the place that another lacked. */
        return true;
    }
    /* Without the trailer, the message is too large. */
    if (call->status == GRPC_STATUS_RESOURCE_EXHAUSTED && trailer(call, "retry-after").size > 0)
        return note_limit(connection, call, err);
    if (call->status == GRPC_STATUS_UNAUTHENTICATED)
        return error_set(err, ERROR_INVALID, "--api-key-file: %s %s", connection->server,
                         connection->credentials.authorization ? "refuses this key" : "needs a key");
    const enum error_kind kind = was_cut_off(call) ? ERROR_UNAVAILABLE : kind_of_status(call->status);
    const struct span details = slice_span(&call->details);
    if (kind == ERROR_INVALID) return error_set(err, kind, "%.*s", (int)details.size, details.data);
    if (kind == ERROR_PRECONDITION && span_starts_with(details, span_of("fingerprint: ")))
        return error_set(
            err, kind,
            "%s: the model changed during the run; stopping, so as not to mix the results of two (%.*s)",
            connection->server, (int)details.size, details.data);
    note_reach(connection, details);
    if (kind != ERROR_UNAVAILABLE || connection->reach == REACH_SERVER)
        return error_set(err, kind, "%s: %.*s", connection->server, (int)details.size, details.data);
    if (connection->credentials.uses_tls)
        return error_set(err, kind,
                         "no TLS connection to %s; check that it speaks TLS, that --tls-ca signed its "
                         "certificate for that "
                         "host, and whether it demands --tls-cert (%.*s)",
                         connection->server, (int)details.size, details.data);
    return error_set(
        err, kind,
        "no gRPC server answers at %s; start one with `lockstep serve`, or give --server the gRPC "
        "address that it printed, and --tls if it needs that",
        connection->server);
}

bool connection_next(struct connection *connection, struct call_event *event, struct error *err)
{
    CHECK(!LIST_EMPTY(&connection->calls));
    for (;;) {
        const grpc_event completion = next_completion(connection);
        struct call *call = completion.tag;
        *event = (struct call_event){.tag = call->tag};
        if (call->phase == CALL_ENDING) {
            const bool ok = check_status(connection, call, err);
            destroy_call(call);
            return ok;
        }
        if (call->phase == CALL_SENDING && completion.success) connection->reach = REACH_SERVER;
        call->was_answered |= call->response != NULL;
        if (call->response) event->response = unpack_response(call);
        if (call->phase == CALL_SENDING || event->response)
            receive_response(call);
        else
            receive_status(call);
        if (event->response) return true;
    }
}

static const void *ask_once(struct connection *connection, enum method method,
                            const ProtobufCMessage *request, struct arena *arena, struct error *err)
{
    CHECK(LIST_EMPTY(&connection->calls));
    connection_start(connection, method, request, arena, NULL);
    const void *response = NULL;
    struct call_event event;
    do {
        if (!connection_next(connection, &event, err)) return NULL;
        if (event.response) response = event.response;
    } while (event.response);
    if (!response)
        error_set(err, ERROR_INTERNAL, "%s: the call ended without a response", connection->server);
    return response;
}

const void *connection_ask(struct connection *connection, enum method method, const ProtobufCMessage *request,
                           struct arena *arena, struct error *err)
{
    struct patience patience = {.seconds = connection->patience_seconds};
    for (;;) {
        const void *response = ask_once(connection, method, request, arena, err);
        if (response || !patience_wait(&patience, connection->reach, err)) return response;
    }
}

const ApiModel *connection_get_model(struct connection *connection, struct arena *arena, struct error *err)
{
    Lockstep__V1__GetModelRequest *request = API_NEW(arena, get_model_request);
    request->model = message_bytes(connection->model);
    return connection_ask(connection, METHOD_GET_MODEL, &request->base, arena, err);
}

bool connection_pin_current(struct connection *connection, struct error *err)
{
    struct arena arena = {0};
    const ApiModel *model = connection_get_model(connection, &arena, err);
    if (model) connection_pin(connection, message_span(model->fingerprint));
    arena_free(&arena);
    return model != NULL;
}
