#include "router/jinja/value_json.h"

#include <math.h>
#include <stdio.h>

#include "common/utf8.h"
#include "router/jinja/compare.h"
#include "router/jinja/print.h"

static struct value read_string(struct runtime *runtime, struct span text, bool is_marked)
{
    if (utf8_valid(text)) return value_copy_string(runtime, text, is_marked);
    runtime_fail(runtime, "a string holds half of a surrogate pair");
    return value_word("");
}

static struct value read_array(struct runtime *runtime, struct json_object *json, bool is_marked)
{
    struct items items = {0};
    for (size_t i = 0; i < json_object_array_length(json) && !runtime->failed; i++)
        items_push(runtime, &items, value_from_json(runtime, json_object_array_get_idx(json, i), is_marked));
    return value_sequence(VALUE_LIST, items);
}

static struct value read_object(struct runtime *runtime, struct json_object *json, bool is_marked)
{
    struct dict dict = {0};
    json_object_object_foreach(json, key, member) {
        if (runtime->failed) break;
        dict_add(runtime, &dict, read_string(runtime, span_of(key), is_marked),
                 value_from_json(runtime, member, is_marked));
    }
    return value_dict(runtime, dict);
}

struct value value_from_json(struct runtime *runtime, struct json_object *json, bool is_marked)
{
    switch (json_object_get_type(json)) {
    case json_type_boolean: return value_boolean(json_object_get_boolean(json));
    case json_type_double: return value_float(json_object_get_double(json));
    case json_type_string: return read_string(runtime, json_span(json), is_marked);
    case json_type_array: return read_array(runtime, json, is_marked);
    case json_type_object: return read_object(runtime, json, is_marked);
    case json_type_int:
        if (json_object_get_uint64(json) > INT64_MAX)
            return (struct value){.kind = VALUE_LARGE_INTEGER, .large_integer = json_object_get_uint64(json)};
        return value_integer(json_object_get_int64(json));
    default: return NONE;
    }
}

struct writer {
    struct runtime *runtime;
    const struct json_style *style;
    struct marked_buffer out;
    uint32_t level;
};

static void escape_controls(int32_t character, char escape[ESCAPE_BYTES])
{
    static const char named[] = {'\b', '\f', '\n', '\r', '\t'}, names[] = "bfnrt";
    if (character >= ' ') return;
    const char *found = memchr(named, character, sizeof named);
    if (found)
        snprintf(escape, ESCAPE_BYTES, "\\%c", names[found - named]);
    else
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", (unsigned)character);
}

static void escape_to_ascii(int32_t character, char escape[ESCAPE_BYTES])
{
    const unsigned beyond = (unsigned)character - 0x10000;
    if (character > 0xffff)
        snprintf(escape, ESCAPE_BYTES, "\\u%04x\\u%04x", 0xd800 + (beyond >> 10 & 0x3ff),
                 0xdc00 + (beyond & 0x3ff));
    else if (character > '~')
        snprintf(escape, ESCAPE_BYTES, "\\u%04x", (unsigned)character);
    else
        escape_controls(character, escape);
}

static void write_plain(struct writer *writer, const char *text)
{
    runtime_write_plain(writer->runtime, &writer->out, text);
}

static void write_scalar(struct writer *writer, struct value value)
{
    if (value.kind == VALUE_STRING)
        print_quoted(writer->runtime, &writer->out, value.text, "\"",
                     writer->style->ascii_only ? escape_to_ascii : escape_controls);
    else if (value.kind == VALUE_NONE)
        write_plain(writer, "null");
    else if (value.kind == VALUE_BOOLEAN)
        write_plain(writer, value.integer ? "true" : "false");
    else if (value.kind == VALUE_FLOAT && !isfinite(value.real))
        write_plain(writer, isnan(value.real) ? "NaN" : value.real < 0 ? "-Infinity" : "Infinity");
    else if (value_is_number(value) || value.kind == VALUE_LARGE_INTEGER)
        print_value(writer->runtime, &writer->out, value);
    else
        value_refuse(writer->runtime, value, "tojson");
}

static void write_key(struct writer *writer, struct value key)
{
    const char *quote = key.kind == VALUE_STRING ? "" : "\"";
    write_plain(writer, quote);
    write_scalar(writer, key);
    write_plain(writer, quote);
    runtime_write(writer->runtime, &writer->out, writer->style->key_separator);
}

static void break_line(struct writer *writer)
{
    if (!writer->style->breaks_lines) return;
    write_plain(writer, "\n");
    for (uint32_t i = 0; i < writer->level; i++)
        runtime_write(writer->runtime, &writer->out, writer->style->indent);
}

static void write_value(struct writer *writer, struct value value);

/* `keys` is NULL but for an object. */
static void write_items(struct writer *writer, const struct value *keys, struct items items,
                        const char *opening, const char *closing)
{
    write_plain(writer, opening);
    writer->level++;
    for (size_t i = 0; i < items.count && !writer->runtime->failed; i++) {
        if (i > 0) runtime_write(writer->runtime, &writer->out, writer->style->item_separator);
        break_line(writer);
        if (keys) write_key(writer, keys[i]);
        write_value(writer, items.at[i]);
    }
    writer->level--;
    if (items.count > 0) break_line(writer);
    write_plain(writer, closing);
}

static void write_object(struct writer *writer, struct dict dict)
{
    if (writer->style->sort_keys) {
        dict.values = items_sorted(writer->runtime, dict.values, dict.keys, false);
        dict.keys = items_sorted(writer->runtime, dict.keys, dict.keys, false);
    }
    write_items(writer, dict.keys.at, dict.values, "{", "}");
}

static void write_value(struct writer *writer, struct value value)
{
    if (!runtime_enter(writer->runtime)) return;
    if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE)
        write_items(writer, NULL, value.items, "[", "]");
    else if (value.kind == VALUE_DICT)
        write_object(writer, *value.dict);
    else
        write_scalar(writer, value);
    runtime_leave(writer->runtime);
}

struct value value_to_json(struct runtime *runtime, struct value value, const struct json_style *style)
{
    struct writer writer = {.runtime = runtime, .style = style};
    write_value(&writer, value);
    return value_take_string(runtime, &writer.out);
}
