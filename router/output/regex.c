#include "router/output/regex.h"

#include <ctype.h>
#include <pcre2.h>

#include "common/buffer.h"
#include "common/check.h"
#include "common/numbers.h"

enum {
    MAX_SOURCE_BYTES = 8192,
    MAX_GROUPS = 63,
    BASE_MATCH_STEPS = 1 << 15,
    MAX_HEAP_KIB = 64 << 10,
};

struct regex {
    pcre2_code *code;
    const uint8_t *names; /* Each entry is a group's number in two bytes, and then its name. */
    uint32_t name_count, name_entry_bytes;
    bool first_bytes[256];
    bool looks_ahead;
};

/* Python's \w has combining marks, which PCRE2's lacks. */
static const char word_characters[] = "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200c}\\x{200d}";

static bool refuse(const char *construct, size_t size, struct error *err)
{
    return error_set(err, ERROR_UNSUPPORTED, "%.*s is not supported", (int)size, construct);
}

/* These take the text at `*at`, which a NUL ends, and leave `*at` on its last byte. */

static bool translate_code_point(const char **at, size_t digits, struct buffer *out, struct error *err)
{
    if (strspn(*at + 1, "0123456789abcdefABCDEF") < digits)
        return error_set(err, ERROR_INVALID, "\\%c needs %zu hexadecimal digits", **at, digits);
    buffer_printf(out, "\\x{%.*s}", (int)digits, *at + 1);
    *at += digits;
    return true;
}

static bool translate_escape(const char **at, bool in_class, struct buffer *out, struct error *err)
{
    const char letter = *++*at;
    switch (letter) {
    case '\0': return error_set(err, ERROR_INVALID, "it ends with a backslash");
    case 'u': return translate_code_point(at, 4, out, err);
    case 'U': return translate_code_point(at, 8, out, err);
    case 'v': buffer_append_string(out, "\\x0b"); return true;
    case 'Z': buffer_append_string(out, "\\z"); return true;
    case 'w': buffer_printf(out, in_class ? "%s" : "[%s]", word_characters); return true;
    case 'W': buffer_printf(out, in_class ? "\\W" : "[^%s]", word_characters); return true;
    default:
        if (isalpha((uint8_t)letter) && !strchr("aAbBdDfhnpPrRsStxXz", letter))
            return refuse(*at - 1, 2, err);
        buffer_printf(out, "\\%c", letter);
        return true;
    }
}

static bool translate_class(const char **at, struct buffer *out, struct error *err)
{
    size_t opening = 1 + ((*at)[1] == '^');
    opening += (*at)[opening] == ']';
    buffer_append(out, (struct span){*at, opening});
    for (*at += opening; **at != ']'; ++*at) {
        const char *name_end = strncmp(*at, "[:", 2) == 0 ? strstr(*at, ":]") : NULL;
        if (**at == '\0') return error_set(err, ERROR_INVALID, "a character class does not end");
        if (**at == '\\') {
            if (!translate_escape(at, true, out, err)) return false;
            continue;
        }
        const size_t size = name_end ? (size_t)(name_end + 2 - *at) : 1;
        buffer_append(out, (struct span){*at, size});
        *at += size - 1;
    }
    buffer_append_byte(out, ']');
    return true;
}

static bool translate_brace(const char *at, struct buffer *out, struct error *err)
{
    const size_t size = strspn(at + 1, "0123456789eids<=+,");
    const bool is_closed = at[1 + size] == '}';
    if (is_closed && strcspn(at + 1, "eids") < size) return refuse(at, size + 2, err); /* Fuzzy matching. */
    buffer_append_string(out, is_closed && at[1] == ',' ? "{0" : "{");
    return true;
}

static bool translate(const char *source, struct buffer *out, struct error *err)
{
    bool ok = true;
    for (const char *at = source; ok && *at; at += ok) {
        if (*at == '\\')
            ok = translate_escape(&at, false, out, err);
        else if (*at == '[')
            ok = translate_class(&at, out, err);
        else if (*at == '{')
            ok = translate_brace(at, out, err);
        else if (strncmp(at, "(*", 2) == 0)
            ok = refuse(at, 2, err);
        else
            buffer_append_byte(out, *at);
    }
    return ok;
}

static void *allocate_in_arena(size_t size, void *arena)
{
    return arena_allocate(arena, size, 1);
}

static void leave_in_arena(void *memory, void *arena)
{
    (void)memory;
    (void)arena;
}

static pcre2_code *compile(struct span source, struct arena *arena, struct error *err)
{
    pcre2_compile_context *context =
        pcre2_compile_context_create(pcre2_general_context_create(allocate_in_arena, leave_in_arena, arena));
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int cause;
    PCRE2_SIZE offset;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)source.data, source.size,
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_DOTALL | PCRE2_DUPNAMES |
                                         PCRE2_NEVER_BACKSLASH_C | PCRE2_ALT_CIRCUMFLEX,
                                     &cause, &offset, context);
    if (code) return code;
    PCRE2_UCHAR message[128];
    pcre2_get_error_message(cause, message, sizeof message);
    error_set(err, ERROR_INVALID, "%s", (const char *)message);
    return NULL;
}

static uint32_t number_about(const pcre2_code *code, uint32_t what)
{
    uint32_t number = 0;
    pcre2_pattern_info(code, what, &number);
    return number;
}

static void find_first_bytes(struct regex *regex)
{
    const uint8_t *bitmap = NULL;
    pcre2_pattern_info(regex->code, PCRE2_INFO_FIRSTBITMAP, &bitmap);
    const bool has_unit = number_about(regex->code, PCRE2_INFO_FIRSTCODETYPE) == 1;
    const int unit = (int)number_about(regex->code, PCRE2_INFO_FIRSTCODEUNIT);
    for (int byte = 0; byte < 256; byte++) {
        /* PCRE2 does not say whether the unit's case matters. */
        const bool is_like_unit = unit < 0x80 ? tolower(byte) == tolower(unit) : byte >= 0x80;
        const bool may_begin = has_unit ? is_like_unit : !bitmap || (bitmap[byte / 8] >> byte % 8 & 1);
        regex->first_bytes[byte] = may_begin && (byte & 0xc0) != 0x80;
    }
}

static const struct regex *describe(pcre2_code *code, struct span source, struct arena *arena,
                                    struct error *err)
{
    if (number_about(code, PCRE2_INFO_CAPTURECOUNT) > MAX_GROUPS) {
        error_set(err, ERROR_UNSUPPORTED, "more groups than the limit of %d", MAX_GROUPS);
        return NULL;
    }
    struct regex *regex = ARENA_NEW(arena, struct regex);
    regex->code = code;
    pcre2_pattern_info(code, PCRE2_INFO_NAMETABLE, &regex->names);
    regex->name_count = number_about(code, PCRE2_INFO_NAMECOUNT);
    regex->name_entry_bytes = number_about(code, PCRE2_INFO_NAMEENTRYSIZE);
    regex->looks_ahead = memmem(source.data, source.size, "(?=", 3);
    find_first_bytes(regex);
    return regex;
}

const struct regex *regex_compile(struct span source, struct arena *arena, struct error *err)
{
    if (source.size > MAX_SOURCE_BYTES || memchr(source.data, '\0', source.size)) {
        error_set(err, ERROR_UNSUPPORTED, "must have at most %d bytes, and no NUL", MAX_SOURCE_BYTES);
        return NULL;
    }
    struct buffer translated = {0};
    pcre2_code *code = translate(arena_copy(arena, source).data, &translated, err)
                           ? compile(buffer_span(&translated), arena, err)
                           : NULL;
    buffer_free(&translated);
    return code ? describe(code, source, arena, err) : NULL;
}

const bool *regex_first_bytes(const struct regex *regex)
{
    return regex->first_bytes;
}

bool regex_looks_ahead(const struct regex *regex)
{
    return regex->looks_ahead;
}

struct span regex_group_name(const struct regex *regex, size_t index)
{
    if (index >= regex->name_count) return span_of("");
    return span_of((const char *)regex->names + index * regex->name_entry_bytes + 2);
}

bool regex_has_group(const struct regex *regex, struct span name)
{
    for (size_t i = 0; i < regex->name_count; i++)
        if (span_equal(regex_group_name(regex, i), name)) return true;
    return false;
}

void regex_run_free(struct regex_run *run)
{
    pcre2_match_data_free(run->data);
    pcre2_match_context_free(run->context);
    *run = (struct regex_run){0};
}

static void prepare(struct regex_run *run)
{
    run->data = pcre2_match_data_create(MAX_GROUPS + 1, NULL);
    run->context = pcre2_match_context_create(NULL);
    CHECK(run->data && run->context);
    pcre2_set_match_limit(run->context, (uint32_t)MIN(BASE_MATCH_STEPS + run->extra_steps, UINT32_MAX));
    pcre2_set_heap_limit(run->context, MAX_HEAP_KIB);
}

enum match_result regex_match(const struct regex *regex, struct regex_run *run, struct span text, size_t at,
                              enum text_end text_end, size_t *end)
{
    static const uint32_t options[] = {[TEXT_GOES_ON] = PCRE2_PARTIAL_HARD, [TEXT_IS_CUT] = PCRE2_NOTEOL};
    if (at < text.size && !regex->first_bytes[(uint8_t)text.data[at]]) return MATCH_NONE;
    if (!run->data) prepare(run);
    const int result =
        pcre2_match(regex->code, (PCRE2_SPTR)text.data, text.size, at,
                    PCRE2_ANCHORED | PCRE2_NO_UTF_CHECK | options[text_end], run->data, run->context);
    if (result < 0) return result == PCRE2_ERROR_PARTIAL ? MATCH_PENDING : MATCH_NONE;
    *end = pcre2_get_ovector_pointer(run->data)[1];
    return MATCH_FOUND;
}

bool regex_group(const struct regex *regex, const struct regex_run *run, struct span text, struct span name,
                 struct span *captured)
{
    for (size_t i = regex->name_count; i-- > 0;) {
        const uint8_t *entry = regex->names + i * regex->name_entry_bytes;
        const PCRE2_SIZE *offsets = pcre2_get_ovector_pointer(run->data) + 2 * (entry[0] << 8 | entry[1]);
        if (offsets[0] == PCRE2_UNSET || !span_equal(regex_group_name(regex, i), name)) continue;
        *captured = (struct span){text.data + offsets[0], offsets[1] - offsets[0]};
        return true;
    }
    return false;
}
