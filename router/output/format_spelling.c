#include "router/output/format_spelling.h"

static size_t count_of(const struct json_object *list)
{
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : list != NULL;
}

/* Anything but a list counts as a list of one. */
static struct json_object *item_of(struct json_object *list, size_t index)
{
    return json_object_is_type(list, json_type_array) ? json_object_array_get_idx(list, index) : list;
}

void spell_syntax(struct speller *speller, const char *ebnf)
{
    buffer_append_string(&speller->root, ebnf);
}

void spell_text(struct speller *speller, struct span text)
{
    spell_syntax(speller, " ");
    json_write_string(&speller->root, text);
}

/* The first token in `text`, the longest if several start there; NULL if it has none. */
static const struct schema_token *find_token(const struct output_format *format, struct span text,
                                             size_t *start)
{
    const struct schema_token *first = NULL;
    *start = text.size;
    for (size_t i = 0; text.size > 0 && i < format->token_count; i++) {
        const struct schema_token *token = &format->tokens[i];
        const char *found = memmem(text.data, text.size, token->text.data, token->text.size);
        if (!found) continue;
        const size_t at = (size_t)(found - text.data);
        if (first && (at > *start || (at == *start && token->text.size < first->text.size))) continue;
        first = token;
        *start = at;
    }
    return first;
}

static bool is_ending(const struct speller *speller, const struct schema_token *token)
{
    for (uint32_t i = 0; i < speller->rules->ending_count; i++)
        if (speller->rules->ending_ids[i] == token->id) return true;
    return false;
}

static void spell_marker(struct speller *speller, struct span text)
{
    do {
        size_t start;
        const struct schema_token *token = find_token(speller->format, text, &start);
        if (start > 0 || !token) spell_text(speller, (struct span){text.data, start});
        if (!token) return;
        if (!speller->clash && is_ending(speller, token)) speller->clash = token;
        buffer_printf(&speller->root, " Token(%u)", token->id);
        text = span_from(text, start + token->text.size);
    } while (text.size > 0);
}

/* A constrained answer is read from its first byte that is no marker. Our own templates count optional white
 * space as part of a marker, but another's may not. */
static void spell_choices(struct speller *speller, struct json_object *choices)
{
    const bool drops_spaces = speller->format->is_foreign && speller->rules->answer;
    spell_syntax(speller, " (");
    for (size_t i = 0; i < count_of(choices); i++) {
        const struct span text = json_span(item_of(choices, i));
        if (i > 0 && drops_spaces && text.size > 0 && is_blank(text)) continue;
        if (i > 0) spell_syntax(speller, " |");
        spell(speller, item_of(choices, i));
    }
    spell_syntax(speller, ")");
}

void spell(struct speller *speller, struct json_object *spelling)
{
    if (json_object_is_type(spelling, json_type_array))
        for (size_t i = 0; i < count_of(spelling); i++) spell(speller, item_of(spelling, i));
    else if (json_member(spelling, "or"))
        spell_choices(speller, json_member(spelling, "or"));
    else if (json_member(spelling, "ebnf"))
        buffer_printf(&speller->root, " (%s)", json_span(json_member(spelling, "ebnf")).data);
    else if (json_member(spelling, "text"))
        spell_free_text(speller);
    else
        spell_marker(speller, json_span(spelling));
}

static size_t size_of_ending(const struct speller *speller, struct span text)
{
    for (size_t i = 0; i < speller->format->token_count; i++) {
        const struct schema_token *token = &speller->format->tokens[i];
        if (token->text.size <= text.size && is_ending(speller, token) &&
            span_equal(span_from(text, text.size - token->text.size), token->text))
            return token->text.size;
    }
    return 0;
}

bool spelling_ends_output(const struct speller *speller, struct json_object *spelling)
{
    return size_of_ending(speller, json_span(spelling)) > 0;
}

void spell_last(struct speller *speller, struct json_object *spelling)
{
    const struct span text = json_span(spelling);
    const size_t left_out = size_of_ending(speller, text);
    if (left_out > 0)
        spell_marker(speller, (struct span){text.data, text.size - left_out});
    else
        spell(speller, spelling);
}

/* Both `first` and `second` are a string, a list of them or NULL. */
static void write_text_rule(struct buffer *out, const char *name, struct json_object *first,
                            struct json_object *second)
{
    const size_t count = count_of(first) + count_of(second);
    if (count == 0) {
        buffer_printf(out, "%s ::= [\\u0000-\\U0010ffff]*\n", name);
        return;
    }
    buffer_printf(out, "%s ::= TagDispatch(loop_after_dispatch=false, excludes=(", name);
    for (size_t i = 0; i < count; i++) {
        if (i > 0) buffer_append_string(out, ", ");
        json_write_string(
            out, json_span(i < count_of(first) ? item_of(first, i) : item_of(second, i - count_of(first))));
    }
    buffer_append_string(out, "))\n");
}

void spell_free_text(struct speller *speller)
{
    spell_syntax(speller, " text");
    if (!speller->has_free_text)
        write_text_rule(&speller->other_rules, "text", json_member(speller->format->calls, "triggers"),
                        json_member(speller->format->reasoning, "open"));
    speller->has_free_text = true;
}

static bool each_has_token(const struct output_format *format, struct json_object *markers)
{
    size_t start;
    for (size_t i = 0; i < count_of(markers); i++)
        if (!find_token(format, json_span(item_of(markers, i)), &start)) return false;
    return true;
}

void spell_until(struct speller *speller, struct json_object *markers)
{
    struct buffer *out = &speller->other_rules;
    if (each_has_token(speller->format, markers)) {
        /* Unlike text, this leaves the model its special tokens. */
        buffer_append_string(out, "thought ::= \"\" | ExcludeToken(");
        for (size_t i = 0, start; i < count_of(markers); i++)
            buffer_printf(out, "%s%u", i > 0 ? ", " : "",
                          find_token(speller->format, json_span(item_of(markers, i)), &start)->id);
        buffer_append_string(out, ") thought\n");
    } else {
        write_text_rule(out, "thought", markers, NULL);
    }
    spell_syntax(speller, " thought");
    spell_choices(speller, markers);
}

void spell_finish(struct speller *speller, struct buffer *out)
{
    buffer_append_string(&speller->other_rules, "root ::=");
    buffer_append(&speller->other_rules, buffer_span(&speller->root));
    buffer_append_string(out, "{\"type\":\"grammar\",\"grammar\":");
    json_write_string(out, buffer_span(&speller->other_rules));
    buffer_append_byte(out, '}');
    buffer_free(&speller->root);
    buffer_free(&speller->other_rules);
    speller->has_free_text = false;
}
