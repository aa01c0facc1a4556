/* /v1/completions and /v1/chat/completions. Each prompt becomes one request to the engine. */
#include <inttypes.h>
#include <sodium.h>

#include "common/memory.h"
#include "router/http/choice_json.h"
#include "router/http/prompts.h"
#include "router/http/routes.h"

/* docs/api.md lists this. */
enum { MAX_HELD_BYTES = 512 << 20 }; /* Of JSON that cannot be sent yet. */

struct prompt_run {
    struct stream *stream;
    struct prompt_json json;
    uint32_t ended_choices, sent_tokens;
    bool ended;
};

struct completion {
    struct writer writer;
    char id[48];
    int64_t created_unix_seconds;
    struct buffer replay_json;
    struct prompt_run *prompts;
    struct choice_json *choices; /* [prompt_count, choices_each] */
    uint32_t prompt_count, choices_each, ended_prompts;
    size_t held_bytes;
    bool begun;
    uint64_t prompt_tokens, completion_tokens, cached_tokens, drafted_tokens, accepted_tokens;
};

/* ---- Reading the request, on the task pool */

static void adopt_prompts(struct completion *completion, const struct prompts *prompts)
{
    completion->prompts = NEW_ARRAY(struct prompt_run, prompts->count);
    completion->prompt_count = prompts->count;
    completion->choices_each = prompts->items[0].request->returned_count;
    completion->choices = NEW_ARRAY(struct choice_json, (size_t)prompts->count * completion->choices_each);
    buffer_append(&completion->replay_json, buffer_span(&prompts->replay_json));
    for (uint32_t i = 0; i < prompts->count; i++) {
        const struct prompt *prompt = &prompts->items[i];
        prompt_json_init(&completion->prompts[i].json, &completion->writer, prompt->request->prompt,
                         prompt->text);
        completion->prompt_tokens += prompt->request->prompt.count;
    }
}

static bool submit_prompts(struct exchange *exchange, struct prompts *prompts, struct error *err)
{
    const struct completion *completion = exchange->state;
    for (uint32_t i = 0; i < prompts->count; i++) {
        struct prompt_run *run = &completion->prompts[i];
        run->stream = engine_submit(exchange->context->engine, prompts->items[i].request, &exchange->origin,
                                    (struct stream_waker){exchange_wake, exchange}, err);
        prompts->items[i].request = NULL;
        if (!run->stream) return false;
    }
    return true;
}

static bool prepare(struct exchange *exchange, struct json_object *body, struct error *err)
{
    const bool is_chat = exchange->route == &chat_completions_route;
    struct completion *completion = exchange->state = NEW(struct completion);
    completion->writer = (struct writer){
        .shown.is_chat = is_chat, .model = exchange->model, .names = exchange->context->token_names};
    completion->created_unix_seconds = time(NULL);
    uint64_t noise[2];
    randombytes_buf(noise, sizeof noise);
    snprintf(completion->id, sizeof completion->id, "%s-%016" PRIx64 "%016" PRIx64,
             is_chat ? "chatcmpl" : "cmpl", noise[0], noise[1]);
    token_names_prepare(exchange->context->token_names, exchange->model);

    struct prompts prompts = {0};
    const bool ok = prompts_read(&prompts, body, exchange->model, exchange->context->settings->logprobs_mode,
                                 &completion->writer.shown, &exchange->abandoned, err);
    if (ok) adopt_prompts(completion, &prompts);
    engine_begin_batch(exchange->context->engine);
    const bool submitted = ok && submit_prompts(exchange, &prompts, err);
    engine_end_batch(exchange->context->engine);
    prompts_free(&prompts);
    return submitted;
}

static void release(struct exchange *exchange)
{
    struct completion *completion = exchange->state;
    for (uint32_t i = 0; i < completion->prompt_count; i++) {
        if (completion->prompts[i].stream) stream_release(completion->prompts[i].stream);
        prompt_json_free(&completion->prompts[i].json);
    }
    for (size_t i = 0; i < (size_t)completion->prompt_count * completion->choices_each; i++)
        choice_json_free(&completion->choices[i]);
    buffer_free(&completion->replay_json);
    free(completion->choices);
    free(completion->prompts);
    free(completion);
}

/* ---- Writing the reply */

/* Starts `out` anew, up to the bracket that opens the choices. */
static void open_reply(struct completion *completion, struct buffer *out)
{
    const struct writer *writer = &completion->writer;
    const char *chat_object = writer->shown.stream ? "chat.completion.chunk" : "chat.completion";
    buffer_truncate(out, 0);
    buffer_printf(out,
                  "{\"id\":\"%s\",\"object\":\"%s\",\"created\":%" PRId64
                  ",\"system_fingerprint\":\"%s\",\"model\":",
                  completion->id, writer->shown.is_chat ? chat_object : "text_completion",
                  completion->created_unix_seconds, stream_fingerprint(completion->prompts[0].stream));
    json_write_string(out, span_of(writer->model->name));
    if (!completion->begun) buffer_append(out, buffer_span(&completion->replay_json));
    if (writer->shown.is_chat && !completion->begun)
        prompt_json_write(&completion->prompts[0].json, writer, out);
    completion->begun = true;
    buffer_append_string(out, ",\"choices\":[");
}

static void close_with_usage(const struct completion *completion, struct buffer *out)
{
    buffer_printf(out,
                  "],\"usage\":{\"prompt_tokens\":%" PRIu64 ",\"completion_tokens\":%" PRIu64
                  ",\"total_tokens\":%" PRIu64,
                  completion->prompt_tokens, completion->completion_tokens,
                  completion->prompt_tokens + completion->completion_tokens);
    buffer_printf(out, ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRIu64 "}",
                  completion->cached_tokens);
    buffer_printf(out,
                  ",\"completion_tokens_details\":{\"accepted_prediction_tokens\":%" PRIu64
                  ",\"rejected_prediction_tokens\":%" PRIu64 "}}}",
                  completion->accepted_tokens, completion->drafted_tokens - completion->accepted_tokens);
}

static void write_choice(struct completion *completion, size_t index, struct buffer *out)
{
    struct choice_json *choice = &completion->choices[index];
    completion->held_bytes -= choice_json_bytes(choice);
    choice_json_write(choice, &completion->prompts[index / completion->choices_each].json,
                      &completion->writer, index, out);
}

static void send_choice(struct exchange *exchange, size_t index)
{
    struct completion *completion = exchange->state;
    open_reply(completion, &exchange->answer);
    write_choice(completion, index, &exchange->answer);
    if (completion->writer.shown.running_usage)
        close_with_usage(completion, &exchange->answer);
    else
        buffer_append_string(&exchange->answer,
                             completion->writer.shown.stream_usage ? "],\"usage\":null}" : "]}");
    exchange_send_event(exchange, buffer_span(&exchange->answer));
}

static void take_choice_chunk(struct exchange *exchange, struct prompt_run *run, const struct chunk *chunk)
{
    struct completion *completion = exchange->state;
    const struct request *request = stream_request(run->stream);
    /* With best_of, the choices come one after the other, and are numbered by their merit. */
    const uint32_t place =
        request->returned_count < request->branch_count ? run->ended_choices : chunk->index;
    const size_t index = (size_t)(run - completion->prompts) * completion->choices_each + place;
    struct choice_json *choice = &completion->choices[index];
    /* The role goes alone, since OpenAI's helper counts the logprobs of a choice's first chunk twice. */
    if (completion->writer.shown.stream && completion->writer.shown.is_chat && !choice->written)
        send_choice(exchange, index);
    completion->held_bytes -= choice_json_bytes(choice);
    choice_json_add(choice, &run->json, &completion->writer, chunk);
    completion->held_bytes += choice_json_bytes(choice);
    run->ended_choices += chunk->ends_branch;
    run->sent_tokens += (uint32_t)chunk->token_count;
    completion->completion_tokens += chunk->token_count;
    if (completion->writer.shown.stream) send_choice(exchange, index);
}

/* Every choice of a plain reply will repeat what the prompt's chunks add. */
static void take_prompt_chunk(struct completion *completion, struct prompt_run *run,
                              const struct chunk *chunk)
{
    const size_t copies = completion->writer.shown.stream ? 1 : completion->choices_each;
    const size_t before = choice_json_bytes(&run->json.echo) + copies * run->json.logprobs.size;
    prompt_json_add(&run->json, &completion->writer, chunk);
    completion->held_bytes += choice_json_bytes(&run->json.echo) + copies * run->json.logprobs.size - before;
}

static void take_chunk(struct exchange *exchange, struct prompt_run *run, const struct chunk *chunk)
{
    struct completion *completion = exchange->state;
    if (chunk->of_prompt)
        take_prompt_chunk(completion, run, chunk);
    else
        take_choice_chunk(exchange, run, chunk);
    if (!chunk->ends_reply) return;
    run->ended = true;
    completion->ended_prompts++;
    completion->completion_tokens +=
        chunk->usage.completion_tokens - run->sent_tokens; /* What best_of dropped. */
    completion->cached_tokens += chunk->usage.cached_prompt_tokens;
    completion->drafted_tokens += chunk->usage.drafted_tokens;
    completion->accepted_tokens += chunk->usage.accepted_draft_tokens;
}

static void finish(struct exchange *exchange)
{
    struct completion *completion = exchange->state;
    const struct presentation shown = completion->writer.shown;
    open_reply(completion, &exchange->answer);
    for (size_t i = 0; !shown.stream && i < (size_t)completion->prompt_count * completion->choices_each;
         i++) {
        if (i > 0) buffer_append_byte(&exchange->answer, ',');
        write_choice(completion, i, &exchange->answer);
    }
    close_with_usage(completion, &exchange->answer);
    if (!shown.stream) {
        exchange_answer(exchange);
        return;
    }
    if (shown.stream_usage) exchange_send_event(exchange, buffer_span(&exchange->answer));
    exchange_end_events(exchange);
}

/* Takes one chunk of each prompt, and lets other connections have their turn before the next. */
static void proceed(struct exchange *exchange)
{
    struct completion *completion = exchange->state;
    if (exchange_is_backed_up(exchange)) return;
    struct error err = {.kind = ERROR_NONE};
    bool took = false;
    for (uint32_t i = 0; i < completion->prompt_count && err.kind == ERROR_NONE; i++) {
        struct prompt_run *run = &completion->prompts[i];
        struct chunk *chunk = run->ended ? NULL : stream_take(run->stream, &err);
        if (!chunk) continue;
        take_chunk(exchange, run, chunk);
        chunk_destroy(chunk);
        took = true;
        if (completion->held_bytes > MAX_HELD_BYTES)
            error_set(&err, ERROR_INVALID,
                      "the reply would pass the limit of %d MiB; stream it, ask for less, or use gRPC",
                      MAX_HELD_BYTES >> 20);
    }
    if (err.kind != ERROR_NONE)
        exchange_fail(exchange, &err);
    else if (completion->ended_prompts == completion->prompt_count)
        finish(exchange);
    else if (took)
        exchange_wake_later(exchange);
}

const struct route completions_route = {EVHTTP_REQ_POST, "/v1/completions", .prepare = prepare,
                                        .proceed = proceed, .release = release};
const struct route chat_completions_route = {EVHTTP_REQ_POST, "/v1/chat/completions", .prepare = prepare,
                                             .proceed = proceed, .release = release};
