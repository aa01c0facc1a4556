#include "router/http/responses/items.h"

/* A closed item is in three events: that of its text, that of its part, and its own. */
enum { CLOSING_COPIES = 3 };

static const struct {
    const char *type, *id_prefix;
    const char *text_event, *text_member;
    const char *part_head; /* NULL if its text is a member of the item itself. */
} kinds[] = {
    [ITEM_REASONING] = {"\"reasoning\",\"summary\":[]", "rs", "response.reasoning_text", "text",
                        "\"type\":\"reasoning_text\""},
    [ITEM_MESSAGE] = {"\"message\",\"role\":\"assistant\"", "msg", "response.output_text", "text",
                      "\"type\":\"output_text\",\"annotations\":[]"},
    [ITEM_CALL] = {"\"function_call\"", "fc", "response.function_call_arguments", "arguments", NULL},
};

/* ---- Lists of tokens */

static size_t lists_bytes(const struct token_lists *lists)
{
    return rope_size(&lists->logprobs) + rope_size(&lists->ids);
}

static void lists_free(struct token_lists *lists)
{
    rope_free(&lists->logprobs);
    rope_free(&lists->ids);
    lists->count = 0;
}

static void lists_add(struct token_lists *lists, const struct writer *writer, const struct chunk_token *token)
{
    if (writer->shown.logprobs.wanted) add_chat_logprobs(&lists->logprobs, writer, token);
    if (writer->shown.token_ids) buffer_printf(rope_next_item(&lists->ids), "%u", token->id);
    lists->count++;
}

static void join_list(struct rope *to, struct rope *from)
{
    if (rope_size(from) == 0) return;
    rope_next_item(to);
    rope_move(to, from);
}

static void lists_move(struct token_lists *to, struct token_lists *from)
{
    join_list(&to->logprobs, &from->logprobs);
    join_list(&to->ids, &from->ids);
    to->count += from->count;
    from->count = 0;
}

/* ---- Spelling the open item */

/* rope_copy for an event, and rope_move for the last use. */
typedef void rope_transfer(struct rope *to, struct rope *from);

static void copy(struct rope *to, struct rope *from)
{
    rope_copy(to, from);
}

static void write_text(struct items *items, rope_transfer *transfer, struct rope *out)
{
    buffer_printf(rope_tail(out), ",\"%s\":\"", kinds[items->kind].text_member);
    transfer(out, &items->text);
    buffer_append_byte(rope_tail(out), '"');
}

static void write_list(const char *name, struct rope *list, rope_transfer *transfer, struct rope *out)
{
    buffer_printf(rope_tail(out), ",\"%s\":[", name);
    transfer(out, list);
    buffer_append_byte(rope_tail(out), ']');
}

/* Clients demand the list beside a message's text, even if it is empty. */
static void write_tokens(const struct items *items, struct token_lists *lists, rope_transfer *transfer,
                         struct rope *out)
{
    const struct presentation *shown = &items->writer->shown;
    if (shown->logprobs.wanted || items->kind == ITEM_MESSAGE)
        write_list("logprobs", &lists->logprobs, transfer, out);
    if (shown->token_ids) write_list("token_ids", &lists->ids, transfer, out);
}

static void write_payload(struct items *items, rope_transfer *transfer, struct rope *out)
{
    write_text(items, transfer, out);
    write_tokens(items, &items->own, transfer, out);
}

static void write_part(struct items *items, rope_transfer *transfer, struct rope *out)
{
    buffer_printf(rope_tail(out), "{%s", kinds[items->kind].part_head);
    write_payload(items, transfer, out);
    buffer_append_byte(rope_tail(out), '}');
}

static void write_id(const struct items *items, const char *name, struct buffer *out)
{
    buffer_printf(out, ",\"%s\":\"%s_%s%08x\"", name, kinds[items->kind].id_prefix, items->id_stem,
                  items->closed_count);
}

/* A `status` of NULL is that of an item which has just opened, and has no part yet. */
static void write_item(struct items *items, const char *status, rope_transfer *transfer, struct rope *out)
{
    buffer_printf(rope_tail(out), "{\"type\":%s,\"status\":\"%s\"", kinds[items->kind].type,
                  status ? status : "in_progress");
    write_id(items, "id", rope_tail(out));
    if (kinds[items->kind].part_head) {
        buffer_append_string(rope_tail(out), ",\"content\":[");
        if (status) write_part(items, transfer, out);
        buffer_append_byte(rope_tail(out), ']');
    } else {
        rope_append(out, buffer_span(&items->call_members));
        write_payload(items, transfer, out);
    }
    buffer_append_byte(rope_tail(out), '}');
}

/* ---- Its events */

static void send_item(struct items *items, const char *ending, const char *status)
{
    struct rope *out = event_begin(items->events, "response.output_item", ending);
    buffer_printf(rope_tail(out), ",\"output_index\":%u,\"item\":", items->closed_count);
    write_item(items, status, copy, out);
    event_end(items->events);
}

static struct rope *begin_inner_event(const struct items *items, const char *stem, const char *ending)
{
    struct rope *out = event_begin(items->events, stem, ending);
    write_id(items, "item_id", rope_tail(out));
    buffer_printf(rope_tail(out), ",\"output_index\":%u%s", items->closed_count,
                  kinds[items->kind].part_head ? ",\"content_index\":0" : "");
    return out;
}

static void send_part(struct items *items, const char *ending)
{
    if (!kinds[items->kind].part_head) return;
    struct rope *out = begin_inner_event(items, "response.content_part", ending);
    buffer_append_string(rope_tail(out), ",\"part\":");
    write_part(items, copy, out);
    event_end(items->events);
}

static void send_delta(struct items *items, struct span quoted, struct token_lists *tokens)
{
    struct rope *out = begin_inner_event(items, kinds[items->kind].text_event, ".delta");
    buffer_append_string(rope_tail(out), ",\"delta\":");
    rope_append(out, quoted);
    write_tokens(items, tokens, copy, out);
    event_end(items->events);
}

/* ---- Its life */

static void close_item(struct items *items, const char *status)
{
    if (items->kind == ITEM_NONE) return;
    if (items->events) {
        write_payload(items, copy, begin_inner_event(items, kinds[items->kind].text_event, ".done"));
        event_end(items->events);
        send_part(items, ".done");
        send_item(items, ".done", status);
    }
    rope_next_item(&items->closed);
    write_item(items, status, rope_move, &items->closed);
    items->closed_count++;
    items->kind = ITEM_NONE;
    buffer_free(&items->call_members);
    lists_free(&items->own);
}

/* `call` is NULL for the other kinds. */
static void open_item(struct items *items, enum item_kind kind, const struct tool_call *call)
{
    close_item(items, "completed");
    items->kind = kind;
    if (call) {
        buffer_append_string(&items->call_members, ",\"call_id\":");
        json_write_string(&items->call_members, call->id);
        buffer_append_string(&items->call_members, ",\"name\":");
        json_write_string(&items->call_members, call->name);
    }
    if (!items->events) return;
    send_item(items, ".added", NULL);
    send_part(items, ".added");
}

/* Adds text to the open item, and with `takes_tokens` those that wait. */
static void extend_item(struct items *items, struct span text, bool takes_tokens)
{
    struct token_lists none = {0}, *tokens = takes_tokens ? &items->waiting : &none;
    struct buffer quoted = {0};
    json_write_string(&quoted, text);
    if (items->events && text.size + lists_bytes(tokens) > 0) send_delta(items, buffer_span(&quoted), tokens);
    rope_append(&items->text, (struct span){quoted.data + 1, quoted.size - 2});
    buffer_free(&quoted);
    lists_move(&items->own, tokens);
}

/* ---- Taking tokens */

struct release {
    struct span reasoning, text;
    const struct tool_call *calls;
    size_t call_count;
    enum item_kind owner; /* Of the token and of those that wait. ITEM_NONE if it must wait too. */
};

static struct span between(const struct buffer *buffer, size_t start, size_t end)
{
    return (struct span){buffer_span(buffer).data + start, end - start};
}

static struct release release_of(const struct chunk *chunk, size_t index)
{
    const struct chunk_token *token = &chunk->tokens[index];
    const struct released before = index > 0 ? token[-1].released : (struct released){0};
    struct release release = {
        .reasoning = between(&chunk->reasoning, before.reasoning_bytes, token->released.reasoning_bytes),
        .text = between(&chunk->text, before.text_bytes, token->released.text_bytes),
        .call_count = token->released.calls - before.calls,
    };
    if (release.call_count > 0) release.calls = &chunk->calls[before.calls];
    if (token->part == PART_REASONING)
        release.owner = ITEM_REASONING;
    else if (release.call_count > 0)
        release.owner = ITEM_CALL;
    else if (release.text.size > 0 && token->part != PART_UNDECIDED)
        release.owner = ITEM_MESSAGE;
    return release;
}

static void add_text(struct items *items, enum item_kind kind, struct span text, bool takes_tokens)
{
    if (text.size == 0 && !takes_tokens) return;
    if (items->kind != kind) open_item(items, kind, NULL);
    extend_item(items, text, takes_tokens);
}

void items_add(struct items *items, const struct chunk *chunk, size_t token)
{
    const struct release release = release_of(chunk, token);
    lists_add(&items->waiting, items->writer, &chunk->tokens[token]);
    /* What a token releases of another part than its own was held back, and so comes first. */
    if (release.owner != ITEM_REASONING) add_text(items, ITEM_REASONING, release.reasoning, false);
    add_text(items, ITEM_MESSAGE, release.text, release.owner == ITEM_MESSAGE);
    for (size_t i = 0; i < release.call_count; i++) {
        open_item(items, ITEM_CALL, &release.calls[i]);
        extend_item(items, release.calls[i].arguments_json, release.owner == ITEM_CALL);
    }
    if (release.owner == ITEM_REASONING) add_text(items, ITEM_REASONING, release.reasoning, true);
}

void items_end(struct items *items, bool was_cut)
{
    /* These are of the answer, which is a message with no text if they are all of it. */
    if (items->waiting.count > 0)
        add_text(items, items->kind == ITEM_CALL ? ITEM_CALL : ITEM_MESSAGE, span_of(""), true);
    close_item(items, was_cut && items->kind != ITEM_CALL ? "incomplete" : "completed");
}

/* ---- Sizes */

static size_t unclosed_bytes(const struct items *items)
{
    return items->call_members.size + rope_size(&items->text) + lists_bytes(&items->own) +
           lists_bytes(&items->waiting);
}

size_t items_bytes(const struct items *items)
{
    return rope_size(&items->closed) + unclosed_bytes(items);
}

size_t items_end_copied_bytes(const struct items *items)
{
    return items->events ? CLOSING_COPIES * unclosed_bytes(items) + lists_bytes(&items->waiting) : 0;
}

size_t items_add_copied_bytes(const struct items *items, const struct chunk *chunk, size_t token)
{
    if (!items->events) return 0;
    const struct release release = release_of(chunk, token);
    const bool reasons = release.reasoning.size > 0 || release.owner == ITEM_REASONING;
    const bool closes = release.call_count > 0 || (reasons && items->kind != ITEM_REASONING) ||
                        (release.text.size > 0 && items->kind != ITEM_MESSAGE);
    if (closes) return items_end_copied_bytes(items);
    return release.owner == ITEM_NONE ? 0 : lists_bytes(&items->waiting);
}

size_t items_add_work(const struct chunk *chunk, size_t token)
{
    enum { EVENT_WORK = 4, CALL_WORK = 32, ESCAPED_BYTES_PER_WORK = 64 };
    const struct release release = release_of(chunk, token);
    const struct report_shape shape = chunk->tokens[token].shape;
    size_t bytes = release.reasoning.size + release.text.size;
    for (size_t i = 0; i < release.call_count; i++) bytes += release.calls[i].arguments_json.size;
    return EVENT_WORK + 2 * (1 + (size_t)shape.top + shape.selected) + CALL_WORK * release.call_count +
           bytes / ESCAPED_BYTES_PER_WORK;
}

void items_free(struct items *items)
{
    rope_free(&items->closed);
    rope_free(&items->text);
    buffer_free(&items->call_members);
    lists_free(&items->own);
    lists_free(&items->waiting);
}
