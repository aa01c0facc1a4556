/* The server's Prometheus metrics. Any thread; a number is updated by an atomic operation or two, without a
 * lock. */
#pragma once

#include "common/buffer.h"

/* metrics.c says what each one means. */
enum metric {
    METRIC_READY,
    METRIC_STRANDED,
    METRIC_WORKER_RESTARTS,
    METRIC_LOADING_WEIGHTS,
    METRIC_WEIGHT_LOADS,
    METRIC_FAILED_WEIGHT_LOADS,
    METRIC_ADAPTERS,
    METRIC_RETIRING_ADAPTERS,
    METRIC_LOST_ADAPTERS,
    METRIC_ADAPTER_LOADS,
    METRIC_FAILED_ADAPTER_LOADS,
    METRIC_PAUSED,
    METRIC_STEPS,
    METRIC_STEPS_AHEAD,
    METRIC_REQUESTS, /* By enum outcome. */
    METRIC_OPEN_REQUESTS,
    METRIC_MEMORY_BUDGET,
    METRIC_MEMORY_BUDGET_USED,
    METRIC_REPLY_BYTES,
    METRIC_WAITING_REQUESTS,
    METRIC_RUNNING_SEQUENCES,
    METRIC_KV_BLOCKS,
    METRIC_KV_USED_BLOCKS,
    METRIC_KV_CACHED_BLOCKS,
    METRIC_STATES,
    METRIC_USED_STATES,
    METRIC_CACHED_STATES,
    METRIC_PROMPT_TOKENS,
    METRIC_CACHED_PROMPT_TOKENS,
    METRIC_GENERATED_TOKENS,
    METRIC_SCORED_TOKENS,
    METRIC_DRAFTED_TOKENS,
    METRIC_ACCEPTED_DRAFT_TOKENS,
    METRIC_TIME_TO_FIRST_TOKEN,
    METRIC_TIME_BETWEEN_TOKENS,
    METRIC_REQUEST_DURATION,
    METRIC_COUNT
};

enum outcome {
    OUTCOME_OK,
    OUTCOME_CANCELLED,
    OUTCOME_INVALID,
    OUTCOME_UNAUTHENTICATED,
    OUTCOME_LIMITED,
    OUTCOME_UNAVAILABLE,
    OUTCOME_FAILED,
    OUTCOME_COUNT
};

const char *outcome_name(enum outcome outcome);

struct metrics;

struct metrics *metrics_create(void);
void metrics_destroy(struct metrics *metrics);

/* For a gauge, a counter and a histogram. */
void metrics_set(struct metrics *metrics, enum metric metric, uint64_t value);
void metrics_add(struct metrics *metrics, enum metric metric, uint64_t amount);
void metrics_observe(struct metrics *metrics, enum metric metric, double seconds);

void metrics_count_request(struct metrics *metrics, enum outcome outcome);

uint64_t metrics_get(const struct metrics *metrics, enum metric gauge);

/* The names of the adapters that are ready, with commas between them. Reading appends. */
void metrics_set_adapters(struct metrics *metrics, struct span names);
void metrics_read_adapters(struct metrics *metrics, struct buffer *out);

/* Appends NAME="VALUE". The value may be any bytes. */
void metrics_append_label(struct buffer *out, const char *name, struct span value);

/* Appends all of them in Prometheus's text format, version 0.0.4. */
void metrics_write(const struct metrics *metrics, struct buffer *out);
