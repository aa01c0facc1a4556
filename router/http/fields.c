#include "router/http/fields.h"

#include <float.h>
#include <math.h>

#include "common/check.h"
#include "common/numbers.h"
#include "common/request_fields.h"

/* Members that clients send by habit, with the values that ask for what happens anyway. */
static const char *const IDLE_VALUES[][2] = {
    /* OpenAI's. */
    {"function_call", "\"auto\""},
    {"function_call", "\"none\""},
    {"include_obfuscation", "false"},
    {"modalities", "[\"text\"]"},
    {"parallel_tool_calls", "false"},
    {"parallel_tool_calls", "true"},
    {"prompt_cache_options", "{\"mode\":\"implicit\"}"},
    {"prompt_cache_retention", "\"in_memory\""},
    {"prompt_cache_retention", "\"in-memory\""},
    {"response_format", "{\"type\":\"text\"}"},
    {"service_tier", "\"auto\""},
    {"service_tier", "\"default\""},
    {"service_tier", "\"flex\""},
    {"store", "false"},
    {"suffix", "\"\""},
    {"tool_choice", "\"auto\""},
    {"tool_choice", "\"none\""},
    {"verbosity", "\"medium\""},
    /* vLLM's. */
    {"disable_additional_properties", "false"},
    {"include_reasoning", "true"},
    {"length_penalty", "1"},
    {"length_penalty", "1.0"},
    {"priority", "0"},
    {"return_prompt_text", "false"},
    {"return_token_offsets", "false"},
    {"return_token_strs", "false"},
    {"return_weight_versions", "false"},
    {"skip_special_tokens", "true"},
    {"spaces_between_special_tokens", "false"},
    {"spaces_between_special_tokens", "true"},
    {"use_beam_search", "false"},
};

bool is_blank(struct json_object *value)
{
    if (json_object_is_type(value, json_type_array)) return json_object_array_length(value) == 0;
    return !value || (json_object_is_type(value, json_type_object) && json_object_object_length(value) == 0);
}

struct json_object *given_member(const struct json_object *object, const char *key)
{
    struct json_object *value = json_member(object, key);
    return is_blank(value) ? NULL : value;
}

bool check_object(const struct json_object *value, const char *name, struct error *err)
{
    return json_object_is_type(value, json_type_object) ||
           error_set(err, ERROR_INVALID, "%s: must be an object", name);
}

ProtobufCBinaryData copy_as_text(struct json_object *value, struct arena *arena)
{
    const int style = JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE;
    return message_bytes(arena_copy(arena, span_of(json_object_to_json_string_ext(value, style))));
}

ProtobufCBinaryData text_or_copy(struct json_object *value, struct arena *arena)
{
    return json_object_is_type(value, json_type_string) ? message_bytes(json_span(value))
                                                        : copy_as_text(value, arena);
}

static bool asks_for_nothing(const char *name, struct json_object *value)
{
    /* Even an empty object turns the search on. */
    if (strcmp(name, "web_search_options") == 0) return !value;
    for (size_t i = 0; i < COUNT_OF(IDLE_VALUES); i++)
        if (strcmp(name, IDLE_VALUES[i][0]) == 0 &&
            strcmp(json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN), IDLE_VALUES[i][1]) == 0)
            return true;
    return is_blank(value);
}

bool is_among(const char *name, const char *words)
{
    for (const char *end; (end = strchr(words, ' ')); words = end + 1)
        if (span_is((struct span){words, (size_t)(end - words)}, name)) return true;
    return false;
}

bool check_query_switch(const struct json_object *members, const char *key, struct error *err)
{
    struct json_object *value = json_member(members, key);
    return !value || is_among(json_object_get_string(value), "true false True False 1 0 ") ||
           error_set(err, ERROR_INVALID, "%s: must be true or false", key);
}

bool refuse_other_members(struct json_object *object, const char *known, struct error *err)
{
    const struct json_object_iterator end = json_object_iter_end(object);
    for (struct json_object_iterator at = json_object_iter_begin(object); !json_object_iter_equal(&at, &end);
         json_object_iter_next(&at)) {
        const char *name = json_object_iter_peek_name(&at);
        if (!is_among(name, known) && !asks_for_nothing(name, json_object_iter_peek_value(&at)))
            return error_set(err, ERROR_UNSUPPORTED, "%.*s: not supported", SPAN_EXCERPT(span_of(name)));
    }
    return true;
}

bool read_id_list(struct json_object *list, const char *name, uint32_t **ids, size_t *count,
                  struct arena *arena, struct error *err)
{
    if (!json_object_is_type(list, json_type_array))
        return error_set(err, ERROR_INVALID, "%s: must be a list of token ids", name);
    *count = json_object_array_length(list);
    *ids = ARENA_ARRAY(arena, uint32_t, *count);
    for (size_t i = 0; i < *count; i++) {
        const struct json_object *item = json_object_array_get_idx(list, i);
        const int64_t id = json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
        if (id < 0 || id > UINT32_MAX)
            return error_set(err, ERROR_INVALID, "%s: item %zu is not a token id", name, i);
        (*ids)[i] = (uint32_t)id;
    }
    return true;
}

bool read_number(struct json_object *object, const char *key, const char *name, float *out, struct error *err)
{
    double value = 0;
    if (!json_get_double(object, key, &value, err)) return false;
    *out = (float)fmin(fmax(value, -FLT_MAX), FLT_MAX);
    /* json-c keeps the text of a number. */
    return request_field_check(request_field_named(name), *out,
                               json_object_get_string(json_member(object, key)), err);
}

bool read_integer(struct json_object *object, const char *name, int64_t *out, struct error *err)
{
    const struct request_field *field = request_field_named(name);
    struct json_object *value = json_member(object, name);
    if (!value) return true;
    if (!json_object_is_type(value, json_type_int))
        return error_set(err, ERROR_INVALID, "%s: must be an integer", field->name);
    *out = json_object_get_int64(value);
    return request_field_check(field, (double)*out, json_object_get_string(value), err);
}

bool read_texts(struct json_object *value, const char *name, struct message_place place, struct arena *arena,
                struct error *err)
{
    const bool is_list = json_object_is_type(value, json_type_array);
    const bool is_empty = json_object_is_type(value, json_type_string) && json_span(value).size == 0;
    *place.count = is_list ? json_object_array_length(value) : !is_empty;
    ProtobufCBinaryData *texts = ARENA_ARRAY(arena, ProtobufCBinaryData, *place.count);
    *(ProtobufCBinaryData **)place.value = texts;
    for (size_t i = 0; i < *place.count; i++) {
        struct json_object *item = is_list ? json_object_array_get_idx(value, i) : value;
        if (!json_object_is_type(item, json_type_string))
            return error_set(err, ERROR_INVALID, "%s: must be a string or a list of strings", name);
        texts[i] = message_bytes(json_span(item));
    }
    return true;
}

static bool read_field(struct json_object *body, const struct request_field *field,
                       struct message_place place, struct arena *arena, struct error *err)
{
    const char *name = field->name;
    struct json_object *value = json_member(body, name);
    bool on = false;
    struct span text = {0};
    switch (field->type) {
    case FIELD_NUMBER: return read_number(body, name, name, place.value, err);
    case FIELD_INTEGER: return read_integer(body, name, place.value, err);
    case FIELD_TEXTS: return read_texts(value, name, place, arena, err);
    case FIELD_IDS: return read_id_list(value, name, place.value, place.count, arena, err);
    case FIELD_COUNT:
        if (field->least < 0 && json_object_is_type(value, json_type_int) &&
            json_object_get_int64(value) == -1)
            return true;
        return json_get_u32(body, name, place.value, err);
    case FIELD_SWITCH:
        if (!json_get_bool(body, name, &on, err)) return false;
        *(protobuf_c_boolean *)place.value = on;
        return true;
    case FIELD_TEXT:
        if (!json_get_span(body, name, &text, err)) return false;
        *(ProtobufCBinaryData *)place.value = message_bytes(text);
        return true;
    case FIELD_OTHER: break;
    }
    UNREACHABLE();
}

bool read_fields(struct json_object *body, ProtobufCMessage *message, bool is_chat, const char *known,
                 struct arena *arena, struct error *err)
{
    struct buffer names = {0};
    buffer_append_string(&names, known);
    bool ok = true;
    for (const struct request_field *field = request_fields; ok && field->name; field++) {
        if (!json_member(body, field->name) || (request_field_is_of_chat(field) && !is_chat) ||
            !message_has_path(message->descriptor, field->path))
            continue;
        buffer_printf(&names, "%s ", field->name);
        if (field->type != FIELD_OTHER)
            ok = read_field(body, field, message_reach(message, field->path, arena), arena, err);
    }
    ok = ok && refuse_other_members(body, names.data, err);
    buffer_free(&names);
    return ok;
}
