#include "cli/bench/timeline.h"

#include <math.h>

#include "common/memory.h"
#include "common/numbers.h"

struct samples {
    double *seconds;
    size_t count, capacity;
};

void timeline_add_arrival(struct timeline *timeline, double now_seconds)
{
    RESERVE(timeline->arrivals_seconds, timeline->arrival_capacity, timeline->arrival_count + 1);
    timeline->arrivals_seconds[timeline->arrival_count++] = now_seconds;
}

void timeline_free(struct timeline *timeline)
{
    free(timeline->arrivals_seconds);
    *timeline = (struct timeline){0};
}

static void add_sample(struct samples *samples, double seconds)
{
    RESERVE(samples->seconds, samples->capacity, samples->count + 1);
    samples->seconds[samples->count++] = seconds;
}

static int compare_seconds(const void *left, const void *right)
{
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Interpolates between the two nearest samples, as numpy does. */
static double quantile(const struct samples *sorted, double share)
{
    const double place = share * (double)(sorted->count - 1);
    const size_t below = (size_t)place, above = MIN(below + 1, sorted->count - 1);
    return sorted->seconds[below] +
           (place - (double)below) * (sorted->seconds[above] - sorted->seconds[below]);
}

/* Frees the samples. */
static struct spread take_spread(struct samples *samples)
{
    if (samples->count == 0) return (struct spread){NAN, NAN};
    qsort(samples->seconds, samples->count, sizeof *samples->seconds, compare_seconds);
    const struct spread spread = {quantile(samples, 0.5), quantile(samples, 0.99)};
    free(samples->seconds);
    return spread;
}

static void measure_waits(const struct timeline *timelines, size_t count, struct figures *figures)
{
    struct samples first = {0}, between = {0}, per_token = {0};
    for (const struct timeline *timeline = timelines; timeline < timelines + count; timeline++) {
        if (timeline->arrival_count == 0) continue;
        const double *arrivals = timeline->arrivals_seconds;
        const size_t last = timeline->arrival_count - 1;
        add_sample(&first, arrivals[0] - timeline->start_seconds);
        for (size_t i = 0; i < last; i++) add_sample(&between, arrivals[i + 1] - arrivals[i]);
        if (timeline->output_tokens > 1)
            add_sample(&per_token, (arrivals[last] - arrivals[0]) / (timeline->output_tokens - 1));
    }
    figures->first_token = take_spread(&first);
    figures->between_tokens = take_spread(&between);
    figures->per_token = take_spread(&per_token);
}

struct figures timelines_summarise(const struct timeline *timelines, size_t count)
{
    struct figures figures = {0};
    double start_seconds = INFINITY, end_seconds = -INFINITY;
    for (const struct timeline *timeline = timelines; timeline < timelines + count; timeline++) {
        start_seconds = fmin(start_seconds, timeline->start_seconds);
        end_seconds = fmax(end_seconds, timeline->end_seconds);
        figures.prompt_tokens += timeline->prompt_tokens;
        figures.output_tokens += timeline->output_tokens;
        figures.cached_tokens += timeline->cached_tokens;
    }
    figures.seconds = end_seconds - start_seconds;
    measure_waits(timelines, count, &figures);
    return figures;
}
