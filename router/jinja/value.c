#include "router/jinja/value.h"

#include "common/check.h"
#include "common/numbers.h"
#include "router/jinja/compare.h"
#include "router/jinja/strings.h"

struct value value_missing(struct span name)
{
    return (struct value){.kind = VALUE_UNDEFINED, .missing_name = name};
}

struct value value_boolean(bool truth)
{
    return (struct value){.kind = VALUE_BOOLEAN, .integer = truth};
}

struct value value_integer(int64_t integer)
{
    return (struct value){.kind = VALUE_INTEGER, .integer = integer};
}

struct value value_float(double real)
{
    return (struct value){.kind = VALUE_FLOAT, .real = real};
}

struct value value_string(struct marked text)
{
    return (struct value){.kind = VALUE_STRING, .text = text};
}

struct value value_word(const char *text)
{
    return value_string(unmarked(span_of(text)));
}

struct value value_sequence(enum value_kind kind, struct items items)
{
    return (struct value){.kind = kind, .items = items};
}

struct value value_dict(struct runtime *runtime, struct dict dict)
{
    struct dict *kept = runtime_allocate(runtime, 1, sizeof *kept);
    *kept = dict;
    return (struct value){.kind = VALUE_DICT, .dict = kept};
}

static const char *keep_bytes(struct runtime *runtime, struct span bytes)
{
    return bytes.size ? memcpy(runtime_allocate(runtime, bytes.size, 1), bytes.data, bytes.size) : "";
}

struct value value_copy_string(struct runtime *runtime, struct span text, bool is_marked)
{
    const char *marks = is_marked ? memset(runtime_allocate(runtime, text.size, 1), 1, text.size) : NULL;
    return value_string((struct marked){keep_bytes(runtime, text), marks, text.size});
}

struct value value_take_string(struct runtime *runtime, struct marked_buffer *buffer)
{
    struct value string = value_word("");
    runtime->unfinished_bytes -= MIN(runtime->unfinished_bytes, buffer->text.size);
    if (!runtime->failed) {
        string = value_copy_string(runtime, buffer_span(&buffer->text), false);
        if (buffer->marks.size) string.text.marks = keep_bytes(runtime, buffer_span(&buffer->marks));
    }
    marked_free(buffer);
    return string;
}

bool value_is_integral(struct value value)
{
    return value.kind == VALUE_BOOLEAN || value.kind == VALUE_INTEGER;
}

bool value_is_number(struct value value)
{
    return value_is_integral(value) || value.kind == VALUE_FLOAT;
}

bool value_has_items(struct value value)
{
    return value.kind >= VALUE_LIST && value.kind <= VALUE_GENERATOR;
}

bool value_is_given(struct value value)
{
    return value.kind != VALUE_UNDEFINED && value.kind != VALUE_NONE;
}

bool value_is_true(struct value value)
{
    if (value_is_number(value)) return value_real(value) != 0;
    if (value.kind == VALUE_STRING) return value.text.size > 0;
    if (value.kind == VALUE_DICT) return value.dict->keys.count > 0;
    if (value_has_items(value) && value.kind != VALUE_GENERATOR) return value.items.count > 0;
    return value_is_given(value);
}

double value_real(struct value number)
{
    return number.kind == VALUE_FLOAT ? number.real : (double)number.integer;
}

const char *value_type_name(struct value value)
{
    static const char *const names[] = {
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_LARGE_INTEGER] = "an integer of 2^63 or more",
        [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_RANGE] = "a range",
        [VALUE_VIEW] = "a view of a dict",
        [VALUE_GENERATOR] = "a generator",
        [VALUE_DICT] = "a dict",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_BUILTIN] = "a function",
    };
    return names[value.kind];
}

struct value value_refuse(struct runtime *runtime, struct value value, const char *action)
{
    if (value.kind == VALUE_UNDEFINED && value.missing_name.size)
        runtime_fail(runtime, "'%.*s' is undefined", SPAN_EXCERPT(value.missing_name));
    else
        runtime_fail(runtime, "%s cannot take %s", action, value_type_name(value));
    return UNDEFINED;
}

struct items value_iterate(struct runtime *runtime, struct value value)
{
    struct items items = {0};
    if (value_has_items(value))
        items = value.items;
    else if (value.kind == VALUE_DICT)
        items = value.dict->keys;
    else if (value.kind == VALUE_STRING)
        items = string_characters(runtime, value.text);
    else if (value.kind != VALUE_UNDEFINED)
        value_refuse(runtime, value, "a loop");
    items.capacity = 0; /* The array is shared, so a push must copy it. */
    return runtime_spend(runtime, items.count) ? items : (struct items){0};
}

void items_push(struct runtime *runtime, struct items *items, struct value value)
{
    if (items->count == JINJA_MAX_ITEMS) {
        runtime_fail(runtime, "makes a list longer than the limit of %d items", JINJA_MAX_ITEMS);
        return;
    }
    CHECK(items->at || (items->count == 0 && items->capacity == 0));
    if (items->count >= items->capacity) {
        items->capacity = MIN(MAX(2, 2 * items->count), JINJA_MAX_ITEMS);
        struct value *grown = runtime_allocate(runtime, items->capacity, sizeof *grown);
        if (items->count) memcpy(grown, items->at, items->count * sizeof *grown);
        items->at = grown;
    }
    items->at[items->count++] = value;
}

struct items items_reversed(struct runtime *runtime, struct items items)
{
    struct items reversed = {0};
    for (size_t i = items.count; i > 0 && !runtime->failed; i--)
        items_push(runtime, &reversed, items.at[i - 1]);
    return reversed;
}

struct value *dict_find(struct runtime *runtime, const struct dict *dict, struct value key)
{
    for (size_t i = 0; i < dict->keys.count && !runtime->failed; i++)
        if (values_equal(runtime, dict->keys.at[i], key)) return &dict->values.at[i];
    return NULL;
}

void dict_add(struct runtime *runtime, struct dict *dict, struct value key, struct value value)
{
    items_push(runtime, &dict->keys, key);
    items_push(runtime, &dict->values, value);
}

void dict_set(struct runtime *runtime, struct dict *dict, struct value key, struct value value)
{
    struct value *existing = dict_find(runtime, dict, key);
    if (existing)
        *existing = value;
    else
        dict_add(runtime, dict, key, value);
}

struct items dict_pairs(struct runtime *runtime, const struct dict *dict)
{
    struct items pairs = {0};
    for (size_t i = 0; i < dict->keys.count && runtime_spend(runtime, 1); i++) {
        struct items pair = {0};
        items_push(runtime, &pair, dict->keys.at[i]);
        items_push(runtime, &pair, dict->values.at[i]);
        items_push(runtime, &pairs, value_sequence(VALUE_TUPLE, pair));
    }
    return pairs;
}
