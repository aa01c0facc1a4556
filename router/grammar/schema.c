/* A schema is read into nodes, those are merged into shapes, and the shapes are written as rules. */
#include "router/grammar/schema.h"

#include "common/check.h"
#include "common/numbers.h"
#include "common/utf8.h"
#include "router/grammar/schema/pattern.h"
#include "router/grammar/schema/rules.h"

/* Once the work is exhausted, any other error may be a mere consequence. */
static struct json_object *finish(struct work *work, struct buffer *rules, bool ok, struct error *err)
{
    if (work->exhausted)
        ok = error_set(err, ERROR_INVALID,
                       "too large or intricate: converting it passes the limit of %d steps or %d MiB",
                       SCHEMA_MAX_STEPS, SCHEMA_MAX_MEMORY >> 20);
    struct json_object *format = NULL;
    if (ok) {
        format = json_object_new_object();
        json_object_object_add(format, "type", json_object_new_string("grammar"));
        json_object_object_add(format, "grammar", json_object_new_string_len(rules->data, (int)rules->size));
    }
    buffer_free(rules);
    arena_free(&work->arena);
    return format;
}

static struct json_object *parse_schema(struct span text, bool is_object, struct error *err)
{
    if ((text.size == 0 && is_object) || span_is(text, "true")) return json_object_new_object();
    if (span_is(text, "false")) return json_object_new_boolean(false);
    if (text.size > SCHEMA_MAX_BYTES) {
        error_set(err, ERROR_INVALID, "%zu bytes, but the limit is %d", text.size, SCHEMA_MAX_BYTES);
        return NULL;
    }
    if (!json_holds_lone_surrogate(text)) return json_parse_object(text, err);
    error_set(err, ERROR_INVALID, "holds half of a surrogate pair, which is no character");
    return NULL;
}

/* A node that is in no document, and allows just these types. */
static struct node *node_of_types(struct document *document, unsigned types)
{
    struct node *node = node_at(document, NULL, NULL, NULL, NULL);
    node->progress = NODE_READ;
    node->asserts = node->has_type = true;
    node->types = types;
    return node;
}

static struct term *allowed_text(struct terms *terms, const struct style *style)
{
    struct term *markers = terms->nothing;
    for (size_t i = 0; style && i < COUNT_OF(style->forbidden) && style->forbidden[i]; i++)
        markers =
            term_or(terms, markers,
                    term_then(terms, term_literal(terms, span_of(style->forbidden[i])), terms->anything));
    return term_not(terms, term_then(terms, terms->anything, markers));
}

static bool convert(struct work *work, struct json_object *json, const struct schema_options *options,
                    struct buffer *out, struct error *err)
{
    const struct style *style = options->style ? style_named(options->style) : NULL;
    if (options->style && !style)
        return error_set(err, ERROR_UNSUPPORTED, "arguments cannot be enforced in the style %s",
                         options->style);
    CHECK(!style || options->is_object);
    struct terms terms;
    terms_begin(&terms, work);
    struct document document = {.terms = &terms, .err = err};
    document.root = node_at(&document, json, NULL, NULL, NULL);
    struct shapes shapes = {.document = &document,
                            .terms = &terms,
                            .allowed_text = allowed_text(&terms, style),
                            .only_strings = node_of_types(&document, TYPE_STRING),
                            .no_value = node_of_types(&document, 0)};
    struct node *nodes[] = {document.root, node_of_types(&document, TYPE_OBJECT)};
    struct shape *root = shapes_build(&shapes, (struct nodes){nodes, options->is_object ? 2 : 1});
    return root && !work->exhausted && rules_write(&shapes, root, style, options, out);
}

struct json_object *schema_format(struct span schema, struct schema_options options, struct error *err)
{
    struct json_object *json = parse_schema(schema, options.is_object, err);
    if (!json) return NULL;
    struct work work = {0};
    struct buffer rules = {0};
    const bool ok = convert(&work, json, &options, &rules, err);
    json_object_put(json);
    if (options.steps) *options.steps += work.exhausted ? SCHEMA_MAX_STEPS : work.steps;
    return finish(&work, &rules, ok, err);
}

static bool convert_regex(struct work *work, struct span text, struct buffer *out, struct error *err)
{
    struct terms terms;
    struct pattern pattern;
    terms_begin(&terms, work);
    if (!utf8_valid(text)) return error_set(err, ERROR_INVALID, "not valid UTF-8");
    if (!pattern_read(&terms, text, PATTERN_WHOLE, &pattern, err)) return false;
    struct state *start = automaton_explore(&terms, pattern.certain);
    if (!start)
        return error_set(err, ERROR_UNSUPPORTED, "takes more than the limit of %d states", SCHEMA_MAX_STATES);
    if (terms.breadth > SCHEMA_MAX_BREADTH)
        return error_set(err, ERROR_UNSUPPORTED,
                         "takes too long to compile: it passes the limit of %d in breadth",
                         SCHEMA_MAX_BREADTH);
    if (!start->is_live) return error_set(err, ERROR_INVALID, "no text matches it");
    struct text_writer writer = {.terms = &terms};
    buffer_printf(out, "root ::= %s\n", text_rule(&writer, start, SPELLED_BARE));
    text_finish(&writer, out);
    return true;
}

struct json_object *regex_format(struct span pattern, struct error *err)
{
    struct work work = {0};
    struct buffer rules = {0};
    const bool ok = convert_regex(&work, pattern, &rules, err);
    return finish(&work, &rules, ok, err);
}
