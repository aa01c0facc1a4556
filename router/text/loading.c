#include "router/text/loading.h"

#include <endian.h>

#include "common/check.h"
#include "common/file.h"
#include "common/numbers.h"
#include "common/utf8.h"

enum { MAX_FILE_BYTES = 256 << 20, MAX_SETTING_BYTES = 16, MAX_GROWTH = 16 };

bool read_model_text(const char *path, struct buffer *out, struct error *err)
{
    return file_read_text(path, MAX_FILE_BYTES, out, err);
}

struct json_object *new_object(void)
{
    struct json_object *object = json_object_new_object();
    CHECK(object != NULL);
    return object;
}

struct json_object *new_array(void)
{
    struct json_object *array = json_object_new_array();
    CHECK(array != NULL);
    return array;
}

struct json_object *new_string(struct span text)
{
    struct json_object *string = json_object_new_string_len(text.data, (int)text.size);
    CHECK(string != NULL);
    return string;
}

void set_member(struct json_object *object, const char *key, struct json_object *value)
{
    CHECK(json_object_object_add(object, key, value) == 0);
}

void append_item(struct json_object *array, struct json_object *item)
{
    CHECK(json_object_array_add(array, item) == 0);
}

struct json_object *parse_own_json(struct buffer *text)
{
    struct json_object *value = json_tokener_parse(text->data);
    CHECK(value != NULL);
    buffer_free(text);
    return value;
}

void digest_number(struct loading *loading, uint64_t number)
{
    const uint64_t bytes = htole64(number);
    crypto_generichash_update(&loading->digest, (const uint8_t *)&bytes, sizeof bytes);
}

void digest_text(struct loading *loading, struct span text)
{
    digest_number(loading, text.size);
    if (text.size) crypto_generichash_update(&loading->digest, (const uint8_t *)text.data, text.size);
}

bool load_flag(struct loading *loading, const struct json_object *object, const char *key, bool *flag)
{
    if (!json_get_bool(object, key, flag, loading->err)) return false;
    digest_number(loading, *flag);
    return true;
}

bool load_text(struct loading *loading, const struct json_object *object, const char *key, struct span *text)
{
    struct json_object *member = json_member(object, key);
    const struct span found = json_span(member);
    if (!json_object_is_type(member, json_type_string) || found.size > MAX_SETTING_BYTES ||
        !utf8_valid(found))
        return error_set(loading->err, ERROR_INVALID, "%s: must be a string of at most %d bytes", key,
                         MAX_SETTING_BYTES);
    *text = arena_copy(loading->arena, found);
    digest_text(loading, found);
    return true;
}

struct json_object *load_array(struct loading *loading, const struct json_object *object, const char *key)
{
    struct json_object *array = json_member(object, key);
    if (json_object_is_type(array, json_type_array)) return array;
    error_set(loading->err, ERROR_INVALID, "%s: must be an array", key);
    return NULL;
}

static bool flatten(struct loading *loading, struct json_object *step, const char *list_key,
                    struct step_list *list)
{
    if (step_is(step, "Sequence")) {
        const struct json_object *steps = load_array(loading, step, list_key);
        for (size_t i = 0; steps && i < json_object_array_length(steps); i++)
            if (!flatten(loading, json_object_array_get_idx(steps, i), list_key, list)) return false;
        return steps != NULL;
    }
    if (list->count == MAX_TOKENIZER_STEPS)
        return error_set(loading->err, ERROR_UNSUPPORTED, "more steps than the limit of %d",
                         MAX_TOKENIZER_STEPS);
    list->steps[list->count++] = step;
    digest_text(loading, json_span(json_member(step, "type")));
    return true;
}

bool load_steps(struct loading *loading, struct json_object *section, const char *list_key,
                struct step_list *list)
{
    list->count = 0;
    digest_text(loading, span_of(list_key));
    return !section || flatten(loading, section, list_key, list);
}

bool step_is(const struct json_object *step, const char *type)
{
    return span_is(json_span(json_member(step, "type")), type);
}

bool refuse_step(struct loading *loading, const struct json_object *step, const char *supported)
{
    const struct span type = json_span(json_member(step, "type"));
    if (type.size == 0) return error_set(loading->err, ERROR_INVALID, "type: must be a string");
    return error_set(loading->err, ERROR_UNSUPPORTED, "%.*s is not supported; Lockstep reads %s",
                     SPAN_EXCERPT(type), supported);
}

bool load_replacement(struct loading *loading, const struct json_object *step, struct replacement *out)
{
    const struct json_object *pattern = json_member(step, "pattern");
    if (json_member(pattern, "Regex"))
        return error_set(loading->err, ERROR_UNSUPPORTED, "Replace with a Regex is not supported");
    if (!load_text(loading, pattern, "String", &out->from) || !load_text(loading, step, "content", &out->to))
        return error_prefix(loading->err, "Replace");
    return out->from.size > 0 || error_set(loading->err, ERROR_INVALID, "Replace: the pattern is empty");
}

bool limit_growth(struct loading *loading, struct replacement replacement, size_t *growth)
{
    /* A pattern can match nothing, before each byte. */
    const size_t from_bytes = replacement.from.size, to_bytes = replacement.to.size;
    *growth *= from_bytes ? MAX(1, DIVIDE_UP(to_bytes, from_bytes)) : to_bytes + 1;
    return *growth <= MAX_GROWTH ||
           error_set(loading->err, ERROR_UNSUPPORTED, "Replace: could make a text more than %d times as long",
                     MAX_GROWTH);
}

static bool is_one_character(struct span text)
{
    size_t size = 0;
    return text.size > 0 && utf8_decode(text, &size) >= 0 && size == text.size;
}

bool load_metaspace(struct loading *loading, const struct json_object *step, struct metaspace *out)
{
    struct error *err = loading->err;
    struct span scheme = span_of("always");
    bool add_prefix_space = true; /* The older spelling. */
    if (!load_text(loading, step, "replacement", &out->symbol) ||
        !json_get_span(step, "prepend_scheme", &scheme, err) ||
        !json_get_bool(step, "add_prefix_space", &add_prefix_space, err))
        return error_prefix(err, "Metaspace");
    if (!is_one_character(out->symbol))
        return error_set(err, ERROR_INVALID, "Metaspace: replacement: must be one character");
    if (!add_prefix_space || span_is(scheme, "never"))
        out->prepend = PREPEND_NEVER;
    else if (span_is(scheme, "first"))
        out->prepend = PREPEND_FIRST;
    else if (span_is(scheme, "always"))
        out->prepend = PREPEND_ALWAYS;
    else
        return error_set(err, ERROR_INVALID, "Metaspace: prepend_scheme: must be always, first or never");
    digest_number(loading, out->prepend);
    return true;
}
