/* A response_template's regular expression, which is written for Python, on PCRE2. It lives in an arena, and
 * any thread may use it. */
#pragma once

#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

struct regex;

/* Refuses by name what the two would read differently. */
const struct regex *regex_compile(struct span source, struct arena *arena, struct error *err);

/* [256]: false for a byte with which no match can begin. */
const bool *regex_first_bytes(const struct regex *regex);

/* Whether a match may depend on text that follows it and is no part of it. */
bool regex_looks_ahead(const struct regex *regex);

/* The names of its groups; empty after the last. */
struct span regex_group_name(const struct regex *regex, size_t index);
bool regex_has_group(const struct regex *regex, struct span name);

/* One thread's memory for matching, and its last match. A zeroed one is ready for use. */
struct regex_run {
    void *data, *context;
    size_t extra_steps; /* What a match may take beyond the steps that suffice for a marker. */
};
void regex_run_free(struct regex_run *run);

enum text_end {
    TEXT_GOES_ON,
    TEXT_ENDS,
    TEXT_IS_CUT, /* Nothing will follow, but `$` does not match. */
};

enum match_result {
    MATCH_NONE,    /* Also for one that takes too many steps. */
    MATCH_PENDING, /* It depends on what follows. */
    MATCH_FOUND,   /* Whatever follows. */
};

/* Tries a match that begins at `at`, the start of a character. `text` is UTF-8, and may hold surrogates. */
enum match_result regex_match(const struct regex *regex, struct regex_run *run, struct span text, size_t at,
                              enum text_end text_end, size_t *end);

/* False unless a group of that name took part in the run's last match, which was found in `text`. */
bool regex_group(const struct regex *regex, const struct regex_run *run, struct span text, struct span name,
                 struct span *captured);
