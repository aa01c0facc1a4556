/* Literals and variables, and what may follow them: attributes, subscripts, calls, filters and tests.
 * What the engine lacks becomes a node that fails if it is reached. */
#include "common/numbers.h"
#include "router/jinja/parser.h"

static bool is_one_of(struct span name, const char *const *words, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (span_is(name, words[i])) return true;
    return false;
}

static struct node *parse_name(struct parser *parser)
{
    static const char *const macro_variables[] = {"varargs", "kwargs", "caller"};
    const struct span name = parser_expect_name(parser);
    if (span_is(name, "true") || span_is(name, "True")) return parser_constant(parser, value_boolean(true));
    if (span_is(name, "false") || span_is(name, "False"))
        return parser_constant(parser, value_boolean(false));
    if (span_is(name, "none") || span_is(name, "None")) return parser_constant(parser, NONE);
    if (parser->in_macro && is_one_of(name, macro_variables, COUNT_OF(macro_variables)))
        return parser_lacking(parser, "macro variable", name);
    struct name_list *mention = ARENA_NEW(parser->arena, struct name_list);
    *mention = (struct name_list){name, parser->variables};
    parser->variables = mention;
    struct node *variable = parser_node(parser, NODE_VARIABLE, NULL);
    variable->name = name;
    return variable;
}

/* Strings side by side are one string. */
static struct node *parse_literal(struct parser *parser)
{
    if (parser->next->value.kind != VALUE_STRING) return parser_constant(parser, parser->next++->value);
    struct buffer joined = {0};
    for (; parser->next->value.kind == VALUE_STRING; parser->next++)
        buffer_append(&joined, marked_span(parser->next->value.text));
    const struct span text = arena_copy(parser->arena, buffer_span(&joined));
    buffer_free(&joined);
    return parser_constant(parser, value_string(unmarked(text)));
}

static struct node *parse_pair(struct parser *parser)
{
    struct node *key = parse_expression(parser);
    parser_expect(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static struct node *parse_collection(struct parser *parser, enum node_kind kind, parse_rule *parse_item,
                                     const char *closing)
{
    struct node *collection = parser_node(parser, kind, NULL);
    collection->items = parse_list(parser, parse_item, closing);
    return collection;
}

struct node *parse_primary(struct parser *parser)
{
    if (parser->next->kind == LEXEME_NAME) return parse_name(parser);
    if (parser->next->kind == LEXEME_LITERAL) return parse_literal(parser);
    if (parser_accept(parser, "[")) return parse_collection(parser, NODE_LIST, parse_expression, "]");
    if (parser_accept(parser, "{")) return parse_collection(parser, NODE_DICT, parse_pair, "}");
    if (!parser_accept(parser, "(")) parser_expected(parser, "an expression");
    if (parser_accept(parser, ")")) return parser_node(parser, NODE_TUPLE, NULL);
    struct node *inner = parse_tuple(parser, parse_expression);
    parser_expect(parser, ")");
    return inner;
}

static struct node *parse_argument(struct parser *parser)
{
    if (lexeme_is(parser->next, "*") || lexeme_is(parser->next, "**")) {
        struct node *spread = parser_node(parser, NODE_SPREAD, NULL);
        spread->name = parser->next++->source;
        spread->operand = parse_expression(parser);
        return spread;
    }
    if (parser->next->kind != LEXEME_NAME || !lexeme_is(parser->next + 1, "="))
        return parse_expression(parser);
    struct node *named = parser_node(parser, NODE_NAMED, NULL);
    named->name = parser_expect_name(parser);
    parser_expect(parser, "=");
    named->operand = parse_expression(parser);
    return named;
}

static struct node *parse_call(struct parser *parser, struct node *subject)
{
    static const char *const lacking[] = {"cycler", "joiner", "lipsum"};
    if (subject->kind == NODE_ATTRIBUTE && !method_exists(subject->name))
        subject = parser_lacking(parser, "method", subject->name);
    if (subject->kind == NODE_VARIABLE && is_one_of(subject->name, lacking, COUNT_OF(lacking)))
        subject = parser_lacking(parser, "function", subject->name);
    struct node *call = parser_node(parser, NODE_CALL, subject);
    call->items = parse_list(parser, parse_argument, ")");
    return call;
}

static struct node *parse_attribute(struct parser *parser, struct node *subject)
{
    const bool is_position = parser->next->value.kind == VALUE_INTEGER;
    struct node *node = parser_node(parser, is_position ? NODE_SUBSCRIPT : NODE_ATTRIBUTE, subject);
    if (is_position)
        node->operand = parse_literal(parser);
    else
        node->name = parser_expect_name(parser);
    return node;
}

static struct node *parse_bound(struct parser *parser)
{
    const bool is_left_out = lexeme_is(parser->next, ":") || lexeme_is(parser->next, "]");
    return is_left_out ? parser_constant(parser, NONE) : parse_expression(parser);
}

static struct node *parse_subscript(struct parser *parser, struct node *subject)
{
    struct node *node = parser_node(parser, NODE_SUBSCRIPT, subject);
    struct node *first = parse_bound(parser);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->items = first;
        first->next = parse_bound(parser);
        first->next->next = parser_accept(parser, ":") ? parse_bound(parser) : parser_constant(parser, NONE);
    } else {
        node->operand = first;
    }
    parser_expect(parser, "]");
    return node;
}

struct node *parse_postfixes(struct parser *parser, struct node *subject)
{
    for (;;) {
        if (parser_accept(parser, "."))
            subject = parse_attribute(parser, subject);
        else if (parser_accept(parser, "["))
            subject = parse_subscript(parser, subject);
        else if (parser_accept(parser, "("))
            subject = parse_call(parser, subject);
        else
            return subject;
    }
}

/* map, select and their like name another filter or a test in an argument, and fail by themselves if
 * they come to use one that is lacking. */
static void note_named_builtin(struct parser *parser, const struct node *filter)
{
    if (!filter->builtin || !filter->builtin->takes_rest) return;
    const struct node *argument = filter->items;
    if (argument && strstr(filter->builtin->name, "attr")) argument = argument->next;
    if (!argument || argument->value.kind != VALUE_STRING) return;
    const struct span name = marked_span(argument->value.text);
    const bool names_filter = strcmp(filter->builtin->name, "map") == 0;
    if (!(names_filter ? filter_find(name) : builtin_find(template_tests, name)))
        parser_lacking(parser, names_filter ? "filter" : "test", name);
}

static struct node *parse_builtin_name(struct parser *parser, struct node *subject, bool is_test)
{
    static const char *const jinjas_tests[] = {"escaped", "filter", "test"};
    static const char *const jinjas_filters[] = {
        "attr",      "batch",  "center",    "filesizeformat", "forceescape", "format",
        "groupby",   "pprint", "random",    "slice",          "striptags",   "truncate",
        "urlencode", "urlize", "wordcount", "wordwrap",       "xmlattr"};
    struct node *node = parser_node(parser, NODE_BUILTIN, subject);
    const struct span name = parser_expect_name(parser);
    node->builtin = is_test ? builtin_find(template_tests, name) : filter_find(name);
    if (node->builtin) return node;
    node = parser_lacking(parser, is_test ? "test" : "filter", name);
    const bool jinja_has_it = is_test ? is_one_of(name, jinjas_tests, COUNT_OF(jinjas_tests))
                                      : is_one_of(name, jinjas_filters, COUNT_OF(jinjas_filters));
    if (!jinja_has_it && !parser->unknown) parser->unknown = node;
    return node;
}

struct node *parse_filter(struct parser *parser, struct node *subject)
{
    struct node *filter = parse_builtin_name(parser, subject, false);
    if (parser_accept(parser, "(")) filter->items = parse_list(parser, parse_argument, ")");
    note_named_builtin(parser, filter);
    return filter;
}

/* A test's one argument needs no parentheses, as in `is divisibleby 3`. */
static bool starts_bare_argument(const struct lexeme *lexeme)
{
    static const char *const keywords[] = {"else", "or", "and"};
    if (lexeme->kind == LEXEME_NAME) return !is_one_of(lexeme->source, keywords, COUNT_OF(keywords));
    return lexeme->kind == LEXEME_LITERAL || lexeme_is(lexeme, "[") || lexeme_is(lexeme, "{");
}

struct node *parse_test(struct parser *parser, struct node *subject)
{
    const bool is_negated = parser_accept(parser, "not");
    struct node *test = parse_builtin_name(parser, subject, true);
    if (parser_accept(parser, "("))
        test->items = parse_list(parser, parse_argument, ")");
    else if (starts_bare_argument(parser->next))
        test->items = parse_postfixes(parser, parse_primary(parser));
    return is_negated ? parser_node(parser, NODE_NOT, test) : test;
}
