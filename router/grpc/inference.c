/* lockstep.v1.InferenceService. A call is read and checked on the task pool, which leaves an error, a
 * packed answer or a stream for the server's thread to send. That thread packs and frees only what is small.
 */
#include "common/cancel.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/engine/classification.h"
#include "router/grpc/responses.h"
#include "router/grpc/services.h"
#include "router/request/validate.h"

enum { MOST_INLINE_WIRE_BYTES = 32 << 10 }; /* Of a chunk. */

struct inference_call {
    const struct served_model *model;
    struct error error;
    struct stream *stream;
    struct classification *classification;
    bool stream_begun;
    struct chunk *chunk;      /* From when it is taken until it is written. */
    grpc_slice answer;        /* Or that chunk's message. Zeroed, it is empty and holds nothing. */
    struct reply_share share; /* For that, until the client has read it. */
    bool released;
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

static bool count_more(struct call *call, size_t bytes)
{
    struct inference_call *state = call->state;
    return reply_share_ask(&state->share, state->share.bytes + bytes, &state->error);
}

static void pack_answer(struct call *call, const ProtobufCMessage *answer)
{
    struct inference_call *state = call->state;
    if (check_not_cancelled(&state->error) && count_more(call, protobuf_c_message_get_packed_size(answer)))
        state->answer = pack_message(answer);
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

static void classify(struct call *call, const void *message, struct arena *arena)
{
    (void)arena;
    struct inference_call *state = call->state;
    const struct classification_caller caller = {
        call->context->engine, state->model, &call->origin, {wake, call}, &state->share};
    state->classification = classification_start(caller, message, &state->error);
}

static void tokenize(struct call *call, const void *message, struct arena *arena)
{
    struct inference_call *state = call->state;
    const Lockstep__V1__TokenizeRequest *request = message;
    struct tokenized tokens = {0};
    if (answer_tokenize(state->model, request, &tokens, &state->error) &&
        count_more(call, request->pieces ? tokens.ids.count * sizeof(ProtobufCBinaryData) : 0))
        pack_answer(call, tokenize_response(state->model, &tokens, request->pieces, arena));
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
        pack_answer(call, &response->base);
    }
    buffer_free(&text);
}

static void get_model(struct call *call, const void *message, struct arena *arena)
{
    struct inference_call *state = call->state;
    const Lockstep__V1__GetModelRequest *request = message;
    const ProtobufCMessage *response =
        model_response(state->model, message_span(request->model), arena, &state->error);
    if (response) pack_answer(call, response);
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
    if (!state->classification) reply_share_set(&state->share, GRPC_SLICE_LENGTH(state->answer));
}

/* The engine counts those that get a stream. */
static void report_refusal_of(struct call *call, enum outcome outcome)
{
    const struct inference_call *state = call->state;
    const struct handler *handler = call->method->detail;
    const bool runs_model =
        handler->handle == generate || handler->handle == score || handler->handle == classify;
    if (runs_model && !state->stream && !state->classification)
        engine_report_refusal(call->context->engine, &call->origin, outcome);
}

static void fail(struct call *call)
{
    const struct inference_call *state = call->state;
    report_refusal_of(call, outcome_of_error(&state->error));
    call_finish(call, &state->error);
}

static void begin(struct call *call)
{
    struct inference_call *state = call->state;
    state->share = (struct reply_share){.budget = engine_budget(call->context->engine),
                                        .caller = &call->origin.caller,
                                        .assured_bytes = SMALL_REQUEST_BYTES};
    state->model = engine_running_model(call->context->engine, &state->error);
    if (!state->model || !call_run_task(call, prepare, &state->error)) fail(call);
}

/* Any thread. A chunk's size has a bound, and a call has one in flight, so it is never refused. */
static void pack_chunk(struct call *call)
{
    struct inference_call *state = call->state;
    struct arena arena = {0};
    const char *fingerprint = state->stream_begun ? NULL : stream_fingerprint(state->stream);
    state->answer = pack_message(
        chunk_response(state->model, stream_request(state->stream), state->chunk, fingerprint, &arena));
    reply_share_set(&state->share, GRPC_SLICE_LENGTH(state->answer));
    arena_free(&arena);
}

static void write_chunk(struct call *call)
{
    struct inference_call *state = call->state;
    call_write(call, state->answer);
    state->answer = grpc_empty_slice();
    state->stream_begun = true;
    if (state->chunk->ends_reply) call_finish(call, NULL);
    chunk_destroy(state->chunk);
    state->chunk = NULL;
}

static void send_next_chunk(struct call *call)
{
    struct inference_call *state = call->state;
    reply_share_set(&state->share, 0);
    state->chunk = stream_take(state->stream, &state->error);
    if (!state->chunk) return;
    if (state->chunk->wire_bytes > MOST_INLINE_WIRE_BYTES) {
        call_run_later_task(call, pack_chunk, LANE_SHORT_TURNS);
        return;
    }
    pack_chunk(call);
    write_chunk(call);
}

/* Its numbers are packed as they lie, which takes no time worth a task. */
static void send_classification(struct call *call)
{
    struct inference_call *state = call->state;
    const Lockstep__V1__ClassifyResponse *response =
        classification_take(state->classification, &state->error);
    if (!response) return;
    call_write(call, pack_message(&response->base));
    call_finish(call, NULL);
}

static void proceed(struct call *call)
{
    struct inference_call *state = call->state;
    if (state->chunk) {
        write_chunk(call);
    } else if (state->stream) {
        send_next_chunk(call);
    } else if (state->classification) {
        send_classification(call);
    } else if (state->error.kind == ERROR_NONE) {
        call_write(call, grpc_slice_ref(state->answer));
        call_finish(call, NULL);
    }
    if (state->error.kind != ERROR_NONE) fail(call);
}

/* Any thread. */
static void release(struct call *call)
{
    struct inference_call *state = call->state;
    if (state->stream) stream_release(state->stream);
    classification_destroy(state->classification);
    chunk_destroy(state->chunk);
    grpc_slice_unref(state->answer);
    reply_share_set(&state->share, 0);
    state->released = true;
}

/* Every ending comes here: the last message, an error, a cancellation or a deadline. */
static void end(struct call *call)
{
    const struct inference_call *state = call->state;
    if (state->released) return;
    if (call->has_message && !call->finished) report_refusal_of(call, OUTCOME_CANCELLED);
    const size_t bytes = state->share.bytes + (state->stream ? stream_bound_bytes(state->stream) : 0);
    if (bytes > MOST_INLINE_FREED_BYTES ||
        (state->classification && classification_is_heavy(state->classification)))
        call_run_later_task(call, release, LANE_FREEING);
    else
        release(call);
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
    METHOD("GetModel", get_model_request, get_model), METHOD("Classify", classify_request, classify),
};

const struct method_list inference_methods = {methods, COUNT_OF(methods)};
