/* POST /admin/weights: lockstep.v1.AdminService/LoadWeights as JSON. */
#include "common/message.h"
#include "router/http/fields.h"
#include "router/http/routes.h"

static bool prepare(struct exchange *exchange, struct json_object *body, struct error *err)
{
    struct span folder = {0};
    uint32_t drain_seconds = 0;
    if (!refuse_other_members(body, "folder drain_seconds ", err) ||
        !json_get_span(body, "folder", &folder, err) ||
        !json_get_u32(body, "drain_seconds", &drain_seconds, err))
        return false;
    Lockstep__V1__LoadWeightsRequest request = LOCKSTEP__V1__LOAD_WEIGHTS_REQUEST__INIT;
    request.folder = message_bytes(folder);
    if (json_member(body, "drain_seconds")) SET_OPTIONAL(&request, drain_seconds, drain_seconds);
    exchange->state = engine_load_weights(exchange->context->engine, &request,
                                          (struct stream_waker){exchange_wake, exchange}, err);
    return exchange->state != NULL;
}

static void proceed(struct exchange *exchange)
{
    struct update_result result;
    struct error err;
    if (update_take(exchange->state, &result, &err)) {
        buffer_printf(&exchange->answer, "{\"system_fingerprint\":\"%s\",\"rounded_values\":%ju}",
                      result.fingerprint.text, (uintmax_t)result.rounded_values);
        exchange_answer(exchange);
    } else if (err.kind != ERROR_NONE) {
        exchange_fail(exchange, &err);
    }
}

static void release(struct exchange *exchange)
{
    update_release(exchange->state);
}

const struct route weights_route = {EVHTTP_REQ_POST,        "/admin/weights",   .prepare = prepare,
                                    .proceed = proceed,     .release = release, .needs_no_model = true,
                                    .needs_admin_key = true};
