#include "router/grammar/schema/pattern.h"

#include <ctype.h>

#include "common/check.h"
#include "common/numbers.h"
#include "common/utf8.h"
#include "router/grammar/schema.h"
#include "router/grammar/schema/shorthand.h"

enum piece_kind {
    PIECE_SET,
    PIECE_SEQUENCE,
    PIECE_CHOICE,
    PIECE_REPEAT,
    PIECE_START,
    PIECE_END,
    PIECE_LINE_END, /* Python's $ also matches before a last newline. */
    PIECE_AHEAD,
    PIECE_NOT_AHEAD,
};

struct piece {
    enum piece_kind kind;
    struct pattern set;
    uint32_t min, max;
    struct piece *child, *previous; /* The last child, and the sibling before this one. */
    bool has_assertion;
    bool follows_text; /* Whether a sibling before it may match characters. */
};

struct reader {
    struct terms *terms;
    struct span text;
    size_t at;
    uint32_t depth;
    enum pattern_use use;
    struct error *err;
};

static bool refuse(struct reader *reader, enum error_kind kind, size_t start, const char *what)
{
    const struct span excerpt = {reader->text.data + start, reader->at - start};
    return error_set(reader->err, kind, "%s %s: %.*s at offset %zu", what,
                     kind == ERROR_UNSUPPORTED ? "cannot be enforced" : "is not valid", SPAN_EXCERPT(excerpt),
                     start);
}

static int peek(const struct reader *reader)
{
    return reader->at < reader->text.size ? (uint8_t)reader->text.data[reader->at] : -1;
}

static bool take(struct reader *reader, const char *text)
{
    const bool found = span_starts_with(span_from(reader->text, reader->at), span_of(text));
    if (found) reader->at += strlen(text);
    return found;
}

static bool is_one_of(int character, const char *characters)
{
    return character > 0 && character < 128 && strchr(characters, character);
}

static int32_t take_character(struct reader *reader)
{
    size_t size = 0;
    const int32_t character = peek(reader) < 0 ? -1 : utf8_decode(span_from(reader->text, reader->at), &size);
    reader->at += size;
    return character;
}

/* -1 if the digits are missing or spell no character. */
static int32_t take_hex(struct reader *reader, int digits)
{
    uint32_t value = 0;
    for (; digits > 0 && isxdigit(peek(reader)); digits--, reader->at++)
        value =
            value * 16 + (uint32_t)(isdigit(peek(reader)) ? peek(reader) - '0' : (peek(reader) | 32) - 87);
    return digits == 0 && value <= LAST_CHARACTER ? (int32_t)value : -1;
}

/* One character, as it stands or escaped. */
static bool read_character(struct reader *reader, int32_t *character)
{
    static const char letters[] = "bfnrtv", controls[] = "\b\f\n\r\t\v";
    const size_t start = reader->at;
    const bool escaped = take(reader, "\\");
    const int32_t first = *character = take_character(reader);
    if (escaped && is_one_of(first, letters))
        *character = (uint8_t)controls[strchr(letters, first) - letters];
    else if (escaped && is_one_of(first, "xuU"))
        *character = take_hex(reader, first == 'x' ? 2 : first == 'u' ? 4 : 8);
    else if (escaped && first == '0' && !isdigit(peek(reader)))
        *character = 0;
    else if (escaped && is_one_of(first, "0123456789k"))
        return refuse(reader, ERROR_UNSUPPORTED, start, "a backreference or octal escape");
    else if (escaped && is_one_of(first, "pP"))
        return refuse(reader, ERROR_UNSUPPORTED, start, "a Unicode property");
    else if (escaped && first >= 0 && first < 128 && isalpha(first))
        return refuse(reader, ERROR_UNSUPPORTED, start, "this escape");
    return *character >= 0 || refuse(reader, ERROR_INVALID, start, "this escape");
}

/* The letter of the \d, \w, \s, \D, \W or \S that comes next, or 0. */
static char next_shorthand(const struct reader *reader)
{
    const struct span rest = span_from(reader->text, reader->at);
    if (rest.size < 2 || rest.data[0] != '\\' || !is_one_of(rest.data[1], "dwsDWS")) return 0;
    return rest.data[1];
}

static struct pattern range_of(struct reader *reader, int32_t first, int32_t last)
{
    struct term *set = term_range(reader->terms, (uint32_t)first, (uint32_t)last);
    return (struct pattern){set, set};
}

static bool read_range(struct reader *reader, struct pattern *set)
{
    const size_t start = reader->at;
    int32_t first, last;
    if (take(reader, "[:")) return refuse(reader, ERROR_UNSUPPORTED, start, "a POSIX class");
    if (!read_character(reader, &first)) return false;
    const size_t end = reader->at;
    last = first;
    if (!take(reader, "-") || peek(reader) == ']' || peek(reader) < 0 || next_shorthand(reader))
        reader->at = end;
    else if (!read_character(reader, &last))
        return false;
    *set = range_of(reader, first, last);
    return first <= last || refuse(reader, ERROR_INVALID, start, "a range that descends");
}

static bool read_class(struct reader *reader, size_t start, struct pattern *set)
{
    struct terms *terms = reader->terms;
    const bool negated = take(reader, "^");
    if (take(reader, "]")) return refuse(reader, ERROR_UNSUPPORTED, start, "a class that begins with ]");
    ascii_set letters = 0;
    for (*set = (struct pattern){terms->nothing, terms->nothing}; !take(reader, "]");) {
        if (peek(reader) < 0) return refuse(reader, ERROR_INVALID, start, "a class without its ]");
        const char letter = next_shorthand(reader);
        struct pattern item = {0};
        if (letter) {
            reader->at += 2;
            letters |= ascii_range(letter, letter);
            /* [\s\S] holds all characters, whichever of them are spaces. */
            const bool completes = letters & ascii_range(letter ^ 32, letter ^ 32);
            item = completes ? range_of(reader, 0, LAST_CHARACTER) : shorthand_set(terms, letter);
        } else if (!read_range(reader, &item)) {
            return false;
        }
        set->certain = term_or(terms, set->certain, item.certain);
        set->possible = term_or(terms, set->possible, item.possible);
    }
    if (negated) *set = other_characters(terms, *set);
    return true;
}

static bool read_set(struct reader *reader, struct pattern *set)
{
    const size_t start = reader->at;
    const char letter = next_shorthand(reader);
    int32_t character;
    if (take(reader, "[")) return read_class(reader, start, set);
    if (take(reader, "\\b") || take(reader, "\\B"))
        return refuse(reader, ERROR_UNSUPPORTED, start, "a word boundary");
    if (letter) {
        reader->at += 2;
        *set = shorthand_set(reader->terms, letter);
    } else if (take(reader, ".")) {
        *set = shorthand_set(reader->terms, '.');
        if (reader->use == PATTERN_WHOLE) set->certain = set->possible;
    } else if (read_character(reader, &character)) {
        *set = range_of(reader, character, character);
    }
    return set->certain != NULL;
}

static struct piece *new_piece(struct reader *reader, enum piece_kind kind)
{
    struct piece *piece = ARENA_NEW(&reader->terms->work->arena, struct piece);
    piece->kind = kind;
    piece->has_assertion = kind >= PIECE_START;
    return piece;
}

static struct piece *adopt(struct piece *parent, struct piece *child)
{
    child->previous = parent->child;
    parent->child = child;
    parent->has_assertion |= child->has_assertion;
    return parent;
}

/* After "(?". */
static bool skip_group_name(struct reader *reader, size_t start)
{
    if (take(reader, "<=") || take(reader, "<!"))
        return refuse(reader, ERROR_UNSUPPORTED, start, "a lookbehind");
    if (take(reader, "P=")) return refuse(reader, ERROR_UNSUPPORTED, start, "a backreference");
    if (!take(reader, "P<") && !take(reader, "<")) {
        const bool is_flag = is_one_of(take_character(reader), "aiLmsux-");
        return refuse(reader, ERROR_UNSUPPORTED, start, is_flag ? "an inline flag" : "this kind of group");
    }
    while (isalnum(peek(reader)) || peek(reader) == '_') reader->at++;
    return take(reader, ">") || refuse(reader, ERROR_INVALID, start, "this group's name");
}

static struct piece *read_choice(struct reader *reader);

static struct piece *read_group(struct reader *reader, size_t start)
{
    const enum piece_kind kind = take(reader, "?=")   ? PIECE_AHEAD
                                 : take(reader, "?!") ? PIECE_NOT_AHEAD
                                                      : PIECE_CHOICE;
    if (kind == PIECE_CHOICE && !take(reader, "?:") && take(reader, "?") && !skip_group_name(reader, start))
        return NULL;
    if (++reader->depth > PATTERN_MAX_DEPTH) {
        error_set(reader->err, ERROR_INVALID, "groups nested deeper than the limit of %d", PATTERN_MAX_DEPTH);
        return NULL;
    }
    struct piece *inside = read_choice(reader);
    reader->depth--;
    if (!inside || !(take(reader, ")") || refuse(reader, ERROR_INVALID, start, "a group without its )")))
        return NULL;
    return kind == PIECE_CHOICE ? inside : adopt(new_piece(reader, kind), inside);
}

static struct piece *read_atom(struct reader *reader)
{
    const size_t start = reader->at;
    if (take(reader, "(")) return read_group(reader, start);
    if (take(reader, "^") || take(reader, "\\A")) return new_piece(reader, PIECE_START);
    if (take(reader, "\\Z") || take(reader, "\\z")) return new_piece(reader, PIECE_END);
    if (take(reader, "$")) return new_piece(reader, PIECE_LINE_END);
    struct piece *piece = new_piece(reader, PIECE_SET);
    return read_set(reader, &piece->set) ? piece : NULL;
}

static bool take_count(struct reader *reader, uint32_t *count)
{
    if (!isdigit(peek(reader))) return false;
    for (*count = 0; isdigit(peek(reader)); reader->at++)
        *count = (uint32_t)MIN(*count * 10ull + (uint32_t)(peek(reader) - '0'), MAX_COUNT + 1ull);
    return true;
}

/* A brace that opens no quantifier is an ordinary character. So is that of {,3} in JavaScript. */
static bool take_quantifier(struct reader *reader, uint32_t *min, uint32_t *max)
{
    const size_t start = reader->at;
    *min = peek(reader) == '+';
    *max = peek(reader) == '?' ? 1 : UNBOUNDED;
    if (take(reader, "*") || take(reader, "+") || take(reader, "?")) return true;
    if (take(reader, "{") && (take_count(reader, min) || peek(reader) == ',')) {
        if (take(reader, ","))
            take_count(reader, max);
        else
            *max = *min;
        if (take(reader, "}")) return true;
    }
    reader->at = start;
    return false;
}

static bool check_repeat(struct reader *reader, size_t start, const struct piece *repeat)
{
    if (repeat->min > repeat->max || (repeat->max == UNBOUNDED ? repeat->min : repeat->max) > MAX_COUNT)
        return refuse(reader, ERROR_INVALID, start, "this count");
    if (reader->use == PATTERN_SEARCHED && span_starts_with(span_from(reader->text, start), span_of("{,")))
        return refuse(reader, ERROR_UNSUPPORTED, start, "a count without its minimum");
    if (take(reader, "+")) return refuse(reader, ERROR_UNSUPPORTED, start, "a possessive quantifier");
    if (repeat->has_assertion && repeat->max > 1)
        return refuse(reader, ERROR_UNSUPPORTED, start, "a repeated anchor or lookahead");
    take(reader, "?"); /* A lazy one matches the same texts. */
    return true;
}

static struct piece *read_item(struct reader *reader)
{
    size_t start = reader->at;
    uint32_t min, max;
    if (take_quantifier(reader, &min, &max)) {
        refuse(reader, ERROR_INVALID, start, "a quantifier with nothing to repeat");
        return NULL;
    }
    struct piece *atom = read_atom(reader);
    start = reader->at;
    if (!atom || !take_quantifier(reader, &min, &max)) return atom;
    struct piece *repeat = adopt(new_piece(reader, PIECE_REPEAT), atom);
    repeat->min = min;
    repeat->max = max;
    return check_repeat(reader, start, repeat) ? repeat : NULL;
}

static struct piece *read_choice(struct reader *reader)
{
    struct piece *choice = new_piece(reader, PIECE_CHOICE);
    do {
        struct piece *sequence = new_piece(reader, PIECE_SEQUENCE);
        for (bool has_text = false; peek(reader) >= 0 && !is_one_of(peek(reader), "|)");) {
            struct piece *item = read_item(reader);
            if (!item) return NULL;
            item->follows_text = has_text;
            has_text |= item->kind < PIECE_START;
            adopt(sequence, item);
        }
        adopt(choice, sequence);
    } while (take(reader, "|"));
    return choice;
}

enum position { AT_START, PERHAPS_AT_START, PAST_START };

/* The texts that `piece` and then `next` match. An assertion is a condition on `next`. */
static struct term *build(struct terms *terms, const struct piece *piece, struct term *next,
                          enum position position, bool certain)
{
    if (piece->follows_text && position == AT_START) position = PERHAPS_AT_START;
    struct term *term = terms->nothing;
    switch (piece->kind) {
    case PIECE_SET: return term_then(terms, certain ? piece->set.certain : piece->set.possible, next);
    case PIECE_SEQUENCE:
        for (const struct piece *child = piece->child; child; child = child->previous)
            next = build(terms, child, next, position, certain);
        return next;
    case PIECE_CHOICE:
        /* Without assertions the branches share what follows, and [a]|[b] becomes one set. */
        for (const struct piece *child = piece->child; child; child = child->previous)
            term =
                term_or(terms, term,
                        build(terms, child, piece->has_assertion ? next : terms->empty, position, certain));
        return piece->has_assertion ? term : term_then(terms, term, next);
    case PIECE_REPEAT:
        if (!piece->has_assertion) {
            term = build(terms, piece->child, terms->empty, position, certain);
            return term_then(terms, term_repeat(terms, term, piece->min, piece->max), next);
        }
        if (piece->max == 1) term = build(terms, piece->child, next, position, certain);
        return piece->min == 0 ? term_or(terms, term, next) : term;
    case PIECE_START: return (certain ? position == AT_START : position != PAST_START) ? next : term;
    case PIECE_END: return term_and(terms, next, terms->empty);
    case PIECE_LINE_END:
        return term_and(terms, next, term_repeat(terms, term_range(terms, '\n', '\n'), 0, !certain));
    case PIECE_AHEAD:
        return term_and(terms, next, build(terms, piece->child, terms->anything, position, certain));
    case PIECE_NOT_AHEAD:
        term = build(terms, piece->child, terms->anything, position, !certain);
        return term_and(terms, next, term_not(terms, term));
    }
    UNREACHABLE();
}

static struct term *build_all(struct terms *terms, const struct piece *piece, enum pattern_use use,
                              bool certain)
{
    if (use == PATTERN_WHOLE) return build(terms, piece, terms->empty, AT_START, certain);
    struct term *first = build(terms, piece, terms->anything, AT_START, certain);
    struct term *later = build(terms, piece, terms->anything, PAST_START, certain);
    if (first == later) return term_then(terms, terms->anything, first);
    later = term_then(terms, terms->any_character, term_then(terms, terms->anything, later));
    return term_or(terms, first, later);
}

bool pattern_read(struct terms *terms, struct span text, enum pattern_use use, struct pattern *out,
                  struct error *err)
{
    if (text.size > PATTERN_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "%zu bytes, but the limit is %d", text.size, PATTERN_MAX_BYTES);
    struct reader reader = {.terms = terms, .text = text, .use = use, .err = err};
    const struct piece *piece = read_choice(&reader);
    if (!piece) return false;
    if (take(&reader, ")")) return refuse(&reader, ERROR_INVALID, reader.at - 1, "a ) without its group");
    out->certain = build_all(terms, piece, use, true);
    out->possible = use == PATTERN_WHOLE ? terms->anything : build_all(terms, piece, use, false);
    return true;
}

struct term *pattern_term(struct terms *terms, const char *text)
{
    void **place = table_place(terms->work, &terms->own_patterns, BYTES_OF(text));
    if (*place) return *place;
    struct pattern pattern = {0};
    struct error err;
    CHECK(pattern_read(terms, span_of(text), PATTERN_WHOLE, &pattern, &err));
    return *place = pattern.certain;
}
