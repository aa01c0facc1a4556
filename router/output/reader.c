#include "router/output/reader.h"

#include <ctype.h>
#include <strings.h>

#include "common/check.h"
#include "router/output/transcript.h"

/* A try at a tag that fails may have read far, so these keep the search linear. */
enum {
    MAX_MISSES_IN_A_ROW = 1024,
    MAX_UNFINISHED_TAGS = 16,
    STEPS_PER_BYTE = 16,
};

static struct span stripped(const struct reader *reader, struct span text)
{
    return reader->strips ? text_strip(text) : text;
}

static struct span as_text(const struct reader *reader, struct span text, struct arena *arena)
{
    return text_without_marks(stripped(reader, text), arena);
}

/* Whether text that a value leaves out has more than signs and tags, such as </function> or [/CALL]. */
static bool has_words(struct span text)
{
    char closing = '\0';
    for (size_t at = 0; at < text.size; at++) {
        const char byte = text.data[at];
        if (closing != '\0')
            closing = (char)(byte == closing ? '\0' : closing);
        else if (byte == '<' || span_starts_with(span_from(text, at), span_of("[/")))
            closing = byte == '<' ? '>' : ']';
        else if (isalnum((uint8_t)byte) || (uint8_t)byte >= 0x80)
            return true;
    }
    return closing != '\0';
}

/* `reader` may be NULL. */
static bool read_value(const struct reader *reader, struct span text, struct arena *arena, struct datum *out)
{
    if (!reader)
        *out = datum_string(text_without_marks(text, arena));
    else if (!reader_read(reader, text, arena, out))
        return false;
    /* Where a string may stand bare, quotes around one are part of it. */
    if (reader && (reader->allows_non_json || out->kind != DATUM_STRING))
        out->as_string = as_text(reader, text, arena);
    return true;
}

struct tag_search {
    const struct reader *reader;
    struct regex_run run;
    struct span text;
    size_t start, end, unfinished;
};

static bool tag_group(const struct tag_search *search, struct span name, struct span *captured)
{
    return regex_group(search->reader->tags, &search->run, search->text, name, captured);
}

/* Moves to the next tag, or to the end. False if that takes too much work. */
static bool find_tag(struct tag_search *search)
{
    const struct regex *tags = search->reader->tags;
    size_t misses = 0;
    for (search->start = search->end; search->start < search->text.size; search->start++) {
        if (!regex_first_bytes(tags)[(uint8_t)search->text.data[search->start]]) continue;
        if (regex_match(tags, &search->run, search->text, search->start, TEXT_ENDS, &search->end) ==
                MATCH_FOUND &&
            search->end > search->start)
            return true;
        const bool is_unfinished = search->text.size - search->start > MAX_MISSES_IN_A_ROW &&
                                   regex_match(tags, &search->run, search->text, search->start, TEXT_GOES_ON,
                                               &search->end) == MATCH_PENDING;
        search->unfinished += is_unfinished;
        if (++misses > MAX_MISSES_IN_A_ROW || search->unfinished > MAX_UNFINISHED_TAGS) return false;
    }
    return true;
}

static const struct reader *choose_reader(const struct tag_search *search)
{
    const struct reader *reader = search->reader;
    struct span captured;
    if (reader->choice_count > 0 && tag_group(search, reader->choosing_group, &captured))
        for (size_t i = 0; i < reader->choice_count; i++)
            if (span_equal(reader->choices[i].captured, captured)) return reader->choices[i].values;
    return reader->values;
}

static bool add_tag(const struct tag_search *search, struct arena *arena, struct datum_items *items)
{
    const struct reader *values = choose_reader(search);
    struct span key, text = span_of("");
    struct datum value = {0};
    const bool is_null = !tag_group(search, span_of("value"), &text) && !values &&
                         regex_has_group(search->reader->tags, span_of("value"));
    if (!tag_group(search, span_of("key"), &key) || (!is_null && !read_value(values, text, arena, &value)))
        return false;
    datum_items_push(items, text_without_marks(key, arena), value);
    return true;
}

static bool add_tags(struct tag_search *search, struct arena *arena, struct datum_items *items)
{
    for (;;) {
        const size_t last_end = search->end;
        if (!find_tag(search) || has_words(text_between(search->text, last_end, search->start))) return false;
        if (search->start == search->text.size) return true;
        if (!add_tag(search, arena, items)) return false;
    }
}

static bool read_tags(const struct reader *reader, struct span text, struct arena *arena, struct datum *out)
{
    struct tag_search search = {
        .reader = reader, .run.extra_steps = STEPS_PER_BYTE * text.size, .text = text};
    struct datum_items items = {0};
    const bool ok = add_tags(&search, arena, &items);
    regex_run_free(&search.run);
    *out = datum_object(&items, reader->merges_duplicates, arena);
    return ok;
}

/* Takes the text up to the separator off `*text`, or else all of it, and then returns false. */
static bool take_up_to(struct span *text, struct span separator, struct span *taken)
{
    const char *found = memmem(text->data, text->size, separator.data, separator.size);
    *taken = (struct span){text->data, found ? (size_t)(found - text->data) : text->size};
    *text = span_from(*text, taken->size + separator.size);
    return found;
}

static bool add_line(const struct reader *reader, struct span line, struct arena *arena,
                     struct datum_items *items)
{
    struct span key;
    struct datum value;
    if (!take_up_to(&line, reader->key_separator, &key)) return !has_words(key);
    if (!read_value(reader->values, stripped(reader, line), arena, &value)) return false;
    datum_items_push(items, as_text(reader, key, arena), value);
    return true;
}

static bool read_lines(const struct reader *reader, struct span text, struct arena *arena, struct datum *out)
{
    struct datum_items items = {0};
    bool ok = true;
    for (struct span line; ok && text.size > 0;) {
        take_up_to(&text, reader->line_separator, &line);
        ok = add_line(reader, stripped(reader, line), arena, &items);
    }
    *out = datum_object(&items, false, arena);
    return ok;
}

static bool read_json(const struct reader *reader, struct span text, struct arena *arena, struct datum *out)
{
    if (notation_read(&reader->notation, text, arena, out)) return true;
    *out = datum_string(as_text(reader, text, arena));
    return reader->allows_non_json;
}

static bool says_true(struct span text)
{
    return span_is(text, "1") || (text.size == 4 && strncasecmp(text.data, "true", 4) == 0);
}

bool reader_read(const struct reader *reader, struct span text, struct arena *arena, struct datum *out)
{
    switch (reader->kind) {
    case READ_TEXT: *out = datum_string(as_text(reader, text, arena)); return true;
    case READ_INT: return datum_read_number(text, NUMBER_DIGITS, arena, out);
    case READ_FLOAT: return datum_read_number(text, NUMBER_ANY, arena, out);
    case READ_BOOL: *out = datum_boolean(says_true(stripped(reader, text))); return true;
    case READ_JSON: return read_json(reader, text, arena, out);
    case READ_XML_INLINE: return read_tags(reader, text, arena, out);
    case READ_KV_LINES: return read_lines(reader, text, arena, out);
    case READ_PYTHON_CALL_LIST: return notation_read_calls(&reader->notation, text, arena, out);
    default: UNREACHABLE();
    }
}
