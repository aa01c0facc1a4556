/* The tokenizers library matches patterns by Unicode 16 and normalizes by Unicode 9, while the system's
 * PCRE2 may know only Unicode 14 and its utf8proc knows 15 or later. Tables close those gaps.
 * tests/e2e/test_tokenizer_files.py compares the result with the library, character by character. */
#include "router/text/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "common/numbers.h"

struct range {
    int32_t first, last;
    char category[3];
};

/* Assigned in Unicode 15 and 16, in order. */
static const struct range recent[] = {
    {0x00897, 0x00897, "M"},  {0x00cf3, 0x00cf3, "M"},  {0x00ece, 0x00ece, "M"},  {0x01b4e, 0x01b4f, "P"},
    {0x01b7f, 0x01b7f, "P"},  {0x01c89, 0x01c89, "Lu"}, {0x01c8a, 0x01c8a, "Ll"}, {0x02427, 0x02429, "S"},
    {0x02ffc, 0x02fff, "S"},  {0x031e4, 0x031e5, "S"},  {0x031ef, 0x031ef, "S"},  {0x0a7cb, 0x0a7cc, "Lu"},
    {0x0a7cd, 0x0a7cd, "Ll"}, {0x0a7da, 0x0a7da, "Lu"}, {0x0a7db, 0x0a7db, "Ll"}, {0x0a7dc, 0x0a7dc, "Lu"},
    {0x105c0, 0x105f3, "Lo"}, {0x10d40, 0x10d49, "Nd"}, {0x10d4a, 0x10d4d, "Lo"}, {0x10d4e, 0x10d4e, "Lm"},
    {0x10d4f, 0x10d4f, "Lo"}, {0x10d50, 0x10d65, "Lu"}, {0x10d69, 0x10d6d, "M"},  {0x10d6e, 0x10d6e, "P"},
    {0x10d6f, 0x10d6f, "Lm"}, {0x10d70, 0x10d85, "Ll"}, {0x10d8e, 0x10d8f, "S"},  {0x10ec2, 0x10ec4, "Lo"},
    {0x10efc, 0x10eff, "M"},  {0x1123f, 0x11240, "Lo"}, {0x11241, 0x11241, "M"},  {0x11380, 0x11389, "Lo"},
    {0x1138b, 0x1138b, "Lo"}, {0x1138e, 0x1138e, "Lo"}, {0x11390, 0x113b5, "Lo"}, {0x113b7, 0x113b7, "Lo"},
    {0x113b8, 0x113c0, "M"},  {0x113c2, 0x113c2, "M"},  {0x113c5, 0x113c5, "M"},  {0x113c7, 0x113ca, "M"},
    {0x113cc, 0x113d0, "M"},  {0x113d1, 0x113d1, "Lo"}, {0x113d2, 0x113d2, "M"},  {0x113d3, 0x113d3, "Lo"},
    {0x113d4, 0x113d5, "P"},  {0x113d7, 0x113d8, "P"},  {0x113e1, 0x113e2, "M"},  {0x116d0, 0x116e3, "Nd"},
    {0x11b00, 0x11b09, "P"},  {0x11bc0, 0x11be0, "Lo"}, {0x11be1, 0x11be1, "P"},  {0x11bf0, 0x11bf9, "Nd"},
    {0x11f00, 0x11f01, "M"},  {0x11f02, 0x11f02, "Lo"}, {0x11f03, 0x11f03, "M"},  {0x11f04, 0x11f10, "Lo"},
    {0x11f12, 0x11f33, "Lo"}, {0x11f34, 0x11f3a, "M"},  {0x11f3e, 0x11f42, "M"},  {0x11f43, 0x11f4f, "P"},
    {0x11f50, 0x11f59, "Nd"}, {0x11f5a, 0x11f5a, "M"},  {0x1342f, 0x1342f, "Lo"}, {0x13440, 0x13440, "M"},
    {0x13441, 0x13446, "Lo"}, {0x13447, 0x13455, "M"},  {0x13460, 0x143fa, "Lo"}, {0x16100, 0x1611d, "Lo"},
    {0x1611e, 0x1612f, "M"},  {0x16130, 0x16139, "Nd"}, {0x16d40, 0x16d42, "Lm"}, {0x16d43, 0x16d6a, "Lo"},
    {0x16d6b, 0x16d6c, "Lm"}, {0x16d6d, 0x16d6f, "P"},  {0x16d70, 0x16d79, "Nd"}, {0x18cff, 0x18cff, "Lo"},
    {0x1b132, 0x1b132, "Lo"}, {0x1b155, 0x1b155, "Lo"}, {0x1cc00, 0x1ccef, "S"},  {0x1ccf0, 0x1ccf9, "Nd"},
    {0x1cd00, 0x1ceb3, "S"},  {0x1d2c0, 0x1d2d3, "No"}, {0x1df25, 0x1df2a, "Ll"}, {0x1e030, 0x1e06d, "Lm"},
    {0x1e08f, 0x1e08f, "M"},  {0x1e4d0, 0x1e4ea, "Lo"}, {0x1e4eb, 0x1e4eb, "Lm"}, {0x1e4ec, 0x1e4ef, "M"},
    {0x1e4f0, 0x1e4f9, "Nd"}, {0x1e5d0, 0x1e5ed, "Lo"}, {0x1e5ee, 0x1e5ef, "M"},  {0x1e5f0, 0x1e5f0, "Lo"},
    {0x1e5f1, 0x1e5fa, "Nd"}, {0x1e5ff, 0x1e5ff, "P"},  {0x1f6dc, 0x1f6dc, "S"},  {0x1f774, 0x1f776, "S"},
    {0x1f77b, 0x1f77f, "S"},  {0x1f7d9, 0x1f7d9, "S"},  {0x1f8b2, 0x1f8bb, "S"},  {0x1f8c0, 0x1f8c1, "S"},
    {0x1fa75, 0x1fa77, "S"},  {0x1fa87, 0x1fa89, "S"},  {0x1fa8f, 0x1fa8f, "S"},  {0x1faad, 0x1faaf, "S"},
    {0x1fabb, 0x1fabf, "S"},  {0x1fac6, 0x1fac6, "S"},  {0x1face, 0x1facf, "S"},  {0x1fada, 0x1fadc, "S"},
    {0x1fadf, 0x1fadf, "S"},  {0x1fae8, 0x1fae9, "S"},  {0x1faf7, 0x1faf8, "S"},  {0x1fbcb, 0x1fbef, "S"},
    {0x2b739, 0x2b739, "Lo"}, {0x2ebf0, 0x2ee5d, "Lo"}, {0x31350, 0x323af, "Lo"},
};

/* Assigned in Unicode 10 to 15 with a part in normalization, in order. */
static const struct range newer_than_nfc[] = {
    {0x007fd, 0x007fd, "M"}, {0x00898, 0x0089f, "M"},  {0x008ca, 0x008d3, "M"},  {0x009fe, 0x009fe, "M"},
    {0x00c3c, 0x00c3c, "M"}, {0x00d3b, 0x00d3c, "M"},  {0x00eba, 0x00eba, "M"},  {0x01715, 0x01715, "M"},
    {0x01abf, 0x01ace, "M"}, {0x01df6, 0x01dfa, "M"},  {0x032ff, 0x032ff, "S"},  {0x0a7f2, 0x0a7f4, "Lm"},
    {0x0a82c, 0x0a82c, "M"}, {0x0ab69, 0x0ab69, "Lm"}, {0x10781, 0x107ba, "Lm"}, {0x10d24, 0x10d27, "M"},
    {0x10eab, 0x10eac, "M"}, {0x10efd, 0x10eff, "M"},  {0x10f46, 0x10f50, "M"},  {0x10f82, 0x10f85, "M"},
    {0x11070, 0x11070, "M"}, {0x1133b, 0x1133b, "M"},  {0x1145e, 0x1145e, "M"},  {0x11839, 0x1183a, "M"},
    {0x11930, 0x11930, "M"}, {0x11938, 0x11938, "M"},  {0x1193d, 0x1193e, "M"},  {0x11943, 0x11943, "M"},
    {0x119e0, 0x119e0, "M"}, {0x11a34, 0x11a34, "M"},  {0x11a47, 0x11a47, "M"},  {0x11a99, 0x11a99, "M"},
    {0x11d42, 0x11d42, "M"}, {0x11d44, 0x11d45, "M"},  {0x11d97, 0x11d97, "M"},  {0x11f41, 0x11f42, "M"},
    {0x16ff0, 0x16ff1, "M"}, {0x1e08f, 0x1e08f, "M"},  {0x1e130, 0x1e136, "M"},  {0x1e2ae, 0x1e2ae, "M"},
    {0x1e2ec, 0x1e2ef, "M"}, {0x1e4ec, 0x1e4ef, "M"},  {0x1f16c, 0x1f16c, "S"},  {0x1fbf0, 0x1fbf9, "Nd"},
};

static int compare_with_range(const void *key, const void *element)
{
    const int32_t character = *(const int32_t *)key;
    const struct range *range = element;
    return (character > range->last) - (character < range->first);
}

static const struct range *find_recent(int32_t character)
{
    return bsearch(&character, recent, COUNT_OF(recent), sizeof *recent, compare_with_range);
}

bool unicode_is_newer_than_nfc(int32_t character)
{
    if (character < newer_than_nfc[0].first) return false;
    return find_recent(character) || bsearch(&character, newer_than_nfc, COUNT_OF(newer_than_nfc),
                                             sizeof *newer_than_nfc, compare_with_range);
}

static bool has_property(const struct range *range, struct span name)
{
    enum { FIRST_IDEOGRAPHIC_PLANE = 0x20000 };
    if (span_is(name, "Han")) return range->first >= FIRST_IDEOGRAPHIC_PLANE;
    return span_starts_with(span_of(range->category), name);
}

void unicode_append_recent(struct buffer *out, struct span property)
{
    for (size_t i = 0; i < COUNT_OF(recent); i++)
        if (has_property(&recent[i], property))
            buffer_printf(out, "\\x{%x}-\\x{%x}", (unsigned)recent[i].first, (unsigned)recent[i].last);
}

bool unicode_is_space(int32_t character)
{
    const utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Letters in circles and squares are symbols by category, yet alphabetic. */
static bool is_enclosed_letter(int32_t character)
{
    return (character >= 0x24b6 && character <= 0x24e9) || (character >= 0x1f130 && character <= 0x1f149) ||
           (character >= 0x1f150 && character <= 0x1f169) || (character >= 0x1f170 && character <= 0x1f189);
}

bool unicode_is_word(int32_t character)
{
    const struct range *range = find_recent(character);
    if (range) return strchr("LM", range->category[0]) || strcmp(range->category, "Nd") == 0;
    const utf8proc_category_t category = utf8proc_category(character);
    const bool is_joiner = character == 0x200c || character == 0x200d;
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || is_joiner || is_enclosed_letter(character);
}

int32_t unicode_to_lower(int32_t character)
{
    /* The capitals of Unicode 16 and 17, which the library has from the Rust compiler. */
    static const struct {
        int32_t first, last, first_lower;
    } capitals[] = {
        {0x1c89, 0x1c89, 0x1c8a},    {0xa7cb, 0xa7cb, 0x0264}, {0xa7cc, 0xa7cc, 0xa7cd},
        {0xa7ce, 0xa7ce, 0xa7cf},    {0xa7d2, 0xa7d2, 0xa7d3}, {0xa7d4, 0xa7d4, 0xa7d5},
        {0xa7da, 0xa7da, 0xa7db},    {0xa7dc, 0xa7dc, 0x019b}, {0x10d50, 0x10d65, 0x10d70},
        {0x16ea0, 0x16eb8, 0x16ebb},
    };
    for (size_t i = 0; i < COUNT_OF(capitals) && character >= capitals[i].first; i++)
        if (character <= capitals[i].last) return capitals[i].first_lower + character - capitals[i].first;
    return utf8proc_tolower(character);
}
