/* When a request's output arrived, and the figures that follow from many such records. No I/O. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct timeline {
    double start_seconds, end_seconds;
    double *arrivals_seconds; /* Of each message with output, which may hold several tokens. */
    size_t arrival_count, arrival_capacity;
    uint32_t prompt_tokens, output_tokens, cached_tokens; /* As the server counts them. */
};

void timeline_add_arrival(struct timeline *timeline, double now_seconds);
/* Leaves it empty. */
void timeline_free(struct timeline *timeline);

/* Both NaN if there is no sample. */
struct spread {
    double median_seconds, p99_seconds;
};

struct figures {
    double seconds; /* From the first start to the last end. */
    uint64_t prompt_tokens, output_tokens, cached_tokens;
    struct spread first_token;
    struct spread between_tokens; /* From one message with output to the next. */
    struct spread per_token;      /* Each request's mean, after its first token. */
};

struct figures timelines_summarise(const struct timeline *timelines, size_t count);
