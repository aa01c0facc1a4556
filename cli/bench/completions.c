#include "cli/bench/completions.h"

#include <inttypes.h>

#include "common/json.h"
#include "common/utf8.h"

void completions_write_request(struct buffer *body, const char *model, const struct load *load,
                               const struct bench_request *request)
{
    buffer_append_string(body, "{\"model\":");
    json_write_string(body, span_of(model));
    buffer_append_string(body, ",\"prompt\":");
    for (size_t i = 0; i < request->id_count; i++)
        buffer_printf(body, "%c%u", i ? ',' : '[', request->ids[i]);
    if (request->ids)
        buffer_append_byte(body, ']');
    else
        json_write_string(body, request->text);
    buffer_printf(body, ",\"max_tokens\":%u,\"seed\":%" PRIu64 ",\"temperature\":", load->output_tokens,
                  request->seed);
    json_write_float(body, load->temperature);
    if (load->logprobs) buffer_printf(body, ",\"logprobs\":%u", load->top_logprobs);
    buffer_append_string(body,
                         ",\"ignore_eos\":true,\"stream\":true,\"stream_options\":{\"include_usage\":true}}");
}

static struct json_object *first_item(struct json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_get_idx(array, 0) : NULL;
}

/* A token need not have text, but the chunk that only says why the output ended has no token. */
static bool has_output(struct json_object *choice)
{
    return choice &&
           (json_span(json_member(choice, "text")).size > 0 || !json_member(choice, "finish_reason") ||
            first_item(json_member(json_member(choice, "logprobs"), "tokens")));
}

static bool record_chunk(struct json_object *chunk, double now_seconds, struct timeline *timeline,
                         struct error *err)
{
    struct json_object *failure = json_member(chunk, "error"), *usage = json_member(chunk, "usage");
    if (failure)
        return error_set(err,
                         span_is(json_span(json_member(failure, "code")), "unavailable") ? ERROR_UNAVAILABLE
                                                                                         : ERROR_INTERNAL,
                         "the stream failed: %s", json_object_get_string(failure));
    /* Whatever its last chunk looks like, a reply has a first token. */
    struct json_object *choice = first_item(json_member(chunk, "choices"));
    if (has_output(choice) || (choice && timeline->arrival_count == 0))
        timeline_add_arrival(timeline, now_seconds);
    return json_get_u32(usage, "prompt_tokens", &timeline->prompt_tokens, err) &&
           json_get_u32(usage, "completion_tokens", &timeline->output_tokens, err) &&
           json_get_u32(json_member(usage, "prompt_tokens_details"), "cached_tokens",
                        &timeline->cached_tokens, err);
}

static bool check_fingerprint(struct json_object *chunk, struct buffer *pinned, struct error *err)
{
    const struct span named = json_span(json_member(chunk, "system_fingerprint"));
    if (pinned->size == 0) buffer_append(pinned, named);
    return named.size == 0 || span_equal(named, buffer_span(pinned)) ||
           error_set(err, ERROR_PRECONDITION,
                     "the model changed during the run; stopping, so as not to mix the results of two "
                     "(system_fingerprint: \"%.*s\", then \"%.*s\")",
                     SPAN_EXCERPT(buffer_span(pinned)), SPAN_EXCERPT(named));
}

/* A token can be NUL, which the parser refuses in a key of `top_logprobs`. Nothing here reads what tokens
 * say. */
static void replace_escaped_nuls(struct buffer *text)
{
    static const char nul[] = "\\u0000";
    for (size_t at = 0; at < text->size; at++)
        if (span_starts_with(span_from(buffer_span(text), at), span_of(nul)))
            text->data[at + strlen(nul) - 1] = '1';
}

static bool read_line(struct span line, double now_seconds, struct timeline *timeline,
                      struct buffer *fingerprint, struct error *err)
{
    const struct span field = span_of("data:");
    if (!span_starts_with(line, field)) return true;
    struct span data = span_from(line, field.size);
    if (span_starts_with(data, span_of(" "))) data = span_from(data, 1);
    if (span_starts_with(data, span_of("[DONE]"))) return true;
    struct buffer repaired = {0}; /* Some servers send half a character as it is. */
    utf8_repair(&repaired, data, false);
    replace_escaped_nuls(&repaired);
    struct json_object *chunk = json_parse_object(buffer_span(&repaired), err);
    const bool ok = chunk && check_fingerprint(chunk, fingerprint, err) &&
                    record_chunk(chunk, now_seconds, timeline, err);
    json_object_put(chunk);
    buffer_free(&repaired);
    return ok;
}

bool completions_read_events(struct buffer *pending, double now_seconds, struct timeline *timeline,
                             struct buffer *fingerprint, struct error *err)
{
    struct span rest = buffer_span(pending);
    for (const char *newline; (newline = memchr(rest.data, '\n', rest.size));) {
        const struct span line = {rest.data, (size_t)(newline - rest.data)};
        if (!read_line(line, now_seconds, timeline, fingerprint, err)) return false;
        rest = span_from(rest, line.size + 1);
    }
    buffer_drop_front(pending, pending->size - rest.size);
    return true;
}
