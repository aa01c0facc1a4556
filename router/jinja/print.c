#include "router/jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "common/numbers.h"
#include "router/jinja/strings.h"

/* The fewest digits that read back as the same number, with an exponent outside [1e-4, 1e16). */
static void format_float(double real, char *digits, size_t size)
{
    if (!isfinite(real)) {
        snprintf(digits, size, "%s", isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    int decimals = -1;
    do snprintf(digits, size, "%.*e", ++decimals, real);
    while (strtod(digits, NULL) != real);
    const int exponent = (int)strtol(strchr(digits, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16) snprintf(digits, size, "%.*f", MAX(decimals - exponent, 1), real);
}

static void print_number(struct runtime *runtime, struct marked_buffer *out, struct value number)
{
    enum { STEPS_FOR_A_FLOAT = 100 }; /* It is printed and read back up to 17 times. */
    char digits[64];
    if (number.kind == VALUE_FLOAT && runtime_spend(runtime, STEPS_FOR_A_FLOAT))
        format_float(number.real, digits, sizeof digits);
    else if (number.kind == VALUE_LARGE_INTEGER)
        snprintf(digits, sizeof digits, "%" PRIu64, number.large_integer);
    else
        snprintf(digits, sizeof digits, "%" PRId64, number.integer);
    runtime_write_plain(runtime, out, digits);
}

void print_quoted(struct runtime *runtime, struct marked_buffer *out, struct marked text, const char *quote,
                  character_escaper *escaper)
{
    runtime_spend_bytes(runtime, text.size);
    runtime_write_plain(runtime, out, quote);
    size_t copied = 0;
    for (size_t at = 0, size; at < text.size && !runtime->failed; at += size) {
        const int32_t character = string_character_at(text, at, &size);
        char escape[ESCAPE_BYTES] = "";
        if (character == quote[0] || character == '\\')
            snprintf(escape, sizeof escape, "\\%c", (char)character);
        else
            escaper(character, escape);
        if (!escape[0]) continue;
        runtime_write(runtime, out, marked_slice(text, copied, at));
        marked_append_as(out, span_of(escape), text.marks && text.marks[at]);
        copied = at + size;
    }
    runtime_write(runtime, out, marked_slice(text, copied, text.size));
    runtime_write_plain(runtime, out, quote);
}

static void escape_for_python(int32_t character, char escape[ESCAPE_BYTES])
{
    const utf8proc_category_t category = utf8proc_category(character);
    if (character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS)) return;
    if (character == '\n' || character == '\r' || character == '\t')
        snprintf(escape, ESCAPE_BYTES, "\\%c", character == '\n' ? 'n' : character == '\r' ? 'r' : 't');
    else if (character <= 0xff)
        snprintf(escape, ESCAPE_BYTES, "\\x%02x", (unsigned)character);
    else
        snprintf(escape, ESCAPE_BYTES, character <= 0xffff ? "\\u%04x" : "\\U%08x", (unsigned)character);
}

/* Python's repr, which is how a value looks inside a list or dict. */
static void print_inner(struct runtime *runtime, struct marked_buffer *out, struct value value)
{
    if (!runtime_enter(runtime)) return;
    if (value.kind == VALUE_STRING) {
        const bool has_single = marked_find(value.text, span_of("'"), 0) != SIZE_MAX;
        const bool has_double = marked_find(value.text, span_of("\""), 0) != SIZE_MAX;
        if (value.is_markup) runtime_write_plain(runtime, out, "Markup(");
        print_quoted(runtime, out, value.text, has_single && !has_double ? "\"" : "'", escape_for_python);
        if (value.is_markup) runtime_write_plain(runtime, out, ")");
    } else if (value.kind == VALUE_UNDEFINED) {
        runtime_write_plain(runtime, out, "Undefined");
    } else {
        print_value(runtime, out, value);
    }
    runtime_leave(runtime);
}

/* `keys` is NULL but for a dict. */
static void print_items(struct runtime *runtime, struct marked_buffer *out, const struct value *keys,
                        struct items items, const char *opening, const char *closing)
{
    runtime_write_plain(runtime, out, opening);
    for (size_t i = 0; i < items.count && !runtime->failed; i++) {
        if (i > 0) runtime_write_plain(runtime, out, ", ");
        if (keys) {
            print_inner(runtime, out, keys[i]);
            runtime_write_plain(runtime, out, ": ");
        }
        print_inner(runtime, out, items.at[i]);
    }
    runtime_write_plain(runtime, out, closing);
}

void print_value(struct runtime *runtime, struct marked_buffer *out, struct value value)
{
    switch (value.kind) {
    case VALUE_UNDEFINED: break;
    case VALUE_NONE: runtime_write_plain(runtime, out, "None"); break;
    case VALUE_BOOLEAN: runtime_write_plain(runtime, out, value.integer ? "True" : "False"); break;
    case VALUE_INTEGER:
    case VALUE_LARGE_INTEGER:
    case VALUE_FLOAT: print_number(runtime, out, value); break;
    case VALUE_STRING: runtime_write(runtime, out, value.text); break;
    case VALUE_LIST: print_items(runtime, out, NULL, value.items, "[", "]"); break;
    case VALUE_TUPLE:
        print_items(runtime, out, NULL, value.items, "(", value.items.count == 1 ? ",)" : ")");
        break;
    case VALUE_DICT: print_items(runtime, out, value.dict->keys.at, value.dict->values, "{", "}"); break;
    default: value_refuse(runtime, value, "printing"); break;
    }
}

struct value value_to_string(struct runtime *runtime, struct value value)
{
    if (value.kind == VALUE_STRING) return value;
    struct marked_buffer out = {0};
    print_value(runtime, &out, value);
    return value_take_string(runtime, &out);
}
