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

static void separate(struct buffer *out)
{
    if (out->size > 0 && out->data[out->size - 1] != '[') buffer_append_byte(out, ',');
}

static void begin_element(struct speller *speller, const char *start)
{
    separate(speller->out);
    buffer_append_string(speller->out, start);
}

static void write_text_element(struct speller *speller, const char *start, struct span text)
{
    begin_element(speller, start);
    json_write_string(speller->out, text);
    buffer_append_byte(speller->out, '}');
}

void spell_begin(struct speller *speller, const char *type)
{
    begin_element(speller, "{\"type\":\"");
    buffer_append_string(speller->out, type);
    buffer_append_string(speller->out, "\",\"elements\":[");
}

void spell_end(struct speller *speller)
{
    buffer_append_string(speller->out, "]}");
}

void spell_begin_repeats(struct speller *speller, struct span separator)
{
    begin_element(speller, "{\"type\":\"tags_with_separator\",\"at_least_one\":true,\"separator\":");
    json_write_string(speller->out, separator);
    buffer_append_string(speller->out, ",\"tags\":[{\"begin\":\"\",\"end\":\"\","
                                       "\"content\":{\"type\":\"sequence\",\"elements\":[");
}

void spell_end_repeats(struct speller *speller)
{
    buffer_append_string(speller->out, "]}}]}");
}

void spell_text(struct speller *speller, struct span text)
{
    write_text_element(speller, "{\"type\":\"const_string\",\"value\":", text);
}

void spell_json(struct speller *speller, struct json_object *tag)
{
    begin_element(speller, json_object_to_json_string_ext(tag, JSON_C_TO_STRING_NOSLASHESCAPE));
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

static void spell_token(struct speller *speller, const struct schema_token *token)
{
    if (!speller->clash && is_ending(speller, token)) speller->clash = token;
    separate(speller->out);
    buffer_printf(speller->out, "{\"type\":\"token\",\"token\":%u}", token->id);
}

static void spell_marker(struct speller *speller, struct span text)
{
    size_t start;
    const struct schema_token *token = find_token(speller->format, text, &start);
    if (!token) {
        spell_text(speller, text);
        return;
    }
    spell_begin(speller, "sequence");
    for (; token; token = find_token(speller->format, text, &start)) {
        if (start > 0) spell_text(speller, (struct span){text.data, start});
        spell_token(speller, token);
        text = span_from(text, start + token->text.size);
    }
    if (text.size > 0) spell_text(speller, text);
    spell_end(speller);
}

static void spell_each(struct speller *speller, const char *type, struct json_object *spellings)
{
    spell_begin(speller, type);
    for (size_t i = 0; i < count_of(spellings); i++) spell(speller, item_of(spellings, i));
    spell_end(speller);
}

/* A constrained answer is read from its first byte that is no marker. Our own templates count optional white
 * space as part of a marker, but another's may not. */
static void spell_choices(struct speller *speller, struct json_object *choices)
{
    const bool drops_spaces = speller->format->is_foreign && speller->rules->answer;
    spell_begin(speller, "or");
    for (size_t i = 0; i < count_of(choices); i++) {
        const struct span text = json_span(item_of(choices, i));
        if (!drops_spaces || text.size == 0 || !is_blank(text)) spell(speller, item_of(choices, i));
    }
    spell_end(speller);
}

void spell(struct speller *speller, struct json_object *spelling)
{
    if (json_object_is_type(spelling, json_type_array))
        spell_each(speller, "sequence", spelling);
    else if (json_member(spelling, "or"))
        spell_choices(speller, json_member(spelling, "or"));
    else if (json_member(spelling, "regex"))
        write_text_element(speller,
                           "{\"type\":\"regex\",\"pattern\":", json_span(json_member(spelling, "regex")));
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

static void write_strings(struct buffer *out, struct json_object *strings)
{
    for (size_t i = 0; i < count_of(strings); i++) {
        separate(out);
        json_write_string(out, json_span(item_of(strings, i)));
    }
}

void spell_free_text(struct speller *speller)
{
    begin_element(speller, "{\"type\":\"any_text\",\"excludes\":[");
    write_strings(speller->out, json_member(speller->format->calls, "triggers"));
    write_strings(speller->out, json_member(speller->format->reasoning, "open"));
    spell_end(speller);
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
    spell_begin(speller, "sequence");
    if (each_has_token(speller->format, markers)) {
        /* Unlike text, this leaves the model its other control tokens. */
        begin_element(speller, "{\"type\":\"any_tokens\",\"exclude_tokens\":[");
        for (size_t i = 0, start; i < count_of(markers); i++)
            buffer_printf(speller->out, "%s%u", i ? "," : "",
                          find_token(speller->format, json_span(item_of(markers, i)), &start)->id);
    } else {
        begin_element(speller, "{\"type\":\"any_text\",\"excludes\":[");
        write_strings(speller->out, markers);
    }
    spell_end(speller);
    spell_each(speller, "or", markers);
    spell_end(speller);
}
