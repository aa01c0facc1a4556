#include "cli/client/records.h"

#include <strings.h>

#include "cli/client/formats.h"
#include "common/json.h"
#include "common/memory.h"
#include "common/numbers.h"

/* Other members are the data set's own business, but "Prompt" must not be passed over in silence. */
static bool check_spellings(struct json_object *object, struct error *err)
{
    static const char *const names[] = {"text", "completion", "prompt"};
    json_object_object_foreach(object, key, value) {
        (void)value;
        const char *word = skip_spaces(span_of(key)).data;
        for (size_t i = 0; i < COUNT_OF(names); i++) {
            const size_t size = strlen(names[i]);
            if (strncasecmp(word, names[i], size) == 0 && !skip_spaces(span_of(word + size)).size &&
                strcmp(key, names[i]) != 0)
                return error_set(err, ERROR_INVALID, "\"%s\": spell it \"%s\"", key, names[i]);
        }
    }
    return true;
}

static bool get_text(struct json_object *object, struct span source, const char *key, struct span *out,
                     struct error *err)
{
    return json_get_span(object, key, out, err) &&
           (!json_holds_lone_surrogate(json_member_source(source, key)) ||
            error_set(err, ERROR_INVALID, "%s: holds half of a surrogate pair, which is no character", key));
}

/* From the line's own text, since json-c would alter a huge integer or half of a character. */
static struct span copy_id(struct arena *arena, struct span source)
{
    struct buffer id = {0};
    json_write_source(&id, json_member_source(source, "id"));
    const struct span copy = arena_copy(arena, buffer_span(&id));
    buffer_free(&id);
    return copy;
}

static bool add_object(struct records *records, struct json_object *object, struct span source, size_t line,
                       struct error *err)
{
    const char *text_key = json_member(object, "completion") ? "completion" : "text";
    struct record record = {.line = line};
    if (!check_spellings(object, err) || !get_text(object, source, text_key, &record.text, err) ||
        !get_text(object, source, "prompt", &record.prompt, err))
        return false;
    if (json_member(object, "completion") && json_member(object, "text"))
        return error_set(err, ERROR_INVALID, "has both \"text\" and \"completion\"; keep one");
    if (record.text.size == 0) return error_set(err, ERROR_INVALID, "\"%s\" is missing or empty", text_key);
    record.text = arena_copy(&records->arena, record.text);
    record.prompt = arena_copy(&records->arena, record.prompt);
    if (json_member(object, "id")) record.id_json = copy_id(&records->arena, source);
    records_add(records, record);
    return true;
}

/* As in an object that was printed for people. */
static bool goes_on_below(struct span line)
{
    return line.data[line.size - 1] == '{' || line.data[line.size - 1] == '[' ||
           line.data[line.size - 1] == ',';
}

static bool add_line(struct records *records, struct span text, size_t line, struct error *err)
{
    struct json_object *object = json_parse_foreign(text, json_type_object, err);
    if (!object) {
        char *position = strstr(err->message, " in line 1"); /* It has seen this line alone. */
        if (position) *position = '\0';
        return error_set(err, ERROR_INVALID,
                         "%s; each line must be one object, such as {\"text\": \"...\"}%s", err->message,
                         goes_on_below(text) ? "; `jq -c .` puts each on one line" : "");
    }
    const bool ok = add_object(records, object, text, line, err);
    json_object_put(object);
    return ok;
}

bool records_parse(struct records *records, struct span content, struct error *err)
{
    if (span_starts_with(skip_spaces(content), span_of("[")))
        return error_set(err, ERROR_INVALID, "a JSON array, not JSON Lines; `jq -c '.[]'` converts it");
    for (size_t line = 1; content.size > 0; line++) {
        const struct span text = first_line(content);
        content = span_from(content, text.size + 1);
        if (skip_spaces(text).size && !add_line(records, text, line, err))
            return error_prefix(err, "line %zu", line);
    }
    return records->count > 0 || error_set(err, ERROR_INVALID, "empty");
}

void records_add(struct records *records, struct record record)
{
    RESERVE(records->items, records->capacity, records->count + 1);
    records->items[records->count++] = record;
}

void records_free(struct records *records)
{
    free(records->items);
    arena_free(&records->arena);
}
