#include "router/http/choice_json.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "common/utf8.h"
#include "router/request/choice_text.h"

enum { ESCAPED_BYTES_PER_WORK = 64 };

/* No grammar holds for an echoed token. */
static void add_allowed_mass(struct choice_json *choice, const struct report_row *row)
{
    struct buffer *out = rope_next_item(&choice->lists[LIST_ALLOWED_MASSES]);
    if (row)
        write_logprob(out, row->allowed_log_mass);
    else
        buffer_append_string(out, "null");
}

static void add_completion_logprobs(struct choice_json *choice, const struct writer *writer,
                                    const struct chunk_token *token, size_t offset)
{
    write_token_name(writer, token->id, rope_next_item(&choice->lists[LIST_TOKENS]));
    buffer_printf(rope_next_item(&choice->lists[LIST_OFFSETS]), "%zu", offset);
    struct buffer *values = rope_next_item(&choice->lists[LIST_VALUES]),
                  *alternatives = rope_next_item(&choice->lists[LIST_ALTERNATIVES]);
    if (!token->row) {
        buffer_append_string(values, "null");
        buffer_append_string(alternatives, "null");
        return;
    }
    write_logprob(values, token->row->value);
    write_completion_alternatives(writer, token, alternatives);
}

/* `list` is NULL for a part that is hidden. */
static void settle_undecided(struct choice_json *choice, struct rope *list)
{
    if (choice->undecided_tokens == 0) return;
    choice->undecided_tokens = 0;
    if (list && rope_size(&choice->undecided) > 0) {
        rope_next_item(list);
        rope_move(list, &choice->undecided);
    }
    rope_free(&choice->undecided);
}

static void add_chat_token(struct choice_json *choice, const struct writer *writer,
                           const struct chunk_token *token)
{
    struct rope *list = &choice->lists[LIST_CONTENT];
    if (token->part == PART_REASONING) {
        list = writer->shown.hides_reasoning ? NULL : &choice->lists[LIST_REASONING];
        choice->reasoning_tokens += choice->undecided_tokens + 1;
    }
    if (token->part == PART_UNDECIDED) {
        list = &choice->undecided;
        choice->undecided_tokens++;
    } else {
        settle_undecided(choice, list);
    }
    if (list && writer->shown.logprobs.wanted) add_chat_logprobs(list, writer, token);
}

static void add_call(struct choice_json *choice, const struct presentation *shown,
                     const struct tool_call *call)
{
    struct buffer *out = rope_next_item(&choice->lists[LIST_CALLS]);
    buffer_append_byte(out, '{');
    if (shown->stream) buffer_printf(out, "\"index\":%u,", choice->call_count);
    buffer_append_string(out, "\"id\":");
    json_write_string(out, call->id);
    buffer_append_string(out, ",\"type\":\"function\",\"function\":{\"name\":");
    json_write_string(out, call->name);
    buffer_append_string(out, ",\"arguments\":");
    json_write_string(out, call->arguments_json);
    buffer_append_string(out, "}}");
    choice->call_count++;
}

/* Spells the ids, special ones too, and notes where each begins. */
static void spell_prompt(struct prompt_json *prompt, const struct writer *writer, struct buffer *text)
{
    const struct stop_rules rules = {.max_tokens = prompt->ids.count};
    struct choice_text spelled = {0};
    prompt->offsets = NEW_ARRAY(size_t, prompt->ids.count);
    for (uint32_t i = 0; i < prompt->ids.count; i++) {
        prompt->offsets[i] = spelled.characters;
        choice_text_add(&spelled, &rules, prompt->ids.ids[i],
                        (struct token_text){.piece = writer->model->token_texts[prompt->ids.ids[i]].piece},
                        text);
    }
    prompt->characters = spelled.characters;
    choice_text_free(&spelled);
}

/* Makes the offsets count in the client's own text, before which the tokenizer may have put a BOS token
 * or a space. If it has normalised the text, they are only near. */
static void align_offsets(struct prompt_json *prompt, struct span spelled, struct span given)
{
    const char *found = given.size ? memmem(spelled.data, spelled.size, given.data, given.size) : NULL;
    const size_t added = found ? utf8_length((struct span){spelled.data, (size_t)(found - spelled.data)}) : 0;
    prompt->characters = utf8_length(given);
    for (uint32_t i = 0; i < prompt->ids.count; i++)
        prompt->offsets[i] = MIN(prompt->offsets[i] - MIN(prompt->offsets[i], added), prompt->characters);
}

void prompt_json_init(struct prompt_json *prompt, const struct writer *writer, struct ids ids,
                      struct span given, uint32_t choices)
{
    *prompt = (struct prompt_json){.ids = ids,
                                   .copies_left = prompt_json_copies(&writer->shown, choices),
                                   .expert_copies_left = writer->shown.routed_experts ? choices : 0};
    if (writer->shown.token_ids) json_write_ids(rope_tail(&prompt->id_list), ids.ids, ids.count);
    if (shows_prompt_once(&writer->shown) || !(writer->shown.echo || writer->shown.logprobs.wanted)) return;
    struct buffer spelled = {0};
    spell_prompt(prompt, writer, &spelled);
    if (given.data) align_offsets(prompt, buffer_span(&spelled), given);
    if (writer->shown.echo) buffer_append(&prompt->echo.text, given.data ? given : buffer_span(&spelled));
    buffer_free(&spelled);
}

void prompt_json_add(struct prompt_json *prompt, const struct writer *writer, const struct chunk *chunk)
{
    for (const struct chunk_token *token = chunk->tokens; token < chunk->tokens + chunk->token_count;
         token++) {
        if (writer->shown.echo && writer->shown.logprobs.wanted) {
            add_completion_logprobs(&prompt->echo, writer, token, prompt->offsets[token->position]);
            if (writer->has_grammar) add_allowed_mass(&prompt->echo, NULL);
        }
        if (writer->shown.prompt_logprobs.wanted) add_prompt_logprobs(&prompt->logprobs, writer, token);
    }
    if (writer->shown.routed_experts) experts_json_add(&prompt->experts, &writer->model->sparsity, chunk);
}

void prompt_json_free(struct prompt_json *prompt)
{
    choice_json_free(&prompt->echo);
    rope_free(&prompt->logprobs);
    rope_free(&prompt->id_list);
    experts_json_free(&prompt->experts);
    free(prompt->offsets);
}

size_t prompt_json_bytes(const struct prompt_json *prompt)
{
    return choice_json_bytes(&prompt->echo) + rope_size(&prompt->logprobs) + rope_size(&prompt->id_list);
}

size_t prompt_json_other_bytes(const struct prompt_json *prompt)
{
    return prompt->offsets ? prompt->ids.count * sizeof *prompt->offsets : 0;
}

static void write_prompt_part(const struct prompt_json *prompt, struct rope *part, struct rope *out)
{
    if (prompt->copies_left > 1)
        rope_copy(out, part);
    else
        rope_move(out, part);
}

void prompt_json_write(struct prompt_json *prompt, const struct writer *writer, struct rope *out)
{
    if (writer->shown.prompt_logprobs.wanted) {
        buffer_append_string(rope_tail(out), ",\"prompt_logprobs\":[");
        write_prompt_part(prompt, &prompt->logprobs, out);
        buffer_append_byte(rope_tail(out), ']');
    }
    if (writer->shown.token_ids) {
        buffer_append_string(rope_tail(out), ",\"prompt_token_ids\":");
        write_prompt_part(prompt, &prompt->id_list, out);
    }
    if (--prompt->copies_left == 0) choice_json_free(&prompt->echo);
}

void choice_json_add(struct choice_json *choice, const struct prompt_json *prompt,
                     const struct writer *writer, const struct chunk *chunk)
{
    if (!writer->shown.is_tokens) buffer_append(&choice->text, buffer_span(&chunk->text));
    choice->has_text |= chunk->text.size > 0;
    if (chunk->reasoning.size > 0 && !writer->shown.hides_reasoning)
        buffer_append(&choice->reasoning, buffer_span(&chunk->reasoning));
    for (size_t i = 0; i < chunk->call_count; i++) add_call(choice, &writer->shown, &chunk->calls[i]);
    choice->finish_reason = chunk->finish_reason;
    if (writer->shown.routed_experts) {
        if (!choice->written) experts_json_follow(&choice->experts, &prompt->experts);
        experts_json_add(&choice->experts, &writer->model->sparsity, chunk);
    }
    for (size_t i = 0; i < chunk->token_count; i++) {
        const struct chunk_token *token = &chunk->tokens[i];
        if (shows_output_ids(&writer->shown))
            buffer_printf(rope_next_item(&choice->lists[LIST_IDS]), "%u", token->id);
        if (writer->shown.is_chat) {
            add_chat_token(choice, writer, token);
        } else if (writer->shown.logprobs.wanted && writer->shown.is_tokens) {
            add_id_logprobs(&choice->lists[LIST_CONTENT], writer, token);
        } else if (writer->shown.logprobs.wanted) {
            add_completion_logprobs(choice, writer, token, prompt->characters + token->text_offset);
            if (writer->has_grammar) add_allowed_mass(choice, token->row);
        }
    }
}

size_t choice_json_bytes(const struct choice_json *choice)
{
    size_t bytes = choice->text.size + choice->reasoning.size + rope_size(&choice->experts.text) +
                   rope_size(&choice->undecided);
    for (enum list list = 0; list < LIST_COUNT; list++) bytes += rope_size(&choice->lists[list]);
    return bytes;
}

static void free_written(struct choice_json *choice)
{
    buffer_free(&choice->text);
    buffer_free(&choice->reasoning);
    experts_json_free(&choice->experts);
    for (enum list list = 0; list < LIST_COUNT; list++) rope_free(&choice->lists[list]);
}

void choice_json_free(struct choice_json *choice)
{
    free_written(choice);
    rope_free(&choice->undecided);
}

static void write_text(const struct choice_json *choice, const struct prompt_json *prompt, struct buffer *out)
{
    struct buffer echoed = {0};
    if (!choice->written && prompt->echo.text.size > 0) {
        buffer_append(&echoed, buffer_span(&prompt->echo.text));
        buffer_append(&echoed, buffer_span(&choice->text));
    }
    buffer_append_string(out, ",\"text\":");
    json_write_string(out, buffer_span(echoed.data ? &echoed : &choice->text));
    buffer_free(&echoed);
}

/* The echo's items, if they are due, and then the choice's own. */
static void write_list(const char *before, enum list list, struct choice_json *choice,
                       struct prompt_json *prompt, struct rope *out)
{
    buffer_printf(rope_tail(out), "%s[", before);
    if (!choice->written && rope_size(&prompt->echo.lists[list]) > 0) {
        write_prompt_part(prompt, &prompt->echo.lists[list], out);
        if (rope_size(&choice->lists[list]) > 0) buffer_append_byte(rope_tail(out), ',');
    }
    rope_move(out, &choice->lists[list]);
    buffer_append_byte(rope_tail(out), ']');
}

static void write_string_or_null(const char *before, const struct buffer *text, bool is_null,
                                 struct buffer *out)
{
    buffer_append_string(out, before);
    if (is_null)
        buffer_append_string(out, "null");
    else
        json_write_string(out, buffer_span(text));
}

/* A message of calls alone has null content. Its deltas must add up to that, so theirs is null until there is
 * text, or until the choice has ended without a call. */
static void write_message(struct choice_json *choice, struct prompt_json *prompt, const struct writer *writer,
                          struct rope *out)
{
    const bool has_no_content = writer->may_call && !choice->has_text &&
                                (choice->call_count > 0 || choice->finish_reason == FINISH_NONE);
    buffer_printf(rope_tail(out), ",\"%s\":{%s", writer->shown.stream ? "delta" : "message",
                  choice->written ? "" : "\"role\":\"assistant\",");
    write_string_or_null("\"content\":", &choice->text, has_no_content, rope_tail(out));
    if (writer->parses_output)
        write_string_or_null(",\"reasoning_content\":", &choice->reasoning, choice->reasoning.size == 0,
                             rope_tail(out));
    if (rope_size(&choice->lists[LIST_CALLS]) > 0)
        write_list(",\"tool_calls\":", LIST_CALLS, choice, prompt, out);
    buffer_append_byte(rope_tail(out), '}');
}

static void write_chat_logprobs(struct choice_json *choice, struct prompt_json *prompt,
                                const struct writer *writer, struct rope *out)
{
    write_list("{\"refusal\":null,\"content\":", LIST_CONTENT, choice, prompt, out);
    if (rope_size(&choice->lists[LIST_REASONING]) > 0)
        write_list(",\"reasoning_content\":", LIST_REASONING, choice, prompt, out);
    else if (writer->parses_output)
        buffer_append_string(rope_tail(out), ",\"reasoning_content\":null");
}

static void write_logprobs(struct choice_json *choice, struct prompt_json *prompt,
                           const struct writer *writer, struct rope *out)
{
    buffer_append_string(rope_tail(out), ",\"logprobs\":");
    if (!writer->shown.logprobs.wanted) {
        buffer_append_string(rope_tail(out), "null");
        return;
    }
    if (writer->shown.is_chat) {
        write_chat_logprobs(choice, prompt, writer, out);
    } else if (writer->shown.is_tokens) {
        write_list("{\"content\":", LIST_CONTENT, choice, prompt, out);
    } else {
        write_list("{\"tokens\":", LIST_TOKENS, choice, prompt, out);
        write_list(",\"token_logprobs\":", LIST_VALUES, choice, prompt, out);
        write_list(",\"top_logprobs\":", LIST_ALTERNATIVES, choice, prompt, out);
        write_list(",\"text_offset\":", LIST_OFFSETS, choice, prompt, out);
        if (writer->has_grammar)
            write_list(",\"allowed_log_mass\":", LIST_ALLOWED_MASSES, choice, prompt, out);
    }
    buffer_append_byte(rope_tail(out), '}');
}

static void write_experts(struct choice_json *choice, struct prompt_json *prompt, const struct writer *writer,
                          struct rope *out)
{
    struct rope lead = {0};
    if (!choice->written) {
        experts_json_follow(&choice->experts, &prompt->experts);
        if (--prompt->expert_copies_left > 0)
            rope_copy(&lead, &prompt->experts.text);
        else
            rope_move(&lead, &prompt->experts.text);
    }
    buffer_append_string(rope_tail(out), ",\"routed_experts\":");
    const uint32_t start = writer->routed_start + choice->written_positions;
    choice->written_positions += choice->experts.positions;
    if (writer->shown.is_tokens)
        experts_json_write_bare(&choice->experts, &lead, &writer->model->sparsity, start, out);
    else
        experts_json_write(&choice->experts, &lead, &writer->model->sparsity, out);
}

static const char *spell_finish_reason(enum finish_reason reason)
{
    switch (reason) {
    case FINISH_NONE: return "null";
    case FINISH_LENGTH: return "\"length\"";
    case FINISH_TOOL_CALLS: return "\"tool_calls\"";
    default: return "\"stop\"";
    }
}

void choice_json_write(struct choice_json *choice, struct prompt_json *prompt, const struct writer *writer,
                       size_t index, struct rope *out)
{
    buffer_printf(rope_tail(out), "{\"index\":%zu", index);
    if (writer->shown.is_chat)
        write_message(choice, prompt, writer, out);
    else if (!writer->shown.is_tokens)
        write_text(choice, prompt, rope_tail(out));
    write_logprobs(choice, prompt, writer, out);
    if (shows_output_ids(&writer->shown)) write_list(",\"token_ids\":", LIST_IDS, choice, prompt, out);
    if (!shows_prompt_once(&writer->shown) && !choice->written) prompt_json_write(prompt, writer, out);
    if (writer->shown.routed_experts) write_experts(choice, prompt, writer, out);
    buffer_printf(rope_tail(out), ",\"finish_reason\":%s}", spell_finish_reason(choice->finish_reason));
    free_written(choice);
    choice->written = true;
}

size_t choice_json_copied_bytes(const struct choice_json *choice, const struct prompt_json *prompt)
{
    if (choice->written) return 0;
    return (prompt->copies_left > 1 ? prompt_json_bytes(prompt) : 0) +
           (prompt->expert_copies_left > 1 ? rope_size(&prompt->experts.text) : 0);
}

size_t choice_json_work(const struct choice_json *choice, const struct prompt_json *prompt)
{
    enum { FRAME_WORK = 4, COPIED_BYTES_PER_WORK = 1024 };
    const size_t text_bytes =
        choice->text.size + choice->reasoning.size + (choice->written ? 0 : prompt->echo.text.size);
    return FRAME_WORK + text_bytes / ESCAPED_BYTES_PER_WORK +
           choice_json_copied_bytes(choice, prompt) / COPIED_BYTES_PER_WORK;
}

size_t chunk_json_work(const struct writer *writer, const struct chunk *chunk)
{
    enum { EXPERT_BYTES_PER_WORK = 128 };
    size_t values = 1 + chunk->token_count;
    if (writer->shown.routed_experts)
        values += experts_json_bytes(&writer->model->sparsity, chunk->token_count) / EXPERT_BYTES_PER_WORK;
    for (size_t i = 0; i < chunk->token_count; i++)
        values += chunk->tokens[i].shape.top + chunk->tokens[i].shape.selected;
    /* One token can release all that the parser has held back. */
    size_t released_bytes = writer->parses_output ? chunk->text.size + chunk->reasoning.size : 0;
    for (size_t i = 0; i < chunk->call_count; i++)
        released_bytes += chunk->calls[i].name.size + chunk->calls[i].arguments_json.size;
    values += chunk->call_count + released_bytes / ESCAPED_BYTES_PER_WORK;
    /* A chat spells each token's bytes too, and a prompt's row may go into two lists. */
    return writer->shown.is_chat || chunk->of_prompt ? 2 * values : values;
}
