#include "router/http/prompt_fields.h"

#include "common/message.h"

static bool append_part(struct json_object *part, struct buffer *out, struct error *err)
{
    const struct span type = json_span(json_member(part, "type"));
    const bool is_refusal = span_is(type, "refusal");
    struct json_object *text = json_member(part, is_refusal ? "refusal" : "text");
    if (type.size > 0 && !is_refusal && !span_is(type, "text"))
        return error_set(err, ERROR_UNSUPPORTED, "content: parts of type %.*s are not supported",
                         SPAN_EXCERPT(type));
    if (type.size == 0 || !json_object_is_type(text, json_type_string))
        return error_set(err, ERROR_INVALID,
                         "content: each part must be {\"type\": \"text\", \"text\": \"...\"}");
    buffer_append(out, json_span(text));
    return true;
}

bool read_content(struct json_object *content, const char *joint, struct span *text, struct arena *arena,
                  struct error *err)
{
    *text = json_span(content);
    if (json_object_is_type(content, json_type_string)) return true;
    if (!json_object_is_type(content, json_type_array))
        return error_set(err, ERROR_INVALID, "content: must be a string or a list of parts");
    struct buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_object_array_length(content); i++) {
        if (i > 0) buffer_append_string(&joined, joint);
        ok = append_part(json_object_array_get_idx(content, i), &joined, err);
    }
    *text = arena_copy(arena, buffer_span(&joined));
    buffer_free(&joined);
    return ok;
}

static bool template_mentions(const struct served_model *model, const char *name)
{
    const struct span source = chat_template_source(model->chat);
    return source.size > 0 && memmem(source.data, source.size, name, strlen(name));
}

/* Blank members are dropped: clients send back a reply's "audio": null, and templates test for a key. */
static bool keep_other_members(struct json_object *object, struct json_object *kept, struct error *err)
{
    const struct json_object_iterator end = json_object_iter_end(object);
    for (struct json_object_iterator at = json_object_iter_begin(object); !json_object_iter_equal(&at, &end);
         json_object_iter_next(&at)) {
        const struct span name = span_of(json_object_iter_peek_name(&at));
        struct json_object *value = json_object_iter_peek_value(&at);
        if (is_blank(value) || span_is(name, "role") || span_is(name, "content") ||
            span_is(name, "tool_calls"))
            continue;
        if (span_is(name, "function_call") || span_is(name, "audio"))
            return error_set(err, ERROR_UNSUPPORTED, "%s: not supported", name.data);
        json_object_object_add(kept, name.data, json_object_get(value));
    }
    return true;
}

static bool read_message(struct json_object *object, Lockstep__V1__ChatMessage *message, struct arena *arena,
                         struct error *err)
{
    struct span role = {0}, content = {0};
    if (!json_get_span(object, "role", &role, err) || !read_past_calls(object, message, arena, err))
        return false;
    if (span_is(role, "function"))
        return error_set(err, ERROR_UNSUPPORTED,
                         "role: function is not supported; use tools and the role tool");
    /* It stays among the other members too, so that a template sees it in its order, and if empty. */
    if (span_is(role, "tool"))
        message->tool_call_id = message_bytes(json_span(json_member(object, "tool_call_id")));
    /* It reaches the template as empty text, since most templates fail on None. */
    const bool is_silent = span_is(role, "assistant") && !json_member(object, "content");
    struct json_object *others = json_object_new_object();
    const bool ok = keep_other_members(object, others, err) &&
                    (is_silent || read_content(json_member(object, "content"), "\n", &content, arena, err));
    if (!is_blank(others)) message->members_json = copy_as_text(others, arena);
    json_object_put(others);
    message->role = message_bytes(role);
    message->content = message_bytes(content);
    return ok;
}

static bool read_messages(struct json_object *list, Lockstep__V1__Chat *chat, struct arena *arena,
                          struct error *err)
{
    if (!json_object_is_type(list, json_type_array))
        return error_set(err, ERROR_INVALID, "messages: must be a list of messages");
    chat->n_messages = json_object_array_length(list);
    chat->messages = ARENA_ARRAY(arena, Lockstep__V1__ChatMessage *, chat->n_messages);
    for (size_t i = 0; i < chat->n_messages; i++) {
        struct json_object *object = json_object_array_get_idx(list, i);
        if (!json_object_is_type(object, json_type_object))
            return error_set(err, ERROR_INVALID, "messages[%zu]: must be an object", i);
        chat->messages[i] = message_create(&lockstep__v1__chat_message__descriptor, arena);
        if (!read_message(object, chat->messages[i], arena, err))
            return error_within(err, "messages[%zu]", i);
    }
    return true;
}

static bool has_tools_or_calls(struct json_object *body, const Lockstep__V1__Chat *chat)
{
    for (size_t i = 0; i < chat->n_messages; i++)
        if (chat->messages[i]->n_tool_calls > 0) return true;
    return given_member(body, "tools") != NULL;
}

/* The field gives a template the reasoning under each name, as transformers does. A chat without tools has
 * only the members that were sent, since its prompt must not change between releases. */
static void read_reasoning(struct json_object *list, Lockstep__V1__Chat *chat)
{
    for (size_t i = 0; i < chat->n_messages; i++) {
        const struct json_object *object = json_object_array_get_idx(list, i);
        struct json_object *reasoning = json_member(object, "reasoning_content");
        if (!reasoning) reasoning = json_member(object, "thinking");
        if (!reasoning) reasoning = json_member(object, "reasoning");
        chat->messages[i]->reasoning_content = message_bytes(json_span(reasoning));
    }
}

/* It is OpenAI's newer name for "system", which most templates do not know. */
static void rename_developer(const struct served_model *model, Lockstep__V1__Chat *chat)
{
    bool is_unknown = false;
    for (size_t i = 0; i < chat->n_messages; i++) {
        if (!span_is(message_span(chat->messages[i]->role), "developer")) continue;
        if (!is_unknown &&
            (template_mentions(model, "'developer'") || template_mentions(model, "\"developer\"")))
            return;
        is_unknown = true;
        chat->messages[i]->role = message_bytes(span_of("system"));
    }
}

static bool read_template_arguments(struct json_object *body, const struct served_model *model,
                                    Lockstep__V1__Chat *chat, struct arena *arena, struct error *err)
{
    struct json_object *given = json_member(body, "chat_template_kwargs");
    if (given && !check_object(given, "chat_template_kwargs", err)) return false;
    struct json_object *arguments = given ? json_object_get(given) : json_object_new_object();
    /* Chat.reasoning_effort cannot tell an empty effort from none, and a template can. */
    struct json_object *effort = json_member(body, "reasoning_effort");
    if (effort && json_span(effort).size == 0 && !json_member(arguments, "reasoning_effort") &&
        template_mentions(model, "reasoning_effort"))
        json_object_object_add(arguments, "reasoning_effort", json_object_get(effort));
    if (!is_blank(arguments)) chat->template_arguments_json = copy_as_text(arguments, arena);
    json_object_put(arguments);
    return true;
}

bool read_chat_prompt(struct json_object *body, const struct served_model *model,
                      Lockstep__V1__Prompt *prompt, struct arena *arena, struct error *err)
{
    message_reach(&prompt->base, "chat.messages", arena);
    struct json_object *messages = json_member(body, "messages");
    if (!read_messages(messages, prompt->chat, arena, err)) return false;
    if (has_tools_or_calls(body, prompt->chat)) read_reasoning(messages, prompt->chat);
    rename_developer(model, prompt->chat);
    return read_template_arguments(body, model, prompt->chat, arena, err);
}

bool read_plain_prompt(struct json_object *value, Lockstep__V1__Prompt *prompt, struct arena *arena,
                       struct error *err)
{
    if (json_object_is_type(value, json_type_string)) {
        prompt->kind_case = LOCKSTEP__V1__PROMPT__KIND_TEXT;
        prompt->text = message_bytes(json_span(value));
        return true;
    }
    if (!json_object_is_type(value, json_type_array))
        return error_set(err, ERROR_INVALID, "prompt: must be a string or a list of token ids");
    const struct message_place ids = message_reach(&prompt->base, "token_ids.ids", arena);
    return read_id_list(value, "prompt", ids.value, ids.count, arena, err);
}

bool read_bare(struct json_object *body, bool is_chat, bool *bare, struct error *err)
{
    bool adds_special_tokens = !is_chat, adds_generation_prompt = true;
    if (!json_get_bool(body, "add_special_tokens", &adds_special_tokens, err) ||
        !json_get_bool(body, "add_generation_prompt", &adds_generation_prompt, err))
        return false;
    *bare = is_chat ? !adds_generation_prompt : !adds_special_tokens;
    return !(is_chat && adds_special_tokens) ||
           error_set(err, ERROR_UNSUPPORTED, "add_special_tokens: a chat has only those of its template");
}
