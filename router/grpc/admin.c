/* lockstep.v1.AdminService, but for the upload. Each call opens an update, and answers with its result. */
#include "router/grpc/admin.h"

#include "common/message.h"
#include "common/numbers.h"
#include "router/grpc/services.h"

struct admin_method {
    const ProtobufCMessageDescriptor *request_type;
    struct update *(*open)(struct call *, const void *request, struct error *);
    bool has_empty_reply;
};

struct admin_call {
    struct error error;
    struct update *update;
};

static void wake(void *call)
{
    call_wake(call);
}

struct stream_waker admin_waker(struct call *call)
{
    return (struct stream_waker){wake, call};
}

grpc_slice admin_pack_result(const struct update_result *result)
{
    Lockstep__V1__LoadWeightsResponse response = LOCKSTEP__V1__LOAD_WEIGHTS_RESPONSE__INIT;
    response.fingerprint = message_bytes(span_of(result->fingerprint.text));
    response.rounded_values = result->rounded_values;
    return pack_message(&response.base);
}

/* ---- What all calls share */

static void prepare(struct call *call)
{
    const struct admin_method *method = call->method->detail;
    struct admin_call *state = call->state;
    struct arena arena = {0};
    const void *request = call_unpack(call, method->request_type, &arena, &state->error);
    if (request) state->update = method->open(call, request, &state->error);
    arena_free(&arena);
}

static void begin(struct call *call)
{
    struct admin_call *state = call->state;
    if (!call_run_task(call, prepare, &state->error)) call_finish(call, &state->error);
}

static void release(struct call *call)
{
    struct admin_call *state = call->state;
    if (state->update) update_release(state->update);
    state->update = NULL;
}

static void proceed(struct call *call)
{
    const struct admin_method *method = call->method->detail;
    struct admin_call *state = call->state;
    struct update_result result;
    const bool done = state->update && update_take(state->update, &result, &state->error);
    if (!done && state->error.kind == ERROR_NONE) return;
    release(call); /* Before the reply, which the next call may follow at once. */
    if (done) call_write(call, method->has_empty_reply ? grpc_empty_slice() : admin_pack_result(&result));
    call_finish(call, done ? NULL : &state->error);
}

/* ---- The calls */

static struct update *load_weights(struct call *call, const void *request, struct error *err)
{
    return engine_load_weights(call->context->engine, request, admin_waker(call), err);
}

static struct update *load_adapter(struct call *call, const void *request, struct error *err)
{
    return engine_load_adapter(call->context->engine, request, admin_waker(call), err);
}

static struct update *unload_adapter(struct call *call, const void *message, struct error *err)
{
    const Lockstep__V1__UnloadAdapterRequest *request = message;
    return engine_unload_adapter(call->context->engine, message_span(request->name), admin_waker(call), err);
}

static struct update *pause_requests(struct call *call, const void *message, struct error *err)
{
    const Lockstep__V1__PauseRequest *request = message;
    return engine_pause(call->context->engine, request->mode, admin_waker(call), err);
}

static struct update *resume_requests(struct call *call, const void *request, struct error *err)
{
    (void)request;
    return engine_resume(call->context->engine, admin_waker(call), err);
}

#define ADMIN_METHOD(name, request, ...)                                                            \
    {                                                                                               \
        "/lockstep.v1.AdminService/" name, sizeof(struct admin_call),                               \
            .needs_admin_key = true, .on_message = begin, .on_ready = proceed, .on_close = release, \
            .detail = &(const struct admin_method)                                                  \
        {                                                                                           \
            &lockstep__v1__##request##__descriptor, __VA_ARGS__                                     \
        }                                                                                           \
    }

static const struct method methods[] = {
    ADMIN_METHOD("LoadWeights", load_weights_request, .open = load_weights),
    ADMIN_METHOD("LoadAdapter", load_adapter_request, .open = load_adapter),
    ADMIN_METHOD("UnloadAdapter", unload_adapter_request, .open = unload_adapter, .has_empty_reply = true),
    ADMIN_METHOD("Pause", pause_request, .open = pause_requests, .has_empty_reply = true),
    ADMIN_METHOD("Resume", resume_request, .open = resume_requests, .has_empty_reply = true),
};

const struct method_list admin_methods = {methods, COUNT_OF(methods)};
