/* Turns what becomes of a request into metrics, and into its one line of the log. */
#pragma once

#include "common/error.h"
#include "router/observe/metrics.h"
#include "router/observe/usage.h"
#include "router/request/chunk.h"

/* What has been counted of one request. One thread at a time. */
struct progress {
    struct metrics *metrics;
    _Atomic uint64_t *used; /* Its caller's row of the usage table. */
    const struct request *request;
    const char *adapter;
    struct usage counted;
    bool has_tokens;
    double first_token_seconds, last_token_seconds;
};

/* `usage` is that of a request that has yet to run. `adapter` is the name that it gave, or "". The
 * pointers must outlive the result. */
struct progress progress_begin(struct metrics *metrics, struct usage_table *callers,
                               const struct request *request, const char *adapter, struct usage usage);

/* Counts what `usage` has gained. Returns the new tokens of its output. */
uint32_t progress_update(struct progress *progress, struct usage usage, double now_seconds);

/* Once, after the last update. */
void progress_end(const struct progress *progress, enum outcome outcome, double now_seconds);

enum outcome outcome_of_error(const struct error *err);

/* For a request that never reached the engine. Any thread. */
void report_refusal(struct metrics *metrics, struct usage_table *callers, const struct origin *origin,
                    enum outcome outcome);
