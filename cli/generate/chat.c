/* `lockstep chat` */
#include <time.h>

#include "cli/client/input.h"
#include "cli/generate/answer.h"
#include "cli/terminal/style.h"
#include "common/log.h"
#include "common/memory.h"

struct conversation {
    const struct invocation *invocation;
    struct connection *connection;
    /* Templates may print it. It stays fixed, so that a resumed stream has the same prompt. */
    int64_t time_unix_seconds;
    struct arena arena;
    ApiChatMessage **messages;
    size_t count, capacity;
};

static void add_message(struct conversation *conversation, const char *role, struct span content)
{
    ApiChatMessage *message = API_NEW(&conversation->arena, chat_message);
    message->role = message_bytes(span_of(role));
    message->content = message_bytes(arena_copy(&conversation->arena, content));
    conversation->messages = memory_reserve(conversation->messages, &conversation->capacity,
                                            conversation->count + 1, sizeof(ApiChatMessage *));
    conversation->messages[conversation->count++] = message;
}

static void begin_anew(struct conversation *conversation)
{
    const struct client_options *options = conversation->invocation->options;
    arena_free(&conversation->arena);
    conversation->count = 0;
    connection_pin(conversation->connection, span_of(""));
    conversation->time_unix_seconds = time(NULL);
    if (options->generate.system) add_message(conversation, "system", span_of(options->generate.system));
}

static ApiPrompt *chat_prompt(const struct conversation *conversation, struct arena *arena)
{
    ApiChat *chat = API_NEW(arena, chat);
    chat->messages = conversation->messages;
    chat->n_messages = conversation->count;
    API_SET(chat, time_unix_seconds, conversation->time_unix_seconds);
    ApiPrompt *prompt = API_NEW(arena, prompt);
    prompt->kind_case = LOCKSTEP__V1__PROMPT__KIND_CHAT;
    prompt->chat = chat;
    return prompt;
}

/* A turn that fails leaves the conversation as it was. The first answer decides which model gives the rest.
 */
static bool take_turn(struct conversation *conversation, struct span text, struct error *err)
{
    add_message(conversation, "user", text);
    struct reply reply = {0};
    const bool ok = answer_prompt(conversation->invocation, conversation->connection,
                                  chat_prompt(conversation, &reply.arena), &reply, err);
    if (ok) {
        add_message(conversation, "assistant", buffer_span(&reply.text));
        connection_pin(conversation->connection, reply.fingerprint);
    } else {
        conversation->count--;
    }
    reply_free(&reply);
    return ok;
}

static bool answer_input(struct conversation *conversation, struct error *err)
{
    struct buffer text = {0};
    const bool ok =
        input_read(conversation->invocation, &text, err) && take_turn(conversation, buffer_span(&text), err);
    buffer_free(&text);
    return ok;
}

static bool greet(struct conversation *conversation, struct error *err)
{
    const ApiModel *model = connection_get_model(conversation->connection, &conversation->arena, err);
    if (!model) return false;
    style_printf(stderr, STYLE_FAINT, "Chatting with %.*s. /clear starts anew; /exit or Ctrl-D leaves.",
                 SPAN_EXCERPT(message_span(model->model)));
    fputc('\n', stderr);
    style_print_legend(stderr);
    return true;
}

/* Returns false when the user leaves. */
static bool read_line(struct buffer *line)
{
    fputc('\n', stderr);
    style_printf(stderr, STYLE_BOLD, "> ");
    buffer_truncate(line, 0);
    int byte;
    while ((byte = getchar()) != EOF && byte != '\n') buffer_append_byte(line, (char)byte);
    if (byte == EOF) fputc('\n', stderr);
    return byte != EOF && !span_is(buffer_span(line), "/exit");
}

static bool converse(struct conversation *conversation, struct error *err)
{
    struct buffer line = {0};
    bool ok = greet(conversation, err);
    while (ok && read_line(&line)) {
        if (span_is(buffer_span(&line), "/clear")) {
            begin_anew(conversation);
        } else if (line.size > 0 && !take_turn(conversation, buffer_span(&line), err)) {
            ok = err->kind == ERROR_INVALID; /* Such as a full context, which /clear mends. */
            if (ok) log_error("%s", err->message);
        }
    }
    buffer_free(&line);
    return ok;
}

static bool run_chat(const struct invocation *invocation, struct error *err)
{
    if (!field_flags_check(invocation, err)) return false;
    const struct client_options *options = invocation->options;
    struct conversation conversation = {.invocation = invocation,
                                        .connection = connection_open(options, err)};
    if (!conversation.connection) return false;
    begin_anew(&conversation);
    const bool ok =
        input_is_interactive(invocation) ? converse(&conversation, err) : answer_input(&conversation, err);
    connection_close(conversation.connection);
    arena_free(&conversation.arena);
    free(conversation.messages);
    return ok;
}

const struct command chat_command = {
    .name = "chat",
    .summary = "Talk with an instruction-tuned model",
    .operands = "[MESSAGE]",
    .details = "Holds a conversation on a terminal. Given MESSAGE, --file or a pipe, it answers that as one "
               "message.",
    .examples = "  lockstep chat\n"
                "  lockstep chat \"What is a logprob?\" --system \"Answer in one sentence.\"\n"
                "  git diff | lockstep chat --system \"Write a commit message for this change.\"\n",
    .most_operands = 1,
    CLIENT_FLAGS(FOR_CHAT),
    .run = run_chat,
};
