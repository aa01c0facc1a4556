/* The fields that become tokens: ids, text and chats. */
#include <inttypes.h>
#include <time.h>

#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/utf8.h"
#include "router/request/fields.h"

/* The years 1 to 9999, as in Python. */
static const int64_t EARLIEST_TIME = -62135596800, LATEST_TIME = 253402300799;

bool check_utf8(struct span text, const char *path, struct error *err)
{
    return utf8_valid(text) || error_set(err, ERROR_INVALID, "%s: not valid UTF-8", path);
}

bool check_ids(const struct served_model *model, const uint32_t *ids, size_t count, const char *path,
               struct error *err)
{
    for (size_t i = 0; i < count; i++)
        if (ids[i] >= model->vocabulary_size)
            return error_set(err, ERROR_INVALID, "%s: id %u at index %zu is outside the vocabulary of %u",
                             path, ids[i], i, model->vocabulary_size);
    return true;
}

bool read_ids(const struct served_model *model, const uint32_t *ids, size_t count, size_t most,
              const char *path, struct arena *arena, struct ids *out, struct error *err)
{
    if (count > most)
        return error_set(err, ERROR_INVALID, "%s: %zu tokens, but the limit is %zu", path, count, most);
    if (!check_ids(model, ids, count, path, err)) return false;
    const struct span copy = arena_copy(arena, (struct span){(const char *)ids, count * sizeof *ids});
    *out = (struct ids){(const uint32_t *)copy.data, (uint32_t)count};
    return true;
}

static bool encode_text(const struct served_model *model, struct span text, struct encode_options options,
                        const char *path, struct id_list *out, struct error *err)
{
    if (!check_utf8(text, "text", err)) return error_within(err, "%s", path);
    return tokenizer_encode(model->tokenizer, text, options, out, err) || error_prefix(err, "%s", path);
}

static bool read_messages(const Lockstep__V1__Chat *chat, struct chat_message *messages, struct error *err)
{
    for (size_t i = 0; i < chat->n_messages; i++) {
        messages[i] = (struct chat_message){.role = message_span(chat->messages[i]->role),
                                            .content = message_span(chat->messages[i]->content)};
        if (messages[i].role.size == 0)
            return error_set(err, ERROR_INVALID, "prompt.chat.messages[%zu].role: required", i);
        if (!utf8_valid(messages[i].role) || !utf8_valid(messages[i].content))
            return error_set(err, ERROR_INVALID, "prompt.chat.messages[%zu]: not valid UTF-8", i);
    }
    return true;
}

/* The template's errors name a field only if the arguments are at fault. */
static bool blame_chat(struct error *err)
{
    const bool names_field = span_starts_with(span_of(err->message), span_of("template_arguments_json: "));
    return names_field ? error_within(err, "prompt.chat") : error_prefix(err, "prompt.chat");
}

static bool encode_chat(const struct served_model *model, const Lockstep__V1__Prompt *prompt, bool bare,
                        uint32_t token_limit, struct id_list *out, struct error *err)
{
    const Lockstep__V1__Chat *chat = prompt->chat;
    if (chat->n_messages == 0 || chat->n_messages > MAX_CHAT_MESSAGES)
        return error_set(err, ERROR_INVALID, "prompt.chat.messages: %zu messages, but there must be 1 to %d",
                         chat->n_messages, MAX_CHAT_MESSAGES);
    const int64_t seconds =
        chat->time_unix_seconds_presence_case ? chat->time_unix_seconds : (int64_t)time(NULL);
    if (seconds < EARLIEST_TIME || seconds > LATEST_TIME)
        return error_set(err, ERROR_INVALID,
                         "prompt.chat.time_unix_seconds: %" PRId64 " is not in the years 1 to 9999", seconds);

    struct chat_message *messages = NEW_ARRAY(struct chat_message, chat->n_messages);
    const struct conversation conversation = {
        .messages = messages,
        .message_count = chat->n_messages,
        .add_generation_prompt = !bare && !chat->continue_final_message,
        .continue_final_message = chat->continue_final_message,
        .parse_special_tokens = prompt->parse_special_tokens_presence_case && prompt->parse_special_tokens,
        .arguments_json = message_span(chat->template_arguments_json),
        .time_unix_seconds = seconds,
        .token_limit = token_limit,
    };
    const bool ok = read_messages(chat, messages, err) &&
                    check_utf8(conversation.arguments_json, "prompt.chat.template_arguments_json", err) &&
                    (chat_template_encode(model->chat, &conversation, out, err) || blame_chat(err));
    free(messages);
    return ok;
}

bool read_prompt(const struct served_model *model, const Lockstep__V1__Prompt *prompt, bool bare,
                 uint32_t token_limit, struct id_list *out, struct error *err)
{
    switch (prompt ? prompt->kind_case : LOCKSTEP__V1__PROMPT__KIND__NOT_SET) {
    case LOCKSTEP__V1__PROMPT__KIND_TEXT: {
        const struct encode_options options = {
            .add_special_tokens = !bare,
            .token_limit = token_limit,
            .parse_special_tokens =
                !prompt->parse_special_tokens_presence_case || prompt->parse_special_tokens,
        };
        return encode_text(model, message_span(prompt->text), options, "prompt", out, err);
    }
    case LOCKSTEP__V1__PROMPT__KIND_TOKEN_IDS:
        if (!check_ids(model, prompt->token_ids->ids, prompt->token_ids->n_ids, "prompt.token_ids", err))
            return false;
        id_list_append(out, prompt->token_ids->ids, prompt->token_ids->n_ids);
        return true;
    case LOCKSTEP__V1__PROMPT__KIND_CHAT: return encode_chat(model, prompt, bare, token_limit, out, err);
    default: return true;
    }
}

static bool append_continuation(const struct served_model *model,
                                const Lockstep__V1__Continuation *continuation, uint32_t most,
                                const char *path, struct id_list *out, struct error *err)
{
    if (!continuation) return true;
    if (continuation->kind_case == LOCKSTEP__V1__CONTINUATION__KIND_TOKEN_IDS) {
        const Lockstep__V1__TokenIds *list = continuation->token_ids;
        if (!check_ids(model, list->ids, list->n_ids, "token_ids", err)) return error_within(err, "%s", path);
        id_list_append(out, list->ids, list->n_ids);
    } else if (continuation->kind_case == LOCKSTEP__V1__CONTINUATION__KIND_TEXT) {
        const struct span text = message_span(continuation->text);
        const struct encode_options options = {.parse_special_tokens = true, .token_limit = MAX(most, 1)};
        return encode_text(model, text, options, path, out, err);
    }
    return true;
}

bool read_continuation(const struct served_model *model, const Lockstep__V1__Continuation *continuation,
                       uint32_t most, const char *path, struct arena *arena, struct ids *out,
                       struct error *err)
{
    struct id_list tokens = {0};
    bool ok = append_continuation(model, continuation, most, path, &tokens, err);
    if (ok && tokens.count == 0) ok = error_set(err, ERROR_INVALID, "%s: needs at least one token", path);
    if (ok && tokens.count > most)
        ok = error_set(err, ERROR_INVALID, "%s: %zu tokens, but there is room for %u", path, tokens.count,
                       most);
    ok = ok && read_ids(model, tokens.ids, tokens.count, most, path, arena, out, err);
    id_list_free(&tokens);
    return ok;
}
