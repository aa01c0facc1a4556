#include "router/http/responses/members.h"

#include <stdlib.h>

#include "router/http/errors.h"

bool is_one_of(struct span text, const char *const *words)
{
    for (; *words; words++)
        if (span_is(text, *words)) return true;
    return false;
}

bool require_text(struct json_object *object, const char *key, struct span *out, struct error *err)
{
    struct json_object *value = json_member(object, key);
    *out = json_span(value);
    return json_object_is_type(value, json_type_string) ||
           error_set(err, ERROR_INVALID, "%s: must be a string", key);
}

void copy_member(struct json_object *to, const char *to_key, struct json_object *from, const char *key)
{
    struct json_object *value = json_member(from, key);
    if (value) json_object_object_add(to, to_key, json_object_get(value));
}

void name_for_responses(struct error *err)
{
    static const struct renaming renamings[] = {
        {"messages:", "input:"},
        {"prompt:", "input:"},
        {"max_tokens:", "max_output_tokens:"},
        {"reasoning_effort:", "reasoning.effort:"},
        {"response_format.json_schema.", "text.format."},
        {"response_format.json_schema:", "text.format:"},
        {"response_format.", "text.format."},
        {"response_format:", "text.format:"},
        {"tools[].function.", "tools[]."},
        {"tools[].function:", "tools[]:"},
        {"tool_choice.function.", "tool_choice."},
        {"tool_choice.allowed_tools.tools[].function.", "tool_choice.tools[]."},
        {"tool_choice.allowed_tools.", "tool_choice."},
        {0},
    };
    error_name_for_http(err);
    error_rename(err, renamings);
}

bool skip_path(const char **text, const char *path)
{
    const size_t size = strlen(path);
    if (strncmp(*text, path, size) != 0 || !(*text)[size] || !strchr(":.[", (*text)[size])) return false;
    *text += size;
    return true;
}

bool skip_indexed(const char **text, const char *path, size_t *index)
{
    const char *at = *text;
    if (!skip_path(&at, path) || *at != '[') return false;
    char *end;
    *index = strtoul(at + 1, &end, 10);
    if (*end != ']') return false;
    *text = end + 1;
    return true;
}
