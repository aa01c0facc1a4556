/* The message Chat. */
#include <time.h>

#include "common/message.h"
#include "common/numbers.h"
#include "common/request_fields.h"
#include "common/utf8.h"
#include "router/request/fields.h"

static bool read_call(const Lockstep__V1__ToolCall *message, struct tool_call *call, struct error *err)
{
    *call = (struct tool_call){message_span(message->id), message_span(message->name),
                               message_span(message->arguments_json)};
    return (call->name.size > 0 || error_set(err, ERROR_INVALID, "name: required")) &&
           check_utf8(call->id, "id", err) && check_utf8(call->name, "name", err);
}

static bool read_calls(const Lockstep__V1__ChatMessage *given, struct chat_message *message,
                       struct arena *arena, struct error *err)
{
    if (given->n_tool_calls == 0) return true;
    if (!span_is(message->role, "assistant"))
        return error_set(err, ERROR_INVALID, "tool_calls: only for the role assistant");
    struct tool_call *calls = ARENA_ARRAY(arena, struct tool_call, given->n_tool_calls);
    for (size_t i = 0; i < given->n_tool_calls; i++)
        if (!read_call(given->tool_calls[i], &calls[i], err)) return error_within(err, "tool_calls[%zu]", i);
    message->calls = calls;
    message->call_count = given->n_tool_calls;
    return true;
}

static bool read_messages(const Lockstep__V1__Chat *chat, struct conversation *conversation,
                          struct arena *arena, struct error *err)
{
    struct chat_message *messages = ARENA_ARRAY(arena, struct chat_message, chat->n_messages);
    for (size_t i = 0; i < chat->n_messages; i++) {
        const Lockstep__V1__ChatMessage *given = chat->messages[i];
        struct chat_message *message = &messages[i];
        *message = (struct chat_message){.role = message_span(given->role),
                                         .content = message_span(given->content),
                                         .members_json = message_span(given->members_json),
                                         .reasoning = message_span(given->reasoning_content),
                                         .tool_call_id = message_span(given->tool_call_id)};
        if (message->role.size == 0)
            return error_set(err, ERROR_INVALID, "prompt.chat.messages[%zu].role: required", i);
        if (!utf8_valid(message->role) || !utf8_valid(message->content) ||
            !utf8_valid(message->members_json) || !utf8_valid(message->reasoning) ||
            !utf8_valid(message->tool_call_id))
            return error_set(err, ERROR_INVALID, "prompt.chat.messages[%zu]: not valid UTF-8", i);
        if (!read_calls(given, message, arena, err)) return error_within(err, "prompt.chat.messages[%zu]", i);
    }
    conversation->messages = messages;
    conversation->message_count = chat->n_messages;
    return true;
}

/* The template's errors name a field only if one is at fault. */
static bool blame_chat(struct error *err)
{
    static const char *const fields[] = {"template_arguments_json: ", "messages[",
                                         "reasoning_effort: ", "prefix_token_ids: "};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (span_starts_with(span_of(err->message), span_of(fields[i])))
            return error_within(err, "prompt.chat");
    return error_prefix(err, "prompt.chat");
}

/* Measured on one short message, so that a long chat is not rendered twice. */
static uint32_t count_generation_prompt(const struct served_model *model, const struct conversation *chat)
{
    struct conversation brief = {
        .messages = &(struct chat_message){.role = span_of("user"), .content = span_of("a")},
        .message_count = 1,
        .arguments_json = chat->arguments_json,
        .reasoning_effort = chat->reasoning_effort,
    };
    struct id_list without = {0}, with = {0};
    struct error ignored;
    bool ok = chat_template_encode(model->chat, &brief, &without, &ignored);
    brief.add_generation_prompt = true;
    ok = ok && chat_template_encode(model->chat, &brief, &with, &ignored);
    size_t same = 0;
    while (same < MIN(with.count, without.count) && with.ids[same] == without.ids[same]) same++;
    const uint32_t count = ok ? (uint32_t)(with.count - same) : 0;
    id_list_free(&without);
    id_list_free(&with);
    return count;
}

bool read_chat(const struct served_model *model, const Lockstep__V1__Chat *chat,
               struct encode_options options, struct span tools_json, struct tokenized *out,
               struct error *err)
{
    if (chat->n_messages == 0 || chat->n_messages > MAX_CHAT_MESSAGES)
        return error_set(err, ERROR_INVALID, "prompt.chat.messages: %zu messages, but there must be 1 to %d",
                         chat->n_messages, MAX_CHAT_MESSAGES);
    const int64_t seconds =
        chat->time_unix_seconds_presence_case ? chat->time_unix_seconds : (int64_t)time(NULL);
    if (!request_field_check(request_field_named("time_unix_seconds"), (double)seconds, NULL, err))
        return false;
    out->chat_time = (struct chat_time){true, seconds};

    struct arena arena = {0};
    struct conversation conversation = {
        .add_generation_prompt = options.add_special_tokens && !chat->continue_final_message,
        .continue_final_message = chat->continue_final_message,
        .parse_special_tokens = options.parse_special_tokens,
        .arguments_json = message_span(chat->template_arguments_json),
        .tools_json = tools_json,
        .reasoning_effort = message_span(chat->reasoning_effort),
        .prefix = {.ids = chat->prefix_token_ids, .count = chat->n_prefix_token_ids},
        .eos_ids = &model->eos_ids,
        .time_unix_seconds = seconds,
        .token_limit = options.token_limit,
        .passed_limit = options.passed_limit,
    };
    const bool ok = read_messages(chat, &conversation, &arena, err) &&
                    check_utf8(conversation.arguments_json, "prompt.chat.template_arguments_json", err) &&
                    check_utf8(conversation.reasoning_effort, "prompt.chat.reasoning_effort", err) &&
                    check_ids(model, chat->prefix_token_ids, chat->n_prefix_token_ids,
                              "prompt.chat.prefix_token_ids", err) &&
                    (chat_template_encode(model->chat, &conversation, &out->ids, err) || blame_chat(err));
    if (ok && model->has_states && conversation.add_generation_prompt)
        out->generation_prompt_tokens = count_generation_prompt(model, &conversation);
    out->is_agentic = conversation_is_agentic(&conversation);
    arena_free(&arena);
    return ok;
}
