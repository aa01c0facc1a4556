#include "router/text/pattern.h"

#include <pcre2.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/text/pattern_syntax.h"

enum {
    MAX_PATTERN_BYTES = 8192,
    /* Enough backtracking to give up a run of spaces a few times over, but not exponentially often. */
    BASE_MATCH_STEPS = 1 << 20,
    MATCH_STEPS_PER_BYTE = 16,
};

struct pattern {
    pcre2_code *code;
};

struct pattern_matcher {
    pcre2_match_data *data;
    pcre2_match_context *context;
};

static bool report(int code, struct error *err)
{
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(code, cause, sizeof cause);
    return error_set(err, ERROR_INVALID, "pattern: %s", (const char *)cause);
}

static struct pattern *compile(struct span source, uint32_t options, struct error *err)
{
    int cause;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)source.data, source.size, PCRE2_UTF | options, &cause, &offset, NULL);
    if (!code) {
        report(cause, err);
        return NULL;
    }
    /* Where the system forbids generated code this fails, and the interpreter gives the same matches. */
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
    struct pattern *pattern = NEW(struct pattern);
    pattern->code = code;
    return pattern;
}

struct pattern *pattern_compile(struct span source, bool is_literal, struct error *err)
{
    if (source.size == 0 || source.size > MAX_PATTERN_BYTES) {
        error_set(err, ERROR_INVALID, "pattern: must be a String or Regex of 1 to %d bytes",
                  MAX_PATTERN_BYTES);
        return NULL;
    }
    if (is_literal) return compile(source, PCRE2_LITERAL, err);
    struct buffer translated = {0};
    struct pattern *pattern = NULL;
    if (pattern_translate(source, &translated, err))
        pattern = compile(buffer_span(&translated), PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE, err);
    buffer_free(&translated);
    return pattern;
}

void pattern_destroy(struct pattern *pattern)
{
    if (pattern) pcre2_code_free(pattern->code);
    free(pattern);
}

struct pattern_matcher *pattern_matcher_create(size_t text_bytes)
{
    struct pattern_matcher *matcher = NEW(struct pattern_matcher);
    matcher->data = pcre2_match_data_create(1, NULL);
    matcher->context = pcre2_match_context_create(NULL);
    CHECK(matcher->data && matcher->context);
    const size_t steps = BASE_MATCH_STEPS + MATCH_STEPS_PER_BYTE * text_bytes;
    pcre2_set_match_limit(matcher->context, (uint32_t)MIN(steps, UINT32_MAX));
    return matcher;
}

void pattern_matcher_destroy(struct pattern_matcher *matcher)
{
    pcre2_match_data_free(matcher->data);
    pcre2_match_context_free(matcher->context);
    free(matcher);
}

bool pattern_find(const struct pattern *pattern, struct pattern_matcher *matcher, struct span text,
                  size_t from, struct match *match, struct error *err)
{
    const int result = pcre2_match(pattern->code, (PCRE2_SPTR)text.data, text.size, from, PCRE2_NO_UTF_CHECK,
                                   matcher->data, matcher->context);
    *match = (struct match){SIZE_MAX, SIZE_MAX};
    if (result == PCRE2_ERROR_NOMATCH) return true;
    if (result < 0) return report(result, err) || error_prefix(err, "the tokenizer cannot split this text");
    const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(matcher->data);
    *match = (struct match){offsets[0], offsets[1]};
    return true;
}
