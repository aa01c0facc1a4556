/* Gives a conversation to the template. A client's strings are marked before the template sees them. The
 * marks survive whatever it does to them, and the tokenizer then makes no special token of a spelling that
 * has one. */
#include "common/numbers.h"
#include "router/jinja/operators.h"
#include "router/jinja/strings.h"
#include "router/jinja/value_json.h"
#include "router/text/chat_parts.h"
#include "router/text/loading.h"

/* To continue a message, transformers ends it with this, and cuts the output where it appears. */
static const char continuation_tag[] = "CONTINUE_FINAL_MESSAGE_TAG ";

/* Some templates spell a turn's token from its role, as in '<|' + role + '|>', so these stay unmarked. */
static bool is_standard_role(struct span role)
{
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", "ipython"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (span_is(role, roles[i])) return true;
    return false;
}

static void add_members(struct runtime *runtime, struct dict *dict, struct json_object *json, bool is_marked)
{
    const struct value object = value_from_json(runtime, json, is_marked);
    for (size_t i = 0; !runtime->failed && i < object.dict->keys.count; i++)
        dict_set(runtime, dict, object.dict->keys.at[i], object.dict->values.at[i]);
}

static bool check_members(const struct json_object *members, bool is_continued, struct error *err)
{
    if (json_object_object_get_ex(members, "role", NULL))
        return error_set(err, ERROR_INVALID, "role cannot be set among the further members");
    if (json_member(members, "content"))
        return error_set(err, ERROR_INVALID, "content can only be null among the further members");
    return !is_continued || !json_object_object_get_ex(members, "content", NULL) ||
           error_set(err, ERROR_INVALID, "its content is null, so continue_final_message cannot apply");
}

static void set_text(struct runtime *runtime, struct dict *dict, const char *key, struct span text,
                     bool is_marked)
{
    if (text.size > 0) dict_set(runtime, dict, value_word(key), value_copy_string(runtime, text, is_marked));
}

static bool add_call(struct runtime *runtime, struct call_style style, const struct tool_call *call,
                     bool is_marked, struct items *calls)
{
    const struct span text = call->arguments_json.size > 0 ? call->arguments_json : span_of("{}");
    struct json_object *arguments = json_parse_object(text, runtime->err);
    if (!arguments) return error_prefix(runtime->err, "arguments_json");
    struct dict function = {0}, whole = {0};
    set_text(runtime, &function, "name", call->name, is_marked);
    dict_add(runtime, &function, value_word("arguments"),
             style.text_arguments ? value_copy_string(runtime, text, is_marked)
                                  : value_from_json(runtime, arguments, is_marked));
    json_object_put(arguments);
    set_text(runtime, &whole, "id", call->id, is_marked);
    dict_add(runtime, &whole, value_word("type"), value_word("function"));
    dict_add(runtime, &whole, value_word("function"), value_dict(runtime, function));
    items_push(runtime, calls, value_dict(runtime, whole));
    return true;
}

static bool add_tool_members(struct runtime *runtime, struct call_style style,
                             const struct chat_message *message, bool is_marked, struct dict *members)
{
    set_text(runtime, members, "reasoning_content", message->reasoning, is_marked);
    /* gpt-oss's name for it, which transformers fills too. That template refuses it beside calls and text. */
    if (style.reads_thinking && (message->call_count == 0 || message->content.size == 0) &&
        !dict_find(runtime, members, value_word("thinking")))
        set_text(runtime, members, "thinking", message->reasoning, is_marked);
    set_text(runtime, members, "tool_call_id", message->tool_call_id, is_marked);
    if (message->call_count == 0) return true;
    struct items calls = {0};
    for (size_t i = 0; i < message->call_count && !runtime->failed; i++)
        if (!add_call(runtime, style, &message->calls[i], is_marked, &calls))
            return error_within(runtime->err, "tool_calls[%zu]", i);
    dict_set(runtime, members, value_word("tool_calls"), value_sequence(VALUE_LIST, calls));
    if (style.null_content && message->content.size == 0)
        dict_set(runtime, members, value_word("content"), NONE);
    return true;
}

static bool add_message(struct runtime *runtime, struct call_style style,
                        const struct conversation *conversation, size_t index, struct items *messages)
{
    const struct chat_message *message = &conversation->messages[index];
    const bool is_marked = !conversation->parse_special_tokens;
    const bool is_continued =
        conversation->continue_final_message && index + 1 == conversation->message_count;
    struct value content = value_copy_string(runtime, message->content, is_marked);
    if (is_continued) content = operator_apply(runtime, OPERATOR_ADD, content, value_word(continuation_tag));
    struct dict members = {0};
    dict_add(runtime, &members, value_word("role"),
             value_copy_string(runtime, message->role, is_marked && !is_standard_role(message->role)));
    dict_add(runtime, &members, value_word("content"), content);
    if (message->members_json.size > 0) {
        struct json_object *further = json_parse_object(message->members_json, runtime->err);
        const bool ok = further && check_members(further, is_continued, runtime->err);
        if (ok) add_members(runtime, &members, further, is_marked);
        json_object_put(further);
        if (!ok) return error_prefix(runtime->err, "messages[%zu]", index);
    }
    if (!add_tool_members(runtime, style, message, is_marked, &members))
        return error_within(runtime->err, "messages[%zu]", index);
    items_push(runtime, messages, value_dict(runtime, members));
    return true;
}

/* False if a message is at fault. A limit that it meets fails the runtime instead. */
static bool make_variables(struct runtime *runtime, const struct chat_template *chat,
                           const struct conversation *conversation, struct json_object *arguments,
                           struct dict *variables)
{
    struct items messages = {0};
    for (size_t i = 0; i < conversation->message_count && !runtime->failed; i++)
        if (!add_message(runtime, chat->call_style, conversation, i, &messages)) return false;
    dict_add(runtime, variables, value_word("messages"), value_sequence(VALUE_LIST, messages));
    dict_add(runtime, variables, value_word("add_generation_prompt"),
             value_boolean(conversation->add_generation_prompt));
    dict_add(runtime, variables, value_word("tools"), NONE);
    dict_add(runtime, variables, value_word("documents"), NONE);
    add_members(runtime, variables, chat->files.special_tokens, false);
    add_members(runtime, variables, arguments, !conversation->parse_special_tokens);
    return true;
}

static bool is_list_of_objects(const struct json_object *list)
{
    if (!json_object_is_type(list, json_type_array)) return false;
    for (size_t i = 0; i < json_object_array_length(list); i++)
        if (!json_object_is_type(json_object_array_get_idx(list, i), json_type_object)) return false;
    return true;
}

static bool check_arguments(const struct json_object *arguments, struct error *err)
{
    static const char *const reserved[] = {"messages", "add_generation_prompt", "continue_final_message",
                                           "chat_template"};
    static const char *const lists[] = {"tools", "documents"};
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (json_object_object_get_ex(arguments, reserved[i], NULL))
            return error_set(err, ERROR_INVALID, "%s cannot be set here", reserved[i]);
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        if (json_member(arguments, lists[i]) && !is_list_of_objects(json_member(arguments, lists[i])))
            return error_set(err, ERROR_INVALID, "%s: must be a list of objects", lists[i]);
    return true;
}

static void add_unless_given(struct json_object *arguments, const char *name, struct json_object *value)
{
    if (json_member(arguments, name))
        json_object_put(value);
    else
        set_member(arguments, name, value);
}

/* Only a template can honour it. Some have just a switch, which "none" turns off. */
static bool add_reasoning_effort(const struct chat_template *chat, struct span effort,
                                 struct json_object *arguments, struct error *err)
{
    if (effort.size == 0) return true;
    const bool has_levels = chat_template_spells(chat, span_of("reasoning_effort"));
    const bool is_off = span_is(effort, "none");
    if (has_levels)
        add_unless_given(arguments, "reasoning_effort",
                         json_object_new_string_len(effort.data, (int)effort.size));
    if (is_off && chat_template_spells(chat, span_of("enable_thinking")))
        add_unless_given(arguments, "enable_thinking", json_object_new_boolean(false));
    return has_levels || is_off ||
           error_set(err, ERROR_UNSUPPORTED,
                     "reasoning_effort: this model's chat template has no such setting");
}

static bool add_tools(struct span json, struct json_object *arguments, struct error *err)
{
    if (json.size == 0) return true;
    if (json_member(arguments, "tools"))
        return error_set(err, ERROR_INVALID, "template_arguments_json: tools cannot be set here too");
    struct json_object *tools = json_parse_foreign(json, json_type_array, err);
    if (tools) set_member(arguments, "tools", tools);
    return tools != NULL;
}

/* The caller releases `*arguments`, after a failure too. */
static bool read_arguments(const struct chat_template *chat, const struct conversation *conversation,
                           struct json_object **arguments, struct error *err)
{
    const struct span json = conversation->arguments_json;
    *arguments = json.size > 0 ? json_parse_object(json, err) : new_object();
    if (!*arguments || !check_arguments(*arguments, err)) return error_prefix(err, "template_arguments_json");
    return add_reasoning_effort(chat, conversation->reasoning_effort, *arguments, err) &&
           add_tools(conversation->tools_json, *arguments, err);
}

static bool cut_at_continuation(struct runtime *runtime, struct marked_buffer *text, struct span content)
{
    const struct marked whole = marked_view(text);
    const struct span tag = span_of(continuation_tag);
    const size_t at = string_find_last(runtime, whole, marked_span(string_trim(unmarked(tag), SIDE_RIGHT)));
    runtime->line = 0;
    if (at == SIZE_MAX ||
        marked_find(whole, marked_span(string_trim(unmarked(content), SIDE_BOTH)), 0) == SIZE_MAX)
        return runtime_fail(runtime,
                            "drops or changes the last message, so continue_final_message cannot apply");
    /* A template that trimmed the tag's space would have trimmed the message's too. */
    const bool keeps_spaces = span_starts_with(span_from(marked_span(whole), at), tag);
    marked_truncate(text, keeps_spaces ? at : string_trim(marked_slice(whole, 0, at), SIDE_RIGHT).size);
    return true;
}

static bool render(const struct chat_template *chat, const struct conversation *conversation,
                   struct json_object *arguments, struct marked_buffer *text, struct error *err)
{
    const bool uses_tools = json_member(arguments, "tools") && chat->files.sources[CHAT_TOOL_USE].size > 0;
    const enum chat_purpose purpose = uses_tools ? CHAT_TOOL_USE : CHAT_DEFAULT;
    if (!chat_purpose_usable(chat, purpose, err)) return false;
    struct runtime runtime = {.err = err, .time_unix_seconds = conversation->time_unix_seconds};
    struct dict variables = {0};
    const bool has_variables = make_variables(&runtime, chat, conversation, arguments, &variables);
    bool ok = has_variables && jinja_render(chat->compiled[purpose], &runtime, variables, text);
    if (ok && conversation->continue_final_message)
        ok = cut_at_continuation(&runtime, text,
                                 conversation->messages[conversation->message_count - 1].content);
    arena_free(&runtime.arena);
    return ok || (has_variables && error_prefix(err, "the chat template"));
}

bool chat_render(const struct chat_template *chat, const struct conversation *conversation,
                 struct marked_buffer *text, struct error *err)
{
    struct json_object *arguments = NULL;
    const bool ok = read_arguments(chat, conversation, &arguments, err) &&
                    render(chat, conversation, arguments, text, err);
    json_object_put(arguments);
    return ok;
}

static bool shows_a_call(const struct chat_template *chat)
{
    const struct tool_call call = {span_of("123456789"), span_of("f"),
                                   span_of("{\"a\": \"shown argument\"}")};
    const struct chat_message messages[] = {
        {.role = span_of("user"), .content = span_of("Question")},
        {.role = span_of("assistant"), .content = span_of(""), .calls = &call, .call_count = 1},
        {.role = span_of("tool"), .content = span_of("Result"), .tool_call_id = call.id},
    };
    const struct conversation conversation = {.messages = messages, .message_count = COUNT_OF(messages)};
    struct marked_buffer text = {0};
    struct error ignored;
    const bool shows = chat_render(chat, &conversation, &text, &ignored) &&
                       marked_find(marked_view(&text), span_of("shown argument"), 0) != SIZE_MAX;
    marked_free(&text);
    return shows;
}

void chat_learn_call_style(struct chat_template *chat)
{
    /* The first is what most take, and serves too if none shows the call. */
    static const struct call_style styles[] = {{0},
                                               {.null_content = true},
                                               {.text_arguments = true},
                                               {.null_content = true, .text_arguments = true},
                                               {0}};
    for (size_t i = 0; i < COUNT_OF(styles); i++) {
        chat->call_style = styles[i];
        if (!chat_template_spells(chat, span_of("tool_calls")) || shows_a_call(chat)) break;
    }
    chat->call_style.reads_thinking = chat_template_spells(chat, span_of("thinking"));
}
