#include "router/http/completion_reply.h"

#include <inttypes.h>
#include <sodium.h>

#include "common/memory.h"
#include "router/http/constraint_fields.h"
#include "router/http/reply_size.h"

enum {
    /* Past this much of half-spelled prompts, a stream spells one at a time. The others' requests pause. */
    MOST_SPELLED_BYTES = 32 << 20,
    CHOICE_FRAME_BYTES = 128, /* About what surrounds a choice's text and lists. */
};

struct prompt_run {
    struct stream *stream;
    struct chunk *next; /* Taken from the stream, but left for a later turn. */
    struct prompt_json json;
    size_t spelled_bytes; /* What its prompt's chunks have added to `json`. */
    uint32_t spelled_tokens, ended_choices, sent_tokens, sent_reasoning_tokens;
    bool ended;
};

struct completion {
    struct exchange *exchange;
    struct writer writer;
    struct buffer id_json;
    int64_t created_unix_seconds;
    const char *fingerprint; /* That of all its streams, once any has given a chunk. */
    struct buffer replay_json;
    struct prompt_run *prompts;
    struct choice_json *choices; /* [prompt_count, choices_each] */
    uint32_t prompt_count, choices_each, ended_prompts;
    uint32_t next_prompt;   /* Whose turn it is. */
    size_t written_choices; /* Of a plain reply. */
    bool begun;
    uint64_t prompt_tokens, completion_tokens, reasoning_tokens;
    uint64_t cached_tokens, drafted_tokens, accepted_tokens;

    size_t fixed_bytes;     /* What it holds from the start. */
    size_t spelled_bytes;   /* Of all its prompts. */
    size_t undecided_bytes; /* Of all its choices. */
    /* Of a plain reply, with every copy of a prompt: a bound from the start, and what is known by now. */
    uint64_t least_bytes, known_bytes;
};

static size_t choice_count(const struct completion *completion)
{
    return (size_t)completion->prompt_count * completion->choices_each;
}

/* ---- Its size */

static uint32_t prompt_copies(const struct completion *completion)
{
    return prompt_json_copies(&completion->writer.shown, completion->choices_each);
}

/* Checks the limits, and makes the share fit. `prompt_bytes` is what some prompt's JSON is expected to take.
 */
static bool count_memory(struct completion *completion, uint64_t prompt_bytes, struct error *err)
{
    const struct presentation *shown = &completion->writer.shown;
    const uint64_t held_bytes = shown->stream ? completion->spelled_bytes + completion->undecided_bytes
                                              : MAX(completion->least_bytes, completion->known_bytes);
    if (!shown->stream && held_bytes > MAX_HELD_BYTES) return refuse_reply_size(shown, prompt_bytes, err);
    return reply_share_ask(&completion->exchange->share, completion->fixed_bytes + held_bytes, err);
}

static bool count_prompt(struct completion *completion, const struct prompt_run *run,
                         const struct request *request, struct error *err)
{
    const struct presentation *shown = &completion->writer.shown;
    const uint64_t known_bytes = prompt_json_bytes(&run->json),
                   row_bytes = least_prompt_row_bytes(shown, request),
                   expert_bytes = least_prompt_expert_bytes(&completion->writer, request);
    if (row_bytes + expert_bytes > MAX_HELD_BYTES)
        return refuse_reply_size(shown, row_bytes + expert_bytes, err);
    completion->fixed_bytes += sizeof *run + known_bytes + prompt_json_other_bytes(&run->json);
    completion->known_bytes += prompt_copies(completion) * known_bytes;
    completion->least_bytes +=
        prompt_copies(completion) * (known_bytes + row_bytes) +
        completion->choices_each * (expert_bytes + least_output_bytes(&completion->writer, request));
    return count_memory(completion, row_bytes + expert_bytes, err);
}

/* ---- Its life */

static bool adopt_prompts(struct completion *completion, const struct prompts *prompts, struct error *err)
{
    completion->prompts = NEW_ARRAY(struct prompt_run, prompts->count);
    completion->prompt_count = prompts->count;
    completion->choices_each = prompts->items[0].request->returned_count;
    completion->choices = NEW_ARRAY(struct choice_json, choice_count(completion));
    completion->fixed_bytes = choice_count(completion) * (sizeof *completion->choices + CHOICE_FRAME_BYTES);
    buffer_append(&completion->replay_json, buffer_span(&prompts->replay_json));
    for (uint32_t i = 0; i < prompts->count; i++) {
        const struct request *request = prompts->items[i].request;
        prompt_json_init(&completion->prompts[i].json, &completion->writer, request->prompt,
                         prompts->items[i].text, completion->choices_each);
        completion->prompt_tokens += request->prompt.count;
        if (!check_not_cancelled(err) || !count_prompt(completion, &completion->prompts[i], request, err))
            return false;
    }
    return true;
}

static void write_id(struct buffer *out, const struct presentation *shown, struct span given)
{
    if (given.size > 0) {
        json_write_string(out, given);
        return;
    }
    uint64_t noise[2];
    randombytes_buf(noise, sizeof noise);
    buffer_printf(out, "\"%s-%016" PRIx64 "%016" PRIx64 "\"", shown->is_chat ? "chatcmpl" : "cmpl", noise[0],
                  noise[1]);
}

struct completion *completion_create(struct exchange *exchange, struct presentation shown, struct span id,
                                     const struct prompts *prompts, struct error *err)
{
    struct completion *completion = NEW(struct completion);
    completion->exchange = exchange;
    completion->writer =
        writer_for(prompts->items[0].request, shown, exchange->model, exchange->context->token_names);
    completion->created_unix_seconds = time(NULL);
    write_id(&completion->id_json, &shown, id);
    token_names_prepare(exchange->context->token_names, exchange->model);
    exchange->has_events = shown.stream;
    exchange->share.assured_bytes = ASSURED_BYTES;
    if (adopt_prompts(completion, prompts, err)) return completion;
    completion_destroy(completion);
    return NULL;
}

void completion_attach(struct completion *completion, uint32_t prompt, struct stream *stream)
{
    completion->prompts[prompt].stream = stream;
}

void completion_destroy(struct completion *completion)
{
    /* The last first, or the scheduler would start those that wait in the place of those that leave. */
    for (uint32_t i = completion->prompt_count; i-- > 0;)
        if (completion->prompts[i].stream) stream_release(completion->prompts[i].stream);
    for (uint32_t i = 0; i < completion->prompt_count; i++) {
        chunk_destroy(completion->prompts[i].next);
        prompt_json_free(&completion->prompts[i].json);
    }
    for (size_t i = 0; i < choice_count(completion); i++) choice_json_free(&completion->choices[i]);
    buffer_free(&completion->id_json);
    buffer_free(&completion->replay_json);
    free(completion->choices);
    free(completion->prompts);
    free(completion);
}

/* ---- What surrounds the choices */

static struct buffer *output(const struct completion *completion)
{
    return rope_tail(&completion->exchange->built);
}

/* Up to the bracket that opens the choices. */
static void open_reply(struct completion *completion)
{
    const struct writer *writer = &completion->writer;
    const char *chat_object = writer->shown.stream ? "chat.completion.chunk" : "chat.completion";
    if (writer->shown.stream) exchange_begin_event(completion->exchange);
    struct buffer *out = output(completion);
    if (writer->shown.is_tokens)
        buffer_printf(out, "{\"request_id\":%s", completion->id_json.data);
    else
        buffer_printf(out, "{\"id\":%s,\"object\":\"%s\"", completion->id_json.data,
                      writer->shown.is_chat ? chat_object : "text_completion");
    buffer_printf(out, ",\"created\":%" PRId64 ",\"system_fingerprint\":\"%s\",\"model\":",
                  completion->created_unix_seconds, completion->fingerprint);
    json_write_string(out, writer->model_name);
    if (!completion->begun) buffer_append(out, buffer_span(&completion->replay_json));
    if (shows_prompt_once(&writer->shown) && !completion->begun)
        prompt_json_write(&completion->prompts[0].json, writer, &completion->exchange->built);
    completion->begun = true;
    buffer_append_string(output(completion), ",\"choices\":[");
}

static void write_usage(const struct completion *completion, struct buffer *out)
{
    buffer_printf(out,
                  ",\"usage\":{\"prompt_tokens\":%" PRIu64 ",\"completion_tokens\":%" PRIu64
                  ",\"total_tokens\":%" PRIu64,
                  completion->prompt_tokens, completion->completion_tokens,
                  completion->prompt_tokens + completion->completion_tokens);
    buffer_printf(out, ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRIu64 "}",
                  completion->cached_tokens);
    buffer_printf(out,
                  ",\"completion_tokens_details\":{\"accepted_prediction_tokens\":%" PRIu64
                  ",\"rejected_prediction_tokens\":%" PRIu64 ",\"reasoning_tokens\":%" PRIu64 "}}",
                  completion->accepted_tokens, completion->drafted_tokens - completion->accepted_tokens,
                  completion->reasoning_tokens);
}

static void close_reply(const struct completion *completion, bool with_usage)
{
    struct buffer *out = output(completion);
    buffer_append_byte(out, ']');
    if (with_usage)
        write_usage(completion, out);
    else if (completion->writer.shown.stream_usage)
        buffer_append_string(out, ",\"usage\":null");
    buffer_append_byte(out, '}');
    if (completion->writer.shown.stream) exchange_end_event(completion->exchange);
}

/* ---- Taking chunks */

static struct prompt_run *run_of(const struct completion *completion, size_t index)
{
    return &completion->prompts[index / completion->choices_each];
}

static void write_choice(struct completion *completion, size_t index)
{
    choice_json_write(&completion->choices[index], &run_of(completion, index)->json, &completion->writer,
                      index, &completion->exchange->built);
}

static void send_choice(struct completion *completion, size_t index)
{
    open_reply(completion);
    write_choice(completion, index);
    close_reply(completion, completion->writer.shown.running_usage);
    struct prompt_run *run = run_of(completion, index);
    if (run->json.copies_left > 0 || run->json.expert_copies_left > 0) return;
    completion->spelled_bytes -= run->spelled_bytes;
    run->spelled_bytes = 0;
}

/* With best_of, the choices come one after the other, and are numbered by their merit. */
static size_t choice_index(const struct completion *completion, const struct prompt_run *run,
                           const struct chunk *chunk)
{
    const struct request *request = stream_request(run->stream);
    const uint32_t place =
        request->returned_count < request->branch_count ? run->ended_choices : chunk->index;
    return (size_t)(run - completion->prompts) * completion->choices_each + place;
}

/* A copy of the prompt's JSON is the one part of an event that no chunk bounds. */
static bool count_copy(struct completion *completion, const struct prompt_run *run,
                       const struct choice_json *choice, struct error *err)
{
    const size_t copied_bytes = choice_json_copied_bytes(choice, &run->json);
    struct reply_share *share = &completion->exchange->share;
    return copied_bytes == 0 || reply_share_ask(share, share->bytes + copied_bytes, err);
}

/* A size may shrink, which the unsigned sums carry through. */
static void add_to_choice(struct completion *completion, struct prompt_run *run, struct choice_json *choice,
                          const struct chunk *chunk)
{
    const size_t before = choice_json_bytes(choice), undecided_before = rope_size(&choice->undecided);
    const uint32_t reasoning_before = choice->reasoning_tokens;
    choice_json_add(choice, &run->json, &completion->writer, chunk);
    completion->known_bytes += choice_json_bytes(choice) - before;
    completion->undecided_bytes += rope_size(&choice->undecided) - undecided_before;
    run->ended_choices += chunk->ends_branch;
    run->sent_tokens += (uint32_t)chunk->token_count;
    run->sent_reasoning_tokens += choice->reasoning_tokens - reasoning_before;
    completion->completion_tokens += chunk->token_count;
    completion->reasoning_tokens += choice->reasoning_tokens - reasoning_before;
}

static bool take_choice_chunk(struct completion *completion, struct prompt_run *run,
                              const struct chunk *chunk, struct error *err)
{
    const struct presentation *shown = &completion->writer.shown;
    const size_t index = choice_index(completion, run, chunk);
    struct choice_json *choice = &completion->choices[index];
    if (shown->stream && !count_copy(completion, run, choice, err)) return false;
    /* The role goes alone, since OpenAI's helper counts the logprobs of a choice's first chunk twice. */
    if (shown->stream && shown->is_chat && !choice->written) send_choice(completion, index);
    add_to_choice(completion, run, choice, chunk);
    if (shown->stream) send_choice(completion, index);
    return count_memory(completion, run->spelled_bytes, err);
}

static bool take_prompt_chunk(struct completion *completion, struct prompt_run *run,
                              const struct chunk *chunk, struct error *err)
{
    const size_t before = prompt_json_bytes(&run->json), experts_before = rope_size(&run->json.experts.text);
    prompt_json_add(&run->json, &completion->writer, chunk);
    const size_t added = prompt_json_bytes(&run->json) - before;
    const size_t added_experts = rope_size(&run->json.experts.text) - experts_before;
    run->spelled_bytes += added + added_experts;
    run->spelled_tokens += (uint32_t)chunk->token_count;
    completion->spelled_bytes += added + added_experts;
    completion->known_bytes += prompt_copies(completion) * added + completion->choices_each * added_experts;
    if (run->spelled_bytes > MAX_HELD_BYTES)
        return refuse_reply_size(&completion->writer.shown, run->spelled_bytes, err);
    return count_memory(completion, run->spelled_bytes / MAX(run->spelled_tokens, 1) * run->json.ids.count,
                        err);
}

static void end_prompt(struct completion *completion, struct prompt_run *run, struct usage usage)
{
    run->ended = true;
    completion->ended_prompts++;
    completion->completion_tokens += usage.completion_tokens - run->sent_tokens; /* What best_of dropped. */
    completion->reasoning_tokens += usage.reasoning_tokens - run->sent_reasoning_tokens;
    completion->cached_tokens += usage.cached_prompt_tokens;
    completion->drafted_tokens += usage.drafted_tokens;
    completion->accepted_tokens += usage.accepted_draft_tokens;
}

static bool take_chunk(struct completion *completion, struct prompt_run *run, struct error *err)
{
    struct chunk *chunk = run->next;
    run->next = NULL;
    completion->fingerprint = stream_fingerprint(run->stream);
    const bool ok = (chunk->of_prompt ? take_prompt_chunk : take_choice_chunk)(completion, run, chunk, err);
    if (chunk->ends_reply) end_prompt(completion, run, chunk->usage);
    chunk_destroy(chunk);
    return ok;
}

/* ---- Turns */

static size_t chunk_work(const struct completion *completion, const struct prompt_run *run)
{
    const size_t work = chunk_json_work(&completion->writer, run->next);
    if (run->next->of_prompt || !completion->writer.shown.stream) return work;
    return work +
           choice_json_work(&completion->choices[choice_index(completion, run, run->next)], &run->json);
}

/* The first prompt that is held goes on whatever the others hold, so that one always comes to its end. */
static bool must_wait(const struct completion *completion, const struct prompt_run *run)
{
    if (!completion->writer.shown.stream || !run->next->of_prompt ||
        completion->spelled_bytes < MOST_SPELLED_BYTES)
        return false;
    if (run->spelled_bytes == 0) return true;
    for (const struct prompt_run *earlier = completion->prompts; earlier < run; earlier++)
        if (earlier->spelled_bytes > 0) return true;
    return false;
}

/* Takes one chunk of each prompt, round and round, until none has any or the turn is over. */
static bool take_chunks(struct completion *completion, struct turn *turn, struct error *err)
{
    err->kind = ERROR_NONE;
    /* Even looking at every prompt takes time. */
    if (completion->prompt_count > turn->work_left && !turn_afford(turn, completion->prompt_count))
        return true;
    for (uint32_t idle = 0; idle++ < completion->prompt_count;) {
        struct prompt_run *run = &completion->prompts[completion->next_prompt];
        if (!run->next && !run->ended) run->next = stream_take(run->stream, err);
        if (err->kind != ERROR_NONE) return false;
        if (run->next && !must_wait(completion, run)) {
            const size_t work = chunk_work(completion, run);
            const bool backed_up = rope_size(&completion->exchange->built) > PIECE_BYTES;
            if (!(backed_up ? turn_defer : turn_afford)(turn, work)) return true;
            if (!take_chunk(completion, run, err)) return false;
            idle = 0;
        }
        completion->next_prompt = (completion->next_prompt + 1) % completion->prompt_count;
    }
    return true;
}

/* Returns whether all have been written. */
static bool write_plain_choices(struct completion *completion, struct turn *turn)
{
    for (; completion->written_choices < choice_count(completion); completion->written_choices++) {
        const size_t index = completion->written_choices;
        if (!turn_afford(turn,
                         choice_json_work(&completion->choices[index], &run_of(completion, index)->json)))
            return false;
        if (index == 0)
            open_reply(completion);
        else
            buffer_append_byte(output(completion), ',');
        write_choice(completion, index);
    }
    return true;
}

bool completion_build(struct completion *completion, struct turn *turn, struct error *err)
{
    const struct presentation *shown = &completion->writer.shown;
    if (completion->ended_prompts < completion->prompt_count) {
        if (!take_chunks(completion, turn, err))
            return shown->has_structured_outputs && blame_structured_outputs(err);
        if (completion->ended_prompts < completion->prompt_count) return true;
    }
    if (!shown->stream && !write_plain_choices(completion, turn)) return true;
    if (shown->stream && shown->stream_usage) open_reply(completion);
    if (!shown->stream || shown->stream_usage) close_reply(completion, true);
    turn->ends_reply = true;
    return true;
}
