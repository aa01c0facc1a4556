#include "common/flags.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>

#include "common/buffer.h"
#include "common/check.h"
#include "common/memory.h"

/* Word `index` of "a|b|c"; empty past the last. */
static struct span choice_word(const char *choices, uint32_t index)
{
    for (; index > 0 && *choices; choices++) index -= *choices == '|';
    return (struct span){choices, strcspn(choices, "|")};
}

static bool parse_choice(const struct flag *flag, const char *text, uint32_t *out, struct error *err)
{
    for (*out = 0; choice_word(flag->value_name, *out).size; ++*out)
        if (span_is(choice_word(flag->value_name, *out), text)) return true;
    return error_set(err, ERROR_INVALID, "\"%s\" is not one of %s", text, flag->value_name);
}

static bool parse_whole(const char *text, uint64_t least, uint64_t most, uint64_t *out, struct error *err)
{
    char *end;
    errno = 0;
    *out = strtoull(text, &end, 10);
    if (isdigit((uint8_t)text[0]) && !*end && !errno && *out >= least && *out <= most) return true;
    return error_set(err, ERROR_INVALID, "\"%s\" is not a whole number from %" PRIu64 " to %" PRIu64, text,
                     least, most);
}

static bool parse_signed(const char *text, int64_t *out, struct error *err)
{
    char *end;
    errno = 0;
    *out = strtoll(text, &end, 10);
    if (isdigit((uint8_t)text[text[0] == '-']) && !*end && !errno) return true;
    return error_set(err, ERROR_INVALID, "\"%s\" is not a whole number from %" PRId64 " to %" PRId64, text,
                     INT64_MIN, INT64_MAX);
}

static bool parse_number(const char *text, float *out, struct error *err)
{
    char *end;
    *out = strtof(text, &end);
    return (*text && !*end && isfinite(*out)) ||
           error_set(err, ERROR_INVALID, "\"%s\" is not a number", text);
}

static bool add_text(struct flag_texts *texts, const char *text, struct error *err)
{
    if (texts->count == FLAG_MAX_TEXTS)
        return error_set(err, ERROR_INVALID, "more than %d values", FLAG_MAX_TEXTS);
    texts->items[texts->count++] = text;
    return true;
}

static bool store(const struct flag *flag, const char *text, void *values, struct error *err)
{
    void *field = (char *)values + flag->offset;
    uint64_t whole;
    switch (flag->type) {
    case FLAG_SWITCH: *(bool *)field = true; return true;
    case FLAG_TEXT: *(const char **)field = text; return true;
    case FLAG_TEXTS: return add_text(field, text, err);
    case FLAG_U64: return parse_whole(text, 0, UINT64_MAX, field, err);
    case FLAG_I64: return parse_signed(text, field, err);
    case FLAG_NUMBER: return parse_number(text, field, err);
    case FLAG_CHOICE: return parse_choice(flag, text, field, err);
    case FLAG_COUNT:
        if (!parse_whole(text, flag->least, flag->most, &whole, err)) return false;
        *(uint32_t *)field = (uint32_t)whole;
        return true;
    }
    UNREACHABLE();
}

static const struct flag *find(struct flag_table table, struct span name)
{
    for (size_t i = 0; i < table.count; i++)
        if (flag_is_for(&table.rows[i], table.audience) && span_is(name, table.rows[i].name))
            return &table.rows[i];
    return NULL;
}

/* Reads the flag at argv[*at], and moves on to its value if that is the next argument. */
static bool parse_flag(struct flag_table table, int argc, char **argv, int *at, void *values,
                       struct parsed_flags *parsed, struct error *err)
{
    const struct span spelling = {argv[*at], strcspn(argv[*at], "=")};
    const struct flag *flag = spelling.data[1] == '-' ? find(table, span_from(spelling, 2)) : NULL;
    if (!flag) return error_set(err, ERROR_INVALID, "%.*s: no such flag; see --help", SPAN_EXCERPT(spelling));
    const char *text = spelling.data[spelling.size] ? spelling.data + spelling.size + 1 : NULL;
    if (flag->type == FLAG_SWITCH && text)
        return error_set(err, ERROR_INVALID, "--%s: takes no value", flag->name);
    if (flag->type != FLAG_SWITCH && !text) {
        if (++*at == argc)
            return error_set(err, ERROR_INVALID, "--%s: needs a value (%s)", flag->name, flag->value_name);
        text = argv[*at];
    }
    parsed->given[flag - table.rows] = true;
    bool ok = store(flag, text, values, err);
    while (ok && flag->takes_several && *at + 1 < argc && argv[*at + 1][0] != '-')
        ok = store(flag, argv[++*at], values, err);
    return ok || error_prefix(err, "--%s", flag->name);
}

bool flags_parse(struct flag_table table, int argc, char **argv, void *values, struct parsed_flags *parsed,
                 struct error *err)
{
    CHECK(table.count <= FLAGS_MAX_ROWS);
    *parsed = (struct parsed_flags){0};
    for (size_t i = 0; i < table.count; i++)
        if (table.rows[i].fallback) CHECK(store(&table.rows[i], table.rows[i].fallback, values, err));

    bool operands_only = false;
    for (int at = 1; at < argc && !parsed->help; at++) {
        const struct span argument = span_of(argv[at]);
        if (operands_only || argument.size < 2 || argument.data[0] != '-') {
            if (!add_text(&parsed->operands, argv[at], err))
                return error_prefix(err, "arguments (put text in quotes)");
        } else if (span_is(argument, "--")) {
            operands_only = true;
        } else if (span_is(argument, "-h") || span_is(argument, "--help")) {
            parsed->help = true;
        } else if (!parse_flag(table, argc, argv, &at, values, parsed, err)) {
            return false;
        }
    }
    return true;
}

bool flags_given(struct flag_table table, const struct parsed_flags *parsed, const char *name)
{
    const struct flag *flag = find(table, span_of(name));
    return flag && parsed->given[flag - table.rows];
}

char *flag_spell(const struct flag *flag, const void *values, uint32_t index)
{
    const void *field = (const char *)values + flag->offset;
    if (index >= (flag->type == FLAG_TEXTS ? ((const struct flag_texts *)field)->count : 1)) return NULL;
    switch (flag->type) {
    case FLAG_SWITCH: return *(const bool *)field ? string_format("--%s", flag->name) : NULL;
    case FLAG_U64: return string_format("--%s=%" PRIu64, flag->name, *(const uint64_t *)field);
    case FLAG_I64: return string_format("--%s=%" PRId64, flag->name, *(const int64_t *)field);
    case FLAG_NUMBER: return string_format("--%s=%.9g", flag->name, *(const float *)field);
    case FLAG_TEXT: {
        const char *text = *(const char *const *)field;
        return text ? string_format("--%s=%s", flag->name, text) : NULL;
    }
    case FLAG_COUNT: {
        const uint32_t count = *(const uint32_t *)field;
        return count >= flag->least ? string_format("--%s=%u", flag->name, count) : NULL;
    }
    case FLAG_CHOICE: {
        const struct span word = choice_word(flag->value_name, *(const uint32_t *)field);
        return string_format("--%s=%.*s", flag->name, (int)word.size, word.data);
    }
    case FLAG_TEXTS:
        return string_format("--%s=%s", flag->name, ((const struct flag_texts *)field)->items[index]);
    }
    UNREACHABLE();
}

enum { HELP_INDENT = 28, HELP_WIDTH = 100 };

static void print_wrapped(const char *text, int column, FILE *out)
{
    while (*text) {
        const int size = (int)strcspn(text, " ");
        if (column + 1 + size > HELP_WIDTH) column = fprintf(out, "\n%*s", HELP_INDENT, "") - 1;
        column += fprintf(out, " %.*s", size, text);
        text += size + (text[size] == ' ');
    }
    fputc('\n', out);
}

void flags_print_help(struct flag_table table, FILE *out)
{
    for (const struct flag *flag = table.rows; flag < table.rows + table.count; flag++) {
        if (!flag_is_for(flag, table.audience)) continue;
        int column = fprintf(out, "  --%s %s", flag->name, flag->value_name ? flag->value_name : "");
        if (column > HELP_INDENT) column = fprintf(out, "\n") - 1;
        fprintf(out, "%*s", HELP_INDENT - column, "");
        struct buffer help = {0};
        buffer_append_string(&help, flag->help);
        if (flag->fallback) buffer_printf(&help, " Default: %s.", flag->fallback);
        print_wrapped(help.data, HELP_INDENT, out);
        buffer_free(&help);
    }
}
