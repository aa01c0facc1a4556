#include "worker/peft/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "common/buffer.h"
#include "common/memory.h"

/* A pattern for each of a thousand modules, as EVA writes them, takes a third of the steps. */
enum { MAX_STEPS = 1 << 27, MAX_HEAP_KIB = 16 << 10, MAX_GROUPS = 64 };

struct name_pattern {
    struct name_pattern *previous;
    const char *setting;
    pcre2_code *code;
    pcre2_match_context *context;
};

static int count_step(pcre2_callout_block *block, void *patterns)
{
    (void)block;
    return ++((struct patterns *)patterns)->steps > MAX_STEPS ? PCRE2_ERROR_CALLOUT : 0;
}

static pcre2_code *compile(const char *before, struct span source, const char *after, struct error *err)
{
    struct buffer whole = {0};
    buffer_append_string(&whole, before);
    buffer_append(&whole, source);
    buffer_append_string(&whole, after);
    int cause;
    PCRE2_SIZE offset;
    pcre2_code *code =
        pcre2_compile((PCRE2_SPTR)whole.data, whole.size,
                      PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT | PCRE2_NEVER_UTF, &cause, &offset, NULL);
    buffer_free(&whole);
    if (code) return code;
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(cause, message, sizeof message);
    error_set(err, ERROR_INVALID, "\"%.*s\" is no regular expression: %s", SPAN_EXCERPT(source),
              (const char *)message);
    return NULL;
}

const struct name_pattern *patterns_add(struct patterns *patterns, const char *setting, const char *before,
                                        struct span source, const char *after)
{
    if (patterns->failure.kind) return NULL;
    pcre2_code *code = compile(before, source, after, &patterns->failure);
    if (!code) {
        error_prefix(&patterns->failure, "%s", setting);
        return NULL;
    }
    struct name_pattern *pattern = NEW(struct name_pattern);
    *pattern = (struct name_pattern){patterns->last, setting, code, pcre2_match_context_create(NULL)};
    pcre2_set_callout(pattern->context, count_step, patterns);
    pcre2_set_heap_limit(pattern->context, MAX_HEAP_KIB);
    return patterns->last = pattern;
}

void patterns_free(struct patterns *patterns)
{
    while (patterns->last) {
        struct name_pattern *pattern = patterns->last;
        patterns->last = pattern->previous;
        pcre2_match_context_free(pattern->context);
        pcre2_code_free(pattern->code);
        free(pattern);
    }
    pcre2_match_data_free(patterns->data);
}

bool patterns_match(struct patterns *patterns, const struct name_pattern *pattern, const char *name,
                    struct span *last_group)
{
    if (patterns->failure.kind) return false;
    if (!patterns->data) patterns->data = pcre2_match_data_create(MAX_GROUPS, NULL);
    const int groups = pcre2_match(pattern->code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0,
                                   patterns->data, pattern->context);
    if (++patterns->steps > MAX_STEPS || groups < PCRE2_ERROR_NOMATCH)
        return error_set(&patterns->failure, ERROR_UNSUPPORTED,
                         "%s: too costly to match with the names of the modules; write simpler patterns",
                         pattern->setting);
    if (groups > 0 && last_group) {
        const PCRE2_SIZE *ends = pcre2_get_ovector_pointer(patterns->data) + 2 * (size_t)(groups - 1);
        *last_group = (struct span){name + ends[0], ends[1] - ends[0]};
    }
    return groups >= 0;
}
