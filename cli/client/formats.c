#include "cli/client/formats.h"

#include <ctype.h>
#include <strings.h>

#include "common/json.h"

struct span skip_spaces(struct span text)
{
    while (text.size && isspace((uint8_t)text.data[0])) text = span_from(text, 1);
    return text;
}

struct span first_line(struct span text)
{
    const char *newline = memchr(text.data, '\n', text.size);
    return (struct span){text.data, newline ? (size_t)(newline - text.data) : text.size};
}

static struct span last_line(struct span text)
{
    while (text.size && isspace((uint8_t)text.data[text.size - 1])) text.size--;
    const char *newline = memrchr(text.data, '\n', text.size);
    return span_from(text, newline ? (size_t)(newline - text.data) + 1 : 0);
}

static bool has_ending(const char *path, const char *ending)
{
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, ending) == 0;
}

/* Takes one of `bytes` from the front of `text`, after any spaces. */
static bool take(struct span *text, const char *bytes)
{
    const struct span rest = skip_spaces(*text);
    if (!rest.size || !rest.data[0] || !strchr(bytes, rest.data[0])) return false;
    *text = span_from(rest, 1);
    return true;
}

/* Python's print() gives the single quotes. */
static bool begins_as_object(struct span text)
{
    return take(&text, "{") && take(&text, "\"'");
}

static bool parses_as_array(struct span text)
{
    struct error ignored;
    struct json_object *array = json_parse_foreign(text, json_type_array, &ignored);
    const bool parsed = array != NULL;
    json_object_put(array);
    return parsed;
}

/* Prose may begin with "[1]" or "[Exit]". */
static bool is_array(struct span content)
{
    struct span inside = content;
    if (!take(&inside, "[")) return false;
    if (begins_as_object(inside) || parses_as_array(content)) return true;
    return take(&inside, "\"[") && parses_as_array(first_line(skip_spaces(content)));
}

static bool is_record(struct span line)
{
    struct error ignored;
    struct json_object *object =
        begins_as_object(line) ? json_parse_foreign(line, json_type_object, &ignored) : NULL;
    const bool has_text = json_member(object, "text") || json_member(object, "completion");
    json_object_put(object);
    return has_text;
}

/* A title, a comment or Markdown's fence may stand above the first record. */
static bool has_later_record(struct span content)
{
    content = skip_spaces(content);
    return is_record(first_line(span_from(content, first_line(content).size + 1))) ||
           is_record(last_line(content));
}

bool format_is_json(const char *path, struct span content)
{
    return has_ending(path, ".jsonl") || has_ending(path, ".ndjson") || has_ending(path, ".json") ||
           begins_as_object(content) || is_array(content) || has_later_record(content);
}

static bool is_word(struct span field, const char *word)
{
    if (field.size > 2 && field.data[0] == '"') field = (struct span){field.data + 1, field.size - 2};
    return field.size == strlen(word) && strncasecmp(field.data, word, field.size) == 0;
}

/* In prose, a space follows each comma. */
static bool names_text_column(struct span line)
{
    bool found = false;
    for (size_t start = 0, end = 0; end <= line.size; end++) {
        if (end < line.size && line.data[end] != ',' && line.data[end] != ';' && line.data[end] != '\t')
            continue;
        const struct span field = {line.data + start, end - start};
        if (span_starts_with(field, span_of(" "))) return false;
        found |= is_word(field, "text") || is_word(field, "completion");
        start = end + 1;
    }
    return found;
}

bool format_check_not_table(const char *path, struct span content, struct error *err)
{
    const struct span heading = first_line(content);
    if (!has_ending(path, ".csv") && !has_ending(path, ".tsv") &&
        (heading.size == content.size || !names_text_column(heading)))
        return true;
    return error_set(err, ERROR_INVALID,
                     "a table (CSV or TSV), not JSON Lines; convert each row to {\"text\": \"...\"}");
}
