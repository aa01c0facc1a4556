/* What each caller has used, as Prometheus's series with a bounded number of labels. Any thread. */
#pragma once

#include <stdatomic.h>

#include "common/buffer.h"
#include "router/callers/caller.h"

/* The first so many callers that a file lists, and that none does, get a label of their own. docs/callers.md
 * lists these. */
enum { MAX_LISTED_LABELS = 1024, MAX_UNLISTED_LABELS = 100 };

/* usage.c says what each one means. */
enum usage_series {
    USED_REQUESTS,
    USED_REFUSALS,
    USED_OPEN_REQUESTS,
    USED_PROMPT_TOKENS,
    USED_CACHED_PROMPT_TOKENS,
    USED_COMPLETION_TOKENS,
    USAGE_SERIES_COUNT
};

struct usage_table;

struct usage_table *usage_table_create(void);
void usage_table_destroy(struct usage_table *table);

/* [USAGE_SERIES_COUNT]: the numbers under the caller's label, to add to. They live as long as the table. */
_Atomic uint64_t *usage_table_row(struct usage_table *table, const struct caller *caller);

/* Appends all series in Prometheus's text format. It holds up no other thread. */
void usage_table_write(const struct usage_table *table, struct buffer *out);
