#include "router/output/notation.h"

#include <ctype.h>
#include <stdlib.h>

#include "router/output/transcript.h"

struct reading {
    const struct notation *notation;
    struct span rest;
    struct arena *arena;
    uint32_t depth;
};

/* Reads an item of a list, or a member with its key. */
typedef bool read_item(struct reading *reading, struct datum *item);

/* 0 at the end. */
static char peek(struct span text, size_t at)
{
    if (at >= text.size) return '\0';
    return text.data[at];
}

static size_t skip_any(struct span text, size_t at, const char *bytes)
{
    while (peek(text, at) && strchr(bytes, text.data[at])) at++;
    return at;
}

static struct span take_bytes(struct reading *reading, size_t size)
{
    const struct span taken = {reading->rest.data, size};
    reading->rest = span_from(reading->rest, size);
    return taken;
}

static char next_sign(struct reading *reading)
{
    take_bytes(reading, skip_any(reading->rest, 0, " \t\n\r"));
    return peek(reading->rest, 0);
}

static bool take_sign(struct reading *reading, char sign)
{
    return next_sign(reading) == sign && take_bytes(reading, 1).size == 1;
}

static struct span plain(const struct reading *reading, struct span text)
{
    return reading->notation->is_in_transcript ? text_without_marks(text, reading->arena) : text;
}

static const struct delimiters *delimiters_at(const struct notation *notation, struct span text)
{
    for (size_t i = 0; i < notation->delimiter_count; i++)
        if (span_starts_with(text, notation->delimiters[i].open)) return &notation->delimiters[i];
    return NULL;
}

static bool is_quote(const struct notation *notation, char byte)
{
    return byte == '"' || (byte == '\'' && notation->is_python);
}

/* What the \uXXXX at `at` spells, or -1. */
static long escaped_unit(struct span text, size_t at)
{
    if (peek(text, at) != '\\' || peek(text, at + 1) != 'u') return -1;
    char digits[5] = "";
    for (size_t i = 0; i < 4; i++) {
        digits[i] = peek(text, at + 2 + i);
        if (!isxdigit((uint8_t)digits[i])) return -1;
    }
    return strtol(digits, NULL, 16);
}

static size_t encode(long character, char *out)
{
    const size_t size = character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, character >>= 6) out[i] = (char)(0x80 | (character & 0x3f));
    out[0] = (char)(size == 1 ? character : 0xff00 >> size | character);
    return size;
}

/* Returns the character, or -1, and moves past it. */
static long read_escape(const struct notation *notation, struct span text, size_t *at)
{
    static const char names[] = "\"\\/bfnrt'", named[] = "\"\\/\b\f\n\r\t'";
    const char *name = memchr(names, peek(text, *at + 1), sizeof names - (notation->is_python ? 1 : 2));
    const long unit = escaped_unit(text, *at), next = escaped_unit(text, *at + 6);
    const bool is_pair = unit >= 0xd800 && unit < 0xdc00 && next >= 0xdc00 && next < 0xe000;
    *at += name ? 2 : is_pair ? 12 : 6;
    if (name) return named[name - names];
    if (is_pair) return 0x10000 + ((unit - 0xd800) << 10) + (next - 0xdc00);
    return notation->is_python && unit >= 0xd800 && unit < 0xe000 ? -1 : unit;
}

static bool unescape(const struct reading *reading, struct span text, struct span *out)
{
    char *bytes = arena_allocate(reading->arena, text.size, 1);
    *out = (struct span){bytes, 0};
    for (size_t at = 0; at < text.size;) {
        const uint8_t byte = (uint8_t)text.data[at];
        if (reading->notation->is_python ? byte == '\n' || byte == '\r' : byte < 0x20) return false;
        if (byte != '\\') {
            bytes[out->size++] = text.data[at++];
            continue;
        }
        const long character = read_escape(reading->notation, text, &at);
        if (character < 0) return false;
        out->size += encode(character, bytes + out->size);
    }
    return true;
}

static bool begins_string(struct reading *reading)
{
    const char sign = next_sign(reading);
    return is_quote(reading->notation, sign) || delimiters_at(reading->notation, reading->rest);
}

static bool read_delimited(struct reading *reading, const struct delimiters *ends, struct span *out)
{
    take_bytes(reading, ends->open.size);
    const char *close = memmem(reading->rest.data, reading->rest.size, ends->close.data, ends->close.size);
    if (!close) return false;
    *out = plain(reading, take_bytes(reading, (size_t)(close - reading->rest.data)));
    take_bytes(reading, ends->close.size);
    return true;
}

static bool read_string(struct reading *reading, struct span *out)
{
    const struct delimiters *ends = delimiters_at(reading->notation, reading->rest);
    if (ends) return read_delimited(reading, ends, out);
    const struct span text = reading->rest;
    size_t end = 1;
    while (end < text.size && text.data[end] != text.data[0]) end += text.data[end] == '\\' ? 2 : 1;
    if (end >= text.size) return false;
    take_bytes(reading, end + 1);
    return unescape(reading, plain(reading, text_between(text, 1, end)), out);
}

static bool read_number(struct reading *reading, struct datum *out)
{
    static const char digits[] = "0123456789";
    const struct span text = reading->rest;
    const size_t start = peek(text, 0) == '-';
    size_t end = peek(text, start) == '0' ? start + 1 : skip_any(text, start, digits);
    if (end == start) return false;
    if (peek(text, end) == '.' && isdigit((uint8_t)peek(text, end + 1)))
        end = skip_any(text, end + 1, digits);
    const size_t exponent = end + 1 + (peek(text, end + 1) == '+' || peek(text, end + 1) == '-');
    if (tolower((uint8_t)peek(text, end)) == 'e' && isdigit((uint8_t)peek(text, exponent)))
        end = skip_any(text, exponent, digits);
    *out = (struct datum){.kind = DATUM_NUMBER, .text = take_bytes(reading, end)};
    return true;
}

static bool take_word(struct reading *reading, const char *json, const char *python)
{
    const bool is_python = reading->notation->is_python && span_starts_with(reading->rest, span_of(python));
    if (!is_python && !span_starts_with(reading->rest, span_of(json))) return false;
    take_bytes(reading, strlen(json));
    return true;
}

/* From after the opening sign. */
static bool read_items(struct reading *reading, char closing, read_item *read, struct datum *out)
{
    struct datum_items items = {0};
    bool ok = ++reading->depth <= NOTATION_MAX_DEPTH;
    while (ok && !take_sign(reading, closing)) {
        struct datum item = {0};
        ok = (items.count == 0 || take_sign(reading, ',')) && read(reading, &item);
        datum_items_push(&items, item.key, item);
    }
    reading->depth--;
    const size_t count = items.count;
    *out = closing == ']' ? datum_list(&items, reading->arena) : datum_object(&items, false, reading->arena);
    return ok && (!reading->notation->is_python || out->count == count);
}

static read_item read_member;

static bool read_value(struct reading *reading, struct datum *out)
{
    *out = (struct datum){0};
    if (begins_string(reading)) {
        out->kind = DATUM_STRING;
        return read_string(reading, &out->text);
    }
    if (take_sign(reading, '[')) return read_items(reading, ']', read_value, out);
    if (take_sign(reading, '{')) return read_items(reading, '}', read_member, out);
    if (take_word(reading, "null", "None")) return true;
    const bool is_true = take_word(reading, "true", "True");
    if (!is_true && !take_word(reading, "false", "False")) return read_number(reading, out);
    *out = datum_boolean(is_true);
    return true;
}

static bool read_value_of(struct reading *reading, struct span key, char separator, struct datum *out)
{
    const bool ok = take_sign(reading, separator) && read_value(reading, out);
    out->key = key;
    return ok;
}

/* Chat templates write any key bare, such as max-results, so it need not be a word. */
static bool read_bare_key(struct reading *reading, struct span *key)
{
    size_t size = 0;
    while (!strchr(":,{}[]\"\n", peek(reading->rest, size))) size++;
    *key = plain(reading, text_strip(take_bytes(reading, size)));
    return reading->notation->has_bare_keys && key->size > 0;
}

static bool read_member(struct reading *reading, struct datum *out)
{
    struct span key;
    return (begins_string(reading) ? read_string(reading, &key) : read_bare_key(reading, &key)) &&
           read_value_of(reading, key, ':', out);
}

static bool is_at_end(struct reading *reading)
{
    next_sign(reading);
    return reading->rest.size == 0;
}

bool notation_read(const struct notation *notation, struct span text, struct arena *arena, struct datum *out)
{
    struct reading reading = {.notation = notation, .rest = text, .arena = arena};
    return read_value(&reading, out) && is_at_end(&reading);
}

static bool is_name_byte(char byte)
{
    return isalnum((uint8_t)byte) || byte == '_';
}

/* Words that single hyphens or dots join. */
static bool read_name(struct reading *reading, struct span *name)
{
    const char first = next_sign(reading);
    if (!is_name_byte(first) || isdigit((uint8_t)first)) return false;
    for (size_t size = 1;; size++) {
        const char byte = peek(reading->rest, size);
        if (is_name_byte(byte) ||
            ((byte == '-' || byte == '.') && is_name_byte(peek(reading->rest, size + 1))))
            continue;
        *name = take_bytes(reading, size);
        return true;
    }
}

static bool read_argument(struct reading *reading, struct datum *out)
{
    struct span name;
    return read_name(reading, &name) && read_value_of(reading, name, '=', out);
}

static bool read_call(struct reading *reading, struct datum *out)
{
    struct span name;
    struct datum arguments;
    if (!read_name(reading, &name) || !take_sign(reading, '(') ||
        !read_items(reading, ')', read_argument, &arguments))
        return false;
    struct datum_items members = {0};
    datum_items_push(&members, span_of("name"), datum_string(name));
    datum_items_push(&members, span_of("arguments"), arguments);
    *out = datum_object(&members, false, reading->arena);
    return true;
}

bool notation_read_calls(const struct notation *notation, struct span text, struct arena *arena,
                         struct datum *out)
{
    struct reading reading = {.notation = notation, .rest = text, .arena = arena};
    return take_sign(&reading, '[') && read_items(&reading, ']', read_call, out) && is_at_end(&reading);
}

/* Returns the bytes that it has dealt with. */
static size_t follow_strings(const struct notation *notation, struct span rest, struct string_scan *scan)
{
    const struct span closing = scan->closing;
    if (closing.size > 0 && span_starts_with(rest, closing)) {
        scan->closing.size = 0;
        return closing.size;
    }
    if (closing.size > 0) return scan->has_escapes && rest.data[0] == '\\' ? 2 : 1;
    const struct delimiters *ends = delimiters_at(notation, rest);
    scan->has_escapes = !ends;
    if (ends)
        scan->closing = ends->close;
    else if (is_quote(notation, rest.data[0]))
        scan->closing = span_of(rest.data[0] == '"' ? "\"" : "'");
    return ends ? ends->open.size : 1;
}

bool notation_ends_in_string(const struct notation *notation, struct span text, struct string_scan *scan)
{
    while (scan->at < text.size) scan->at += follow_strings(notation, span_from(text, scan->at), scan);
    return scan->closing.size > 0;
}
