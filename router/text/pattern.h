/* A regular expression of a tokenizer.json, on PCRE2. Any thread may use one. */
#pragma once

#include "common/error.h"
#include "common/span.h"

struct pattern;

/* The caller owns the result. With `is_literal`, no character of `source` has a meaning. */
struct pattern *pattern_compile(struct span source, bool is_literal, struct error *err);
void pattern_destroy(struct pattern *pattern);

/* One thread's memory for matching, in texts of about `text_bytes` at most. */
struct pattern_matcher;
struct pattern_matcher *pattern_matcher_create(size_t text_bytes);
void pattern_matcher_destroy(struct pattern_matcher *matcher);

struct match {
    size_t start, end; /* Both SIZE_MAX if there is none. */
};

/* Finds the first match at or after `from` in `text`, which is valid UTF-8. */
bool pattern_find(const struct pattern *pattern, struct pattern_matcher *matcher, struct span text,
                  size_t from, struct match *match, struct error *err);
