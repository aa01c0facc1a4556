#include "worker/model/config/reader.h"

#include "common/numbers.h"

/* NULL after a failure, so that nothing more is found. */
static const struct json_object *source_of(const struct config_reader *reader)
{
    return reader_has_failed(reader) ? NULL : reader->json;
}

uint32_t read_integer(struct config_reader *reader, const char *key, uint32_t fallback, uint32_t least,
                      uint32_t most)
{
    uint32_t value = fallback;
    if (json_get_u32(source_of(reader), key, &value, &reader->failure) && (value < least || value > most))
        REFUSE(reader, ERROR_INVALID, "%s: must be from %u to %u", key, least, most);
    if (reader_has_failed(reader)) return MIN(MAX(fallback, least), most);
    buffer_printf(reader->settings, "%s: %u\n", key, value);
    return value;
}

uint32_t read_size(struct config_reader *reader, const char *key, uint32_t fallback)
{
    return read_integer(reader, key, fallback, 1, MAX_WIDTH);
}

double read_number(struct config_reader *reader, const char *key, double fallback, double least, double most)
{
    double value = fallback;
    if (json_get_double(source_of(reader), key, &value, &reader->failure) &&
        !(value >= least && value <= most))
        REFUSE(reader, ERROR_INVALID, "%s: must be a number from %g to %g", key, least, most);
    if (reader_has_failed(reader)) return MAX(fallback, least);
    buffer_printf(reader->settings, "%s: ", key);
    json_write_double(reader->settings, value);
    buffer_append_byte(reader->settings, '\n');
    return value;
}

float read_factor(struct config_reader *reader, const char *key, double fallback)
{
    return (float)read_number(reader, key, fallback, 1e-15, 1e15);
}

float read_optional_factor(struct config_reader *reader, const char *key)
{
    if (json_member(reader->json, key)) return read_factor(reader, key, 0);
    buffer_printf(reader->settings, "%s: null\n", key);
    return 0;
}

bool read_switch(struct config_reader *reader, const char *key, bool fallback)
{
    bool value = fallback;
    json_get_bool(source_of(reader), key, &value, &reader->failure);
    buffer_printf(reader->settings, "%s: %s\n", key, value ? "true" : "false");
    return value;
}

struct span read_text(struct config_reader *reader, const char *key, const char *fallback)
{
    struct span value = span_of(fallback);
    json_get_span(source_of(reader), key, &value, &reader->failure);
    buffer_printf(reader->settings, "%s: %.*s\n", key, (int)MIN(strcspn(value.data, "\n"), (size_t)80),
                  value.data);
    return value;
}

const struct json_object *read_list(struct config_reader *reader, const char *key, size_t least)
{
    const struct json_object *list = json_member(source_of(reader), key);
    if (!list || (json_object_is_type(list, json_type_array) && json_object_array_length(list) >= least))
        return list;
    REFUSE(reader, ERROR_INVALID, "%s: must be a list of %zu or more entries", key, least);
    return NULL;
}

int64_t read_entry(struct config_reader *reader, const char *key, size_t index)
{
    const struct json_object *entry = json_object_array_get_idx(json_member(reader->json, key), index);
    if (!json_object_is_type(entry, json_type_int) && !json_object_is_type(entry, json_type_boolean))
        REFUSE(reader, ERROR_INVALID, "%s: entry %zu must be an integer", key, index);
    const int64_t value = reader_has_failed(reader) ? 0 : json_object_get_int64(entry);
    if (index < MAX_LAYERS) buffer_printf(reader->settings, "%s[%zu]: %jd\n", key, index, (intmax_t)value);
    return value;
}

const char *either_key(const struct config_reader *reader, const char *key, const char *alias)
{
    return json_member(reader->json, alias) ? alias : key;
}

bool is_null(const struct config_reader *reader, const char *key)
{
    struct json_object *value;
    return json_object_object_get_ex(reader->json, key, &value) && !value;
}

void require_switch(struct config_reader *reader, const char *key, bool value)
{
    if (read_switch(reader, key, value) != value)
        REFUSE(reader, ERROR_UNSUPPORTED, "%s: %s is not supported", key, value ? "false" : "true");
}

struct config_reader reader_enter(const struct config_reader *reader, const struct json_object *object)
{
    struct config_reader inner = *reader;
    inner.json = object;
    if (object && !json_object_is_type(object, json_type_object))
        REFUSE(&inner, ERROR_INVALID, "must be an object");
    return inner;
}

void reader_leave(struct config_reader *reader, struct config_reader *inner, const char *key)
{
    if (reader_has_failed(reader) || !reader_has_failed(inner)) return;
    reader->failure = inner->failure;
    if (key) error_prefix(&reader->failure, "%s", key);
}

void refuse_other_keys(struct config_reader *reader, const char *const *known)
{
    if (!source_of(reader)) return;
    json_object_object_foreach(reader->json, key, value) {
        const char *const *name = known;
        while (*name && strcmp(*name, key) != 0) name++;
        if (value && !*name) REFUSE(reader, ERROR_UNSUPPORTED, "%.80s: not supported here", key);
    }
}
