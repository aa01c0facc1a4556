/* The message Tools. */
#include "common/cancel.h"
#include "common/json.h"
#include "common/message.h"
#include "router/request/fields.h"

/* What every format can spell without escapes, and its parser can find the end of. */
static bool check_name(struct span name, struct error *err)
{
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
    bool ok = name.size > 0 && name.size <= MAX_TOOL_NAME_BYTES;
    for (size_t i = 0; ok && i < name.size; i++) ok = name.data[i] && strchr(allowed, name.data[i]);
    return ok ||
           error_set(err, ERROR_INVALID, "name: must be 1 to %d letters, digits, dots, dashes or underscores",
                     MAX_TOOL_NAME_BYTES);
}

static bool check_object(struct span json, const char *path, struct error *err)
{
    struct json_object *object = json_parse_object(json, err);
    json_object_put(object);
    return object || error_prefix(err, "%s", path);
}

/* In the order of OpenAI's documentation, which most templates print as it is. */
static bool spell_definition(const Lockstep__V1__Tool *message, struct buffer *out, struct error *err)
{
    const struct span description = message_span(message->description);
    const struct span parameters = message_span(message->parameters_json);
    if (!check_name(message_span(message->name), err) || !check_utf8(description, "description", err) ||
        (parameters.size > 0 && !check_object(parameters, "parameters_json", err)))
        return false;
    buffer_append_string(out, "{\"type\":\"function\",\"function\":{\"name\":");
    json_write_string(out, message_span(message->name));
    buffer_append_string(out, ",\"description\":");
    json_write_string(out, description);
    buffer_append_string(out, ",\"parameters\":");
    buffer_append(out, parameters.size > 0 ? parameters : span_of("{\"type\":\"object\",\"properties\":{}}"));
    buffer_append_string(out, message->strict ? ",\"strict\":true}}" : "}}");
    return true;
}

static bool read_function(struct json_object *definition, struct span source, struct tool *tool,
                          struct arena *arena, struct error *err)
{
    struct json_object *function = json_member(definition, "function");
    const struct span type = json_span(json_member(definition, "type"));
    if (type.size > 0 && !span_is(type, "function"))
        return error_set(err, ERROR_UNSUPPORTED, "type: tools of type \"%.*s\" are not supported",
                         SPAN_EXCERPT(type));
    if (!json_object_is_type(function, json_type_object))
        return error_set(err, ERROR_INVALID,
                         "definition_json: must be {\"type\": \"function\", \"function\": {\"name\": ...}}");
    struct span description;
    tool->name = arena_copy(arena, json_span(json_member(function, "name")));
    if (!check_name(tool->name, err) || !json_get_bool(function, "strict", &tool->strict, err) ||
        !json_get_span(function, "description", &description, err))
        return false;
    const struct json_object *parameters = json_member(function, "parameters");
    if (!parameters) return true;
    if (!json_object_is_type(parameters, json_type_object))
        return error_set(err, ERROR_INVALID, "parameters_json: must be an object");
    tool->parameters_json =
        arena_copy(arena, json_member_source(json_member_source(source, "function"), "parameters"));
    return true;
}

/* Appends its definition to `list`. */
static bool read_tool(const Lockstep__V1__Tool *message, struct tool *tool, struct buffer *list,
                      struct arena *arena, struct error *err)
{
    const size_t start = list->size;
    const bool has_fields =
        message->name.len || message->description.len || message->parameters_json.len || message->strict;
    if (message->definition_json.len > 0 && has_fields)
        return error_set(err, ERROR_INVALID, "definition_json: not with the other fields");
    buffer_append(list, message_span(message->definition_json));
    if (message->definition_json.len == 0 && !spell_definition(message, list, err)) return false;
    const struct span source = span_from(buffer_span(list), start);
    struct json_object *definition = json_parse_object(source, err);
    const bool ok = definition ? read_function(definition, source, tool, arena, err)
                               : error_prefix(err, "definition_json");
    json_object_put(definition);
    return ok;
}

static const struct tool *find_tool(const struct tool *items, uint32_t count, struct span name)
{
    for (uint32_t i = 0; i < count; i++)
        if (span_equal(items[i].name, name)) return &items[i];
    return NULL;
}

static bool read_functions(const Lockstep__V1__Tools *message, struct tools *tools, struct buffer *list,
                           struct arena *arena, struct error *err)
{
    if (message->n_functions > MAX_TOOLS)
        return error_set(err, ERROR_INVALID, "tools.functions: %zu tools, but the limit is %d",
                         message->n_functions, MAX_TOOLS);
    struct tool *items = ARENA_ARRAY(arena, struct tool, message->n_functions);
    for (uint32_t i = 0; i < message->n_functions; i++) {
        buffer_append_byte(list, i ? ',' : '[');
        if (!check_not_cancelled(err)) return false;
        if (!read_tool(message->functions[i], &items[i], list, arena, err))
            return error_within(err, "tools.functions[%u]", i);
        if (list->size > MAX_TOOLS_BYTES)
            return error_set(err, ERROR_INVALID, "tools.functions: more than the limit of %d MiB",
                             MAX_TOOLS_BYTES >> 20);
        if (find_tool(items, i, items[i].name))
            return error_set(err, ERROR_INVALID,
                             "tools.functions[%u].name: an earlier tool is named \"%s\" too", i,
                             items[i].name.data);
    }
    if (message->n_functions > 0) buffer_append_byte(list, ']');
    tools->items = items;
    tools->count = (uint32_t)message->n_functions;
    return true;
}

static bool read_choice(const Lockstep__V1__Tools *message, struct tools *tools, struct error *err)
{
    switch (message->choice) {
    case LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_UNSPECIFIED:
    case LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_AUTO: tools->choice = TOOLS_AUTO; break;
    case LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_NONE: tools->choice = TOOLS_NONE; break;
    case LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_REQUIRED: tools->choice = TOOLS_REQUIRED; break;
    default: return error_set(err, ERROR_INVALID, "tools.choice: %d is not a choice", (int)message->choice);
    }
    tools->single_call = message->parallel_calls_presence_case && !message->parallel_calls;
    const struct span name = message_span(message->required_name);
    if (name.size == 0)
        return tools->choice != TOOLS_REQUIRED || tools->count > 0 ||
               error_set(err, ERROR_INVALID, "tools.choice: a call is required, but there is no tool");
    if (tools->choice == TOOLS_NONE)
        return error_set(err, ERROR_INVALID, "tools.required_name: not with TOOL_CHOICE_NONE");
    tools->choice = TOOLS_REQUIRED;
    tools->single_call = true;
    tools->named = find_tool(tools->items, tools->count, name);
    return tools->named || error_set(err, ERROR_INVALID, "tools.required_name: no tool is named \"%.*s\"",
                                     SPAN_EXCERPT(name));
}

static bool read_allowed(const Lockstep__V1__Tools *message, struct tools *tools, struct arena *arena,
                         struct error *err)
{
    if (message->n_allowed_names == 0) return true;
    if (tools->named || tools->choice == TOOLS_NONE)
        return error_set(err, ERROR_INVALID,
                         "tools.allowed_names: not with required_name or TOOL_CHOICE_NONE");
    if (message->n_allowed_names > MAX_TOOLS)
        return error_set(err, ERROR_INVALID, "tools.allowed_names: %zu names, but the limit is %d",
                         message->n_allowed_names, MAX_TOOLS);
    bool *allowed = ARENA_ARRAY(arena, bool, tools->count);
    for (size_t i = 0; i < message->n_allowed_names; i++) {
        const struct span name = message_span(message->allowed_names[i]);
        const struct tool *tool = find_tool(tools->items, tools->count, name);
        if (!tool)
            return error_set(err, ERROR_INVALID, "tools.allowed_names: no tool is named \"%.*s\"",
                             SPAN_EXCERPT(name));
        allowed[tool - tools->items] = true;
    }
    tools->allowed = allowed;
    return true;
}

bool read_tools(const Lockstep__V1__Tools *message, struct tools *tools, struct span *list_json,
                struct arena *arena, struct error *err)
{
    if (!message) return true;
    struct buffer list = {0};
    const bool ok = read_functions(message, tools, &list, arena, err) && read_choice(message, tools, err) &&
                    read_allowed(message, tools, arena, err);
    if (ok) *list_json = arena_copy(arena, buffer_span(&list));
    buffer_free(&list);
    return ok;
}
