/* One value of a call, in a style where a string stands as it is between markers. */
#include "common/numbers.h"
#include "router/grammar/schema/pattern.h"
#include "router/grammar/schema/rules.h"

/* What Python's strip removes. */
#define SPACES "[\\s\\x1c-\\x1f\\x85\\xa0\\u1680\\u2000-\\u200a\\u2028\\u2029\\u202f\\u205f\\u3000]*"

static unsigned types_written(const struct shape *leaf)
{
    unsigned types = leaf->written_types;
    for (size_t i = 0; i < leaf->value_count; i++) types |= value_type(leaf->values[i]);
    return types;
}

/* Where only the schema gives types, a reader takes a text for another of them whenever it can. That value
 * might be invalid, so such a text is not written as a string. */
static struct term *unambiguous_strings(struct terms *terms, struct leaves leaves)
{
    static const struct {
        unsigned types;
        const char *pattern;
    } lookalikes[] = {
        {TYPE_NUMBER, SPACES "[-+.0-9][-+.0-9_eE]*" SPACES},
        {TYPE_BOOLEAN, SPACES "([01]|[Tt][Rr][Uu][Ee]|[Ff][Aa][Ll][Ss][Ee])" SPACES},
        {TYPE_ARRAY, "\\s*\\[[\\s\\S]*\\]\\s*"},
        {TYPE_OBJECT, "\\s*\\{[\\s\\S]*\\}\\s*"},
    };
    unsigned types = 0;
    for (size_t i = 0; i < leaves.count; i++) types |= types_written(leaves.items[i]);
    struct term *misread = terms->nothing;
    for (size_t i = 0; i < COUNT_OF(lookalikes); i++)
        if (types & lookalikes[i].types)
            misread = term_or(terms, misread, pattern_term(terms, lookalikes[i].pattern));
    return term_not(terms, misread);
}

static bool write_strings(struct writer *writer, const struct shape *leaf, struct term *unambiguous)
{
    struct terms *terms = writer->shapes->terms;
    for (size_t i = 0; i < leaf->value_count; i++) {
        struct json_object *value = leaf->values[i];
        if (value_type(value) != TYPE_STRING || !term_matches(terms, unambiguous, json_span(value))) continue;
        write_alternative(writer, "");
        write_marker(writer, writer->style->string_start);
        text_write_literal(writer->out, json_span(value));
        write_marker(writer, writer->style->value_end);
    }
    if (!(leaf->written_types & TYPE_STRING)) return true;
    struct term *strings = term_and(terms, leaf->string, unambiguous);
    if (!shape_explore(writer->shapes, leaf, strings,
                       KEYWORDS("maxLength", "pattern", "minLength", "format")))
        return false;
    if (!strings->state->is_live) return true;
    write_alternative(writer, "");
    write_marker(writer, writer->style->string_start);
    buffer_printf(writer->out, " %s", text_rule(&writer->texts, strings->state, SPELLED_MARKED));
    return true;
}

static void write_python_words(struct writer *writer, const struct shape *leaf)
{
    const char *words[] = {leaf->written_types & TYPE_BOOLEAN ? " (\"True\" | \"False\")" : NULL,
                           leaf->written_types & TYPE_NULL ? " \"None\"" : NULL};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (!words[i]) continue;
        write_alternative(writer, "");
        write_marker(writer, writer->style->value_start);
        write_text(writer, words[i]);
        write_marker(writer, writer->style->value_end);
    }
}

bool write_argument(struct writer *writer, struct shape *shape, enum setting setting)
{
    struct terms *terms = writer->shapes->terms;
    const bool is_untyped = style_is_untyped(writer->style);
    /* Under a schema that allows all, every text is already a string. */
    const bool only_strings = setting == AS_UNDECLARED_ARGUMENT || (is_untyped && shape->parts.count == 0);
    const struct leaves leaves = shape_leaves(writer->work, shape);
    struct term *unambiguous =
        is_untyped && !only_strings ? unambiguous_strings(terms, leaves) : terms->anything;
    const size_t start = writer->out->size;
    for (size_t i = 0; i < leaves.count; i++) {
        struct shape *leaf = leaves.items[i];
        if (!write_strings(writer, leaf, unambiguous)) return false;
        const unsigned types = types_written(leaf);
        if (only_strings || types == TYPE_STRING) continue;
        write_alternative(writer, "");
        write_marker(writer, writer->style->value_start);
        write_value(writer, leaf, types & TYPE_STRING ? WITHOUT_STRINGS : IN_DOCUMENT);
        write_marker(writer, writer->style->value_end);
        if (writer->style->has_python_words) write_python_words(writer, leaf);
    }
    const bool has_alternative = writer->out->size > start;
    write_text(writer, "\n");
    return has_alternative ||
           shape_refuse(
               writer->shapes, shape, KEYWORDS("type", "enum", "const", "anyOf", "oneOf"), ERROR_UNSUPPORTED,
               "in this model's format, an argument that is not among the properties must be a string");
}
