#include "router/output/reader.h"

static const char *const kind_names[READER_KINDS] = {
    [READ_TEXT] = "text",         [READ_INT] = "int",
    [READ_FLOAT] = "float",       [READ_BOOL] = "bool",
    [READ_JSON] = "json",         [READ_XML_INLINE] = "xml-inline",
    [READ_KV_LINES] = "kv-lines", [READ_PYTHON_CALL_LIST] = "python-call-list",
};

static bool load_delimiters(struct notation *notation, struct json_object *pairs, struct arena *arena,
                            struct error *err)
{
    if (!pairs) return true;
    bool ok = json_object_is_type(pairs, json_type_array);
    notation->delimiter_count = ok ? json_object_array_length(pairs) : 0;
    struct delimiters *all = ARENA_ARRAY(arena, struct delimiters, notation->delimiter_count);
    notation->delimiters = all;
    for (size_t i = 0; ok && i < notation->delimiter_count; i++) {
        const struct json_object *pair = json_object_array_get_idx(pairs, i);
        if (json_object_is_type(pair, json_type_array) && json_object_array_length(pair) == 2)
            all[i] = (struct delimiters){arena_copy(arena, json_span(json_object_array_get_idx(pair, 0))),
                                         arena_copy(arena, json_span(json_object_array_get_idx(pair, 1)))};
        ok = all[i].open.size > 0 && all[i].close.size > 0;
    }
    return ok || error_set(err, ERROR_INVALID, "string_delims: must be a list of pairs of strings with text");
}

static bool load_json(struct reader *reader, struct json_object *arguments, struct arena *arena,
                      struct error *err)
{
    return json_get_bool(arguments, "unquoted_keys", &reader->notation.has_bare_keys, err) &&
           json_get_bool(arguments, "allow_non_json", &reader->allows_non_json, err) &&
           load_delimiters(&reader->notation, json_member(arguments, "string_delims"), arena, err);
}

/* `spec` may be NULL. */
static bool load_values(struct json_object *spec, const char *key, const struct reader **out,
                        struct arena *arena, struct error *err)
{
    if (!spec) return true;
    if (!json_object_is_type(spec, json_type_object))
        return error_set(err, ERROR_INVALID, "%.80s: must be an object", key);
    *out = reader_load(spec, "name", "args", arena, err);
    return *out || error_within(err, "%.80s", key);
}

static bool load_choices(struct reader *reader, struct json_object *spec, struct arena *arena,
                         struct error *err)
{
    if (!spec) return true;
    struct json_object *parsers = json_member(spec, "parsers");
    reader->choosing_group = arena_copy(arena, json_span(json_member(spec, "group")));
    if (!regex_has_group(reader->tags, reader->choosing_group))
        return error_set(err, ERROR_INVALID, "value_parser_by.group: must name a group of tag_pattern");
    if (!json_object_is_type(parsers, json_type_object))
        return error_set(err, ERROR_INVALID, "value_parser_by.parsers: must be an object");
    reader->choices = ARENA_ARRAY(arena, struct reader_choice, (size_t)json_object_object_length(parsers));
    json_object_object_foreach(parsers, captured, parser) {
        struct reader_choice *choice = &reader->choices[reader->choice_count++];
        choice->captured = arena_copy(arena, span_of(captured));
        if (!load_values(parser, captured, &choice->values, arena, err))
            return error_within(err, "value_parser_by.parsers");
    }
    return true;
}

static bool load_xml(struct reader *reader, struct json_object *arguments, struct arena *arena,
                     struct error *err)
{
    reader->tags = regex_compile(json_span(json_member(arguments, "tag_pattern")), arena, err);
    if (!reader->tags) return error_prefix(err, "tag_pattern");
    if (!regex_has_group(reader->tags, span_of("key")))
        return error_set(err, ERROR_INVALID, "tag_pattern: must be a pattern with a group named key");
    return json_get_bool(arguments, "merge_duplicates", &reader->merges_duplicates, err) &&
           load_values(json_member(arguments, "value_parser"), "value_parser", &reader->values, arena, err) &&
           load_choices(reader, json_member(arguments, "value_parser_by"), arena, err);
}

static bool load_separator(struct json_object *arguments, const char *key, const char *usual,
                           struct span *out, struct arena *arena, struct error *err)
{
    *out = span_of(usual);
    if (!json_get_span(arguments, key, out, err)) return false;
    *out = arena_copy(arena, *out);
    return out->size > 0 || error_set(err, ERROR_INVALID, "%s: must not be empty", key);
}

static bool load_lines(struct reader *reader, struct json_object *arguments, struct arena *arena,
                       struct error *err)
{
    return load_separator(arguments, "line_sep", "\n", &reader->line_separator, arena, err) &&
           load_separator(arguments, "kv_sep", ":", &reader->key_separator, arena, err) &&
           load_values(json_member(arguments, "value_parser"), "value_parser", &reader->values, arena, err);
}

static bool load_arguments(struct reader *reader, struct json_object *arguments, struct arena *arena,
                           struct error *err)
{
    reader->strips = true;
    reader->notation.is_in_transcript = true;
    reader->notation.is_python = reader->kind == READ_PYTHON_CALL_LIST;
    if (!json_get_bool(arguments, "strip", &reader->strips, err)) return false;
    switch (reader->kind) {
    case READ_JSON: return load_json(reader, arguments, arena, err);
    case READ_XML_INLINE: return load_xml(reader, arguments, arena, err);
    case READ_KV_LINES: return load_lines(reader, arguments, arena, err);
    default: return true;
    }
}

static bool load_kind(struct reader *reader, struct json_object *spec, const char *key, struct error *err)
{
    struct span name = span_of("text");
    if (!json_get_span(spec, key, &name, err)) return false;
    for (reader->kind = 0; reader->kind < READER_KINDS; reader->kind++)
        if (span_is(name, kind_names[reader->kind])) return true;
    return error_set(err, ERROR_UNSUPPORTED, "%s: \"%.*s\" is no known content parser", key,
                     SPAN_EXCERPT(name));
}

const struct reader *reader_load(struct json_object *spec, const char *name_key, const char *arguments_key,
                                 struct arena *arena, struct error *err)
{
    struct reader *reader = ARENA_NEW(arena, struct reader);
    struct json_object *arguments = json_member(spec, arguments_key);
    const bool ok = load_kind(reader, spec, name_key, err) &&
                    (!arguments || json_object_is_type(arguments, json_type_object) ||
                     error_set(err, ERROR_INVALID, "%s: must be an object", arguments_key)) &&
                    (load_arguments(reader, arguments, arena, err) || error_within(err, "%s", arguments_key));
    return ok ? reader : NULL;
}
