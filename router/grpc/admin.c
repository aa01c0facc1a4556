/* lockstep.v1.AdminService */
#include "common/message.h"
#include "common/numbers.h"
#include "router/grpc/services.h"

struct admin_call {
    struct error error;
    struct update *update;
};

static void wake(void *call)
{
    call_wake(call);
}

static void prepare(struct call *call)
{
    struct admin_call *state = call->state;
    struct arena arena = {0};
    const Lockstep__V1__LoadWeightsRequest *request =
        call_unpack(call, &lockstep__v1__load_weights_request__descriptor, &arena, &state->error);
    if (request)
        state->update = engine_load_weights(call->context->engine, request, (struct stream_waker){wake, call},
                                            &state->error);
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
    struct admin_call *state = call->state;
    struct update_result result;
    const bool loaded = state->update && update_take(state->update, &result, &state->error);
    if (!loaded && state->error.kind == ERROR_NONE) return;
    release(call); /* Before the reply, which the next call may follow at once. */
    if (loaded) {
        Lockstep__V1__LoadWeightsResponse response = LOCKSTEP__V1__LOAD_WEIGHTS_RESPONSE__INIT;
        response.fingerprint = message_bytes(span_of(result.fingerprint.text));
        response.rounded_values = result.rounded_values;
        call_write(call, pack_message(&response.base));
    }
    call_finish(call, loaded ? NULL : &state->error);
}

static const struct method methods[] = {
    {"/lockstep.v1.AdminService/LoadWeights", sizeof(struct admin_call), .needs_admin_key = true,
     .on_message = begin, .on_ready = proceed, .on_close = release},
};

const struct method_list admin_methods = {methods, COUNT_OF(methods)};
