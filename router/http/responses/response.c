#include "router/http/responses/response.h"

#include <inttypes.h>
#include <sodium.h>

#include "common/memory.h"
#include "router/http/constraint_fields.h"
#include "router/http/errors.h"
#include "router/http/reply_size.h"
#include "router/http/responses/body.h"
#include "router/http/responses/items.h"
#include "router/http/responses/members.h"

enum { FRAME_WORK = 16, COPIED_BYTES_PER_WORK = 1024 };

/* Each is a step of its own, so that a stream's client can read a long one before the next is spelled. */
enum stage { STAGE_CREATED, STAGE_IN_PROGRESS, STAGE_OUTPUT, STAGE_LAST_ITEM, STAGE_RESULT, STAGE_OVER };

struct response {
    struct exchange *exchange;
    struct writer writer;
    struct events events;
    char id[33];
    int64_t created_unix_seconds;
    struct rope settings; /* The members that repeat the request, and those that replay it. */
    enum stage stage;

    struct stream *stream;
    struct chunk *chunk; /* The one that is being spelled. */
    size_t spelled_tokens;

    struct prompt_json prompt;
    struct items items;
    struct rope ids;
    struct experts_json experts;
    struct usage usage;
    bool was_cut;
    uint64_t least_bytes; /* What it is sure to come to. */
};

/* ---- Its size */

/* A stream holds as much as a plain reply, since its last event has the whole response. */
static bool count_memory(struct response *response, size_t copied_bytes, struct error *err)
{
    const uint64_t known_bytes = rope_size(&response->settings) + prompt_json_bytes(&response->prompt) +
                                 rope_size(&response->prompt.experts.text) + items_bytes(&response->items) +
                                 rope_size(&response->ids) + rope_size(&response->experts.text);
    const uint64_t held_bytes = MAX(known_bytes, response->least_bytes);
    if (held_bytes > MAX_HELD_BYTES)
        return error_set(err, ERROR_INVALID,
                         "the response would pass the limit of %d MiB; ask for less, or stream a chat",
                         MAX_HELD_BYTES >> 20);
    return reply_share_ask(&response->exchange->share, sizeof *response + held_bytes + copied_bytes, err);
}

/* ---- Its life */

struct response *response_create(struct exchange *exchange, struct json_object *body,
                                 struct presentation shown, const struct prompts *prompts, struct error *err)
{
    const struct request *request = prompts->items[0].request;
    struct response *response = NEW(struct response);
    *response = (struct response){
        .exchange = exchange,
        .writer = writer_for(request, shown, exchange->model, exchange->context->token_names),
        .events.exchange = exchange,
        .created_unix_seconds = time(NULL),
        .stage = shown.stream ? STAGE_CREATED : STAGE_OUTPUT,
        .items = {.writer = &response->writer,
                  .events = shown.stream ? &response->events : NULL,
                  .id_stem = response->id},
    };
    unsigned char noise[sizeof response->id / 2];
    randombytes_buf(noise, sizeof noise);
    sodium_bin2hex(response->id, sizeof response->id, noise, sizeof noise);
    token_names_prepare(exchange->context->token_names, exchange->model);
    exchange->has_events = shown.stream;
    exchange->share.assured_bytes = ASSURED_BYTES;

    rope_append(&response->settings, buffer_span(&prompts->replay_json));
    write_settings(body, &response->settings);
    prompt_json_init(&response->prompt, &response->writer, request->prompt, (struct span){0}, 1);
    response->least_bytes = least_prompt_row_bytes(&shown, request) +
                            least_prompt_expert_bytes(&response->writer, request) +
                            least_output_bytes(&response->writer, request);
    if (count_memory(response, 0, err)) return response;
    response_destroy(response);
    return NULL;
}

void response_attach(struct response *response, struct stream *stream)
{
    response->stream = stream;
}

void response_destroy(struct response *response)
{
    if (response->stream) stream_release(response->stream);
    chunk_destroy(response->chunk);
    prompt_json_free(&response->prompt);
    items_free(&response->items);
    experts_json_free(&response->experts);
    rope_free(&response->ids);
    rope_free(&response->settings);
    free(response);
}

/* ---- The object */

/* Up to its settings, which the caller adds. In a stream it lies in an event of the type `response.EVENT`. */
static struct rope *open_object(struct response *response, const char *event, const char *status)
{
    struct rope *out = &response->exchange->built;
    if (response->writer.shown.stream)
        buffer_append_string(rope_tail(event_begin(&response->events, "response.", event)), ",\"response\":");
    buffer_printf(rope_tail(out),
                  "{\"id\":\"resp_%s\",\"object\":\"response\",\"created_at\":%" PRId64
                  ",\"status\":\"%s\",\"system_fingerprint\":\"%s\",\"model\":",
                  response->id, response->created_unix_seconds, status, stream_fingerprint(response->stream));
    json_write_string(rope_tail(out), response->writer.model_name);
    return out;
}

static void close_object(struct response *response)
{
    buffer_append_byte(rope_tail(&response->exchange->built), '}');
    if (response->writer.shown.stream) event_end(&response->events);
}

#define NO_RESULT ",\"output\":[],\"usage\":null,\"incomplete_details\":null"

static void send_opening(struct response *response, const char *event)
{
    struct rope *out = open_object(response, event, "in_progress");
    rope_copy(out, &response->settings);
    buffer_append_string(rope_tail(out), NO_RESULT ",\"error\":null");
    close_object(response);
}

/* The first event also has the "error" of the other routes, at which OpenAI's clients raise. */
static void send_failure(struct response *response, const struct error *err)
{
    struct buffer message = {0}, usual = {0};
    json_write_string(&message, span_of(err->message));
    write_error(&usual, err);
    buffer_printf(rope_tail(event_begin(&response->events, "error", "")),
                  ",\"code\":\"server_error\",\"param\":null,\"message\":%s,%.*s", message.data,
                  (int)usual.size - 2, usual.data + 1);
    event_end(&response->events);

    struct rope *out = open_object(response, "failed", "failed");
    rope_move(out, &response->settings);
    buffer_printf(rope_tail(out), NO_RESULT ",\"error\":{\"code\":\"server_error\",\"message\":%s}",
                  message.data);
    close_object(response);
    buffer_free(&message);
    buffer_free(&usual);
}

static void write_usage(const struct usage *usage, struct buffer *out)
{
    buffer_printf(out, ",\"usage\":{\"input_tokens\":%u,\"output_tokens\":%u,\"total_tokens\":%u",
                  usage->prompt_tokens, usage->completion_tokens,
                  usage->prompt_tokens + usage->completion_tokens);
    buffer_printf(out,
                  ",\"input_tokens_details\":{\"cached_tokens\":%u,\"cache_write_tokens\":0}"
                  ",\"output_tokens_details\":{\"reasoning_tokens\":%u}}",
                  usage->cached_prompt_tokens, usage->reasoning_tokens);
}

static void move_list(const char *name, struct rope *list, struct rope *out)
{
    buffer_printf(rope_tail(out), ",\"%s\":[", name);
    rope_move(out, list);
    buffer_append_byte(rope_tail(out), ']');
}

static void write_extensions(struct response *response, struct rope *out)
{
    const struct writer *writer = &response->writer;
    prompt_json_write(&response->prompt, writer, out);
    if (writer->shown.token_ids) move_list("token_ids", &response->ids, out);
    if (!writer->shown.routed_experts) return;
    experts_json_follow(&response->experts, &response->prompt.experts);
    buffer_append_string(rope_tail(out), ",\"routed_experts\":");
    experts_json_write(&response->experts, &response->prompt.experts.text, &writer->model->sparsity, out);
}

static void write_result(struct response *response)
{
    const char *status = response->was_cut ? "incomplete" : "completed";
    struct rope *out = open_object(response, status, status);
    rope_move(out, &response->settings);
    if (response->was_cut)
        buffer_append_string(rope_tail(out), ",\"incomplete_details\":{\"reason\":\"max_output_tokens\"}");
    else
        buffer_printf(rope_tail(out), ",\"incomplete_details\":null,\"completed_at\":%" PRId64,
                      (int64_t)time(NULL));
    buffer_append_string(rope_tail(out), ",\"error\":null");
    move_list("output", &response->items.closed, out);
    write_usage(&response->usage, rope_tail(out));
    write_extensions(response, out);
    close_object(response);
}

/* ---- Steps */

struct cost {
    size_t work, copied_bytes;
};

static bool has_token_left(const struct response *response)
{
    return !response->chunk->of_prompt && response->spelled_tokens < response->chunk->token_count;
}

static struct cost next_cost(const struct response *response)
{
    const struct chunk *chunk = response->chunk;
    const size_t token = response->spelled_tokens;
    if (response->stage < STAGE_OUTPUT) return (struct cost){FRAME_WORK, rope_size(&response->settings)};
    if (response->stage > STAGE_OUTPUT)
        return (struct cost){FRAME_WORK, items_end_copied_bytes(&response->items)};
    if (has_token_left(response))
        return (struct cost){items_add_work(chunk, token),
                             items_add_copied_bytes(&response->items, chunk, token)};
    const bool is_spelled = chunk->of_prompt || response->writer.shown.routed_experts;
    return (struct cost){.work = is_spelled ? chunk_json_work(&response->writer, chunk) : 1};
}

static void take_token(struct response *response)
{
    const size_t token = response->spelled_tokens++;
    if (response->writer.shown.token_ids)
        buffer_printf(rope_next_item(&response->ids), "%u", response->chunk->tokens[token].id);
    items_add(&response->items, response->chunk, token);
}

static void finish_chunk(struct response *response)
{
    struct chunk *chunk = response->chunk;
    if (chunk->of_prompt) {
        prompt_json_add(&response->prompt, &response->writer, chunk);
    } else if (response->writer.shown.routed_experts) {
        experts_json_follow(&response->experts, &response->prompt.experts);
        experts_json_add(&response->experts, &response->writer.model->sparsity, chunk);
    }
    response->was_cut |= chunk->finish_reason == FINISH_LENGTH;
    response->usage = chunk->usage;
    if (chunk->ends_reply) response->stage++;
    chunk_destroy(chunk);
    response->chunk = NULL;
    response->spelled_tokens = 0;
}

static void take_step(struct response *response)
{
    switch (response->stage) {
    case STAGE_CREATED: send_opening(response, "created"); break;
    case STAGE_IN_PROGRESS: send_opening(response, "in_progress"); break;
    case STAGE_OUTPUT: (has_token_left(response) ? take_token : finish_chunk)(response); return;
    case STAGE_LAST_ITEM: items_end(&response->items, response->was_cut); break;
    case STAGE_RESULT: write_result(response); break;
    case STAGE_OVER: return;
    }
    response->stage++;
}

/* Even the first event waits for a chunk, which tells the fingerprint. Until then a failure has a status. */
static bool take_steps(struct response *response, struct turn *turn, struct error *err)
{
    err->kind = ERROR_NONE;
    while (response->stage != STAGE_OVER) {
        if (response->stage <= STAGE_OUTPUT && !response->chunk) {
            response->chunk = stream_take(response->stream, err);
            if (!response->chunk) return err->kind == ERROR_NONE;
        }
        const struct cost cost = next_cost(response);
        const size_t work = cost.work + cost.copied_bytes / COPIED_BYTES_PER_WORK;
        const bool backed_up = rope_size(&response->exchange->built) > PIECE_BYTES;
        if (!(backed_up ? turn_defer : turn_afford)(turn, work)) return true;
        if (!count_memory(response, cost.copied_bytes, err)) return false;
        take_step(response);
    }
    turn->ends_reply = true;
    return true;
}

bool response_build(struct response *response, struct turn *turn, struct error *err)
{
    if (take_steps(response, turn, err)) return true;
    if (response->writer.shown.has_structured_outputs) blame_structured_outputs(err);
    name_for_responses(err);
    if (response->events.count > 0) send_failure(response, err);
    return false;
}
