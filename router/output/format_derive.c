/* The parts of a definition that come from the model's own files. */
#include "common/numbers.h"
#include "router/output/format_parts.h"
#include "router/text/loading.h"

static const char probe[] = "Where does a turn begin";

static struct span cut_before(struct span text, struct span marker)
{
    const char *at = marker.size ? memmem(text.data, text.size, marker.data, marker.size) : NULL;
    return at ? (struct span){text.data, (size_t)(at - text.data)} : text;
}

/* Appends what the template writes after a user's text; nothing if it fails. */
static void render_after_probe(const struct tokenizer *tokenizer, const struct chat_template *chat,
                               bool add_generation_prompt, struct buffer *out)
{
    const struct chat_message message = {.role = span_of("user"), .content = span_of(probe)};
    const struct conversation conversation = {
        .messages = &message, .message_count = 1, .add_generation_prompt = add_generation_prompt};
    struct id_list ids = {0};
    struct buffer text = {0};
    struct error ignored;
    if (chat_template_encode(chat, &conversation, &ids, &ignored))
        for (size_t i = 0; i < ids.count; i++) buffer_append(&text, tokenizer_piece(tokenizer, ids.ids[i]));
    const struct span whole = buffer_span(&text);
    buffer_append(out, span_from(whole, cut_before(whole, message.content).size + message.content.size));
    buffer_free(&text);
    id_list_free(&ids);
}

static bool holds_any(struct span text, const struct json_object *anchors)
{
    for (size_t i = 0; i < json_object_array_length(anchors); i++)
        if (cut_before(text, json_span(json_object_array_get_idx(anchors, i))).size < text.size) return true;
    return false;
}

void format_add_anchor(struct json_object *definition, const struct tokenizer *tokenizer,
                       const struct chat_template *chat)
{
    struct buffer with = {0}, without = {0};
    render_after_probe(tokenizer, chat, true, &with);
    render_after_probe(tokenizer, chat, false, &without);
    struct span anchor = buffer_span(&with);
    /* Some templates open the assistant's turn unasked. */
    if (with.size > without.size && span_starts_with(anchor, buffer_span(&without)))
        anchor = span_from(anchor, without.size);
    const struct json_object *reasoning = json_member(definition, "reasoning");
    anchor = cut_before(anchor, json_span(json_member(reasoning, "open")));
    anchor = cut_before(anchor, json_span(json_member(reasoning, "close")));
    struct json_object *anchors = json_member(json_member(definition, "response_template"), "start_anchor");
    if (!is_blank(anchor) && !holds_any(anchor, anchors)) append_item(anchors, new_string(anchor));
    buffer_free(&with);
    buffer_free(&without);
}

/* NULL for a pattern. */
static struct json_object *first_literal(const struct json_object *field, const char *key)
{
    struct json_object *marker = json_member(field, key);
    return json_object_is_type(marker, json_type_array) ? json_object_array_get_idx(marker, 0) : marker;
}

static void add_reasoning(struct json_object *definition, const struct json_object *field)
{
    if (!json_member(field, "close") || json_member(definition, "reasoning")) return;
    struct json_object *reasoning = new_object();
    set_member(reasoning, "open", json_object_get(first_literal(field, "open")));
    set_member(reasoning, "close", json_object_get(json_member(field, "close")));
    set_member(definition, "reasoning", reasoning);
}

void format_add_literals(struct json_object *definition, const struct json_object *spec)
{
    static const char *const names[] = {"reasoning_content", "reasoning", "thinking"};
    const struct json_object *fields = json_member(spec, "fields"), *content = json_member(fields, "content");
    for (size_t i = 0; i < COUNT_OF(names); i++) add_reasoning(definition, json_member(fields, names[i]));
    if (!json_member(definition, "answer_open"))
        set_member(definition, "answer_open", json_object_get(first_literal(content, "open")));
}
