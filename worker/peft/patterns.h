/* The regular expressions of one adapter's configuration. They share a budget of steps, so that a costly one
 * fails at the same point on every machine. The first failure is kept, and nothing matches after it. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/span.h"

/* A zeroed one is empty. */
struct patterns {
    struct name_pattern *last;
    void *data; /* PCRE2's, for one match at a time. */
    uint64_t steps;
    struct error failure; /* Begins with the setting at fault. */
};

/* `before`, `source` and `after` together must match from a name's start. NULL after a failure. */
const struct name_pattern *patterns_add(struct patterns *patterns, const char *setting, const char *before,
                                        struct span source, const char *after);
void patterns_free(struct patterns *patterns);

/* Unless it is NULL, `last_group` gets the text of the last group that took part. */
bool patterns_match(struct patterns *patterns, const struct name_pattern *pattern, const char *name,
                    struct span *last_group);
