#include "router/http/tool_fields.h"

#include "common/message.h"

/* A tool, a call and a named choice all have this form. The type may be left out. */
static struct json_object *function_of(struct json_object *object, struct error *err)
{
    struct span type = span_of("function");
    struct json_object *function = json_member(object, "function");
    const bool ok = json_get_span(object, "type", &type, err) &&
                    (span_is(type, "function") ||
                     error_set(err, ERROR_UNSUPPORTED, "type: only functions are supported, not \"%.*s\"",
                               SPAN_EXCERPT(type))) &&
                    check_object(function, "function", err);
    return ok ? function : NULL;
}

static bool check_objects(struct json_object *list, const char *name, struct error *err)
{
    if (!json_object_is_type(list, json_type_array))
        return error_set(err, ERROR_INVALID, "%s: must be a list", name);
    for (size_t i = 0; i < json_object_array_length(list); i++)
        if (!json_object_is_type(json_object_array_get_idx(list, i), json_type_object))
            return error_set(err, ERROR_INVALID, "%s[%zu]: must be an object", name, i);
    return true;
}

/* ---- Tools */

static bool read_functions(struct json_object *list, Lockstep__V1__Tools *tools, struct arena *arena,
                           struct error *err)
{
    if (!list) return true;
    if (!check_objects(list, "tools", err)) return false;
    tools->n_functions = json_object_array_length(list);
    tools->functions = ARENA_ARRAY(arena, Lockstep__V1__Tool *, tools->n_functions);
    for (size_t i = 0; i < tools->n_functions; i++) {
        struct json_object *object = json_object_array_get_idx(list, i);
        if (!function_of(object, err)) return error_within(err, "tools[%zu]", i);
        tools->functions[i] = message_create(&lockstep__v1__tool__descriptor, arena);
        tools->functions[i]->definition_json = copy_as_text(object, arena);
    }
    return true;
}

static bool read_name(struct json_object *object, ProtobufCBinaryData *name, struct error *err)
{
    struct json_object *function = function_of(object, err);
    if (!function || !refuse_other_members(object, "type function ", err)) return false;
    if (!refuse_other_members(function, "name ", err)) return error_within(err, "function");
    *name = message_bytes(json_span(json_member(function, "name")));
    return name->len > 0 || error_set(err, ERROR_INVALID, "function.name: must be the name of a tool");
}

static bool read_allowed(struct json_object *allowed, Lockstep__V1__Tools *tools, struct arena *arena,
                         struct error *err)
{
    const struct span mode = json_span(json_member(allowed, "mode"));
    struct json_object *list = json_member(allowed, "tools");
    if (!refuse_other_members(allowed, "mode tools ", err) || !check_objects(list, "tools", err))
        return false;
    if (is_blank(list)) return error_set(err, ERROR_INVALID, "tools: must not be empty");
    if (span_is(mode, "required"))
        tools->choice = LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_REQUIRED;
    else if (!span_is(mode, "auto"))
        return error_set(err, ERROR_INVALID, "mode: must be auto or required");
    tools->n_allowed_names = json_object_array_length(list);
    tools->allowed_names = ARENA_ARRAY(arena, ProtobufCBinaryData, tools->n_allowed_names);
    for (size_t i = 0; i < tools->n_allowed_names; i++)
        if (!read_name(json_object_array_get_idx(list, i), &tools->allowed_names[i], err))
            return error_within(err, "tools[%zu]", i);
    return true;
}

static bool read_choice_object(struct json_object *choice, Lockstep__V1__Tools *tools, struct arena *arena,
                               struct error *err)
{
    if (!span_is(json_span(json_member(choice, "type")), "allowed_tools"))
        return read_name(choice, &tools->required_name, err);
    struct json_object *allowed = json_member(choice, "allowed_tools");
    return refuse_other_members(choice, "type allowed_tools ", err) &&
           check_object(allowed, "allowed_tools", err) &&
           (read_allowed(allowed, tools, arena, err) || error_within(err, "allowed_tools"));
}

static bool read_choice(struct json_object *choice, Lockstep__V1__Tools *tools, struct arena *arena,
                        struct error *err)
{
    if (json_object_is_type(choice, json_type_object))
        return read_choice_object(choice, tools, arena, err) || error_within(err, "tool_choice");
    if (span_is(json_span(choice), "none"))
        tools->choice = LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_NONE;
    else if (span_is(json_span(choice), "required"))
        tools->choice = LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_REQUIRED;
    else if (choice && !span_is(json_span(choice), "auto"))
        return error_set(err, ERROR_INVALID,
                         "tool_choice: must be auto, none, required or "
                         "{\"type\": \"function\", \"function\": {\"name\": \"...\"}}");
    return true;
}

bool read_tool_members(struct json_object *body, Lockstep__V1__Tools **tools, struct arena *arena,
                       struct error *err)
{
    Lockstep__V1__Tools *read = message_create(&lockstep__v1__tools__descriptor, arena);
    bool parallel = true;
    if (!read_functions(given_member(body, "tools"), read, arena, err) ||
        !read_choice(given_member(body, "tool_choice"), read, arena, err) ||
        (given_member(body, "parallel_tool_calls") &&
         !json_get_bool(body, "parallel_tool_calls", &parallel, err)))
        return false;
    if (!parallel) SET_OPTIONAL(read, parallel_calls, false);
    if (read->n_functions > 0 || read->required_name.len > 0 || read->n_allowed_names > 0 ||
        read->choice == LOCKSTEP__V1__TOOL_CHOICE__TOOL_CHOICE_REQUIRED)
        *tools = read;
    return true;
}

/* ---- Past calls */

/* The openai package's helpers leave "index" and "parsed_arguments" in a reply's calls. */
static bool read_call(struct json_object *object, Lockstep__V1__ToolCall *call, struct arena *arena,
                      struct error *err)
{
    struct span id = {0}, name = {0};
    struct json_object *function = function_of(object, err);
    if (!function || !refuse_other_members(object, "id type function index ", err) ||
        !json_get_span(object, "id", &id, err))
        return false;
    if (!refuse_other_members(function, "name arguments parsed_arguments ", err) ||
        !json_get_span(function, "name", &name, err))
        return error_within(err, "function");
    struct json_object *arguments = json_member(function, "arguments");
    call->id = message_bytes(id);
    call->name = message_bytes(name);
    if (arguments) call->arguments_json = text_or_copy(arguments, arena);
    return true;
}

bool read_past_calls(struct json_object *object, Lockstep__V1__ChatMessage *message, struct arena *arena,
                     struct error *err)
{
    struct json_object *list = given_member(object, "tool_calls");
    if (!list) return true;
    if (!check_objects(list, "tool_calls", err)) return false;
    message->n_tool_calls = json_object_array_length(list);
    message->tool_calls = ARENA_ARRAY(arena, Lockstep__V1__ToolCall *, message->n_tool_calls);
    for (size_t i = 0; i < message->n_tool_calls; i++) {
        message->tool_calls[i] = message_create(&lockstep__v1__tool_call__descriptor, arena);
        if (!read_call(json_object_array_get_idx(list, i), message->tool_calls[i], arena, err))
            return error_within(err, "tool_calls[%zu]", i);
    }
    return true;
}
