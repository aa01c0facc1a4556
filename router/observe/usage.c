#include "router/observe/usage.h"

#include <inttypes.h>
#include <pthread.h>
#include <search.h>

#include "common/check.h"
#include "common/memory.h"
#include "router/observe/metrics.h"

static const struct {
    const char *name, *type, *help;
} series[USAGE_SERIES_COUNT] = {
    [USED_REQUESTS] = {"lockstep_caller_requests_total", "counter",
                       "A caller's requests that have ended or were refused."},
    [USED_REFUSALS] = {"lockstep_caller_refused_requests_total", "counter",
                       "Those that were refused by its own limits, or as unavailable."},
    [USED_OPEN_REQUESTS] = {"lockstep_caller_open_requests", "gauge",
                            "A caller's requests that wait or run."},
    [USED_PROMPT_TOKENS] = {"lockstep_caller_prompt_tokens_total", "counter",
                            "Tokens of a caller's prompts that have run."},
    [USED_CACHED_PROMPT_TOKENS] = {"lockstep_caller_cached_prompt_tokens_total", "counter",
                                   "Those that the prefix cache supplied."},
    [USED_COMPLETION_TOKENS] = {"lockstep_caller_completion_tokens_total", "counter",
                                "Tokens that were generated or scored for a caller."},
};

/* A row goes by its label and not by an id, so that no two series can have the same. */
struct row {
    char label[MAX_CALLER_NAME_BYTES + 1]; /* First, so that a row compares as a string. */
    _Atomic uint64_t values[USAGE_SERIES_COUNT];
};

struct usage_table {
    pthread_mutex_t mutex;
    void *by_label;
    uint32_t listed_count, unlisted_count;
    atomic_uint count; /* Rows below it are complete. */
    struct row *rows[MAX_LISTED_LABELS + MAX_UNLISTED_LABELS + 2];
};

struct usage_table *usage_table_create(void)
{
    struct usage_table *table = NEW(struct usage_table);
    pthread_mutex_init(&table->mutex, NULL);
    return table;
}

void usage_table_destroy(struct usage_table *table)
{
    tdestroy(table->by_label, free);
    pthread_mutex_destroy(&table->mutex);
    free(table);
}

static int compare_labels(const void *left, const void *right)
{
    return strcmp(left, right);
}

static struct row *find_row(const struct usage_table *table, const char *label)
{
    struct row *const *found = tfind(label, &table->by_label, compare_labels);
    return found ? *found : NULL;
}

static struct row *find_or_add_row(struct usage_table *table, const char *label)
{
    struct row *row = find_row(table, label);
    if (row) return row;
    row = table->rows[table->count] = NEW(struct row);
    memcpy(row->label, label, strlen(label));
    CHECK(tsearch(row, &table->by_label, compare_labels) != NULL);
    table->count++;
    return row;
}

static const char *choose_label(struct usage_table *table, const struct caller *caller)
{
    if (!caller->name[0]) return "anonymous";
    if (find_row(table, caller->name)) return caller->name;
    uint32_t *count = caller->is_listed ? &table->listed_count : &table->unlisted_count;
    if (*count == (caller->is_listed ? MAX_LISTED_LABELS : MAX_UNLISTED_LABELS)) return "other";
    ++*count;
    return caller->name;
}

_Atomic uint64_t *usage_table_row(struct usage_table *table, const struct caller *caller)
{
    pthread_mutex_lock(&table->mutex);
    struct row *row = find_or_add_row(table, choose_label(table, caller));
    pthread_mutex_unlock(&table->mutex);
    return row->values;
}

static void write_sample(const struct row *row, enum usage_series each, struct buffer *out)
{
    buffer_printf(out, "%s{", series[each].name);
    metrics_append_label(out, "caller", span_of(row->label));
    buffer_printf(out, "} %" PRIu64 "\n", (uint64_t)row->values[each]);
}

void usage_table_write(const struct usage_table *table, struct buffer *out)
{
    const uint32_t count = table->count;
    for (enum usage_series each = 0; each < USAGE_SERIES_COUNT; each++) {
        const char *name = series[each].name;
        buffer_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name, series[each].help, name, series[each].type);
        for (uint32_t i = 0; i < count; i++) write_sample(table->rows[i], each, out);
    }
}
