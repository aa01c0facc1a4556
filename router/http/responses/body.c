#include "router/http/responses/body.h"

#include "common/numbers.h"
#include "router/http/fields.h"
#include "router/http/responses/members.h"

#define LOGPROBS "message.output_text.logprobs"

typedef bool member_reader(struct json_object *value, struct json_object *chat, struct error *err);

static const char *spelling(struct json_object *value)
{
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
}

static bool check_list(struct json_object *value, const char *name, struct error *err)
{
    return json_object_is_type(value, json_type_array) ||
           error_set(err, ERROR_INVALID, "%s: must be a list", name);
}

/* Takes a member only if it is blank, or has the one value that asks for what happens anyway. */
static bool check_idle(struct json_object *object, const char *key, const char *idle, struct error *err)
{
    struct json_object *value = json_member(object, key);
    return is_blank(value) || strcmp(spelling(value), idle) == 0 ||
           error_set(err, ERROR_UNSUPPORTED, "%s: only %s is supported", key, idle);
}

/* A chat nests the members of a tool, a choice or a format under its type. A template may print them, so they
 * take the order of `keys`: some clients put a description last. */
static struct json_object *nest(struct json_object *flat, const char *type, const char *const *keys)
{
    struct json_object *outer = json_object_new_object(), *inner = json_object_new_object();
    for (; *keys; keys++) copy_member(inner, *keys, flat, *keys);
    json_object_object_add(outer, "type", json_object_new_string(type));
    json_object_object_add(outer, type, inner);
    return outer;
}

/* ---- Tools */

static bool check_function(struct json_object *object, const char *known, struct error *err)
{
    struct span type;
    if (!require_text(object, "type", &type, err)) return false;
    if (!span_is(type, "function"))
        return error_set(err, ERROR_UNSUPPORTED, "type: %.*s is not supported; only function is",
                         SPAN_EXCERPT(type));
    return refuse_other_members(object, known, err);
}

static bool check_tool(struct json_object *tool, struct error *err)
{
    return check_function(
               tool, "type name description parameters strict async defer_loading allowed_callers ", err) &&
           check_idle(tool, "async", "false", err) && check_idle(tool, "defer_loading", "false", err) &&
           check_idle(tool, "allowed_callers", "[\"direct\"]", err);
}

static bool check_named(struct json_object *tool, struct error *err)
{
    return check_function(tool, "type name ", err);
}

static struct json_object *nest_tool(struct json_object *tool)
{
    static const char *const keys[] = {"name", "description", "parameters", "strict", NULL};
    return nest(tool, "function", keys);
}

/* Sets the member "tools" of `parent`. */
static bool nest_tools(struct json_object *tools, bool (*check)(struct json_object *, struct error *),
                       struct json_object *parent, struct error *err)
{
    if (!check_list(tools, "tools", err)) return false;
    struct json_object *nested = json_object_new_array();
    json_object_object_add(parent, "tools", nested);
    for (size_t i = 0; i < json_object_array_length(tools); i++) {
        struct json_object *tool = json_object_array_get_idx(tools, i);
        if (!check(tool, err)) return error_within(err, "tools[%zu]", i);
        json_object_array_add(nested, nest_tool(tool));
    }
    return true;
}

static bool read_tools(struct json_object *tools, struct json_object *chat, struct error *err)
{
    return nest_tools(tools, check_tool, chat, err);
}

static bool read_allowed_tools(struct json_object *choice, struct json_object *chat, struct error *err)
{
    static const char *const keys[] = {"mode", NULL};
    struct json_object *nested = nest(choice, "allowed_tools", keys);
    json_object_object_add(chat, "tool_choice", nested);
    return refuse_other_members(choice, "type mode tools ", err) &&
           nest_tools(json_member(choice, "tools"), check_named, json_member(nested, "allowed_tools"), err);
}

static bool read_tool_choice(struct json_object *choice, struct json_object *chat, struct error *err)
{
    static const char *const modes[] = {"auto", "none", "required", NULL};
    const bool is_object = json_object_is_type(choice, json_type_object);
    if (!is_object && !is_one_of(json_span(choice), modes))
        return error_set(
            err, ERROR_INVALID,
            "tool_choice: must be auto, none, required or {\"type\": \"function\", \"name\": \"...\"}");
    if (is_object && span_is(json_span(json_member(choice, "type")), "allowed_tools"))
        return read_allowed_tools(choice, chat, err) || error_within(err, "tool_choice");
    if (is_object && !check_named(choice, err)) return error_within(err, "tool_choice");
    json_object_object_add(chat, "tool_choice", is_object ? nest_tool(choice) : json_object_get(choice));
    return true;
}

/* ---- Text and reasoning */

static bool read_format(struct json_object *format, struct json_object *chat, struct error *err)
{
    static const char *const keys[] = {"name", "description", "schema", "strict", NULL};
    if (!format) return true;
    if (!check_object(format, "format", err)) return false;
    const bool has_schema = span_is(json_span(json_member(format, "type")), "json_schema");
    if (!refuse_other_members(format, has_schema ? "type name description schema strict " : "type ", err))
        return error_within(err, "format");
    json_object_object_add(chat, "response_format",
                           has_schema ? nest(format, "json_schema", keys) : json_object_get(format));
    return true;
}

static bool read_text(struct json_object *text, struct json_object *chat, struct error *err)
{
    if (!check_object(text, "text", err)) return false;
    return (refuse_other_members(text, "format ", err) &&
            read_format(json_member(text, "format"), chat, err)) ||
           error_within(err, "text");
}

/* The reasoning itself comes back, so "auto" finds no need for a summary. */
static bool read_reasoning(struct json_object *reasoning, struct json_object *chat, struct error *err)
{
    if (!check_object(reasoning, "reasoning", err)) return false;
    copy_member(chat, "reasoning_effort", reasoning, "effort");
    return (refuse_other_members(reasoning, "effort summary generate_summary context mode ", err) &&
            check_idle(reasoning, "summary", "\"auto\"", err) &&
            check_idle(reasoning, "generate_summary", "\"auto\"", err) &&
            check_idle(reasoning, "context", "\"auto\"", err) &&
            check_idle(reasoning, "mode", "\"standard\"", err)) ||
           error_within(err, "reasoning");
}

/* ---- The rest */

static bool read_include(struct json_object *list, struct json_object *chat, struct error *err)
{
    /* The others add to what no response here has. */
    static const char *const known[] = {LOGPROBS,
                                        "reasoning.encrypted_content",
                                        "code_interpreter_call.outputs",
                                        "computer_call_output.output.image_url",
                                        "file_search_call.results",
                                        "message.input_image.image_url",
                                        "web_search_call.action.sources",
                                        "web_search_call.results",
                                        NULL};
    if (!check_list(list, "include", err)) return false;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        const struct span name = json_span(json_object_array_get_idx(list, i));
        if (!is_one_of(name, known))
            return error_set(err, ERROR_UNSUPPORTED, "include[%zu]: \"%.*s\" is not supported", i,
                             SPAN_EXCERPT(name));
        if (span_is(name, LOGPROBS)) json_object_object_add(chat, "logprobs", json_object_new_boolean(true));
    }
    return true;
}

static bool read_top_logprobs(struct json_object *count, struct json_object *chat, struct error *err)
{
    if (!json_object_is_type(count, json_type_int))
        return error_set(err, ERROR_INVALID, "top_logprobs: must be an integer");
    if (json_object_get_int64(count) > 0)
        json_object_object_add(chat, "logprobs", json_object_new_boolean(true));
    json_object_object_add(chat, "top_logprobs", json_object_get(count));
    return true;
}

static const struct {
    const char *name;
    member_reader *read;
} readers[] = {
    {"tools", read_tools},         {"tool_choice", read_tool_choice}, {"text", read_text},
    {"reasoning", read_reasoning}, {"include", read_include},         {"top_logprobs", read_top_logprobs},
};

static bool read_member(const char *name, struct json_object *body, struct json_object *chat,
                        struct error *err)
{
    /* max_tool_calls bounds only the calls of built-in tools. */
    static const char *const not_for_chat[] = {"input",      "instructions",   "truncation",     "store",
                                               "background", "stream_options", "max_tool_calls", NULL};
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt", NULL};
    static const char *const only_of_chat[] = {
        "messages", "max_tokens",      "max_completion_tokens", "best_of", "functions",
        "logprobs", "response_format", "reasoning_effort",      "echo",    NULL};
    struct json_object *value = json_member(body, name);
    if (!value || is_one_of(span_of(name), not_for_chat)) return true;
    for (size_t i = 0; i < COUNT_OF(readers); i++)
        if (strcmp(name, readers[i].name) == 0) return is_blank(value) || readers[i].read(value, chat, err);
    const bool is_stateful = is_one_of(span_of(name), stateful);
    if (is_stateful || is_one_of(span_of(name), only_of_chat))
        return is_blank(value) || error_set(err, ERROR_UNSUPPORTED, "%s: not supported%s", name,
                                            is_stateful ? NOTHING_IS_STORED : " by /v1/responses");
    copy_member(chat, strcmp(name, "max_output_tokens") == 0 ? "max_tokens" : name, body, name);
    return true;
}

static bool check_truncation(struct json_object *body, struct error *err)
{
    struct span truncation = span_of("disabled");
    if (!json_get_span(body, "truncation", &truncation, err)) return false;
    if (span_is(truncation, "disabled")) return true;
    if (!span_is(truncation, "auto"))
        return error_set(err, ERROR_INVALID, "truncation: must be auto or disabled");
    return is_blank(json_member(body, "prefix_token_ids")) ||
           error_set(err, ERROR_UNSUPPORTED, "truncation: cannot drop turns from prefix_token_ids");
}

static bool check_metadata(struct json_object *metadata, struct error *err)
{
    return !metadata || check_object(metadata, "metadata", err);
}

/* The last event always has the usage. */
static bool check_stream_options(struct json_object *options, struct error *err)
{
    if (!options) return true;
    return check_object(options, "stream_options", err) &&
           (refuse_other_members(options, "include_usage ", err) || error_within(err, "stream_options"));
}

static bool read_members(struct json_object *body, struct json_object *chat, struct error *err)
{
    const struct json_object_iterator end = json_object_iter_end(body);
    for (struct json_object_iterator at = json_object_iter_begin(body); !json_object_iter_equal(&at, &end);
         json_object_iter_next(&at))
        if (!read_member(json_object_iter_peek_name(&at), body, chat, err)) return false;
    json_object_object_add(chat, "parse_output", json_object_new_boolean(true));
    return check_idle(body, "store", "false", err) && check_idle(body, "background", "false", err) &&
           check_idle(body, "n", "1", err) && check_idle(body, "parse_output", "true", err) &&
           check_idle(body, "include_reasoning", "true", err) && check_truncation(body, err) &&
           check_metadata(json_member(body, "metadata"), err) &&
           check_stream_options(json_member(body, "stream_options"), err);
}

struct json_object *chat_body_of(struct json_object *body, struct error *err)
{
    struct json_object *chat = json_object_new_object();
    if (read_members(body, chat, err)) return chat;
    json_object_put(chat);
    return NULL;
}

bool allows_truncation(struct json_object *body)
{
    return span_is(json_span(json_member(body, "truncation")), "auto");
}

void write_settings(struct json_object *body, struct rope *out)
{
    static const char *const defaults[][2] = {
        {"instructions", "null"},
        {"tools", "[]"},
        {"tool_choice", "\"auto\""},
        {"parallel_tool_calls", "true"},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"reasoning", "{\"effort\":null,\"summary\":null}"},
        {"max_output_tokens", "null"},
        {"max_tool_calls", "null"},
        {"temperature", "1.0"},
        {"top_p", "1.0"},
        {"top_logprobs", "0"},
        {"truncation", "\"disabled\""},
        {"metadata", "{}"},
        {"user", "null"},
        {"safety_identifier", "null"},
        {"prompt_cache_key", "null"},
        {"previous_response_id", "null"},
        {"store", "false"},
        {"background", "false"},
    };
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        struct json_object *given = json_member(body, defaults[i][0]);
        buffer_printf(rope_tail(out), ",\"%s\":", defaults[i][0]);
        rope_append(out, span_of(is_blank(given) ? defaults[i][1] : spelling(given)));
    }
}
