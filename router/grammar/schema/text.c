#include "router/grammar/schema/text.h"

#include "common/numbers.h"

/* A rule that has its name and is yet to be written: a state's, or that of what is left of its run. */
struct pending {
    const char *name;
    struct state *state;
    uint32_t min, max;
};

struct characters {
    ascii_set ascii;
    struct edges others; /* Only what lies above ASCII counts. */
};

static const char short_escapes[] = "\"\\\b\f\n\r\t", escape_letters[] = "\"\\bfnrt";

static bool holds(ascii_set set, uint32_t character)
{
    return (set >> character) & 1;
}

static void write_character(struct buffer *out, uint32_t character)
{
    if (character >= ' ' && character < 127 && !strchr("\"\\[]^-", (int)character))
        buffer_append_byte(out, (char)character);
    else
        buffer_printf(out, character <= 0xffff ? "\\u%04x" : "\\U%08x", character);
}

/* xgrammar drops NUL from a literal, and makes a literal of a class with one entry. */
#define NUL_CLASS " [\\u0000\\u0000]"

void text_write_literal(struct buffer *out, struct span text)
{
    buffer_append_string(out, " \"");
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] == '"' || text.data[i] == '\\') buffer_append_byte(out, '\\');
        if (text.data[i] == '\0')
            buffer_append_string(out, "\"" NUL_CLASS " \"");
        else if ((uint8_t)text.data[i] < ' ')
            write_character(out, (uint8_t)text.data[i]);
        else
            buffer_append_byte(out, text.data[i]);
    }
    buffer_append_byte(out, '"');
}

static void write_range(struct buffer *out, uint32_t first, uint32_t last)
{
    if (first > last) return;
    write_character(out, first);
    if (first == last) return;
    buffer_append_byte(out, '-');
    write_character(out, last);
}

static uint32_t lowest(ascii_set set)
{
    if ((uint64_t)set) return (uint32_t)__builtin_ctzll((uint64_t)set);
    return set ? 64 + (uint32_t)__builtin_ctzll((uint64_t)(set >> 64)) : 128;
}

static void write_ascii(struct buffer *out, ascii_set set)
{
    while (set) {
        const uint32_t first = lowest(set), end = lowest(~set & ascii_range(first, 127));
        write_range(out, first, end - 1);
        set &= ascii_range(end, LAST_CHARACTER);
    }
}

static void write_class(struct buffer *out, struct characters set)
{
    if (set.ascii == 1 && set.others.count == 0) {
        buffer_append_string(out, NUL_CLASS);
        return;
    }
    buffer_append_string(out, " [");
    write_ascii(out, set.ascii);
    for (size_t i = 0; i < set.others.count; i++) {
        const struct edge edge = set.others.items[i];
        write_range(out, MAX(edge.first, 128), MIN(edge.last, 0xd7ff));
        write_range(out, MAX(edge.first, 0xe000), edge.last);
    }
    buffer_append_byte(out, ']');
}

/* xgrammar counts only the repeats of a negated class. */
static void write_counted(struct buffer *out, struct characters set, uint32_t min, uint32_t max)
{
    if (max == 0) return;
    buffer_append_string(out, " [^\\ud800-\\udfff");
    write_ascii(out, ~set.ascii);
    uint32_t next = 128;
    for (size_t i = 0; i < set.others.count; i++) {
        if (set.others.items[i].first > next) write_range(out, next, set.others.items[i].first - 1);
        next = MAX(next, set.others.items[i].last + 1);
    }
    write_range(out, next, LAST_CHARACTER);
    if (max == UNBOUNDED)
        buffer_printf(out, "]{%u,}", min);
    else
        buffer_printf(out, "]{%u,%u}", min, max);
}

static struct characters characters_of(struct edges edges)
{
    struct characters set = {0};
    for (size_t i = 0; i < edges.count; i++)
        set.ascii |= ascii_range(edges.items[i].first, edges.items[i].last);
    if (edges.items[edges.count - 1].last > 127) set.others = edges;
    return set;
}

void text_begin_alternative(struct buffer *out)
{
    if (out->data[out->size - 1] != '=') buffer_append_string(out, " |");
}

static void write_name(struct buffer *out, const char *name)
{
    buffer_append_byte(out, ' ');
    buffer_append_string(out, name);
}

/* The name of the rule that `key` stands for. Sets `*is_new` if the caller must see that it is written. */
static const char *name_for(struct text_writer *writer, const uint32_t key[6], bool *is_new)
{
    struct work *work = writer->terms->work;
    void **place = table_place(work, &writer->shared, (struct span){(const char *)key, 6 * sizeof *key});
    *is_new = !*place;
    if (*is_new) *place = (void *)arena_format(&work->arena, "t%zu", writer->shared.count);
    return *place;
}

enum rule_kind { RULE_STATE, RULE_QUOTED, RULE_BUCKET, RULE_SEGMENT, RULE_REST_OF_RUN };

static const char *state_name(struct text_writer *writer, struct state *state, enum spelling spelling)
{
    if (state->term == writer->terms->anything && spelling == SPELLED_JSON) return "chars";
    bool is_new;
    const char *name = name_for(writer, (uint32_t[6]){RULE_STATE, spelling, state->term->id}, &is_new);
    if (is_new)
        *WORK_PUSH(writer->terms->work, writer->pending, writer->pending_count) =
            (struct pending){name, state, state->run ? state->run->min : 0, state->run ? state->run->max : 0};
    return name;
}

static const char *closing(const struct text_writer *writer, enum spelling spelling)
{
    return spelling == SPELLED_JSON ? " \"\\\"\"" : spelling == SPELLED_MARKED ? writer->marker : " \"\"";
}

/* The letters that follow the backslash, for those of `set` that have a short escape. */
static ascii_set letters_for(ascii_set set)
{
    ascii_set letters = 0;
    for (size_t i = 0; short_escapes[i]; i++)
        if (holds(set, short_escapes[i])) letters |= ascii_range(escape_letters[i], escape_letters[i]);
    return letters;
}

/* Other control characters are written only where nothing else would do. */
static void write_escapes(struct buffer *out, ascii_set set, bool is_needed, const char *next)
{
    const ascii_set letters = letters_for(set);
    if (!letters && !is_needed) return;
    text_begin_alternative(out);
    if (letters) {
        buffer_append_string(out, " \"\\\\\"");
        write_class(out, (struct characters){.ascii = letters});
    } else {
        buffer_printf(out, " \"\\\\u%04x\"", lowest(set));
    }
    write_name(out, next);
}

/* Many states leave for one that takes any text, on all but a few characters: those within a name that a key
 * must not be, for one. Rules for parts of the alphabet let them share the walk through the vocabulary. */
static void write_buckets(struct text_writer *writer, struct characters *set, const struct state *target,
                          enum spelling spelling, const char *next)
{
    static const struct edge buckets[] = {{' ', '!', NULL}, {'#', '.', NULL},           {'0', ';', NULL},
                                          {'A', 'Z', NULL}, {'_', '_', NULL},           {'a', 'c', NULL},
                                          {'d', 'h', NULL}, {'i', 'o', NULL},           {'p', 's', NULL},
                                          {'t', 'z', NULL}, {128, LAST_CHARACTER, NULL}};
    for (uint32_t i = 0; i < COUNT_OF(buckets); i++) {
        struct edge range = buckets[i];
        const struct characters bucket = characters_of((struct edges){&range, 1});
        const struct edge *top = set->others.count ? &set->others.items[set->others.count - 1] : NULL;
        if (bucket.ascii ? bucket.ascii & ~set->ascii : !top || top->first > 128 || top->last < range.last)
            continue;
        set->ascii &= ~bucket.ascii;
        if (!bucket.ascii) set->others.count = 0;
        bool is_new;
        const char *name =
            name_for(writer, (uint32_t[6]){RULE_BUCKET, spelling, target->term->id, i}, &is_new);
        text_begin_alternative(&writer->rules);
        write_name(&writer->rules, name);
        if (!is_new) continue;
        buffer_printf(&writer->shared_rules, "%s ::=", name);
        write_class(&writer->shared_rules, bucket);
        buffer_printf(&writer->shared_rules, " %s\n", next);
    }
}

static void write_step(struct text_writer *writer, const struct state *state, struct edges edges,
                       enum spelling spelling)
{
    struct buffer *out = &writer->rules;
    struct state *target = edges.items->rest->state;
    const char *next = state_name(writer, target, spelling);
    struct characters set = characters_of(edges);
    const ascii_set escaped = spelling == SPELLED_JSON ? set.ascii & json_escaped() : 0;
    set.ascii &= ~escaped;
    if (escaped) write_escapes(out, escaped, !set.ascii && !set.others.count, next);
    if (target != state && automaton_loops_on_most(target))
        write_buckets(writer, &set, target, spelling, next);
    if (!set.ascii && !set.others.count) return;
    text_begin_alternative(out);
    write_class(out, set);
    write_name(out, next);
}

static void write_steps(struct text_writer *writer, const struct state *state, enum spelling spelling)
{
    if (state->accepts) buffer_append_string(&writer->rules, closing(writer, spelling));
    for (size_t first = 0, end = 0; first < state->edges.count; first = end) {
        struct edge *items = state->edges.items;
        while (end < state->edges.count && items[end].rest == items[first].rest) end++;
        write_step(writer, state, (struct edges){items + first, end - first}, spelling);
    }
}

/* Those characters of a run that xgrammar cannot count, since they are spelled otherwise or begin its end. */
static ascii_set breaks_of(const struct text_writer *writer, const struct term *run, enum spelling spelling)
{
    if (spelling == SPELLED_JSON) return run->may_hold & json_escaped();
    return spelling == SPELLED_MARKED && writer->marker_opens_line ? run->may_hold & ascii_range('\n', '\n')
                                                                   : 0;
}

static struct characters counted_of(const struct text_writer *writer, const struct term *run,
                                    enum spelling spelling)
{
    struct characters set = characters_of(run->left->edges);
    set.ascii &= ~breaks_of(writer, run, spelling);
    return set;
}

/* From `least` to `most` characters of a run, of which the last, and only that, is a break. */
static const char *segment_name(struct text_writer *writer, const struct term *run, enum spelling spelling,
                                uint32_t least, uint32_t most)
{
    struct buffer *out = &writer->shared_rules;
    bool is_new;
    const char *name =
        name_for(writer, (uint32_t[6]){RULE_SEGMENT, spelling, run->left->id, least, most}, &is_new);
    if (!is_new) return name;
    buffer_printf(out, "%s ::=", name);
    write_counted(out, counted_of(writer, run, spelling), least - 1, most - (most != UNBOUNDED));
    buffer_append_string(out, spelling == SPELLED_JSON ? " \"\\\\\"" : " \"\\n\"");
    if (spelling == SPELLED_JSON && run->left == writer->terms->any_character) {
        buffer_append_string(out, " escape\n");
        return name;
    }
    /* xgrammar would copy a rule that names no other into each of its many users. */
    buffer_printf(out, " %s-end\n%s-end ::=", name, name);
    if (spelling == SPELLED_JSON)
        write_class(out, (struct characters){.ascii = letters_for(run->may_hold)});
    else
        buffer_append_string(out, " \"\"");
    buffer_append_byte(out, '\n');
    return name;
}

/* What is left of a maximum is kept in these units, which bounds the number of rules. */
static uint32_t unit_of(uint32_t max)
{
    uint32_t unit = 1;
    while (max != UNBOUNDED && max / unit > (unit < 32 ? 128 : 512)) unit *= 2;
    return unit;
}

static const char *rest_of_run_name(struct text_writer *writer, struct pending rest, enum spelling spelling)
{
    const struct term *run = rest.state->run;
    if (run->left == writer->terms->any_character && spelling == SPELLED_JSON && rest.min == 0 &&
        rest.max == UNBOUNDED)
        return "chars";
    bool is_new;
    const uint32_t key[6] = {RULE_REST_OF_RUN,  spelling, run->left->id,
                             unit_of(run->max), rest.min, rest.max};
    rest.name = name_for(writer, key, &is_new);
    if (is_new) *WORK_PUSH(writer->terms->work, writer->pending, writer->pending_count) = rest;
    return rest.name;
}

/* The least of 1, 2, 3, 4, 6, 8, 12 and so on that is no less than `count`. */
static uint32_t class_of(uint32_t count)
{
    uint32_t power = 1;
    while (power < count) power *= 2;
    return power / 4 * 3 >= count ? power / 4 * 3 : power;
}

/* Returns false if nothing can follow a segment that leaves some of the minimum. */
static bool take_short_segment(struct pending *left, uint32_t least, uint32_t most)
{
    enum { EXACT_MINIMUM = 8, LARGEST_MINIMUM = 2048 };
    const struct term *run = left->state->run;
    left->min -= least;
    if (left->max == UNBOUNDED) return left->min <= LARGEST_MINIMUM;
    left->max -= most;
    /* This follows from the minimum alone, so there is no rule for every pair of the two. */
    const uint32_t most_spent = (run->min - left->min) * 3 / 2;
    if (run->min > EXACT_MINIMUM) left->max = MIN(left->max, run->max - MIN(run->max, most_spent));
    return left->min <= MIN(left->max, LARGEST_MINIMUM);
}

static void write_segment(struct text_writer *writer, struct pending rest, enum spelling spelling,
                          uint32_t least, uint32_t most)
{
    text_begin_alternative(&writer->rules);
    write_name(&writer->rules, segment_name(writer, rest.state->run, spelling, least, most));
    write_name(&writer->rules, rest_of_run_name(writer, rest, spelling));
}

/* The count starts afresh after a break. So segments are sorted by length into a few classes, and one takes
 * its class's greatest length from the maximum, and the least from the minimum. */
static void write_segments(struct text_writer *writer, struct pending left, enum spelling spelling)
{
    uint32_t least = 1;
    for (uint32_t most; least < left.min; least = most + 1) {
        most = MIN(class_of(least), left.min - 1);
        struct pending rest = left;
        if (take_short_segment(&rest, least, most)) write_segment(writer, rest, spelling, least, most);
    }
    left.min = 0;
    if (left.max == UNBOUNDED) {
        write_segment(writer, left, spelling, least, UNBOUNDED);
        return;
    }
    const uint32_t unit = unit_of(left.state->run->max), limit = left.max / unit * unit;
    for (uint32_t most; least <= limit; least = most + 1) {
        most = MIN(class_of(DIVIDE_UP(least, unit)) * unit, limit);
        left.max = limit - most;
        write_segment(writer, left, spelling, least, most);
    }
}

static void write_run(struct text_writer *writer, struct pending left, enum spelling spelling)
{
    struct buffer *out = &writer->rules;
    const struct state *state = left.state;
    const struct characters counted = counted_of(writer, state->run, spelling);
    if (state->accepts) {
        write_counted(out, counted, left.min, left.max);
        buffer_append_string(out, closing(writer, spelling));
    }
    for (const struct edge *edge = state->edges.items; edge < state->edges.items + state->edges.count;
         edge++) {
        for (uint32_t character = edge->first; character <= edge->last; character++) {
            text_begin_alternative(out);
            write_counted(out, counted, left.min, left.max);
            text_write_literal(out, (struct span){&(char){(char)character}, 1});
            write_name(out, state_name(writer, edge->rest->state, spelling));
        }
    }
    if (letters_for(breaks_of(writer, state->run, spelling))) write_segments(writer, left, spelling);
}

const char *text_rule(struct text_writer *writer, struct state *state, enum spelling spelling)
{
    const char *name = state_name(writer, state, spelling);
    while (writer->pending_count > 0 && !writer->terms->work->exhausted) {
        const struct pending next = writer->pending[--writer->pending_count];
        const size_t start = writer->rules.size;
        buffer_append_string(&writer->rules, next.name);
        buffer_append_string(&writer->rules, " ::=");
        if (next.state->run)
            write_run(writer, next, spelling);
        else
            write_steps(writer, next.state, spelling);
        if (spelling == SPELLED_JSON) buffer_append_string(&writer->rules, writer->lookahead);
        buffer_append_byte(&writer->rules, '\n');
        work_spend(writer->terms->work, writer->rules.size - start);
    }
    return name;
}

const char *text_quoted_rule(struct text_writer *writer, struct state *state)
{
    const char *inside = text_rule(writer, state, SPELLED_JSON);
    bool is_new;
    const char *name = name_for(writer, (uint32_t[6]){RULE_QUOTED, SPELLED_JSON, state->term->id}, &is_new);
    if (is_new) buffer_printf(&writer->shared_rules, "%s ::= \"\\\"\" %s\n", name, inside);
    return name;
}

void text_finish(struct text_writer *writer, struct buffer *out)
{
    buffer_append(out, buffer_span(&writer->rules));
    buffer_append(out, buffer_span(&writer->shared_rules));
    buffer_free(&writer->rules);
    buffer_free(&writer->shared_rules);
}
