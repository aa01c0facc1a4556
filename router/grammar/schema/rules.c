#include "router/grammar/schema/rules.h"

#include "common/numbers.h"
#include "router/grammar/schema/pattern.h"

/* A lookahead admits nothing. It spares the matcher from trying the tokens that run past a rule's end into
 * what cannot follow. `follower` uses ws twice, so xgrammar never takes that of ws to be exact. */
static const char string_rules[] =
    "string ::= \"\\\"\" chars\n"
    "escape ::= [\"\\\\/bfnrt] | \"u\" [0-9a-cA-CefEF] hex hex hex | \"u\" [dD] [0-7] hex hex"
    " | \"u\" [dD] [89abAB] hex hex \"\\\\u\" [dD] [c-fC-F] hex hex\n"
    "hex ::= [0-9a-fA-F]\n"
    "start ::= [\"{}\\[\\]0-9\\-] | \"true\" | \"false\" | \"null\"\n"
    "follower ::= [,:] ws start | ws [}\\]]\n"
    "chars ::= \"\\\"\" | [^\"\\\\\\u0000-\\u001f\\ud800-\\udfff] chars | \"\\\\\" escape chars";

/* One space, or a newline and its indentation, so that a model cannot pad for ever. */
static void write_white_space_rule(struct buffer *out, bool is_fixed)
{
    enum { MAX_SPACES = 40, MAX_TABS = 10 };
    buffer_append_string(out, "ws ::= \"\" | \" \"");
    for (int spaces = 0; !is_fixed && spaces <= MAX_SPACES; spaces++)
        buffer_printf(out, " | \"\\n%*s\"", spaces, "");
    for (int tabs = 1; !is_fixed && tabs <= MAX_TABS; tabs++)
        buffer_printf(out, " | \"\\n%.*s\"", tabs, "\t\t\t\t\t\t\t\t\t\t");
    buffer_append_string(out, " (= start)\n");
}

void write_text(struct writer *writer, const char *text)
{
    buffer_append_string(writer->out, text);
}

void write_marker(struct writer *writer, const char *marker)
{
    style_write_marker(writer->out, writer->options, marker);
}

void write_repeats(struct writer *writer, uint32_t min, uint32_t max)
{
    if (max != UNBOUNDED)
        buffer_printf(writer->out, "{%u,%u}", min, max);
    else if (min > 0)
        buffer_printf(writer->out, "{%u,}", min);
    else
        write_text(writer, "*");
}

void write_string(struct writer *writer, struct term *term)
{
    if (writer->has_bare_keys) {
        write_marker(writer, writer->style->string_start);
        buffer_printf(writer->out, " %s", text_rule(&writer->texts, term->state, SPELLED_MARKED));
    } else if (term == writer->shapes->terms->anything) {
        write_text(writer, " string");
    } else {
        buffer_printf(writer->out, " %s", text_quoted_rule(&writer->texts, term->state));
    }
}

static void write_string_constant(struct writer *writer, struct span text)
{
    if (writer->has_bare_keys) {
        write_marker(writer, writer->style->string_start);
        text_write_literal(writer->out, text);
        write_marker(writer, writer->style->value_end);
        return;
    }
    struct buffer quoted = {0};
    json_write_string(&quoted, text);
    text_write_literal(writer->out, buffer_span(&quoted));
    buffer_free(&quoted);
}

void write_key(struct writer *writer, const char *name)
{
    struct terms *terms = writer->shapes->terms;
    if (writer->has_bare_keys && term_matches(terms, pattern_term(terms, PLAIN_NAME), span_of(name)))
        text_write_literal(writer->out, span_of(name));
    else
        write_string_constant(writer, span_of(name));
    write_text(writer, writer->colon);
}

static void write_constant_array(struct writer *writer, struct json_object *array)
{
    write_text(writer, " \"[\"");
    for (size_t i = 0; i < json_object_array_length(array); i++) {
        write_text(writer, i > 0 ? writer->comma : writer->pad);
        write_constant(writer, json_object_array_get_idx(array, i));
    }
    buffer_printf(writer->out, "%s \"]\"", json_object_array_length(array) > 0 ? writer->pad : "");
}

static void write_constant_object(struct writer *writer, struct json_object *object)
{
    size_t count = 0;
    write_text(writer, " \"{\"");
    json_object_object_foreach(object, name, value) {
        write_text(writer, count++ > 0 ? writer->comma : writer->pad);
        write_key(writer, name);
        write_constant(writer, value);
    }
    buffer_printf(writer->out, "%s \"}\"", count > 0 ? writer->pad : "");
}

void write_constant(struct writer *writer, struct json_object *value)
{
    long double number;
    if (json_object_is_type(value, json_type_string)) {
        write_string_constant(writer, json_span(value));
    } else if (json_object_is_type(value, json_type_array)) {
        write_constant_array(writer, value);
    } else if (json_object_is_type(value, json_type_object)) {
        write_constant_object(writer, value);
    } else if (json_object_is_type(value, json_type_double) && number_read(value, &number)) {
        write_text(writer, " \"");
        json_write_double(writer->out, (double)number); /* json-c would repeat a text such as "1.". */
        write_text(writer, "\"");
    } else {
        text_write_literal(writer->out, span_of(json_object_to_json_string(value)));
    }
}

void write_value(struct writer *writer, struct shape *shape, enum setting setting)
{
    if (setting == IN_DOCUMENT && shape->written_types == TYPE_STRING) {
        write_string(writer, shape->string);
        return;
    }
    const char **name = &writer->names[shape->id * SETTINGS + setting];
    if (!*name && setting == IN_DOCUMENT && shape->written_types && !(shape->written_types & ~TYPE_NUMBER)) {
        *name = text_rule(&writer->texts, shape->number->state, SPELLED_BARE);
    } else if (!*name) {
        *name = arena_format(&writer->work->arena, "v%zu", writer->unwritten_count);
        *WORK_PUSH(writer->work, writer->unwritten, writer->unwritten_count) =
            (struct unwritten){shape, setting};
    }
    write_text(writer, " ");
    write_text(writer, *name);
}

/* The items of the prefix, or else the first, have a rule each for what follows them. */
static size_t single_items(const struct array_shape *array)
{
    return MIN(MAX(array->prefix_count, 1), array->most_written);
}

static void write_array_rules(struct writer *writer, const struct array_shape *array, const char *name)
{
    for (size_t count = 1; count <= single_items(array); count++) {
        buffer_printf(writer->out, "%s-%zu ::=", name, count);
        if (count < single_items(array)) {
            write_text(writer, writer->comma);
            write_value(writer, array->prefix[count], IN_DOCUMENT);
            buffer_printf(writer->out, " %s-%zu%s", name, count + 1, count < array->count.min ? "\n" : " |");
            if (count < array->count.min) continue;
        } else if (count < array->most_written) {
            const uint32_t most = array->most_written;
            buffer_printf(writer->out, " (%s", writer->comma);
            write_value(writer, array->rest, IN_DOCUMENT);
            write_text(writer, ")");
            write_repeats(writer, (uint32_t)(MAX(array->count.min, count) - count),
                          most == UNBOUNDED ? most : (uint32_t)(most - count));
        }
        buffer_printf(writer->out, "%s \"]\"\n", writer->pad);
    }
}

void write_alternative(struct writer *writer, const char *text)
{
    text_begin_alternative(writer->out);
    write_text(writer, text);
}

static void write_array(struct writer *writer, const struct array_shape *array, const char *name)
{
    if (array->count.min == 0) {
        write_alternative(writer, " \"[\"");
        buffer_printf(writer->out, "%s \"]\"", array->most_written > 0 ? writer->pad : "");
    }
    if (array->most_written == 0) return;
    write_alternative(writer, " \"[\"");
    write_text(writer, writer->pad);
    write_value(writer, array_item(array, 0), IN_DOCUMENT);
    buffer_printf(writer->out, " %s-1", name);
}

static void write_scalars(struct writer *writer, const struct shape *shape, bool with_strings)
{
    for (size_t i = 0; i < shape->value_count; i++) {
        if (!with_strings && json_object_is_type(shape->values[i], json_type_string)) continue;
        write_alternative(writer, "");
        write_constant(writer, shape->values[i]);
    }
    if (shape->written_types & TYPE_NULL) write_alternative(writer, " \"null\"");
    if (shape->written_types & TYPE_BOOLEAN) write_alternative(writer, " \"true\" | \"false\"");
    if (shape->written_types & TYPE_NUMBER) {
        write_alternative(writer, " ");
        write_text(writer, text_rule(&writer->texts, shape->number->state, SPELLED_BARE));
    }
    if (with_strings && (shape->written_types & TYPE_STRING)) {
        write_alternative(writer, "");
        write_string(writer, shape->string);
    }
}

static bool write_rules(struct writer *writer, struct shape *shape, enum setting setting)
{
    const char *name = writer->names[shape->id * SETTINGS + setting];
    buffer_printf(writer->out, "%s ::=", name);
    if (setting == AS_ARGUMENT || setting == AS_UNDECLARED_ARGUMENT)
        return write_argument(writer, shape, setting);
    if (setting == AS_ARGUMENTS && shape->has_values)
        return shape_refuse(writer->shapes, shape, KEYWORDS("const", "enum"), ERROR_UNSUPPORTED,
                            "cannot be enforced for all arguments at once in this model's format");
    for (size_t i = 0; i < shape->branch_count; i++) {
        if (!shape->branches[i]->is_live) continue;
        write_alternative(writer, "");
        write_value(writer, shape->branches[i], setting);
    }
    write_scalars(writer, shape, setting != WITHOUT_STRINGS);
    if (shape->written_types & TYPE_ARRAY) write_array(writer, &shape->array, name);
    if (!(shape->written_types & TYPE_OBJECT))
        write_text(writer, "\n");
    else if (!write_object(writer, shape, setting == AS_ARGUMENTS, name))
        return false;
    if (shape->written_types & TYPE_ARRAY) write_array_rules(writer, &shape->array, name);
    return true;
}

/* What follows a string that stands alone is not known here. */
static bool may_be_string(struct writer *writer, struct shape *root)
{
    const struct leaves leaves = shape_leaves(writer->work, root);
    for (size_t i = 0; i < leaves.count; i++)
        if (leaves.items[i]->written_types & TYPE_STRING) return true;
    return false;
}

static void begin_writing(struct writer *writer, struct shape *root)
{
    const bool is_fixed = writer->options->fixed_whitespace;
    writer->has_bare_keys = writer->style && !writer->style->key_start;
    writer->pad = writer->has_bare_keys || is_fixed ? "" : " ws";
    writer->comma = writer->has_bare_keys ? " \",\"" : is_fixed ? " \", \"" : " \",\" ws";
    writer->colon = writer->has_bare_keys ? " \":\"" : is_fixed ? " \": \"" : " \":\" ws";
    writer->names = ARENA_ARRAY(&writer->work->arena, const char *, writer->shapes->count *SETTINGS);
    writer->texts.terms = writer->shapes->terms;
    writer->texts.lookahead = may_be_string(writer, root) ? "" : " (= follower)";
    if (writer->style) {
        struct buffer marker = {0};
        style_write_marker(&marker, writer->options, writer->style->value_end);
        writer->texts.marker = arena_copy(&writer->work->arena, buffer_span(&marker)).data;
        writer->texts.marker_opens_line = writer->style->value_end[0] == '\n';
        buffer_free(&marker);
    }
    write_white_space_rule(writer->out, is_fixed);
    buffer_printf(writer->out, "%s%s\n", string_rules, writer->texts.lookahead);
}

bool rules_write(struct shapes *shapes, struct shape *root, const struct style *style,
                 const struct schema_options *options, struct buffer *out)
{
    struct writer writer = {
        .shapes = shapes, .work = shapes->terms->work, .style = style, .options = options, .out = out};
    begin_writing(&writer, root);
    write_text(&writer, "root ::=");
    write_value(&writer, root, style && style->key_start ? AS_ARGUMENTS : IN_DOCUMENT);
    write_text(&writer, "\n");
    bool ok = true;
    for (size_t i = 0; ok && i < writer.unwritten_count; i++) {
        const size_t start = out->size;
        ok = write_rules(&writer, writer.unwritten[i].shape, writer.unwritten[i].setting) &&
             work_spend(writer.work, out->size - start);
    }
    text_finish(&writer.texts, out);
    return ok;
}
