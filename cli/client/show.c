#include "cli/client/show.h"

#include <math.h>

#include "common/json.h"
#include "common/numbers.h"
#include "common/utf8.h"

enum { PIECE_COLUMNS = 18 };

enum style show_token_style(const ApiToken *token)
{
    return token->logprobs ? style_of_logprob(token->logprobs->raw) : STYLE_FAINT;
}

static size_t candidate_count(const ApiCandidates *candidates)
{
    return candidates ? MIN(candidates->n_ids, MIN(candidates->n_values, candidates->n_pieces)) : 0;
}

/* Returns the characters written. */
static int write_quoted(ProtobufCBinaryData field, enum style style)
{
    const struct span piece = message_span(field);
    struct buffer spelled = {0}, shown = {0};
    buffer_append_byte(&spelled, '"');
    for (size_t i = 0; i < piece.size; i++)
        buffer_append(&spelled, piece.data[i] == '\n' ? span_of("\\n") : (struct span){piece.data + i, 1});
    buffer_append_byte(&spelled, '"');
    utf8_escape(&shown, buffer_span(&spelled), false);
    style_write(stdout, style, buffer_span(&shown));
    int characters = 0;
    for (size_t i = 0; i < shown.size; i++) characters += (shown.data[i] & 0xc0) != 0x80;
    buffer_free(&shown);
    buffer_free(&spelled);
    return characters;
}

void show_table_heading(void)
{
    style_printf(stdout, STYLE_BOLD, "%-*s %9s %6s  %s", PIECE_COLUMNS, "token", "logprob", "rank",
                 "most likely");
    putchar('\n');
}

void show_table_row(const ApiToken *token)
{
    const int characters = write_quoted(token->piece, show_token_style(token));
    const ApiLogprobs *logprobs = token->logprobs;
    if (logprobs)
        printf("%*s %9.4f %6u", MAX(0, PIECE_COLUMNS - characters), "", logprobs->raw, logprobs->rank);
    for (size_t i = 0; logprobs && i < candidate_count(logprobs->top); i++) {
        fputs("  ", stdout);
        write_quoted(logprobs->top->pieces[i], STYLE_PLAIN);
        style_printf(stdout, STYLE_FAINT, " %.2f", logprobs->top->values[i]);
    }
    putchar('\n');
}

void show_number(struct buffer *json, double value)
{
    if (isfinite(value))
        json_write_double(json, value);
    else
        buffer_append_string(json, "null");
}

static void append_float(struct buffer *json, const char *key, float value)
{
    buffer_printf(json, ",\"%s\":", key);
    if (isfinite(value))
        json_write_float(json, value);
    else
        show_number(json, value);
}

/* Opens an object. "bytes" is there only for a piece that is not whole characters. */
static void begin_piece(struct buffer *json, uint32_t id, ProtobufCBinaryData piece)
{
    buffer_printf(json, "{\"id\":%u,\"text\":", id);
    json_write_string(json, message_span(piece));
    if (utf8_valid(message_span(piece))) return;
    buffer_append_string(json, ",\"bytes\":");
    for (size_t i = 0; i < piece.len; i++) buffer_printf(json, "%c%u", i ? ',' : '[', piece.data[i]);
    buffer_append_byte(json, ']');
}

static void append_logprobs(struct buffer *json, const ApiLogprobs *logprobs)
{
    append_float(json, "logprob", logprobs->raw);
    append_float(json, "processed_logprob", logprobs->processed);
    append_float(json, "entropy", logprobs->entropy);
    buffer_printf(json, ",\"rank\":%u,\"top\":[", logprobs->rank);
    for (size_t i = 0; i < candidate_count(logprobs->top); i++) {
        if (i) buffer_append_byte(json, ',');
        begin_piece(json, logprobs->top->ids[i], logprobs->top->pieces[i]);
        append_float(json, "logprob", logprobs->top->values[i]);
        buffer_append_byte(json, '}');
    }
    buffer_append_byte(json, ']');
}

static void append_experts(struct buffer *json, const struct reply *reply)
{
    buffer_append_string(json, ",\"routed_experts\":[");
    for (size_t i = 0; i < reply->routed_count; i++) {
        buffer_append_string(json, i ? ",[" : "[");
        for (size_t j = 0; j < api_expert_count(reply->routed[i]); j++)
            buffer_printf(json, "%s%u", j ? "," : "", api_expert(reply->routed[i], j));
        buffer_append_byte(json, ']');
    }
    buffer_append_byte(json, ']');
}

void show_reply_members(struct buffer *json, const struct reply *reply)
{
    const ApiUsage *usage = &reply->usage;
    buffer_append_string(json, "\"fingerprint\":");
    json_write_string(json, reply->fingerprint);
    buffer_printf(json,
                  ",\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":%u,\"cached_prompt_tokens\":%u,"
                  "\"drafted_tokens\":%u,\"accepted_draft_tokens\":%u},\"tokens\":[",
                  usage->prompt_tokens, usage->completion_tokens, usage->cached_prompt_tokens,
                  usage->drafted_tokens, usage->accepted_draft_tokens);
    for (size_t i = 0; i < reply->token_count; i++) {
        const ApiToken *token = reply->tokens[i];
        if (i) buffer_append_byte(json, ',');
        begin_piece(json, token->id, token->piece);
        if (token->logprobs)
            append_logprobs(json, token->logprobs);
        else
            buffer_append_string(json, ",\"logprob\":null");
        buffer_append_byte(json, '}');
    }
    buffer_append_byte(json, ']');
    if (reply->routed_count > 0) append_experts(json, reply);
}

void show_json(struct buffer *json)
{
    const struct span text = buffer_span(json);
    struct buffer line = {0};
    for (size_t at = 0, size; at < text.size; at += size) {
        const int32_t character = utf8_decode(span_from(text, at), &size);
        if (character >= 0x7f && character <= 0x9f)
            buffer_printf(&line, "\\u%04x", (unsigned)character);
        else
            buffer_append(&line, (struct span){text.data + at, size});
    }
    buffer_append_byte(&line, '\n');
    fwrite(line.data, 1, line.size, stdout);
    fflush(stdout);
    buffer_free(&line);
    buffer_free(json);
}
