/* grpc.health.v1: SERVING exactly while new requests are taken. It never waits for the engine. */
#include "common/message.h"
#include "common/numbers.h"
#include "grpc/health/v1/health.pb-c.h"
#include "router/grpc/services.h"

typedef Grpc__Health__V1__HealthCheckResponse__ServingStatus serving_status;
#define STATUS(name) GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__SERVING_STATUS__##name

/* A watch needs no key, and must not use up the calls of those who have one. */
enum { MAX_WATCHES = 1024 };

struct health_call {
    bool watching;
    bool known; /* Whether the service that it names exists. */
    serving_status sent;
};

static serving_status current_status(const struct call *call)
{
    const struct health_call *health = call->state;
    struct error why_not;
    if (!health->known) return STATUS(SERVICE_UNKNOWN);
    return engine_model(call->context->engine, &why_not) ? STATUS(SERVING) : STATUS(NOT_SERVING);
}

static void send_status(struct call *call)
{
    struct health_call *health = call->state;
    Grpc__Health__V1__HealthCheckResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    response.status = health->sent = current_status(call);
    call_write(call, pack_message(&response.base));
}

static bool is_known(struct span service)
{
    return service.size == 0 || span_is(service, "lockstep.v1.InferenceService") ||
           span_is(service, "lockstep.v1.AdminService");
}

static bool read_service(struct call *call, struct error *err)
{
    struct health_call *health = call->state;
    struct arena arena = {0};
    const Grpc__Health__V1__HealthCheckRequest *request =
        call_unpack(call, &grpc__health__v1__health_check_request__descriptor, &arena, err);
    const bool read = request != NULL;
    health->known = read && is_known(message_span(request->service));
    arena_free(&arena);
    return read;
}

static void check(struct call *call)
{
    const struct health_call *health = call->state;
    struct error err;
    const bool ok = read_service(call, &err) &&
                    (health->known || error_set(&err, ERROR_NOT_FOUND, "service: no such service"));
    if (ok) send_status(call);
    /* The response has no room for a reason. */
    if (ok && !engine_model(call->context->engine, &err)) call_add_trailer(call, "x-reason", err.message);
    call_finish(call, ok ? NULL : &err);
}

static void watch(struct call *call)
{
    struct health_call *health = call->state;
    struct error err;
    health->watching =
        read_service(call, &err) &&
        (call->context->health_watches < MAX_WATCHES ||
         error_set(&err, ERROR_UNAVAILABLE, "the server is full: %d health watches are open", MAX_WATCHES));
    call->context->health_watches += health->watching;
    if (health->watching)
        send_status(call);
    else
        call_finish(call, &err);
}

static void end_watch(struct call *call)
{
    const struct health_call *health = call->state;
    call->context->health_watches -= health->watching;
}

static bool watch_has_news(const struct call *call)
{
    const struct health_call *health = call->state;
    return health->sent != current_status(call) || call->context->stopping;
}

static void continue_watch(struct call *call)
{
    const struct health_call *health = call->state;
    struct error err;
    if (health->sent != current_status(call)) {
        send_status(call);
    } else if (call->context->stopping) { /* An open watch would hold the server up. */
        error_set(&err, ERROR_UNAVAILABLE, "the server is shutting down");
        call_finish(call, &err);
    }
}

static const struct method methods[] = {
    {"/grpc.health.v1.Health/Check", sizeof(struct health_call), .needs_no_key = true, .on_message = check},
    {"/grpc.health.v1.Health/Watch", sizeof(struct health_call), .needs_no_key = true, .on_message = watch,
     .on_ready = continue_watch, .on_close = end_watch},
};

const struct method_list health_methods = {methods, COUNT_OF(methods)};

void health_update_watches(struct call_context *context)
{
    if (context->health_watches == 0) return;
    struct call *call;
    TAILQ_FOREACH(call, &context->calls, link)
        if (call->method && call->method->on_ready == continue_watch && !call->closed && watch_has_news(call))
            call_wake(call);
}
