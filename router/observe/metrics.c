#include "router/observe/metrics.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/utf8.h"

enum metric_type { GAUGE, COUNTER, COUNTER_BY_OUTCOME, HISTOGRAM };

static const struct {
    const char *name;
    enum metric_type type;
    const char *help;
} rows[METRIC_COUNT] = {
    [METRIC_READY] = {"lockstep_ready", GAUGE, "1 while new requests are taken."},
    [METRIC_STRANDED] = {"lockstep_stranded", GAUGE, "1 while no workers can load the served weights."},
    [METRIC_WORKER_RESTARTS] = {"lockstep_worker_restarts_total", COUNTER,
                                "Groups of workers that were lost while they served."},
    [METRIC_LOADING_WEIGHTS] = {"lockstep_loading_weights", GAUGE,
                                "1 while new requests wait for new weights."},
    [METRIC_WEIGHT_LOADS] = {"lockstep_weight_loads_total", COUNTER, "Switches to new weights."},
    [METRIC_FAILED_WEIGHT_LOADS] = {"lockstep_failed_weight_loads_total", COUNTER,
                                    "Loads of new weights that were begun, and failed or were cancelled."},
    [METRIC_ADAPTERS] = {"lockstep_adapters", GAUGE, "LoRA adapters that requests can name."},
    [METRIC_RETIRING_ADAPTERS] = {"lockstep_retiring_adapters", GAUGE,
                                  "Replaced or unloaded adapters that requests still run on."},
    [METRIC_LOST_ADAPTERS] = {"lockstep_lost_adapters", GAUGE,
                              "Named adapters that restarted workers could not load again."},
    [METRIC_ADAPTER_LOADS] = {"lockstep_adapter_loads_total", COUNTER, "Adapters that were loaded."},
    [METRIC_FAILED_ADAPTER_LOADS] = {"lockstep_failed_adapter_loads_total", COUNTER,
                                     "Loads of adapters that were begun, and failed or were cancelled."},
    [METRIC_PAUSED] = {"lockstep_paused", GAUGE, "1 while a pause holds new requests."},
    [METRIC_STEPS] = {"lockstep_steps_total", COUNTER, "Steps that the workers have finished."},
    [METRIC_STEPS_AHEAD] = {"lockstep_steps_planned_ahead_total", COUNTER,
                            "Steps that were sent before the result of the last one came."},
    [METRIC_REQUESTS] = {"lockstep_requests_total", COUNTER_BY_OUTCOME,
                         "Requests to generate or score that have ended or were refused."},
    [METRIC_OPEN_REQUESTS] = {"lockstep_open_requests", GAUGE, "Requests that wait, run or are being sent."},
    [METRIC_MEMORY_BUDGET] = {"lockstep_memory_budget_bytes", GAUGE,
                              "The most that open requests and unread replies may take."},
    [METRIC_MEMORY_BUDGET_USED] = {"lockstep_memory_budget_used_bytes", GAUGE,
                                   "What open requests and unread replies count as now."},
    [METRIC_REPLY_BYTES] = {"lockstep_reply_bytes", GAUGE,
                            "The part of that in replies that are being built or wait for their readers."},
    [METRIC_WAITING_REQUESTS] =
        {"lockstep_waiting_requests", GAUGE,
         "The queue: requests that have no running sequence for lack of room, or are held."},
    [METRIC_RUNNING_SEQUENCES] = {"lockstep_running_sequences", GAUGE,
                                  "Choices and scored items that hold a slot on the workers."},
    [METRIC_KV_BLOCKS] = {"lockstep_kv_blocks", GAUGE, "The size of the KV cache, in blocks."},
    [METRIC_KV_USED_BLOCKS] = {"lockstep_kv_used_blocks", GAUGE, "Blocks that open requests hold."},
    [METRIC_KV_CACHED_BLOCKS] = {"lockstep_kv_cached_blocks", GAUGE,
                                 "Blocks that keep a prefix until their room is needed."},
    [METRIC_STATES] = {"lockstep_states", GAUGE, "The states of recurrent layers that there is memory for."},
    [METRIC_USED_STATES] = {"lockstep_used_states", GAUGE, "States that open requests hold."},
    [METRIC_CACHED_STATES] = {"lockstep_cached_states", GAUGE,
                              "Snapshots that keep a prefix until their room is needed."},
    [METRIC_PROMPT_TOKENS] = {"lockstep_prompt_tokens_total", COUNTER,
                              "Tokens of the prompts that have run."},
    [METRIC_CACHED_PROMPT_TOKENS] = {"lockstep_cached_prompt_tokens_total", COUNTER,
                                     "Prompt tokens that the prefix cache supplied."},
    [METRIC_GENERATED_TOKENS] = {"lockstep_generated_tokens_total", COUNTER, "Tokens that were generated."},
    [METRIC_SCORED_TOKENS] = {"lockstep_scored_tokens_total", COUNTER,
                              "Tokens of the items that were scored."},
    [METRIC_DRAFTED_TOKENS] = {"lockstep_drafted_tokens_total", COUNTER, "Tokens that were guessed ahead."},
    [METRIC_ACCEPTED_DRAFT_TOKENS] = {"lockstep_accepted_draft_tokens_total", COUNTER,
                                      "Guessed tokens that the model drew too."},
    [METRIC_TIME_TO_FIRST_TOKEN] = {"lockstep_time_to_first_token_seconds", HISTOGRAM,
                                    "From a request's arrival to its first generated token."},
    [METRIC_TIME_BETWEEN_TOKENS] = {"lockstep_time_between_tokens_seconds", HISTOGRAM,
                                    "From a step that gave a request one or more tokens to the next."},
    [METRIC_REQUEST_DURATION] = {"lockstep_request_duration_seconds", HISTOGRAM,
                                 "From arrival to the last token, for requests that ended well."},
};

static const double bucket_seconds[] = {0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2,
                                        0.5,   1,     2,     5,    10,   20,   60,   120,   600};

enum { BOUNDED_BUCKETS = COUNT_OF(bucket_seconds) };

struct metrics {
    _Atomic uint64_t values[METRIC_COUNT]; /* Of a histogram: its sum, in microseconds. */
    _Atomic uint64_t buckets[METRIC_COUNT][BOUNDED_BUCKETS + 1];
    _Atomic uint64_t outcomes[OUTCOME_COUNT];
    pthread_mutex_t adapters_mutex;
    struct buffer adapters;
};

const char *outcome_name(enum outcome outcome)
{
    static const char *const names[OUTCOME_COUNT] = {
        [OUTCOME_OK] = "ok",           [OUTCOME_CANCELLED] = "cancelled",
        [OUTCOME_INVALID] = "invalid", [OUTCOME_UNAUTHENTICATED] = "unauthenticated",
        [OUTCOME_LIMITED] = "limited", [OUTCOME_UNAVAILABLE] = "unavailable",
        [OUTCOME_FAILED] = "failed",
    };
    return names[outcome];
}

struct metrics *metrics_create(void)
{
    struct metrics *metrics = NEW(struct metrics);
    pthread_mutex_init(&metrics->adapters_mutex, NULL);
    return metrics;
}

void metrics_destroy(struct metrics *metrics)
{
    pthread_mutex_destroy(&metrics->adapters_mutex);
    buffer_free(&metrics->adapters);
    free(metrics);
}

void metrics_set(struct metrics *metrics, enum metric metric, uint64_t value)
{
    CHECK(rows[metric].type == GAUGE);
    metrics->values[metric] = value;
}

void metrics_add(struct metrics *metrics, enum metric metric, uint64_t amount)
{
    CHECK(rows[metric].type == COUNTER);
    metrics->values[metric] += amount;
}

void metrics_observe(struct metrics *metrics, enum metric metric, double seconds)
{
    CHECK(rows[metric].type == HISTOGRAM);
    size_t bucket = 0;
    while (bucket < BOUNDED_BUCKETS && seconds > bucket_seconds[bucket]) bucket++;
    metrics->buckets[metric][bucket]++;
    metrics->values[metric] += (uint64_t)(seconds * 1e6);
}

void metrics_count_request(struct metrics *metrics, enum outcome outcome)
{
    metrics->outcomes[outcome]++;
}

uint64_t metrics_get(const struct metrics *metrics, enum metric gauge)
{
    CHECK(rows[gauge].type == GAUGE);
    return metrics->values[gauge];
}

void metrics_set_adapters(struct metrics *metrics, struct span names)
{
    pthread_mutex_lock(&metrics->adapters_mutex);
    buffer_truncate(&metrics->adapters, 0);
    buffer_append(&metrics->adapters, names);
    pthread_mutex_unlock(&metrics->adapters_mutex);
}

void metrics_read_adapters(struct metrics *metrics, struct buffer *out)
{
    pthread_mutex_lock(&metrics->adapters_mutex);
    buffer_append(out, buffer_span(&metrics->adapters));
    pthread_mutex_unlock(&metrics->adapters_mutex);
}

void metrics_append_label(struct buffer *out, const char *name, struct span value)
{
    struct buffer text = {0};
    utf8_repair(&text, value, false);
    buffer_printf(out, "%s=\"", name);
    for (size_t i = 0; i < text.size; i++) {
        const char byte = text.data[i];
        if (byte == '\\' || byte == '"' || byte == '\n') buffer_append_byte(out, '\\');
        buffer_append_byte(out, (char)(byte == '\n' ? 'n' : byte));
    }
    buffer_append_byte(out, '"');
    buffer_free(&text);
}

/* The count is summed from the buckets, so that the two agree even while another thread adds to them. */
static void write_histogram(const struct metrics *metrics, enum metric metric, struct buffer *out)
{
    const char *name = rows[metric].name;
    uint64_t count = 0;
    for (size_t i = 0; i < BOUNDED_BUCKETS; i++) {
        count += metrics->buckets[metric][i];
        buffer_printf(out, "%s_bucket{le=\"%g\"} %" PRIu64 "\n", name, bucket_seconds[i], count);
    }
    count += metrics->buckets[metric][BOUNDED_BUCKETS];
    buffer_printf(out, "%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, count);
    buffer_printf(out, "%s_sum %.6f\n", name, (double)metrics->values[metric] * 1e-6);
    buffer_printf(out, "%s_count %" PRIu64 "\n", name, count);
}

static void write_outcomes(const struct metrics *metrics, const char *name, struct buffer *out)
{
    for (enum outcome outcome = 0; outcome < OUTCOME_COUNT; outcome++)
        buffer_printf(out, "%s{outcome=\"%s\"} %" PRIu64 "\n", name, outcome_name(outcome),
                      (uint64_t)metrics->outcomes[outcome]);
}

void metrics_write(const struct metrics *metrics, struct buffer *out)
{
    static const char *const types[] = {[GAUGE] = "gauge",
                                        [COUNTER] = "counter",
                                        [COUNTER_BY_OUTCOME] = "counter",
                                        [HISTOGRAM] = "histogram"};
    for (enum metric metric = 0; metric < METRIC_COUNT; metric++) {
        const char *name = rows[metric].name;
        buffer_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name, rows[metric].help, name,
                      types[rows[metric].type]);
        if (rows[metric].type == HISTOGRAM)
            write_histogram(metrics, metric, out);
        else if (rows[metric].type == COUNTER_BY_OUTCOME)
            write_outcomes(metrics, name, out);
        else
            buffer_printf(out, "%s %" PRIu64 "\n", name, (uint64_t)metrics->values[metric]);
    }
}
