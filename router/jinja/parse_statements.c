/* Statements. Each rule starts after its tag's name, and ends before the last tag's closing. */
#include "common/numbers.h"
#include "router/jinja/parser.h"

static struct node *parse_statement(struct parser *parser);

static bool ends_body(const struct lexeme *lexeme)
{
    if (lexeme->kind != LEXEME_BLOCK_OPEN) return lexeme->kind == LEXEME_END;
    const struct lexeme *name = lexeme + 1;
    return lexeme_is(name, "else") || lexeme_is(name, "elif") ||
           span_starts_with(name->source, span_of("end"));
}

static struct node *parse_statements(struct parser *parser)
{
    struct node *statements = NULL;
    for (struct node **end = &statements; !ends_body(parser->next); end = &(*end)->next)
        *end = parser_descend(parser, parse_statement);
    return statements;
}

/* From the closing of one tag up to the name in the tag that ends the body. */
static struct node *parse_body(struct parser *parser)
{
    parser_accept(parser, ":");
    parser_expect(parser, "%}");
    struct node *body = parse_statements(parser);
    parser_accept(parser, "{%");
    return body;
}

/* A body with variables of its own. An `if` around it excuses no unknown filter within. */
static struct node *parse_inner_body(struct parser *parser)
{
    const struct node *unknown = parser->unknown;
    parser->unknown = NULL;
    struct node *body = parse_body(parser);
    parser_refuse_unknown(parser);
    parser->unknown = unknown;
    return body;
}

/* A body that becomes a value, which a loop outside it therefore cannot be left from. */
static struct node *parse_closed_body(struct parser *parser, const char *ending)
{
    const bool in_loop = parser->in_loop;
    parser->in_loop = false;
    struct node *body = parse_inner_body(parser);
    parser->in_loop = in_loop;
    parser_expect(parser, ending);
    return body;
}

static struct node *parse_if(struct parser *parser)
{
    const struct node *unknown = parser->unknown;
    struct node *first = NULL, **place = &first;
    do {
        struct node *branch = *place = parser_node(parser, NODE_IF, NULL);
        branch->condition = parse_tuple(parser, parse_or);
        branch->body = parse_body(parser);
        place = &branch->otherwise;
    } while (parser_accept(parser, "elif"));
    if (parser_accept(parser, "else")) *place = parse_body(parser);
    parser_expect(parser, "endif");
    parser->unknown = unknown;
    return first;
}

static void check_target(struct parser *parser, const struct node *target)
{
    if (target->kind != NODE_TUPLE && target->kind != NODE_VARIABLE)
        parser_fail(parser, ERROR_INVALID, "only a name can be assigned to");
    for (const struct node *item = target->items; item && !parser->failed; item = item->next)
        check_target(parser, item);
}

static struct node *parse_target(struct parser *parser)
{
    struct node *target = parse_primary(parser);
    check_target(parser, target);
    return target;
}

static struct node *parse_set_target(struct parser *parser)
{
    struct node *target = parse_target(parser);
    if (target->kind != NODE_VARIABLE || !parser_accept(parser, ".")) return target;
    target = parser_node(parser, NODE_ATTRIBUTE, target);
    target->name = parser_expect_name(parser);
    return target;
}

static struct node *parse_for(struct parser *parser)
{
    struct node *loop = parser_node(parser, NODE_FOR, NULL);
    loop->target = parse_tuple(parser, parse_target);
    parser_expect(parser, "in");
    loop->subject = parse_tuple(parser, parse_or);
    if (parser_accept(parser, "if")) loop->condition = parse_expression(parser);
    if (parser_accept(parser, "recursive"))
        loop->subject = parser_lacking(parser, "kind of loop", span_of("recursive"));
    const bool in_loop = parser->in_loop;
    parser->in_loop = true;
    loop->body = parse_inner_body(parser);
    parser->in_loop = in_loop;
    if (parser_accept(parser, "else")) loop->otherwise = parse_inner_body(parser);
    parser_expect(parser, "endfor");
    return loop;
}

static struct node *parse_capture(struct parser *parser, bool has_filter, const char *ending)
{
    struct node *capture = parser_node(parser, NODE_CAPTURE, NULL);
    for (struct node **end = &capture->items; has_filter; end = &(*end)->next) {
        *end = parse_filter(parser, NULL);
        has_filter = parser_accept(parser, "|");
    }
    capture->body = parse_closed_body(parser, ending);
    return capture;
}

static struct node *parse_set(struct parser *parser)
{
    struct node *set = parser_node(parser, NODE_SET, NULL);
    set->target = parse_tuple(parser, parse_set_target);
    set->subject = parser_accept(parser, "=") ? parse_tuple(parser, parse_expression)
                                              : parse_capture(parser, parser_accept(parser, "|"), "endset");
    return set;
}

static struct node *parse_filter_block(struct parser *parser)
{
    return parser_node(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"));
}

static struct node *parse_parameter(struct parser *parser)
{
    struct node *parameter = parser_node(parser, NODE_NAMED, NULL);
    parameter->name = parser_expect_name(parser);
    if (parser_accept(parser, "=")) parameter->operand = parse_expression(parser);
    return parameter;
}

static struct node *parse_macro(struct parser *parser)
{
    struct node *macro = parser_node(parser, NODE_MACRO, NULL);
    macro->name = parser_expect_name(parser);
    parser_expect(parser, "(");
    macro->items = parse_list(parser, parse_parameter, ")");
    const bool in_macro = parser->in_macro;
    parser->in_macro = true;
    macro->body = parse_closed_body(parser, "endmacro");
    parser->in_macro = in_macro;
    return macro;
}

static struct node *parse_with(struct parser *parser)
{
    struct node *scope = parser_node(parser, NODE_SCOPE, NULL);
    for (struct node **end = &scope->items; parser->next->kind == LEXEME_NAME; end = &(*end)->next) {
        *end = parser_node(parser, NODE_SET, NULL);
        (*end)->target = parse_target(parser);
        parser_expect(parser, "=");
        (*end)->subject = parse_expression(parser);
        if (!parser_accept(parser, ",")) break;
    }
    scope->body = parse_inner_body(parser);
    parser_expect(parser, "endwith");
    return scope;
}

/* For training, transformers notes where this text lies. It prints as it is. */
static struct node *parse_generation(struct parser *parser)
{
    struct node *scope = parser_node(parser, NODE_SCOPE, NULL);
    scope->body = parse_closed_body(parser, "endgeneration");
    return scope;
}

static struct node *parse_loop_control(struct parser *parser)
{
    const bool is_break = lexeme_is(parser->next - 1, "break");
    if (!parser->in_loop)
        parser_fail(parser, ERROR_INVALID, "%s outside a loop", is_break ? "break" : "continue");
    return parser_node(parser, is_break ? NODE_BREAK : NODE_CONTINUE, NULL);
}

static struct node *parse_tag(struct parser *parser)
{
    static const struct {
        const char *name;
        parse_rule *parse;
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"generation", parse_generation},
        {"break", parse_loop_control},
        {"continue", parse_loop_control},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        if (parser_accept(parser, tags[i].name)) return tags[i].parse(parser);
    parser_refuse(parser, "tag", parser_expect_name(parser));
    return parser_constant(parser, UNDEFINED);
}

static struct node *parse_statement(struct parser *parser)
{
    const struct lexeme *first = parser->next++;
    if (first->kind == LEXEME_TEXT)
        return parser_node(parser, NODE_PRINT,
                           parser_constant(parser, value_string(unmarked(first->source))));
    const bool is_block = first->kind == LEXEME_BLOCK_OPEN;
    struct node *statement =
        is_block ? parse_tag(parser) : parser_node(parser, NODE_PRINT, parse_tuple(parser, parse_expression));
    parser_expect(parser, is_block ? "%}" : "}}");
    statement->line = first->line;
    return statement;
}

struct node *parse_template(struct parser *parser)
{
    struct node *statements = parse_statements(parser);
    if (parser_accept(parser, "{%"))
        parser_fail(parser, ERROR_INVALID, "%.*s belongs to no open block",
                    SPAN_EXCERPT(parser->next->source));
    parser_refuse_unknown(parser);
    return statements;
}
