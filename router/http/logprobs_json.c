#include "router/http/logprobs_json.h"

#include <math.h>

struct writer writer_for(const struct request *request, struct presentation shown,
                         const struct served_model *model, const struct token_names *names)
{
    return (struct writer){
        .shown = shown,
        .model = model,
        .names = names,
        .model_name = request->model_name,
        .routed_start = request->logprobs.routed_start,
        .parses_output = request->parses_output,
        .may_call = request->parses_output && tools_may_be_called(&request->tools),
        .has_grammar = request->grammar != NULL,
    };
}

/* JSON has no minus infinity. OpenAI's API writes this for it. */
void write_logprob(struct buffer *out, float value)
{
    json_write_float(out, isinf(value) ? -9999.0F : value);
}

struct candidate {
    uint32_t id, rank;
    float value;
};

typedef void candidate_writer(const struct writer *, struct candidate, struct buffer *out);

static struct candidate own_candidate(const struct chunk_token *token)
{
    return (struct candidate){token->id, token->row->rank, token->row->value};
}

/* The token comes first, as in vLLM. No reply shows the rank of the others. */
static void write_selected(const struct writer *writer, const struct chunk_token *token,
                           candidate_writer *write, struct buffer *out)
{
    const float *values = report_selected_values(token->row, token->shape);
    write(writer, own_candidate(token), out);
    for (uint32_t i = 0; i < token->shape.selected; i++) {
        if (token->selected_ids[i] == token->id) continue;
        buffer_append_byte(out, ',');
        write(writer, (struct candidate){.id = token->selected_ids[i], .value = values[i]}, out);
    }
}

/* The token, and then the others among the `count` most likely, until `most` have been written. */
static void write_own_first(const struct writer *writer, const struct chunk_token *token, uint32_t count,
                            uint32_t most, candidate_writer *write, struct buffer *out)
{
    const uint32_t *ids = report_top_ids(token->row);
    const float *values = report_top_values(token->row, token->shape);
    write(writer, own_candidate(token), out);
    for (uint32_t i = 0, written = 1; i < count && written < most; i++) {
        if (ids[i] == token->id) continue;
        buffer_append_byte(out, ',');
        write(writer, (struct candidate){ids[i], i + 1, values[i]}, out);
        written++;
    }
}

/* With `add_own`, the token follows the most likely ones unless it is among them. */
static void write_most_likely(const struct writer *writer, const struct chunk_token *token, uint32_t count,
                              bool add_own, candidate_writer *write, struct buffer *out)
{
    const uint32_t *ids = report_top_ids(token->row);
    const float *values = report_top_values(token->row, token->shape);
    const uint32_t total = count + (add_own && !ids_contain((struct ids){ids, count}, token->id));
    for (uint32_t i = 0; i < total; i++) {
        if (i > 0) buffer_append_byte(out, ',');
        write(writer, i < count ? (struct candidate){ids[i], i + 1, values[i]} : own_candidate(token), out);
    }
}

/* A reply of tokens has vLLM's order, since prime-rl takes the first entry for the token's own. */
static void write_alternatives(const struct writer *writer, const struct chunk_token *token,
                               struct alternatives wanted, bool add_own, candidate_writer *write,
                               struct buffer *out)
{
    if (wanted.are_selected)
        write_selected(writer, token, write, out);
    else if (writer->shown.is_tokens)
        write_own_first(writer, token, wanted.count, wanted.count + add_own, write, out);
    else
        write_most_likely(writer, token, wanted.count, add_own, write, out);
}

void write_token_name(const struct writer *writer, uint32_t id, struct buffer *out)
{
    token_names_write(writer->names, id, writer->shown.names_by_id, out);
}

static void write_completion_candidate(const struct writer *writer, struct candidate candidate,
                                       struct buffer *out)
{
    write_token_name(writer, candidate.id, out);
    buffer_append_byte(out, ':');
    write_logprob(out, candidate.value);
}

void write_completion_alternatives(const struct writer *writer, const struct chunk_token *token,
                                   struct buffer *out)
{
    buffer_append_byte(out, '{');
    write_alternatives(writer, token, writer->shown.logprobs, true, write_completion_candidate, out);
    buffer_append_byte(out, '}');
}

/* Leaves the object open. */
static void open_chat_candidate(const struct writer *writer, struct candidate candidate, struct buffer *out)
{
    buffer_append_string(out, "{\"token\":");
    write_token_name(writer, candidate.id, out);
    buffer_append_string(out, ",\"logprob\":");
    write_logprob(out, candidate.value);
    buffer_append_string(out, ",\"bytes\":[");
    const struct span piece = tokenizer_piece(writer->model->tokenizer, candidate.id);
    for (size_t i = 0; i < piece.size; i++) buffer_printf(out, "%s%u", i ? "," : "", (uint8_t)piece.data[i]);
    buffer_append_byte(out, ']');
}

static void write_chat_candidate(const struct writer *writer, struct candidate candidate, struct buffer *out)
{
    open_chat_candidate(writer, candidate, out);
    buffer_append_byte(out, '}');
}

/* What follows the token's own candidate. */
static void close_entry(const struct writer *writer, const struct chunk_token *token, candidate_writer *write,
                        struct buffer *out)
{
    if (writer->has_grammar) {
        buffer_append_string(out, ",\"allowed_log_mass\":");
        write_logprob(out, token->row->allowed_log_mass);
    }
    buffer_append_string(out, ",\"top_logprobs\":[");
    write_alternatives(writer, token, writer->shown.logprobs, false, write, out);
    buffer_append_string(out, "]}");
}

void add_chat_logprobs(struct rope *list, const struct writer *writer, const struct chunk_token *token)
{
    struct buffer *out = rope_next_item(list);
    open_chat_candidate(writer, own_candidate(token), out);
    close_entry(writer, token, write_chat_candidate, out);
}

/* Leaves the object open. vLLM names the token by `token_id` since 0.32, and by `token` before that. */
static void open_id_candidate(struct candidate candidate, struct buffer *out)
{
    buffer_printf(out, "{\"token\":\"token_id:%u\",\"token_id\":%u,\"logprob\":", candidate.id, candidate.id);
    write_logprob(out, candidate.value);
    if (candidate.rank > 0) buffer_printf(out, ",\"rank\":%u", candidate.rank);
}

static void write_id_candidate(const struct writer *writer, struct candidate candidate, struct buffer *out)
{
    (void)writer;
    open_id_candidate(candidate, out);
    buffer_append_byte(out, '}');
}

void add_id_logprobs(struct rope *list, const struct writer *writer, const struct chunk_token *token)
{
    struct buffer *out = rope_next_item(list);
    open_id_candidate(own_candidate(token), out);
    close_entry(writer, token, write_id_candidate, out);
}

static void write_prompt_candidate(const struct writer *writer, struct candidate candidate,
                                   struct buffer *out)
{
    buffer_printf(out, "\"%u\":{\"logprob\":", candidate.id);
    write_logprob(out, candidate.value);
    buffer_printf(out, ",\"rank\":%u,\"decoded_token\":", candidate.rank);
    write_token_name(writer, candidate.id, out);
    buffer_append_byte(out, '}');
}

void add_prompt_logprobs(struct rope *list, const struct writer *writer, const struct chunk_token *token)
{
    struct buffer *out = rope_next_item(list);
    buffer_append_string(out, token->row ? "{" : "null");
    if (!token->row) return;
    write_alternatives(writer, token, writer->shown.prompt_logprobs, true, write_prompt_candidate, out);
    buffer_append_byte(out, '}');
}
