#include "router/observe/progress.h"

#include <math.h>

#include "common/log.h"
#include "common/numbers.h"

/* The fields that begin every request's line. */
#define OUTCOME_FIELDS(outcome, origin)                                                         \
    {"outcome", .text = outcome_name(outcome)}, {"api", .text = (origin)->api},                 \
        {"request_id", .text = (origin)->request_id}, {"trace_id", .text = (origin)->trace_id}, \
        {"caller", .text = (origin)->caller.name},                                              \
        optional_number("key_line", (origin)->key_line != 0, (origin)->key_line)

static struct log_field optional_number(const char *name, bool present, double number)
{
    return (struct log_field){name, present ? NULL : "", number};
}

struct progress progress_begin(struct metrics *metrics, struct usage_table *callers,
                               const struct request *request, const char *adapter, struct usage usage)
{
    _Atomic uint64_t *used = usage_table_row(callers, &request->origin.caller);
    used[USED_OPEN_REQUESTS]++;
    /* The tokens that a choice resumes after are in its usage from the start, but are no new work. */
    return (struct progress){
        .metrics = metrics, .used = used, .request = request, .adapter = adapter, .counted = usage};
}

/* Both at one time, so that their ratio is the cache's hit rate over any interval. */
static void count_prompt(const struct progress *progress)
{
    metrics_add(progress->metrics, METRIC_PROMPT_TOKENS, progress->counted.prompt_tokens);
    metrics_add(progress->metrics, METRIC_CACHED_PROMPT_TOKENS, progress->counted.cached_prompt_tokens);
    progress->used[USED_PROMPT_TOKENS] += progress->counted.prompt_tokens;
    progress->used[USED_CACHED_PROMPT_TOKENS] += progress->counted.cached_prompt_tokens;
}

static void time_tokens(const struct progress *progress, double now_seconds)
{
    if (progress->has_tokens)
        metrics_observe(progress->metrics, METRIC_TIME_BETWEEN_TOKENS,
                        now_seconds - progress->last_token_seconds);
    else
        metrics_observe(progress->metrics, METRIC_TIME_TO_FIRST_TOKEN,
                        now_seconds - progress->request->origin.arrived_seconds);
}

/* The token that carries a classifier's row is none to its caller. */
static uint32_t told_tokens(const struct progress *progress, uint32_t completion_tokens)
{
    return progress->request->classifying ? 0 : completion_tokens;
}

uint32_t progress_update(struct progress *progress, struct usage usage, double now_seconds)
{
    struct metrics *metrics = progress->metrics;
    const struct usage before = progress->counted;
    progress->counted = usage;
    metrics_add(metrics, METRIC_DRAFTED_TOKENS, usage.drafted_tokens - before.drafted_tokens);
    metrics_add(metrics, METRIC_ACCEPTED_DRAFT_TOKENS,
                usage.accepted_draft_tokens - before.accepted_draft_tokens);
    const uint32_t new_tokens = usage.completion_tokens - before.completion_tokens;
    if (new_tokens == 0) return 0;

    const bool scoring = progress->request->scoring;
    const uint32_t told = told_tokens(progress, new_tokens);
    metrics_add(metrics, scoring ? METRIC_SCORED_TOKENS : METRIC_GENERATED_TOKENS, told);
    progress->used[USED_COMPLETION_TOKENS] += told;
    if (!scoring) time_tokens(progress, now_seconds);
    progress->last_token_seconds = now_seconds;
    if (progress->has_tokens) return told;
    progress->has_tokens = true;
    progress->first_token_seconds = now_seconds;
    count_prompt(progress);
    return told;
}

static double milliseconds_since_arrival(const struct origin *origin, double seconds)
{
    return round((seconds - origin->arrived_seconds) * 1e4) / 10;
}

static void log_end(const struct progress *progress, enum outcome outcome, double now_seconds)
{
    const struct origin *origin = &progress->request->origin;
    const struct usage *usage = &progress->counted;
    const struct log_field fields[] = {
        OUTCOME_FIELDS(outcome, origin),
        {"kind", .text = progress->request->classifying ? "classify"
                         : progress->request->scoring   ? "score"
                                                        : "generate"},
        {"adapter", .text = progress->adapter},
        optional_number("priority", progress->request->priority != 0, (double)progress->request->priority),
        {"prompt_tokens", .number = usage->prompt_tokens},
        {"cached_prompt_tokens", .number = usage->cached_prompt_tokens},
        {"completion_tokens", .number = told_tokens(progress, usage->completion_tokens)},
        {"drafted_tokens", .number = usage->drafted_tokens},
        {"accepted_draft_tokens", .number = usage->accepted_draft_tokens},
        optional_number("first_token_ms", progress->has_tokens,
                        milliseconds_since_arrival(origin, progress->first_token_seconds)),
        {"total_ms", .number = milliseconds_since_arrival(origin, now_seconds)},
    };
    log_fields("request", fields, COUNT_OF(fields));
}

void progress_end(const struct progress *progress, enum outcome outcome, double now_seconds)
{
    if (outcome == OUTCOME_OK) {
        if (!progress->has_tokens) count_prompt(progress);
        metrics_observe(progress->metrics, METRIC_REQUEST_DURATION,
                        now_seconds - progress->request->origin.arrived_seconds);
    }
    metrics_count_request(progress->metrics, outcome);
    progress->used[USED_REQUESTS]++;
    progress->used[USED_OPEN_REQUESTS]--;
    log_end(progress, outcome, now_seconds);
}

enum outcome outcome_of_error(const struct error *err)
{
    switch (err->kind) {
    case ERROR_NONE: return OUTCOME_OK;
    case ERROR_UNAVAILABLE: return OUTCOME_UNAVAILABLE;
    case ERROR_EXHAUSTED: return OUTCOME_LIMITED;
    case ERROR_INTERNAL: return OUTCOME_FAILED;
    default: return OUTCOME_INVALID;
    }
}

/* The error's message stays out of the log, since it may quote the request. */
void report_refusal(struct metrics *metrics, struct usage_table *callers, const struct origin *origin,
                    enum outcome outcome)
{
    const struct log_field fields[] = {OUTCOME_FIELDS(outcome, origin)};
    metrics_count_request(metrics, outcome);
    if (outcome != OUTCOME_UNAUTHENTICATED) {
        _Atomic uint64_t *used = usage_table_row(callers, &origin->caller);
        used[USED_REQUESTS]++;
        used[USED_REFUSALS] += outcome == OUTCOME_LIMITED || outcome == OUTCOME_UNAVAILABLE;
    }
    log_fields("request", fields, COUNT_OF(fields));
}
