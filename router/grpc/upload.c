/* AdminService.UploadWeights. A task writes one message to the spool while the next arrives. No further one
 * is read until then, so HTTP/2's window holds the client to the disk's pace. */
#include <grpc/byte_buffer_reader.h>

#include "common/cancel.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/grpc/admin.h"
#include "router/grpc/services.h"

/* docs/weights.md lists it. */
enum { MAX_UPLOADS = 8 };

/* Field 2, with a length. */
enum { DATA_TAG = 2 << 3 | 2 };

/* A slow disk then delays only requests that are slow anyway. */
static const enum lane WRITING_LANE = LANE_LARGE_REQUESTS;

enum phase {
    PHASE_RECEIVING,
    PHASE_ENDED, /* The client has closed its side, or has cancelled and CALL_CLOSED is about to say so. */
    PHASE_LOADING,
    PHASE_FAILED,
};

struct upload_call {
    enum phase phase;
    bool is_counted;

    /* While a task runs, these are its own: */
    struct taken_message message;
    struct upload *upload; /* Until the engine has it. */
    struct update *update;
    struct error error;
};

/* ---- On the task pool */

/* Gives the pieces of the bytes where they lie, for the caller to free. */
static struct iovec *list_pieces(grpc_byte_buffer *bytes, size_t *count)
{
    struct iovec *pieces = NULL;
    size_t capacity = 0;
    grpc_byte_buffer_reader reader;
    *count = 0;
    if (!grpc_byte_buffer_reader_init(&reader, bytes)) return NULL;
    for (grpc_slice *slice; grpc_byte_buffer_reader_peek(&reader, &slice);) {
        RESERVE(pieces, capacity, *count + 1);
        pieces[(*count)++] = (struct iovec){GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice)};
    }
    grpc_byte_buffer_reader_destroy(&reader);
    return pieces;
}

/* Removes the first byte that is left, or gives -1. */
static int take_byte(struct iovec *pieces, size_t count)
{
    for (struct iovec *piece = pieces; piece < pieces + count; piece++) {
        if (piece->iov_len == 0) continue;
        const uint8_t *start = piece->iov_base;
        *piece = (struct iovec){(void *)(start + 1), piece->iov_len - 1};
        return *start;
    }
    return -1;
}

/* Whether a message of `bytes` has nothing but `data`, which is then all that the pieces hold. */
static bool strip_to_data(struct iovec *pieces, size_t count, size_t bytes)
{
    if (count == 0 || take_byte(pieces, count) != DATA_TAG) return false;
    size_t length = 0;
    for (size_t digits = 0; digits < 5; digits++) {
        const int byte = take_byte(pieces, count);
        if (byte < 0) return false;
        length |= (size_t)(byte & 0x7f) << 7 * digits;
        if (byte < 0x80) return 1 + digits + 1 + length == bytes;
    }
    return false;
}

static bool open_upload(struct call *call, const Lockstep__V1__UploadHeader *header, struct error *err)
{
    struct upload_call *state = call->state;
    if (state->upload)
        return !header || error_set(err, ERROR_INVALID, "header: only the first message may have one");
    if (!header) return error_set(err, ERROR_INVALID, "header: the first message must have one");
    state->upload = upload_begin(call->context->spool, header, err);
    return state->upload != NULL;
}

static bool unpack_and_store(struct call *call, struct error *err)
{
    struct upload_call *state = call->state;
    struct arena arena = {0};
    const Lockstep__V1__UploadWeightsRequest *request =
        unpack_message(state->message.bytes, MAX_REQUEST_BYTES,
                       &lockstep__v1__upload_weights_request__descriptor, &arena, err);
    const bool ok =
        request && open_upload(call, request->header, err) &&
        upload_write(state->upload, &(struct iovec){request->data.data, request->data.len}, 1, err);
    arena_free(&arena);
    return ok;
}

static void store_message(struct call *call)
{
    struct upload_call *state = call->state;
    const size_t bytes = grpc_byte_buffer_length(state->message.bytes);
    size_t count;
    struct iovec *pieces = list_pieces(state->message.bytes, &count);
    /* Unpacking would copy the data twice. */
    if (state->upload && bytes <= MAX_REQUEST_BYTES && strip_to_data(pieces, count, bytes))
        upload_write(state->upload, pieces, count, &state->error);
    else
        unpack_and_store(call, &state->error);
    free(pieces);
    taken_message_drop(&state->message);
}

static void hand_over(struct call *call)
{
    struct upload_call *state = call->state;
    if (!upload_end(state->upload, &state->error) || !check_not_cancelled(&state->error)) return;
    state->update =
        engine_load_upload(call->context->engine, state->upload, admin_waker(call), &state->error);
    state->upload = NULL;
}

static void await_removal(struct call *call)
{
    spool_await_removals(call->context->spool);
}

/* ---- On the server's thread */

static void release(struct call *call)
{
    struct upload_call *state = call->state;
    taken_message_drop(&state->message);
    upload_destroy(state->upload);
    if (state->update) update_release(state->update);
    call->context->uploads -= state->is_counted;
    *state = (struct upload_call){.phase = state->phase, .error = state->error};
}

/* The client hears of it once nothing is left of the upload. */
static void fail(struct call *call)
{
    struct upload_call *state = call->state;
    state->phase = PHASE_FAILED;
    release(call);
    call_run_later_task(call, await_removal, WRITING_LANE);
}

static void answer(struct call *call)
{
    struct upload_call *state = call->state;
    struct update_result result;
    if (update_take(state->update, &result, &state->error)) {
        release(call);
        call_write(call, admin_pack_result(&result));
        call_finish(call, NULL);
    } else if (state->error.kind != ERROR_NONE) {
        fail(call);
    }
}

static void receive(struct call *call)
{
    struct upload_call *state = call->state;
    if (call->has_message) {
        state->message = call_take_message(call);
        call_run_later_task(call, store_message, WRITING_LANE);
        call_read(call);
    } else if (call->has_ended) {
        state->phase = PHASE_ENDED;
        call_wake(call);
    }
}

static bool admit(struct call *call, struct error *err)
{
    struct upload_call *state = call->state;
    if (!call->context->spool)
        return error_set(err, ERROR_UNSUPPORTED, "this server takes no uploads; start it with --spool-dir");
    if (!call->has_message) return error_set(err, ERROR_INVALID, "message: none was sent");
    if (call->context->uploads == MAX_UPLOADS)
        return error_set(err, ERROR_UNAVAILABLE, "the server is full: %d uploads are open", MAX_UPLOADS);
    call->context->uploads++;
    state->is_counted = true;
    return true;
}

static void proceed(struct call *call)
{
    struct upload_call *state = call->state;
    if (state->phase == PHASE_FAILED || (!state->is_counted && !admit(call, &state->error))) {
        call_finish(call, &state->error);
    } else if (state->error.kind != ERROR_NONE) {
        fail(call);
    } else if (state->phase == PHASE_RECEIVING) {
        receive(call);
    } else if (state->phase == PHASE_ENDED) {
        state->phase = PHASE_LOADING;
        call_run_later_task(call, hand_over, WRITING_LANE);
    } else {
        answer(call);
    }
}

static const struct method methods[] = {
    {"/lockstep.v1.AdminService/UploadWeights", sizeof(struct upload_call), .needs_admin_key = true,
     .reads_ahead = true, .on_ready = proceed, .on_close = release},
};

const struct method_list upload_methods = {methods, COUNT_OF(methods)};
