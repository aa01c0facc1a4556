/* The ids of a conversation: of all of it, or of what follows a prefix that the client has as ids already. */
#include <sodium.h>

#include "common/memory.h"
#include "router/text/chat_parts.h"

bool conversation_is_agentic(const struct conversation *conversation)
{
    for (size_t i = 0; i < conversation->message_count; i++)
        if (conversation->messages[i].call_count > 0 || conversation->messages[i].tool_call_id.size > 0)
            return true;
    return conversation->tools_json.size > 0 || conversation->prefix.count > 0;
}

static bool encode(const struct chat_template *chat, const struct conversation *conversation,
                   struct marked text, struct id_list *out, struct error *err)
{
    /* The template writes the BOS token, if there is to be one. */
    const struct encode_options options = {
        .add_special_tokens = false,
        .parse_special_tokens = true,
        .token_limit = conversation->token_limit,
        .passed_limit = conversation->passed_limit,
        .control_tokens = conversation_is_agentic(conversation) ? chat->control_tokens : NULL,
    };
    return tokenizer_encode_marked(chat->tokenizer, text, options, out, err);
}

/* ---- After a prefix
 *
 * Templates rewrite earlier turns, so the prefix cannot be found in what they render. The last assistant
 * message is given a tag in place of its text instead, and the new ids begin with the token that ends it. */

enum { TAG_NOISE_BYTES = 16 };

/* No client can have written it. */
struct tag {
    char text[2 * TAG_NOISE_BYTES + 1];
};

static struct tag draw_tag(void)
{
    uint8_t noise[TAG_NOISE_BYTES];
    struct tag tag;
    randombytes_buf(noise, sizeof noise);
    sodium_bin2hex(tag.text, sizeof tag.text, noise, sizeof noise);
    return tag;
}

/* The tag is the content of message `index`, or with `in_call` its last call's argument. */
static bool render_tagged(const struct chat_template *chat, struct conversation conversation, size_t index,
                          const char *tag, bool in_call, struct marked_buffer *text, struct error *err)
{
    struct chat_message *messages =
        memory_duplicate(conversation.messages, conversation.message_count * sizeof *messages);
    struct chat_message *message = &messages[index];
    struct tool_call *calls = NULL;
    char *arguments = string_format("{\"a\": \"%s\"}", tag);
    message->content = span_of(in_call ? "" : tag);
    message->members_json = message->reasoning = span_of("");
    if (in_call) {
        message->calls = calls = memory_duplicate(message->calls, message->call_count * sizeof *calls);
        calls[message->call_count - 1].arguments_json = span_of(arguments);
    }
    conversation.messages = messages;
    const bool ok = chat_render(chat, &conversation, text, err);
    free(arguments);
    free(calls);
    free(messages);
    return ok;
}

/* Appends the ids of all that follows the text of message `index`. */
static bool encode_rest(const struct chat_template *chat, const struct conversation *conversation,
                        size_t index, struct id_list *out, struct error *err)
{
    const struct tag tag = draw_tag();
    struct marked_buffer text = {0};
    size_t at = SIZE_MAX;
    bool ok = true;
    /* Some templates show no calls. */
    for (int in_call = conversation->messages[index].call_count > 0; ok && at == SIZE_MAX && in_call >= 0;
         in_call--) {
        marked_truncate(&text, 0);
        ok = render_tagged(chat, *conversation, index, tag.text, in_call, &text, err);
        if (ok) at = marked_find(marked_view(&text), span_of(tag.text), 0);
    }
    if (ok && at == SIZE_MAX)
        ok = error_set(err, ERROR_UNSUPPORTED,
                       "prefix_token_ids: the template drops the last assistant message");
    const struct marked whole = marked_view(&text);
    ok = ok && encode(chat, conversation, marked_slice(whole, at + strlen(tag.text), whole.size), out, err);
    marked_free(&text);
    return ok;
}

static bool is_eos(const struct conversation *conversation, uint32_t id)
{
    for (size_t i = 0; i < conversation->eos_ids->count; i++)
        if (conversation->eos_ids->ids[i] == id) return true;
    return false;
}

/* A template may close an earlier turn with a special token that ends no sequence. But after a call, those
 * come first that close the call. */
static bool find_ending(const struct chat_template *chat, const struct conversation *conversation,
                        bool has_calls, const struct id_list *rest, size_t *at, struct error *err)
{
    for (*at = 0; has_calls && *at < rest->count; ++*at)
        if (is_eos(conversation, rest->ids[*at])) return true;
    for (*at = 0; *at < rest->count; ++*at)
        if (is_eos(conversation, rest->ids[*at]) || tokenizer_is_special(chat->tokenizer, rest->ids[*at]))
            return true;
    return error_set(err, ERROR_UNSUPPORTED,
                     "prefix_token_ids: the template ends an assistant's message with no special token");
}

static bool encode_after_prefix(const struct chat_template *chat, const struct conversation *conversation,
                                struct id_list *out, struct error *err)
{
    size_t end = conversation->message_count, ending = 0;
    while (end > 0 && !span_is(conversation->messages[end - 1].role, "assistant")) end--;
    if (end == 0) return error_set(err, ERROR_INVALID, "prefix_token_ids: no message is an assistant's");
    if (end == conversation->message_count)
        return error_set(err, ERROR_INVALID,
                         "prefix_token_ids: no message follows the last assistant message");
    struct id_list rest = {0};
    const bool ok =
        encode_rest(chat, conversation, end - 1, &rest, err) &&
        find_ending(chat, conversation, conversation->messages[end - 1].call_count > 0, &rest, &ending, err);
    if (ok) {
        /* An output that a limit or a stop string cut short still needs its ending. */
        const uint32_t last = conversation->prefix.ids[conversation->prefix.count - 1];
        const size_t first = ending + (last == rest.ids[ending] || is_eos(conversation, last));
        id_list_append(out, conversation->prefix.ids, conversation->prefix.count);
        id_list_append(out, rest.ids + first, rest.count - first);
    }
    id_list_free(&rest);
    return ok;
}

bool chat_template_encode(const struct chat_template *chat, const struct conversation *conversation,
                          struct id_list *out, struct error *err)
{
    if (conversation->message_count == 0) return error_set(err, ERROR_INVALID, "messages: must not be empty");
    if (conversation->continue_final_message && conversation->add_generation_prompt)
        return error_set(err, ERROR_INVALID, "continue_final_message: cannot go with a generation prompt");
    if (conversation->prefix.count > 0) return encode_after_prefix(chat, conversation, out, err);
    struct marked_buffer text = {0};
    const bool ok = chat_render(chat, conversation, &text, err) &&
                    encode(chat, conversation, marked_view(&text), out, err);
    marked_free(&text);
    return ok;
}
