/* lockstep.v1.AdminService as JSON: /admin/weights, and the routes by which trainers call vLLM or prime-rl's
 * server for the same. */
#include "common/memory.h"
#include "common/message.h"
#include "router/http/errors.h"
#include "router/http/fields.h"
#include "router/http/routes.h"

static const char TEXT[] = "text/plain; charset=utf-8";

static const struct renaming NO_RENAMINGS[] = {{0}};
static const struct renaming WEIGHT_DIR_NAMES[] = {{"folder:", "weight_dir:"}, {0}};
static const struct renaming ADAPTER_NAMES[] = {{"name:", "lora_name:"}, {"folder:", "lora_path:"}, {0}};

/* ---- A call that waits for the engine */

struct call {
    struct update *update;
    const struct renaming *renamings; /* From the fields of the gRPC API to the body's. */
    struct buffer answer;
    bool shows_result; /* `answer` is the start of an object, which the result's members complete. */
};

/* The caller fills in the rest, and ends with call_began. */
static struct call *call_create(struct exchange *exchange, const struct renaming *renamings)
{
    struct call *call = NEW(struct call);
    call->renamings = renamings;
    exchange->state = call;
    return call;
}

static bool call_began(const struct call *call, struct error *err)
{
    if (!call->update) error_rename(err, call->renamings);
    return call->update != NULL;
}

static struct stream_waker waker_of(struct exchange *exchange)
{
    return (struct stream_waker){exchange_wake, exchange};
}

static void proceed(struct exchange *exchange)
{
    const struct call *call = exchange->state;
    struct update_result result;
    struct error err;
    if (update_take(call->update, &result, &err)) {
        buffer_append(&exchange->answer, buffer_span(&call->answer));
        if (call->shows_result)
            buffer_printf(&exchange->answer, "\"system_fingerprint\":\"%s\",\"rounded_values\":%ju}",
                          result.fingerprint.text, (uintmax_t)result.rounded_values);
        exchange_answer(exchange);
    } else if (err.kind != ERROR_NONE) {
        error_rename(&err, call->renamings);
        exchange_fail(exchange, &err);
    }
}

static void release(struct exchange *exchange)
{
    struct call *call = exchange->state;
    if (call->update) update_release(call->update);
    buffer_free(&call->answer);
    free(call);
}

static bool require_bytes(struct json_object *body, const char *key, ProtobufCBinaryData *out,
                          struct error *err)
{
    struct span text = {0};
    if (!json_get_span(body, key, &text, err)) return false;
    *out = message_bytes(text);
    return text.size > 0 || error_set(err, ERROR_INVALID, "%s: must be given", key);
}

/* ---- Weights */

static bool refuse_nccl(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    return error_set(
        err, ERROR_UNSUPPORTED,
        "%s: this server takes no weights over NCCL or NIXL. Train a LoRA adapter, which goes to "
        "/v1/load_lora_adapter; or save the weights and name their folder to /update_weights as "
        "weight_dir, as prime-rl's filesystem broadcast does; or send them to "
        "AdminService/UploadWeights",
        exchange->route->path);
}

static bool start_loading_weights(struct exchange *exchange, struct call *call, struct json_object *body,
                                  const char *folder_key, struct error *err)
{
    struct span folder = {0};
    uint32_t drain_seconds = 0;
    if (!json_get_span(body, folder_key, &folder, err) ||
        !json_get_u32(body, "drain_seconds", &drain_seconds, err))
        return false;
    Lockstep__V1__LoadWeightsRequest request = LOCKSTEP__V1__LOAD_WEIGHTS_REQUEST__INIT;
    request.folder = message_bytes(folder);
    if (json_member(body, "drain_seconds")) SET_OPTIONAL(&request, drain_seconds, drain_seconds);
    call->shows_result = true;
    call->update = engine_load_weights(exchange->context->engine, &request, waker_of(exchange), err);
    return call_began(call, err);
}

static bool load_weights(struct exchange *exchange, struct json_object *body, struct error *err)
{
    if (!refuse_other_members(body, "folder drain_seconds ", err)) return false;
    struct call *call = call_create(exchange, NO_RENAMINGS);
    buffer_append_string(&call->answer, "{");
    return start_loading_weights(exchange, call, body, "folder", err);
}

/* prime-rl names a folder. vLLM's route of the same path describes tensors that NCCL will bring. */
static bool update_weights(struct exchange *exchange, struct json_object *body, struct error *err)
{
    if (json_member(body, "update_info")) return refuse_nccl(exchange, body, err);
    ProtobufCBinaryData folder;
    if (!refuse_other_members(body, "weight_dir drain_seconds ", err) ||
        !require_bytes(body, "weight_dir", &folder, err))
        return false;
    struct call *call = call_create(exchange, WEIGHT_DIR_NAMES);
    buffer_append_string(&call->answer, "{\"status\":\"ok\",");
    return start_loading_weights(exchange, call, body, "weight_dir", err);
}

/* ---- Adapters */

/* vLLM's words, in plain text. */
static void write_success(struct buffer *out, struct span name, const char *deed)
{
    buffer_printf(out, "Success: LoRA adapter '%.*s' %s successfully.", (int)name.size, name.data, deed);
}

static bool read_adapter(struct json_object *body, Lockstep__V1__LoadAdapterRequest *request,
                         struct error *err)
{
    uint32_t drain_seconds = 0;
    bool either; /* A name that is in use is always replaced, and the tensors' shapes show their layout. */
    if (!refuse_other_members(body, "lora_name lora_path load_inplace is_3d_lora_weight drain_seconds ",
                              err) ||
        !require_bytes(body, "lora_name", &request->name, err) ||
        !require_bytes(body, "lora_path", &request->folder, err) ||
        !json_get_bool(body, "load_inplace", &either, err) ||
        !json_get_bool(body, "is_3d_lora_weight", &either, err) ||
        !json_get_u32(body, "drain_seconds", &drain_seconds, err))
        return false;
    if (json_member(body, "drain_seconds")) SET_OPTIONAL(request, drain_seconds, drain_seconds);
    return true;
}

static bool load_adapter(struct exchange *exchange, struct json_object *body, struct error *err)
{
    Lockstep__V1__LoadAdapterRequest request = LOCKSTEP__V1__LOAD_ADAPTER_REQUEST__INIT;
    if (!read_adapter(body, &request, err)) return false;
    struct call *call = call_create(exchange, ADAPTER_NAMES);
    call->shows_result = exchange->route->content_type != TEXT;
    if (call->shows_result)
        buffer_append_string(&call->answer, "{\"status\":\"ok\",");
    else
        write_success(&call->answer, message_span(request.name), "added");
    call->update = engine_load_adapter(exchange->context->engine, &request, waker_of(exchange), err);
    return call_began(call, err);
}

static bool unload_adapter(struct exchange *exchange, struct json_object *body, struct error *err)
{
    ProtobufCBinaryData name;
    if (!refuse_other_members(body, "lora_name ", err) || !require_bytes(body, "lora_name", &name, err))
        return false;
    struct call *call = call_create(exchange, ADAPTER_NAMES);
    write_success(&call->answer, message_span(name), "removed");
    call->update =
        engine_unload_adapter(exchange->context->engine, message_span(name), waker_of(exchange), err);
    return call_began(call, err);
}

/* ---- Pausing */

/* The default is vLLM's, and not that of the gRPC API. */
static bool read_pause_mode(struct json_object *body, Lockstep__V1__PauseMode *mode, struct error *err)
{
    struct span name = span_of("abort");
    if (!json_get_span(body, "mode", &name, err)) return false;
    *mode = span_is(name, "keep")   ? LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_KEEP
            : span_is(name, "wait") ? LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_WAIT
                                    : LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_ABORT;
    return *mode != LOCKSTEP__V1__PAUSE_MODE__PAUSE_MODE_ABORT || span_is(name, "abort") ||
           error_set(err, ERROR_INVALID, "mode: must be keep, wait or abort");
}

/* clear_cache is there to keep old weights' keys from new requests, which never get those here. */
static bool pause_requests(struct exchange *exchange, struct json_object *body, struct error *err)
{
    Lockstep__V1__PauseMode mode;
    if (!refuse_other_members(body, "mode clear_cache ", err) || !read_pause_mode(body, &mode, err) ||
        !check_query_switch(body, "clear_cache", err))
        return false;
    struct call *call = call_create(exchange, NO_RENAMINGS);
    buffer_append_string(&call->answer, "{\"status\":\"paused\"}");
    call->update = engine_pause(exchange->context->engine, mode, waker_of(exchange), err);
    return call_began(call, err);
}

static bool resume_requests(struct exchange *exchange, struct json_object *body, struct error *err)
{
    if (!refuse_other_members(body, "", err)) return false;
    struct call *call = call_create(exchange, NO_RENAMINGS);
    buffer_append_string(&call->answer, "{\"status\":\"resumed\"}");
    call->update = engine_resume(exchange->context->engine, waker_of(exchange), err);
    return call_began(call, err);
}

#define ADMIN_POST(route_path) EVHTTP_REQ_POST, (route_path), .needs_no_model = true, .needs_admin_key = true
#define CALL(route_path, start) \
    ADMIN_POST(route_path), .prepare = (start), .proceed = proceed, .release = release
#define NCCL(route_path) ADMIN_POST(route_path), .prepare = refuse_nccl, .takes_query = true

const struct route admin_routes[] = {
    {CALL("/admin/weights", load_weights)},

    /* vLLM's. */
    {CALL("/v1/load_lora_adapter", load_adapter), .content_type = TEXT},
    {CALL("/v1/unload_lora_adapter", unload_adapter), .content_type = TEXT},
    {CALL("/pause", pause_requests), .takes_query = true},
    {CALL("/resume", resume_requests), .takes_query = true},
    {NCCL("/init_weight_transfer_engine")},
    {NCCL("/start_weight_update")},
    {NCCL("/finish_weight_update")},

    /* prime-rl's. */
    {CALL("/update_weights", update_weights)},
    {CALL("/load_lora_adapter", load_adapter)},
    {NCCL("/init_broadcaster")},
    {0},
};
