/* /v1/completions, /v1/chat/completions and /inference/v1/generate. Each prompt becomes one request to the
 * engine. */
#include "router/http/completion_reply.h"
#include "router/http/routes.h"
#include "router/http/token_body.h"

static bool submit_prompts(struct exchange *exchange, struct prompts *prompts, struct error *err)
{
    for (uint32_t i = 1; i < prompts->count; i++)
        request_lead(prompts->items[0].request, prompts->items[i].request);
    size_t bound_bytes = 0;
    for (uint32_t i = 0; i < prompts->count; i++) {
        if (!check_not_cancelled(err)) return false;
        struct stream *stream =
            engine_submit(exchange->context->engine, prompts->items[i].request, &exchange->origin,
                          (struct stream_waker){exchange_wake, exchange}, err);
        prompts->items[i].request = NULL;
        if (!stream) return false;
        bound_bytes += stream_bound_bytes(stream);
        completion_attach(exchange->state, i, stream);
    }
    exchange->is_heavy = bound_bytes > MOST_INLINE_FREED_BYTES || prompts->count > MOST_INLINE_FREED_STREAMS;
    return true;
}

static bool start(struct exchange *exchange, struct json_object *body, struct presentation shown,
                  struct span id, struct error *err)
{
    struct prompts prompts = {0};
    if (prompts_read(&prompts, body, exchange->model, exchange->context->settings, &shown, err))
        exchange->state = completion_create(exchange, shown, id, &prompts, err);
    engine_begin_batch(exchange->context->engine);
    const bool submitted = exchange->state && submit_prompts(exchange, &prompts, err);
    engine_end_batch(exchange->context->engine);
    prompts_free(&prompts);
    return submitted;
}

static bool prepare(struct exchange *exchange, struct json_object *body, struct error *err)
{
    const struct presentation shown = {.is_chat = exchange->route == &chat_completions_route};
    return start(exchange, body, shown, (struct span){0}, err);
}

static bool prepare_tokens(struct exchange *exchange, struct json_object *body, struct error *err)
{
    struct span id = {0};
    struct json_object *completion = completion_body_of(body, &id, err);
    if (!completion) return false;
    const bool started = start(exchange, completion, (struct presentation){.is_tokens = true}, id, err);
    if (!started) name_for_tokens(body, err);
    json_object_put(completion);
    return started;
}

static bool build(struct exchange *exchange, struct turn *turn, struct error *err)
{
    return completion_build(exchange->state, turn, err);
}

static void release(struct exchange *exchange)
{
    completion_destroy(exchange->state);
}

const struct route completions_route = {EVHTTP_REQ_POST, "/v1/completions", .prepare = prepare,
                                        .build = build, .release = release};
const struct route chat_completions_route = {EVHTTP_REQ_POST, "/v1/chat/completions", .prepare = prepare,
                                             .build = build, .release = release};
const struct route tokens_route = {EVHTTP_REQ_POST, "/inference/v1/generate", .prepare = prepare_tokens,
                                   .build = build, .release = release};
