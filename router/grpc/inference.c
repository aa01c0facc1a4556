/* lockstep.v1.InferenceService. A call is read and checked on the task pool, which leaves an error, a
 * packed answer or a stream for the server's thread to send. */
#include "common/message.h"
#include "common/numbers.h"
#include "router/grpc/responses.h"
#include "router/grpc/services.h"
#include "router/request/validate.h"

struct inference_call {
    const struct served_model *model;
    struct error error;
    struct stream *stream;
    bool stream_begun;
    grpc_slice answer; /* Zeroed, it is empty and holds nothing. */
};

static void wake(void *call)
{
    call_wake(call);
}

static void submit(struct call *call, struct request *request)
{
    struct inference_call *state = call->state;
    if (request)
        state->stream = engine_submit(call->context->engine, request, &call->origin,
                                      (struct stream_waker){wake, call}, &state->error);
}

static void generate(struct call *call, const void *message, struct arena *arena)
{
    (void)arena;
    struct inference_call *state = call->state;
    submit(call, validate_generate(state->model, message, &state->error));
}

static void score(struct call *call, const void *message, struct arena *arena)
{
    (void)arena;
    struct inference_call *state = call->state;
    submit(call, validate_score(state->model, message, &state->error));
}

static void tokenize(struct call *call, const void *message, struct arena *arena)
{
    struct inference_call *state = call->state;
    const Lockstep__V1__TokenizeRequest *request = message;
    struct tokenized tokens = {0};
    if (answer_tokenize(state->model, request, &tokens, &state->error))
        state->answer = pack_message(tokenize_response(state->model, &tokens, request->pieces, arena));
    id_list_free(&tokens.ids);
}

static void detokenize(struct call *call, const void *message, struct arena *arena)
{
    struct inference_call *state = call->state;
    struct buffer text = {0};
    if (answer_detokenize(state->model, message, &text, &state->error)) {
        Lockstep__V1__DetokenizeResponse *response =
            message_create(&lockstep__v1__detokenize_response__descriptor, arena);
        response->text = message_bytes(buffer_span(&text));
        state->answer = pack_message(&response->base);
    }
    buffer_free(&text);
}

static void get_model(struct call *call, const void *message, struct arena *arena)
{
    struct inference_call *state = call->state;
    const Lockstep__V1__GetModelRequest *request = message;
    if (validate_model_name(state->model, message_span(request->model), &state->error))
        state->answer = pack_message(model_response(state->model, arena));
}

struct handler {
    const ProtobufCMessageDescriptor *type;
    void (*handle)(struct call *, const void *message, struct arena *);
};

static void prepare(struct call *call)
{
    struct inference_call *state = call->state;
    const struct handler *handler = call->method->detail;
    struct arena arena = {0};
    const void *message = call_unpack(call, handler->type, &arena, &state->error);
    if (message) handler->handle(call, message, &arena);
    arena_free(&arena);
}

static void fail(struct call *call)
{
    const struct inference_call *state = call->state;
    const struct handler *handler = call->method->detail;
    const bool runs_model = handler->handle == generate || handler->handle == score;
    if (runs_model && !state->stream)
        engine_report_refusal(call->context->engine, &call->origin, outcome_of_error(&state->error));
    call_finish(call, &state->error);
}

static void begin(struct call *call)
{
    struct inference_call *state = call->state;
    state->model = engine_model(call->context->engine, &state->error);
    if (!state->model || !call_run_task(call, prepare, &state->error)) fail(call);
}

static void send_next_chunk(struct call *call)
{
    struct inference_call *state = call->state;
    struct chunk *chunk = stream_take(state->stream, &state->error);
    if (!chunk) return;
    struct arena arena = {0};
    const char *fingerprint = state->stream_begun ? NULL : stream_fingerprint(state->stream);
    call_write(call, pack_message(chunk_response(state->model, stream_request(state->stream), chunk,
                                                 fingerprint, &arena)));
    state->stream_begun = true;
    if (chunk->ends_reply) call_finish(call, NULL);
    arena_free(&arena);
    chunk_destroy(chunk);
}

static void proceed(struct call *call)
{
    struct inference_call *state = call->state;
    if (state->stream) {
        send_next_chunk(call);
    } else if (state->error.kind == ERROR_NONE) {
        call_write(call, grpc_slice_ref(state->answer));
        call_finish(call, NULL);
    }
    if (state->error.kind != ERROR_NONE) fail(call);
}

/* Every ending comes here: the last message, an error, a cancellation or a deadline. */
static void end(struct call *call)
{
    struct inference_call *state = call->state;
    if (state->stream) stream_release(state->stream);
    grpc_slice_unref(state->answer);
}

#define METHOD(name, request_type, function)                                                             \
    {                                                                                                    \
        "/lockstep.v1.InferenceService/" name, sizeof(struct inference_call),                            \
            .on_message = begin, .on_ready = proceed, .on_close = end, .detail = &(const struct handler) \
        {                                                                                                \
            &lockstep__v1__##request_type##__descriptor, function                                        \
        }                                                                                                \
    }

static const struct method methods[] = {
    METHOD("Generate", generate_request, generate),   METHOD("Score", score_request, score),
    METHOD("Tokenize", tokenize_request, tokenize),   METHOD("Detokenize", detokenize_request, detokenize),
    METHOD("GetModel", get_model_request, get_model),
};

const struct method_list inference_methods = {methods, COUNT_OF(methods)};
