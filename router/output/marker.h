/* What opens or closes a region, or begins a turn: literals or a pattern. It lives in an arena. */
#pragma once

#include "common/json.h"
#include "router/output/regex.h"

/* A pattern that has read so much without an answer does not match. This bounds the work for each byte. */
enum { MARKER_MAX_BYTES = 4096 };

/* A zeroed one is absent, and never matches. */
struct marker {
    struct span *literals;
    size_t literal_count;
    const struct regex *pattern;
    bool first_bytes[256]; /* False for a byte with which no match can begin. */
};

/* Reads the member `key` of `spec`, or KEY_pattern. Both may be absent. */
bool marker_load(struct marker *marker, struct json_object *spec, const char *key, struct arena *arena,
                 struct error *err);

static inline bool marker_exists(const struct marker *marker)
{
    return marker->literal_count > 0 || marker->pattern;
}

/* As regex_match. Of literals, the longest counts. */
enum match_result marker_match(const struct marker *marker, struct regex_run *run, struct span text,
                               size_t at, enum text_end text_end, size_t *end);
