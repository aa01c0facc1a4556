#include "router/output/transform.h"

#include <ctype.h>

#include "router/output/transcript.h"

/* The size of the placeholder that `text` begins with, or 0. */
static size_t placeholder_size(struct span text)
{
    if (!span_starts_with(text, span_of("{"))) return 0;
    bool in_word = false;
    for (size_t at = 1; at < text.size; at++) {
        const uint8_t byte = (uint8_t)text.data[at];
        if (in_word && byte == '}') return at + 1;
        const bool is_dot = in_word && byte == '.';
        in_word = isalnum(byte) || byte == '_' || byte >= 0x80;
        if (!in_word && !is_dot) break;
    }
    return 0;
}

static bool load_string(struct span text, struct arena *arena, struct datum *out, struct error *err)
{
    for (size_t at = 0; at < text.size; at++) {
        const size_t size = placeholder_size(span_from(text, at));
        if (size > 0 && size < text.size)
            return error_set(err, ERROR_INVALID, "\"%.*s\" mixes a placeholder with other text",
                             SPAN_EXCERPT(text));
    }
    *out = datum_string(arena_copy(arena, text));
    return true;
}

static bool load_items(struct json_object *spec, struct arena *arena, struct datum_items *items,
                       struct error *err)
{
    struct datum item = {0};
    if (json_object_is_type(spec, json_type_object)) {
        json_object_object_foreach(spec, key, member) {
            if (!transform_load(member, arena, &item, err)) return false;
            datum_items_push(items, arena_copy(arena, span_of(key)), item);
        }
        return true;
    }
    for (size_t i = 0; i < json_object_array_length(spec); i++) {
        if (!transform_load(json_object_array_get_idx(spec, i), arena, &item, err)) return false;
        datum_items_push(items, span_of(""), item);
    }
    return true;
}

bool transform_load(struct json_object *spec, struct arena *arena, struct datum *out, struct error *err)
{
    const enum json_type type = json_object_get_type(spec);
    if (type == json_type_string) return load_string(json_span(spec), arena, out, err);
    if (type == json_type_int || type == json_type_double)
        return datum_read_number(span_of(json_object_get_string(spec)), NUMBER_ANY, arena, out) ||
               error_set(err, ERROR_INVALID, "%.80s is no JSON number", json_object_get_string(spec));
    if (type == json_type_null || type == json_type_boolean) {
        *out = spec ? datum_boolean(json_object_get_boolean(spec)) : (struct datum){0};
        return true;
    }
    struct datum_items items = {0};
    const bool ok = load_items(spec, arena, &items, err);
    *out = type == json_type_array ? datum_list(&items, arena) : datum_object(&items, false, arena);
    return ok;
}

/* `path` has its braces. */
static const struct datum *look_up(struct span path, const struct datum *scope, const struct datum *captures)
{
    for (size_t start = 1, at = 1; at < path.size; at++) {
        if (path.data[at] != '.' && path.data[at] != '}') continue;
        const struct span key = text_between(path, start, at);
        scope = datum_find(start == 1 && !datum_find(scope, key) ? captures : scope, key);
        start = at + 1;
    }
    return scope;
}

bool transform_apply(const struct datum *transform, const struct datum *scope, const struct datum *captures,
                     struct arena *arena, struct datum *out)
{
    if (transform->kind != DATUM_LIST && transform->kind != DATUM_OBJECT) {
        const bool is_placeholder = transform->kind == DATUM_STRING && placeholder_size(transform->text) > 0;
        const struct datum *found = is_placeholder ? look_up(transform->text, scope, captures) : transform;
        if (found) *out = *found;
        return found;
    }
    struct datum_items items = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < transform->count; i++) {
        struct datum item = {0};
        ok = transform_apply(&transform->items[i], scope, captures, arena, &item);
        datum_items_push(&items, transform->items[i].key, item);
    }
    *out = transform->kind == DATUM_LIST ? datum_list(&items, arena) : datum_object(&items, false, arena);
    return ok;
}
