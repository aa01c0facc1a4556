#include "router/grammar/schema/shorthand.h"

#include <ctype.h>

/* Lists of first and last characters, which end with 0. They are our own, and not those of a library's
 * release of Unicode, so that a pattern gives the same masks wherever Lockstep was built. */
static const uint32_t digits[] = {'0', '9', 0};
static const uint32_t word[] = {'0', '9', 'A', 'Z', '_', '_', 'a', 'z', 0};
static const uint32_t spaces[] = {'\t', '\r', ' ', ' ', 0};
static const uint32_t newline[] = {'\n', '\n', 0};

/* What some dialect adds to each, and in places more. */
static const uint32_t more_digits[] = {
    0x660,  0x669,  0x6f0,   0x6f9,   0x7c0,   0x7c9,   0x966,  0x96f,  0x9e6,  0x9ef,  0xa66,
    0xa6f,  0xae6,  0xaef,   0xb66,   0xb6f,   0xbe6,   0xbef,  0xc66,  0xc6f,  0xce6,  0xcef,
    0xd66,  0xd6f,  0xde6,   0xdef,   0xe50,   0xe59,   0xed0,  0xed9,  0xf20,  0xf29,  0x1040,
    0x1049, 0x1090, 0x1099,  0x17e0,  0x17e9,  0x1810,  0x1819, 0x1946, 0x1c59, 0xa620, 0xabf9,
    0xff10, 0xff19, 0x10000, 0x1efff, 0x1fbf0, 0x1fbf9, 0};
static const uint32_t more_word[] = {0x80, LAST_CHARACTER, 0};
static const uint32_t more_spaces[] = {0x1c,   0x1f,   0x85,   0x85,   0xa0,   0xa0,   0x1680,
                                       0x1680, 0x2000, 0x200a, 0x2028, 0x2029, 0x202f, 0x202f,
                                       0x205f, 0x205f, 0x3000, 0x3000, 0xfeff, 0xfeff, 0};
static const uint32_t more_newlines[] = {'\r', '\r', 0x2028, 0x2029, 0};

static struct term *add_ranges(struct terms *terms, struct term *set, const uint32_t *ranges)
{
    for (; *ranges; ranges += 2) set = term_or(terms, set, term_range(terms, ranges[0], ranges[1]));
    return set;
}

struct pattern other_characters(struct terms *terms, struct pattern set)
{
    struct term *certain = term_other_character(terms, set.possible);
    return (struct pattern){certain, term_other_character(terms, set.certain)};
}

struct pattern shorthand_set(struct terms *terms, char letter)
{
    static const char letters[] = "dws.";
    static const uint32_t *const lists[][2] = {
        {digits, more_digits}, {word, more_word}, {spaces, more_spaces}, {newline, more_newlines}};
    const size_t index = (size_t)(strchr(letters, tolower(letter)) - letters);
    struct pattern *set = &terms->shorthands[index];
    if (!set->certain) {
        set->certain = add_ranges(terms, terms->nothing, lists[index][0]);
        set->possible = add_ranges(terms, set->certain, lists[index][1]);
    }
    return islower(letter) ? *set : other_characters(terms, *set);
}
