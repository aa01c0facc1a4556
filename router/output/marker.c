#include "router/output/marker.h"

#include <stdio.h>

#include "common/numbers.h"
#include "router/output/transcript.h"

static bool load_literals(struct marker *marker, struct json_object *spec, struct arena *arena,
                          struct error *err)
{
    const bool is_list = json_object_is_type(spec, json_type_array);
    marker->literal_count = is_list ? json_object_array_length(spec) : 1;
    marker->literals = ARENA_ARRAY(arena, struct span, marker->literal_count);
    for (size_t i = 0; i < marker->literal_count; i++) {
        const struct span literal = json_span(is_list ? json_object_array_get_idx(spec, i) : spec);
        if (literal.size == 0 || literal.size > MARKER_MAX_BYTES)
            return error_set(err, ERROR_INVALID, "must be a string of 1 to %d bytes, or a list of them",
                             MARKER_MAX_BYTES);
        marker->literals[i] = arena_copy(arena, literal);
        marker->first_bytes[(uint8_t)literal.data[0]] = true;
    }
    return marker->literal_count > 0 || error_set(err, ERROR_INVALID, "must not be an empty list");
}

static bool load_pattern(struct marker *marker, struct json_object *spec, struct arena *arena,
                         struct error *err)
{
    if (!json_object_is_type(spec, json_type_string))
        return error_set(err, ERROR_INVALID, "must be a string");
    marker->pattern = regex_compile(json_span(spec), arena, err);
    if (!marker->pattern) return false;
    memcpy(marker->first_bytes, regex_first_bytes(marker->pattern), sizeof marker->first_bytes);
    return true;
}

bool marker_load(struct marker *marker, struct json_object *spec, const char *key, struct arena *arena,
                 struct error *err)
{
    char pattern_key[32];
    snprintf(pattern_key, sizeof pattern_key, "%s_pattern", key);
    struct json_object *literals = json_member(spec, key), *pattern = json_member(spec, pattern_key);
    if (literals && pattern) return error_set(err, ERROR_INVALID, "%s: cannot go with %s", pattern_key, key);
    if (literals) return load_literals(marker, literals, arena, err) || error_prefix(err, "%s", key);
    return !pattern || load_pattern(marker, pattern, arena, err) || error_prefix(err, "%s", pattern_key);
}

static enum match_result match_literals(const struct marker *marker, struct span rest, enum text_end text_end,
                                        size_t *size)
{
    *size = 0;
    for (size_t i = 0; i < marker->literal_count; i++) {
        const struct span literal = marker->literals[i];
        if (span_starts_with(rest, literal))
            *size = MAX(*size, literal.size);
        else if (text_end == TEXT_GOES_ON && span_starts_with(literal, rest))
            return MATCH_PENDING;
    }
    return *size > 0 ? MATCH_FOUND : MATCH_NONE;
}

enum match_result marker_match(const struct marker *marker, struct regex_run *run, struct span text,
                               size_t at, enum text_end text_end, size_t *end)
{
    if (at < text.size && !marker->first_bytes[(uint8_t)text.data[at]]) return MATCH_NONE;
    if (!marker->pattern) {
        const enum match_result result = match_literals(marker, span_from(text, at), text_end, end);
        *end += at;
        return result;
    }
    if (text.size - at <= MARKER_MAX_BYTES) return regex_match(marker->pattern, run, text, at, text_end, end);
    for (text.size = at + MARKER_MAX_BYTES; byte_continues_character(text.data[text.size]);) text.size--;
    const enum match_result result = regex_match(marker->pattern, run, text, at, TEXT_GOES_ON, end);
    return result == MATCH_PENDING ? MATCH_NONE : result;
}
