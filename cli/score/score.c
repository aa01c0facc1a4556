/* `lockstep score` */
#include "cli/client/formats.h"
#include "cli/client/input.h"
#include "cli/client/options.h"
#include "cli/score/results.h"
#include "cli/terminal/progress.h"
#include "cli/terminal/style.h"
#include "common/check.h"
#include "common/file.h"
#include "common/memory.h"

/* Results are printed in the file's order, so replies that end early wait in a ring of this many for
 * each stream. */
enum { SLOTS_PER_STREAM = 4 };

struct scoring {
    const struct invocation *invocation;
    const struct client_options *options;
    const struct records *records;
    const char *source; /* Names a JSON Lines file in errors; NULL for one text. */
    struct connection *connection;
    struct reply *slots;
    size_t slot_count;
    size_t started, ended, in_flight;
    /* Requests that the server lost or had no room for. One goes again for each that succeeds, and all
     * do once none is in flight. */
    struct reply **lost;
    size_t lost_count;
    struct error loss; /* Of the last of them. */
    struct patience patience;
    struct results results;
    struct progress progress;
};

static ApiScoreRequest *build_request(const struct invocation *invocation, const struct record *record,
                                      struct arena *arena)
{
    const struct client_options *options = invocation->options;
    const struct span prompt =
        record->prompt.size || !options->score.prompt ? record->prompt : span_of(options->score.prompt);
    ApiScoreRequest *request = prompt.size
                                   ? api_score_request(arena, api_text_prompt(arena, prompt),
                                                       api_text_continuation(arena, record->text))
                                   : api_score_request(arena, api_text_prompt(arena, record->text), NULL);
    request->logprobs = api_logprob_options(arena, options->top_logprobs);
    if (!prompt.size) API_SET(request->logprobs, prompt_from, 0);
    field_flags_apply(invocation, &request->base, arena);
    return request;
}

static struct reply *slot_of(const struct scoring *scoring, size_t record_index)
{
    CHECK(scoring->slot_count > 0);
    return &scoring->slots[record_index % scoring->slot_count];
}

static void send_record(struct scoring *scoring, struct reply *reply)
{
    scoring->in_flight++;
    reply_start_score(reply, scoring->connection,
                      build_request(scoring->invocation, reply->owner, &reply->arena));
}

static void start_requests(struct scoring *scoring)
{
    while (scoring->started < scoring->records->count && scoring->lost_count == 0 &&
           scoring->in_flight < scoring->options->score.streams &&
           scoring->started - scoring->results.texts < scoring->slot_count) {
        struct reply *reply = slot_of(scoring, scoring->started);
        reply->owner = &scoring->records->items[scoring->started++];
        send_record(scoring, reply);
    }
}

static void print_ended(struct scoring *scoring)
{
    for (;;) {
        struct reply *reply = slot_of(scoring, scoring->results.texts);
        if (!reply->ended) return;
        if (style_is_terminal(stdout)) progress_clear(&scoring->progress);
        results_add(&scoring->results, reply->owner, reply);
        reply_free(reply);
    }
}

static bool blame_line(const struct scoring *scoring, const struct reply *reply, struct error *err)
{
    const struct record *record = reply->owner;
    return scoring->source ? error_prefix(err, "%s: line %zu", scoring->source, record->line) : false;
}

static void set_aside(struct scoring *scoring, struct reply *reply, const struct error *cause)
{
    void *record = reply->owner;
    reply_free(reply);
    reply->owner = record;
    scoring->lost[scoring->lost_count++] = reply;
    scoring->loss = *cause;
}

static bool send_lost_again(struct scoring *scoring, struct error *err)
{
    progress_clear(&scoring->progress);
    *err = scoring->loss;
    if (!patience_wait(&scoring->patience, connection_reach(scoring->connection), err))
        return blame_line(scoring, slot_of(scoring, scoring->results.texts), err);
    for (size_t i = 0; i < scoring->lost_count; i++) send_record(scoring, scoring->lost[i]);
    scoring->lost_count = 0;
    return true;
}

static bool take_event(struct scoring *scoring, struct error *err)
{
    struct reply *reply;
    const bool ok = reply_advance(scoring->connection, &reply, err);
    scoring->in_flight -= reply->ended;
    if (!ok && err->kind != ERROR_UNAVAILABLE) return blame_line(scoring, reply, err);
    if (!ok) set_aside(scoring, reply, err);
    if (!reply->ended) return true;
    scoring->ended++;
    scoring->patience.waiting = false;
    if (scoring->lost_count > 0) send_record(scoring, scoring->lost[--scoring->lost_count]);
    print_ended(scoring);
    return true;
}

static bool score_all(struct scoring *scoring, struct error *err)
{
    bool ok = connection_pin_current(scoring->connection, err);
    while (ok && scoring->results.texts < scoring->records->count) {
        start_requests(scoring);
        if (scoring->source) progress_update(&scoring->progress, scoring->ended);
        ok = scoring->in_flight ? take_event(scoring, err) : send_lost_again(scoring, err);
    }
    return ok;
}

static enum result_layout choose_layout(const struct invocation *invocation, bool json_lines)
{
    const struct client_options *options = invocation->options;
    if (options->json) return LAYOUT_JSON;
    if (client_flag_given(invocation, "top-logprobs")) return LAYOUT_TOKENS;
    return json_lines ? LAYOUT_ROWS : LAYOUT_TEXT;
}

static bool score_records(const struct invocation *invocation, const struct records *records,
                          const char *source, struct error *err)
{
    const struct client_options *options = invocation->options;
    struct scoring scoring = {.invocation = invocation,
                              .options = options,
                              .records = records,
                              .source = source,
                              .connection = connection_open(options, err),
                              .slot_count = SLOTS_PER_STREAM * options->score.streams,
                              .patience.seconds = options->resume_seconds,
                              .results.layout = choose_layout(invocation, source != NULL),
                              .progress = progress_start("scoring", PROGRESS_ITEMS, 0, records->count)};
    if (!scoring.connection) return false;
    scoring.slots = NEW_ARRAY(struct reply, scoring.slot_count);
    scoring.lost = NEW_ARRAY(struct reply *, options->score.streams);
    const bool ok = score_all(&scoring, err);
    progress_clear(&scoring.progress);
    if (ok) results_print_totals(&scoring.results);
    connection_close(scoring.connection);
    for (size_t i = 0; i < scoring.slot_count; i++) reply_free(&scoring.slots[i]);
    free(scoring.lost);
    free(scoring.slots);
    return ok;
}

static bool offer_plain_text(struct error *err)
{
    return error_set(err, err->kind, "%s; --format text scores the file as it is", err->message);
}

static bool read_records(const struct client_options *options, const char *path, struct span content,
                         struct records *records, bool *json_lines, struct error *err)
{
    const bool guessing = options->score.format == FORMAT_AUTO && path;
    *json_lines = guessing ? format_is_json(path, content) : options->score.format == FORMAT_JSON_LINES;
    if (*json_lines) {
        if (records_parse(records, content, err)) return true;
        /* A record with a wrong member is no sign that the guess was wrong. */
        return guessing && records->count == 0 && strstr(err->message, "JSON") && offer_plain_text(err);
    }
    records_add(records, (struct record){.line = 1, .text = content});
    return !guessing || format_check_not_table(path, content, err) || offer_plain_text(err);
}

static bool score_input(const struct invocation *invocation, struct span content, struct records *records,
                        struct error *err)
{
    const char *path = input_path(invocation), *source = path ? input_name(path) : "the text";
    bool json_lines;
    if (!read_records(invocation->options, path, content, records, &json_lines, err))
        return error_prefix(err, "%s", source);
    return score_records(invocation, records, json_lines ? source : NULL, err);
}

/* `lockstep score data.jsonl` would otherwise print the perplexity of a file's name. */
static bool check_operand(const struct invocation *invocation, struct error *err)
{
    const char *text = input_path(invocation) ? NULL : invocation->parsed.operands.items[0];
    if (!text || !strpbrk(text, "./") || !file_exists(text) || client_flag_given(invocation, "format"))
        return true;
    return error_set(err, ERROR_INVALID,
                     "%s is a file; use --file to score it, or --format text to score its name", text);
}

static bool run_score(const struct invocation *invocation, struct error *err)
{
    struct buffer content = {0};
    struct records records = {0};
    const bool ok = field_flags_check(invocation, err) && check_operand(invocation, err) &&
                    input_read(invocation, &content, err) &&
                    score_input(invocation, buffer_span(&content), &records, err);
    records_free(&records);
    buffer_free(&content);
    return ok;
}

const struct command score_command = {
    .name = "score",
    .summary = "Give the logprobs and perplexity of a text or a data set",
    .operands = "[TEXT]",
    .details = "Scores TEXT, --file or standard input. A JSON Lines file has one text on each line, as\n"
               "{\"text\": \"...\"} or {\"prompt\": \"...\", \"completion\": \"...\"}; an \"id\" is copied "
               "to --json.",
    .examples = "  lockstep score \"The quick brown fox jumps over the lazy dog.\"\n"
                "  lockstep score --prompt \"The capital of France is\" \" Paris\" --top-logprobs 3\n"
                "  lockstep score --file data.jsonl --json > scores.jsonl\n",
    .most_operands = 1,
    CLIENT_FLAGS(FOR_SCORE),
    .run = run_score,
};
