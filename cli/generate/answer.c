#include "cli/generate/answer.h"

#include <inttypes.h>

#include "cli/client/show.h"
#include "cli/generate/resume.h"
#include "cli/terminal/painter.h"
#include "common/clock.h"
#include "common/json.h"

struct display {
    enum { DISPLAY_TEXT, DISPLAY_TABLE, DISPLAY_JSON } kind;
    struct span lead_in; /* Shown before the first token. */
    struct painter painter;
    size_t shown_tokens, shown_bytes;
};

static ApiGenerateRequest *build_request(const struct invocation *invocation, ApiPrompt *prompt,
                                         struct arena *arena)
{
    const struct client_options *options = invocation->options;
    ApiGenerateRequest *request = api_generate_request(arena, prompt);
    API_SET(request, seed, client_seed(invocation));
    request->logprobs = api_logprob_options(arena, options->top_logprobs);
    API_SET(request->stopping, max_tokens, options->generate.max_tokens);
    API_SET(request, parse_output, false); /* Every token is shown, as the model wrote it. */
    field_flags_apply(invocation, &request->base, arena);
    return request;
}

static void show_text(struct display *display, const struct reply *reply)
{
    if (display->shown_tokens == 0) style_write(stdout, STYLE_FAINT, display->lead_in);
    for (size_t i = display->shown_tokens; i < reply->token_count; i++)
        painter_add_token(&display->painter, message_span(reply->tokens[i]->piece),
                          show_token_style(reply->tokens[i]));
    painter_write(&display->painter, span_from(buffer_span(&reply->text), display->shown_bytes), stdout);
    display->shown_bytes = reply->text.size;
}

static void show_growth(void *context, const struct reply *reply)
{
    struct display *display = context;
    if (reply->token_count == 0) return;
    if (display->kind == DISPLAY_TEXT) show_text(display, reply);
    if (display->kind == DISPLAY_TABLE) {
        if (display->shown_tokens == 0) show_table_heading();
        for (size_t i = display->shown_tokens; i < reply->token_count; i++) show_table_row(reply->tokens[i]);
    }
    display->shown_tokens = reply->token_count;
    fflush(stdout);
}

static const char *finish_name(ApiFinishReason reason)
{
    switch (reason) {
    case LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_LENGTH: return "length";
    case LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_END_OF_SEQUENCE: return "end_of_sequence";
    case LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_STOP_TOKEN: return "stop_token";
    case LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_STOP_STRING: return "stop_string";
    default: return "unknown";
    }
}

static void print_json(const struct reply *reply, const ApiPrompt *prompt)
{
    struct buffer json = {0};
    buffer_append_string(&json, "{\"text\":");
    json_write_string(&json, buffer_span(&reply->text));
    buffer_printf(&json, ",\"finish_reason\":\"%s\",\"seed\":%" PRIu64 ",", finish_name(reply->finish_reason),
                  reply->seed);
    if (prompt->kind_case == LOCKSTEP__V1__PROMPT__KIND_CHAT)
        buffer_printf(&json, "\"time_unix_seconds\":%" PRId64 ",", prompt->chat->time_unix_seconds);
    show_reply_members(&json, reply);
    buffer_append_byte(&json, '}');
    show_json(&json);
}

static void print_summary(const struct reply *reply, uint32_t max_tokens, double seconds)
{
    style_printf(stderr, STYLE_FAINT, "%zu tokens, %.1f tokens/s, seed %" PRIu64, reply->token_count,
                 (double)reply->token_count / seconds, reply->seed);
    if (reply->usage.drafted_tokens)
        style_printf(stderr, STYLE_FAINT, ", %u of %u drafts accepted", reply->usage.accepted_draft_tokens,
                     reply->usage.drafted_tokens);
    if (reply->finish_reason == LOCKSTEP__V1__FINISH_REASON__FINISH_REASON_LENGTH)
        style_printf(stderr, STYLE_FAINT, ", ended by %s",
                     reply->token_count < max_tokens ? "a full context" : "--max-tokens");
    fputc('\n', stderr);
}

static struct display choose_display(const struct invocation *invocation, const ApiPrompt *prompt)
{
    const struct client_options *options = invocation->options;
    if (options->json) return (struct display){.kind = DISPLAY_JSON};
    if (client_flag_given(invocation, "top-logprobs")) return (struct display){.kind = DISPLAY_TABLE};
    /* Only colour can tell the prompt from the output. */
    const bool echo = prompt->kind_case == LOCKSTEP__V1__PROMPT__KIND_TEXT && style_has_colour(stdout);
    return (struct display){.kind = DISPLAY_TEXT, .lead_in = echo ? message_span(prompt->text) : span_of("")};
}

bool answer_prompt(const struct invocation *invocation, struct connection *connection, ApiPrompt *prompt,
                   struct reply *reply, struct error *err)
{
    const struct client_options *options = invocation->options;
    struct display display = choose_display(invocation, prompt);
    const struct resumable stream = {.connection = connection,
                                     .request = *build_request(invocation, prompt, &reply->arena),
                                     .patience_seconds = options->resume_seconds,
                                     .on_growth = show_growth,
                                     .context = &display};
    const double start_seconds = clock_seconds();
    const bool ok = resumable_generate(&stream, reply, err);
    if (display.kind == DISPLAY_TEXT && (ok || display.shown_tokens)) putchar('\n');
    fflush(stdout);
    if (ok && options->json) print_json(reply, prompt);
    if (ok && !options->json && style_is_terminal(stdout) && style_is_terminal(stderr))
        print_summary(reply, options->generate.max_tokens, clock_seconds() - start_seconds);
    painter_free(&display.painter);
    return ok;
}
