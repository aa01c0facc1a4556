/* The rules of an object. NAME-mI-C writes one member or more, from member I on, after C have been written.
 */
#include "common/numbers.h"
#include "router/grammar/schema/pattern.h"
#include "router/grammar/schema/rules.h"

struct listing {
    struct writer *writer;
    const struct shape *shape;
    const char *name;
    bool as_arguments;
    const char *comma, *close;

    const struct member **members; /* Those that have a value. */
    uint32_t count;
    uint32_t *needed; /* [count + 1]: how many from there on are always written. */
    bool has_extras;
    struct counts limits; /* Those that need counting. */
    uint32_t most_counted;
};

static void list_members(struct listing *listing)
{
    const struct object_shape *object = &listing->shape->object;
    struct arena *arena = &listing->writer->work->arena;
    listing->members = ARENA_ARRAY(arena, const struct member *, object->member_count);
    for (size_t i = 0; i < object->member_count; i++)
        if (object->members[i]->value->is_live) listing->members[listing->count++] = object->members[i];
    listing->needed = ARENA_ARRAY(arena, uint32_t, listing->count + 1);
    for (uint32_t i = listing->count; i-- > 0;)
        listing->needed[i] = listing->needed[i + 1] + listing->members[i]->is_always_written;
    for (size_t i = 0; i < object->extra_count; i++) listing->has_extras |= object->extras[i].value->is_live;

    listing->limits = object->count;
    if (object->count.min <= MAX(listing->needed[0], 1)) listing->limits.min = 0;
    if (object->count.max >= listing->count && !listing->has_extras) listing->limits.max = UNBOUNDED;
    listing->most_counted = listing->limits.max == UNBOUNDED ? listing->limits.min : listing->limits.max;
}

static bool can_close(const struct listing *listing, uint32_t index, uint32_t written)
{
    return listing->needed[index] == 0 && written >= listing->limits.min;
}

/* Extras count as one, since their names may repeat. */
static bool can_go_on(const struct listing *listing, uint32_t index, uint32_t written)
{
    const uint32_t least = MAX(written + MAX(listing->needed[index], 1), listing->limits.min);
    return least <= MIN(written + listing->count - index + listing->has_extras, listing->limits.max);
}

static void write_members_from(const struct listing *listing, uint32_t index, uint32_t written)
{
    buffer_printf(listing->writer->out, " %s-m%u-%u", listing->name, index, written);
}

static void write_what_follows(const struct listing *listing, uint32_t index, uint32_t written)
{
    struct writer *writer = listing->writer;
    const bool closes = can_close(listing, index, written), goes_on = can_go_on(listing, index, written);
    if (closes && goes_on) write_text(writer, " (");
    if (goes_on) {
        write_text(writer, listing->comma);
        write_members_from(listing, index, written);
    }
    if (closes && goes_on) write_text(writer, " |");
    if (closes) write_text(writer, listing->close);
    if (closes && goes_on) write_text(writer, ")");
}

/* From the end of its name on. */
static void write_rest_of_argument(struct writer *writer, struct shape *value, bool is_declared)
{
    const char *newline = writer->style->has_optional_newlines ? " \"\\n\"?" : "";
    write_marker(writer, writer->style->key_end);
    write_text(writer, newline);
    write_value(writer, value,
                is_declared || !style_is_untyped(writer->style) ? AS_ARGUMENT : AS_UNDECLARED_ARGUMENT);
    write_text(writer, newline);
}

static bool write_member(const struct listing *listing, const struct member *member)
{
    struct writer *writer = listing->writer;
    if (!listing->as_arguments) {
        write_key(writer, member->name);
        write_value(writer, member->value, IN_DOCUMENT);
        return true;
    }
    if (member->name[0] == '\0' || strpbrk(member->name, "<>\"\n"))
        return shape_refuse(
            writer->shapes, listing->shape, KEYWORDS("properties", "required"), ERROR_UNSUPPORTED,
            "this model's format cannot write a name that is empty or holds <, >, \" or a newline");
    write_marker(writer, writer->style->key_start);
    text_write_literal(writer->out, span_of(member->name));
    write_rest_of_argument(writer, member->value, member->is_declared);
    return true;
}

static bool write_member_rule(const struct listing *listing, uint32_t index, uint32_t written)
{
    struct writer *writer = listing->writer;
    const struct member *member = listing->members[index];
    const uint32_t then = MIN(written + 1, listing->most_counted);
    if (can_close(listing, index + 1, then) || can_go_on(listing, index + 1, then)) {
        if (!write_member(listing, member)) return false;
        write_what_follows(listing, index + 1, then);
    }
    if (!member->is_always_written && can_go_on(listing, index + 1, written)) {
        write_alternative(writer, "");
        write_members_from(listing, index + 1, written);
    }
    return true;
}

static void write_repeated_extras(const struct listing *listing, uint32_t written)
{
    struct writer *writer = listing->writer;
    const uint32_t max = listing->limits.max, more = max == UNBOUNDED ? max : max - written - 1;
    buffer_printf(writer->out, " %s-x", listing->name);
    if (more > 0) {
        buffer_printf(writer->out, " (%s %s-x)", listing->comma, listing->name);
        write_repeats(writer, 0, more);
    }
    write_text(writer, listing->close);
}

static bool write_extra(const struct listing *listing, const struct extra *extra)
{
    struct writer *writer = listing->writer;
    struct terms *terms = writer->shapes->terms;
    const char *const *keywords = KEYWORDS("propertyNames", "patternProperties", "additionalProperties");
    struct term *plain =
        writer->style ? term_and(terms, extra->names, pattern_term(terms, PLAIN_NAME)) : NULL;
    if (plain && !shape_explore(writer->shapes, listing->shape, plain, keywords)) return false;
    if (listing->as_arguments) {
        if (!plain || !plain->state->is_live)
            return shape_refuse(writer->shapes, listing->shape, keywords, ERROR_UNSUPPORTED,
                                "this model's format cannot write such names");
        write_alternative(writer, "");
        write_marker(writer, writer->style->key_start);
        buffer_printf(writer->out, " %s", text_rule(&writer->texts, plain->state, SPELLED_BARE));
        write_rest_of_argument(writer, extra->value, false);
        return true;
    }
    if (plain && plain->state->is_live && writer->has_bare_keys) {
        write_alternative(writer, " ");
        buffer_printf(writer->out, "%s%s", text_rule(&writer->texts, plain->state, SPELLED_BARE),
                      writer->colon);
        write_value(writer, extra->value, IN_DOCUMENT);
    }
    write_alternative(writer, "");
    write_string(writer, extra->names);
    write_text(writer, writer->colon);
    write_value(writer, extra->value, IN_DOCUMENT);
    return true;
}

static bool write_extra_rule(const struct listing *listing)
{
    const struct object_shape *object = &listing->shape->object;
    buffer_printf(listing->writer->out, "%s-x ::=", listing->name);
    for (size_t i = 0; i < object->extra_count; i++)
        if (object->extras[i].value->is_live && !write_extra(listing, &object->extras[i])) return false;
    write_text(listing->writer, "\n");
    return true;
}

/* xgrammar tries every name that may come next, after each member in turn. */
static bool count_skips(const struct listing *listing, uint32_t optional_in_a_row)
{
    struct writer *writer = listing->writer;
    writer->skips += optional_in_a_row;
    if (writer->skips <= SCHEMA_MAX_OPTIONAL * (SCHEMA_MAX_OPTIONAL + 1) / 2) return true;
    const char *reason = arena_format(&writer->work->arena,
                                      "takes too long to compile: the schema passes the limit of %d optional "
                                      "properties in a row. Require some",
                                      SCHEMA_MAX_OPTIONAL);
    return shape_refuse(writer->shapes, listing->shape, KEYWORDS("properties"), ERROR_UNSUPPORTED, reason);
}

static bool write_member_rules(const struct listing *listing)
{
    struct writer *writer = listing->writer;
    for (uint32_t index = 0, in_a_row = 0; index <= listing->count; index++) {
        in_a_row = index < listing->count && !listing->members[index]->is_always_written ? in_a_row + 1 : 0;
        for (uint32_t written = 0; written <= MIN(index, listing->most_counted); written++) {
            if (!work_spend(writer->work, 16)) return false;
            if (!can_go_on(listing, index, written)) continue;
            if (!count_skips(listing, in_a_row)) return false;
            buffer_printf(writer->out, "%s-m%u-%u ::=", listing->name, index, written);
            if (index == listing->count)
                write_repeated_extras(listing, written);
            else if (!write_member_rule(listing, index, written))
                return false;
            write_text(writer, "\n");
        }
    }
    return !listing->has_extras || write_extra_rule(listing);
}

bool write_object(struct writer *writer, const struct shape *shape, bool as_arguments, const char *name)
{
    struct listing listing = {.writer = writer, .shape = shape, .name = name, .as_arguments = as_arguments};
    listing.comma = as_arguments ? "" : writer->comma;
    listing.close = as_arguments ? " \"\"" : writer->pad[0] ? " ws \"}\"" : " \"}\"";
    list_members(&listing);
    const bool has_members = can_go_on(&listing, 0, 0);
    const char *open = as_arguments ? "" : writer->pad[0] && has_members ? " \"{\" ws" : " \"{\"";
    if (listing.needed[0] == 0 && shape->object.count.min == 0) {
        write_alternative(writer, open);
        write_text(writer, as_arguments ? " \"\"" : " \"}\"");
    }
    if (has_members) {
        write_alternative(writer, open);
        write_members_from(&listing, 0, 0);
    }
    write_text(writer, "\n");
    return write_member_rules(&listing);
}
