/* `lockstep generate` */
#include "cli/client/input.h"
#include "cli/generate/answer.h"
#include "cli/terminal/style.h"

static bool continue_text(const struct invocation *invocation, struct span text, struct error *err)
{
    const struct client_options *options = invocation->options;
    struct connection *connection = connection_open(options, err);
    if (!connection) return false;
    struct reply reply = {0};
    const bool ok = answer_prompt(invocation, connection, api_text_prompt(&reply.arena, text), &reply, err);
    if (ok && !options->json && style_has_colour(stdout)) style_print_legend(stderr);
    connection_close(connection);
    reply_free(&reply);
    return ok;
}

static bool run_generate(const struct invocation *invocation, struct error *err)
{
    struct buffer text = {0};
    const bool ok = field_flags_check(invocation, err) && input_read(invocation, &text, err) &&
                    continue_text(invocation, buffer_span(&text), err);
    buffer_free(&text);
    return ok;
}

const struct command generate_command = {
    .name = "generate",
    .summary = "Continue a text, with tokens coloured by probability",
    .operands = "[TEXT]",
    .details =
        "Streams the model's continuation of TEXT, of --file or of standard input. If the stream breaks,\n"
        "it goes on where it stopped. To ask an instruction-tuned model something, use `lockstep chat`.",
    .examples = "  lockstep generate \"The capital of France is\" --temperature 0\n"
                "  lockstep generate \"Once upon a time\" --seed 7 --max-tokens 20 --top-logprobs 3\n"
                "  lockstep generate --file prompt.txt --stop $'\\n\\n' --json\n",
    .most_operands = 1,
    CLIENT_FLAGS(FOR_GENERATE),
    .run = run_generate,
};
