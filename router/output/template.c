#include "router/output/template_parts.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "router/output/transform.h"

enum { MAX_FIELDS = 32, FIRST_SEARCHED_TOKENS = 32 };

/* `known` ends with NULL. */
static bool check_keys(struct json_object *spec, const char *const *known, struct error *err)
{
    json_object_object_foreach(spec, key, value) {
        (void)value;
        size_t i = 0;
        while (known[i] && strcmp(known[i], key) != 0) i++;
        if (!known[i]) return error_set(err, ERROR_UNSUPPORTED, "%.80s: no such member is known", key);
    }
    return true;
}

static enum field_kind kind_named(const char *key)
{
    const struct span name = span_of(key);
    if (span_is(name, "content")) return FIELD_CONTENT;
    if (span_is(name, "tool_calls")) return FIELD_CALLS;
    return span_is(name, "thinking") || span_is(name, "reasoning") || span_is(name, "reasoning_content")
               ? FIELD_REASONING
               : FIELD_OTHER;
}

static bool has_captures(const struct marker *marker)
{
    return marker->pattern && regex_group_name(marker->pattern, 0).size > 0;
}

static bool load_transform(struct field *field, struct json_object *spec, struct arena *arena,
                           struct error *err)
{
    struct json_object *written = json_member(spec, "transform");
    if (!json_get_bool(spec, "transform_each", &field->transforms_each, err)) return false;
    if (!written && field->transforms_each)
        return error_set(err, ERROR_INVALID, "transform_each: needs a transform");
    if (!written)
        return (!has_captures(&field->open) && !has_captures(&field->close)) ||
               error_set(err, ERROR_INVALID, "transform: is needed where a pattern has named groups");
    struct datum *transform = ARENA_NEW(arena, struct datum);
    field->transform = transform;
    return transform_load(written, arena, transform, err) || error_prefix(err, "transform");
}

static bool load_repeats(struct field *field, struct json_object *spec, struct arena *arena,
                         struct error *err)
{
    if (!json_get_bool(spec, "repeats", &field->repeats, err) ||
        !json_get_span(spec, "join", &field->join, err))
        return false;
    if (!field->join.data) return true;
    field->join = arena_copy(arena, field->join);
    if (field->kind == FIELD_CALLS) return error_set(err, ERROR_INVALID, "join: calls cannot be joined");
    return field->repeats || error_set(err, ERROR_INVALID, "join: needs repeats");
}

static bool load_field(struct field *field, struct json_object *spec, struct arena *arena, struct error *err)
{
    static const char *const known[] = {"open",     "open_pattern", "close",          "close_pattern",
                                        "content",  "content_args", "repeats",        "join",
                                        "optional", "transform",    "transform_each", NULL};
    field->kind = kind_named(field->name);
    if (!check_keys(spec, known, err) || !marker_load(&field->open, spec, "open", arena, err) ||
        !marker_load(&field->close, spec, "close", arena, err) || !load_repeats(field, spec, arena, err) ||
        !load_transform(field, spec, arena, err))
        return false;
    field->reader = reader_load(spec, "content", "content_args", arena, err);
    if (!field->reader) return false;
    const bool keeps_value = !field->transform || span_is(field->transform->text, "{content}");
    field->streams = field->kind <= FIELD_REASONING && field->reader->kind == READ_TEXT && keeps_value;
    return true;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct field *)a)->name, ((const struct field *)b)->name);
}

static bool load_fields(struct response_template *template, struct json_object *fields, struct error *err)
{
    const int count = json_object_is_type(fields, json_type_object) ? json_object_object_length(fields) : 0;
    if (count == 0 || count > MAX_FIELDS)
        return error_set(err, ERROR_INVALID, "fields: must be an object of 1 to %d members", MAX_FIELDS);
    template->fields = ARENA_ARRAY(&template->arena, struct field, (size_t)count);
    json_object_object_foreach(fields, name, spec) {
        struct field *field = &template->fields[template->field_count++];
        field->name = arena_copy(&template->arena, span_of(name)).data;
        if (!json_object_is_type(spec, json_type_object))
            return error_set(err, ERROR_INVALID, "fields.%.80s: must be an object", name);
        if (!load_field(field, spec, &template->arena, err)) return error_within(err, "fields.%.80s", name);
    }
    qsort(template->fields, template->field_count, sizeof *template->fields, compare_names);
    return true;
}

static bool index_fields(struct response_template *template, struct error *err)
{
    static const struct reader text = {.kind = READ_TEXT, .strips = true};
    static const struct field plain_content = {.name = "content", .reader = &text, .streams = true};
    template->content = &plain_content;
    memcpy(template->first_bytes, template->start.first_bytes, sizeof template->first_bytes);
    for (size_t i = 0; i < template->field_count; i++) {
        const struct field *field = &template->fields[i];
        for (size_t byte = 0; byte < COUNT_OF(template->first_bytes); byte++)
            template->first_bytes[byte] |= field->open.first_bytes[byte] || field->close.first_bytes[byte];
        if (field->kind == FIELD_CONTENT) template->content = field;
        if (marker_exists(&field->open)) continue;
        if (template->implicit)
            return error_set(err, ERROR_INVALID, "fields.%.80s.open: is needed, as %.80s has none either",
                             field->name, template->implicit->name);
        template->implicit = field;
    }
    return true;
}

static bool is_empty(struct json_object *value)
{
    return !value || (json_object_is_type(value, json_type_string) && json_span(value).size == 0) ||
           (json_object_is_type(value, json_type_array) && json_object_array_length(value) == 0);
}

static bool check_defaults(struct json_object *defaults, struct error *err)
{
    if (!defaults) return true;
    if (!json_object_is_type(defaults, json_type_object))
        return error_set(err, ERROR_INVALID, "defaults: must be an object");
    json_object_object_foreach(defaults, name, value) {
        if (kind_named(name) != FIELD_OTHER && !is_empty(value))
            return error_set(err, ERROR_UNSUPPORTED,
                             "defaults.%s: must be empty, as a reply has only what the model wrote", name);
    }
    return true;
}

static bool load(struct response_template *template, struct json_object *spec, struct error *err)
{
    static const char *const known[] = {
        "version", "defaults", "fields", "start_anchor", "start_anchor_pattern", NULL};
    uint32_t version = 1;
    if (!json_object_is_type(spec, json_type_object))
        return error_set(err, ERROR_INVALID, "must be an object");
    if (!json_get_u32(spec, "version", &version, err)) return false;
    if (version != 1) return error_set(err, ERROR_UNSUPPORTED, "version: must be 1");
    return check_keys(spec, known, err) && check_defaults(json_member(spec, "defaults"), err) &&
           marker_load(&template->start, spec, "start_anchor", &template->arena, err) &&
           (marker_exists(&template->start) ||
            error_set(err, ERROR_INVALID, "start_anchor: is needed, or else start_anchor_pattern")) &&
           load_fields(template, json_member(spec, "fields"), err) && index_fields(template, err);
}

struct response_template *response_template_create(struct json_object *spec,
                                                   const struct tokenizer *tokenizer,
                                                   const struct chat_template *chat, struct error *err)
{
    struct response_template *template = NEW(struct response_template);
    if (!load(template, spec, err)) {
        response_template_destroy(template);
        return NULL;
    }
    control_tokens_list(&template->controls, tokenizer, chat, &template->arena);
    return template;
}

void response_template_destroy(struct response_template *template)
{
    if (template) arena_free(&template->arena);
    free(template);
}

static bool has_field(const struct response_template *template, enum field_kind kind)
{
    for (size_t i = 0; i < template->field_count; i++)
        if (template->fields[i].kind == kind) return true;
    return false;
}

bool response_template_has_calls(const struct response_template *template)
{
    return has_field(template, FIELD_CALLS);
}

bool response_template_has_reasoning(const struct response_template *template)
{
    return has_field(template, FIELD_REASONING);
}

bool response_template_is_control(const struct response_template *template, uint32_t id)
{
    return chat_template_is_control(template->controls.chat, id);
}

/* Where the last anchor that begins at `from` or later ends; SIZE_MAX if there is none. */
static size_t last_anchor_end(const struct marker *anchor, struct span text, size_t from)
{
    struct regex_run run = {0};
    size_t last = SIZE_MAX;
    for (size_t at = from, end; at < text.size; at++) {
        if (marker_match(anchor, &run, text, at, TEXT_ENDS, &end) != MATCH_FOUND) continue;
        last = end;
        at = MAX(at + 1, end) - 1;
    }
    regex_run_free(&run);
    return last;
}

bool template_read_last_turn(const struct response_template *template, const uint32_t *prompt, uint32_t count,
                             struct transcript *turn)
{
    for (size_t taken = FIRST_SEARCHED_TOKENS;; taken *= 4) {
        taken = MIN(taken, count);
        if (taken > 0) transcript_add_tokens(turn, prompt + count - taken, taken);
        /* The front of an excerpt is only context: a character or a spelling may have begun before it. */
        const size_t from = taken == count ? 0 : turn->text.size / 2 + 1;
        const size_t end = last_anchor_end(&template->start, buffer_span(&turn->text), from);
        if (end != SIZE_MAX) {
            buffer_drop_front(&turn->text, end);
            buffer_drop_front(&turn->sources, end);
            turn->last_control_end -= MIN(turn->last_control_end, end);
            return true;
        }
        transcript_free(turn);
        if (taken == count) return false;
    }
}
