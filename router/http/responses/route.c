/* /v1/responses, without state. Its body becomes a chat completion's, so the two give the same bits. */
#include "router/http/responses/body.h"
#include "router/http/responses/input.h"
#include "router/http/responses/members.h"
#include "router/http/responses/response.h"
#include "router/http/routes.h"
#include "router/request/validate.h"

struct reader {
    const struct exchange *exchange;
    struct json_object *chat;
    struct input input;
    size_t kept_head, dropped; /* The messages that truncation has left out, and those before them. */
    struct presentation shown;
    struct prompts prompts;
};

/* ---- The prompt */

static bool read_without(struct reader *reader, size_t dropped, struct error *err)
{
    struct json_object *all = reader->input.messages, *kept = json_object_new_array();
    for (size_t i = 0; i < json_object_array_length(all); i++)
        if (i < reader->kept_head || i >= reader->kept_head + dropped)
            json_object_array_add(kept, json_object_get(json_object_array_get_idx(all, i)));
    json_object_object_add(reader->chat, "messages", kept);
    reader->dropped = dropped;
    reader->shown = (struct presentation){.is_chat = true};
    prompts_free(&reader->prompts);
    return prompts_read(&reader->prompts, reader->chat, reader->exchange->model,
                        reader->exchange->context->settings, &reader->shown, err);
}

/* Of the last reading, which has failed unless it `was_read`. */
static bool is_too_long(const struct reader *reader, bool was_read, const struct error *err)
{
    if (!was_read) return strstr(err->message, CONTEXT_EXCEEDED) != NULL;
    const uint64_t output_tokens = json_object_get_uint64(json_member(reader->chat, "max_tokens"));
    return reader->prompts.items[0].request->prompt.count + MAX(output_tokens, 1) >
           reader->exchange->model->context_tokens;
}

/* The instructions stay, and what is left begins with a user's message, so no result loses its call. */
static void list_cuts(struct reader *reader, struct id_list *cuts)
{
    struct json_object *messages = reader->input.messages;
    for (size_t i = 0; i < json_object_array_length(messages); i++) {
        const struct span role = json_span(json_member(json_object_array_get_idx(messages, i), "role"));
        if (i == reader->kept_head && (span_is(role, "system") || span_is(role, "developer")))
            reader->kept_head++;
        else if (i > reader->kept_head && span_is(role, "user"))
            id_list_push(cuts, (uint32_t)(i - reader->kept_head));
    }
}

/* Drops the fewest turns that make room, or if none do, all but the last. */
static bool read_truncated(struct reader *reader, struct error *err)
{
    struct id_list cuts = {0};
    list_cuts(reader, &cuts);
    size_t low = 0, high = cuts.count > 0 ? cuts.count - 1 : 0;
    while (low < high && !work_is_cancelled()) {
        const size_t middle = low + (high - low) / 2;
        if (is_too_long(reader, read_without(reader, cuts.ids[middle], err), err))
            low = middle + 1;
        else
            high = middle;
    }
    const bool ok = read_without(reader, cuts.count > 0 ? cuts.ids[low] : 0, err);
    id_list_free(&cuts);
    return ok;
}

static bool read_prompt(struct reader *reader, bool may_truncate, struct error *err)
{
    const bool was_read = read_without(reader, 0, err);
    return may_truncate && is_too_long(reader, was_read, err) ? read_truncated(reader, err) : was_read;
}

/* ---- The route */

static bool submit(struct exchange *exchange, struct json_object *body, struct reader *reader,
                   struct error *err)
{
    exchange->state = response_create(exchange, body, reader->shown, &reader->prompts, err);
    if (!exchange->state) return false;
    struct prompt *prompt = &reader->prompts.items[0];
    struct stream *stream = engine_submit(exchange->context->engine, prompt->request, &exchange->origin,
                                          (struct stream_waker){exchange_wake, exchange}, err);
    prompt->request = NULL;
    if (!stream) return false;
    response_attach(exchange->state, stream);
    exchange->is_heavy = stream_bound_bytes(stream) > MOST_INLINE_FREED_BYTES;
    return true;
}

/* Names the member of a response where the error names a chat's. Returns false. */
static bool rename_member(const struct reader *reader, struct error *err)
{
    name_for_responses(err);
    const char *rest = err->message;
    size_t message;
    if (!skip_indexed(&rest, "messages", &message)) return false;
    struct buffer own = {0};
    input_write_path(&reader->input, message + (message < reader->kept_head ? 0 : reader->dropped), rest,
                     &own);
    error_set(err, err->kind, "%s", own.data);
    buffer_free(&own);
    return false;
}

static bool prepare(struct exchange *exchange, struct json_object *body, struct error *err)
{
    struct reader reader = {.exchange = exchange, .chat = chat_body_of(body, err)};
    bool ok = reader.chat && input_read(&reader.input, body, err);
    if (ok && !(read_prompt(&reader, allows_truncation(body), err) && submit(exchange, body, &reader, err)))
        ok = rename_member(&reader, err);
    prompts_free(&reader.prompts);
    input_free(&reader.input);
    json_object_put(reader.chat);
    return ok;
}

static bool build(struct exchange *exchange, struct turn *turn, struct error *err)
{
    return response_build(exchange->state, turn, err);
}

static void release(struct exchange *exchange)
{
    response_destroy(exchange->state);
}

const struct route responses_route = {EVHTTP_REQ_POST, "/v1/responses",    .prepare = prepare,
                                      .build = build,  .release = release, .writes_last_event = true};
