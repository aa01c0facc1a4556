/* Lets the Python tests try hundreds of templates and tokenizers without a server for each. Every line
 * of input is a JSON request that names a "folder", and gets one line of JSON back:
 *
 *   {"text", "bare", "parse_special_tokens"}                 gives {"ids", "text"}, the ids decoded again
 *   {"messages", "arguments_json", "time", and their flags}  gives the same
 *   {"compare_with"}, another folder                         gives the same, empty, if they mean the same
 *
 * each with the tokenizer's "warnings", the text "without_special" tokens and the joined "pieces",
 * or else {"error", "stage"},
 * where the stage is "load" or "encode". */
#include <stdio.h>

#include "common/json.h"
#include "common/memory.h"
#include "router/text/chat.h"

static bool flag(const struct json_object *request, const char *name)
{
    return json_object_get_boolean(json_member(request, name));
}

static bool encode_chat(const struct chat_template *chat, const struct json_object *request,
                        struct id_list *ids, struct error *err)
{
    const struct json_object *list = json_member(request, "messages");
    const size_t count = json_object_array_length(list);
    struct chat_message *messages = NEW_ARRAY(struct chat_message, count);
    for (size_t i = 0; i < count; i++) {
        const struct json_object *message = json_object_array_get_idx(list, i);
        messages[i].role = json_span(json_member(message, "role"));
        messages[i].content = json_span(json_member(message, "content"));
        messages[i].members_json = json_span(json_member(message, "members_json"));
    }
    const struct conversation conversation = {
        .messages = messages,
        .message_count = count,
        .add_generation_prompt = flag(request, "add_generation_prompt"),
        .continue_final_message = flag(request, "continue_final_message"),
        .parse_special_tokens = flag(request, "parse_special_tokens"),
        .arguments_json = json_span(json_member(request, "arguments_json")),
        .time_unix_seconds = json_object_get_int64(json_member(request, "time")),
    };
    const bool ok = chat_template_encode(chat, &conversation, ids, err);
    free(messages);
    return ok;
}

static void write_error(const char *stage, const struct error *err, struct buffer *reply)
{
    buffer_printf(reply, "{\"stage\": \"%s\", \"error\": ", stage);
    json_write_string(reply, span_of(err->message));
}

static void write_ids(const struct tokenizer *tokenizer, const struct id_list *ids, struct buffer *reply)
{
    buffer_append_string(reply, "{\"ids\": [");
    for (size_t i = 0; i < ids->count; i++) buffer_printf(reply, "%s%u", i ? "," : "", ids->ids[i]);
    buffer_append_string(reply, "], \"text\": ");
    struct buffer text = {0};
    tokenizer_decode(tokenizer, ids->ids, ids->count, false, &text);
    json_write_string(reply, buffer_span(&text));
    buffer_truncate(&text, 0);
    tokenizer_decode(tokenizer, ids->ids, ids->count, true, &text);
    buffer_append_string(reply, ", \"without_special\": ");
    json_write_string(reply, buffer_span(&text));
    buffer_truncate(&text, 0);
    for (size_t i = 0; i < ids->count; i++) buffer_append(&text, tokenizer_piece(tokenizer, ids->ids[i]));
    buffer_append_string(reply, ", \"pieces\": ");
    json_write_string(reply, buffer_span(&text));
    buffer_free(&text);
    buffer_append_string(reply, ", \"warnings\": [");
    for (size_t i = 0; tokenizer_warning(tokenizer, i); i++) {
        if (i > 0) buffer_append_byte(reply, ',');
        json_write_string(reply, span_of(tokenizer_warning(tokenizer, i)));
    }
    buffer_append_byte(reply, ']');
}

static void encode(const struct tokenizer *tokenizer, const struct chat_template *chat,
                   const struct json_object *request, struct buffer *reply)
{
    const struct encode_options options = {.add_special_tokens = !flag(request, "bare"),
                                           .parse_special_tokens = flag(request, "parse_special_tokens")};
    struct id_list ids = {0};
    struct error err;
    if (chat ? encode_chat(chat, request, &ids, &err)
             : tokenizer_encode(tokenizer, json_span(json_member(request, "text")), options, &ids, &err))
        write_ids(tokenizer, &ids, reply);
    else
        write_error("encode", &err, reply);
    id_list_free(&ids);
}

static bool compare(const struct tokenizer *tokenizer, const char *folder, const char *other_folder,
                    struct error *err)
{
    struct tokenizer *other = tokenizer_load(other_folder, err);
    struct chat_template *chat = other ? chat_template_load(folder, tokenizer, err) : NULL;
    struct chat_template *other_chat = chat ? chat_template_load(other_folder, other, err) : NULL;
    const bool agree = other_chat && tokenizer_means_the_same(tokenizer, other, err) &&
                       chat_template_means_the_same(chat, other_chat, err);
    chat_template_destroy(chat);
    chat_template_destroy(other_chat);
    tokenizer_destroy(other);
    return agree;
}

static void answer(const struct json_object *request, struct buffer *reply)
{
    const char *folder = json_span(json_member(request, "folder")).data;
    const bool is_chat = json_member(request, "messages");
    struct error err;
    struct tokenizer *tokenizer = tokenizer_load(folder, &err);
    struct chat_template *chat = tokenizer && is_chat ? chat_template_load(folder, tokenizer, &err) : NULL;
    const struct span other = json_span(json_member(request, "compare_with"));
    if (is_chat ? chat && chat_template_usable(chat, &err)
                : tokenizer && (other.size == 0 || compare(tokenizer, folder, other.data, &err)))
        encode(tokenizer, chat, request, reply);
    else
        write_error("load", &err, reply);
    chat_template_destroy(chat);
    tokenizer_destroy(tokenizer);
}

int main(void)
{
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        struct error err;
        struct buffer reply = {0};
        struct json_object *request = json_parse_object((struct span){line, (size_t)size}, &err);
        if (request)
            answer(request, &reply);
        else
            write_error("load", &err, &reply);
        printf("%s}\n", reply.data);
        fflush(stdout);
        json_object_put(request);
        buffer_free(&reply);
    }
    free(line);
    return 0;
}
