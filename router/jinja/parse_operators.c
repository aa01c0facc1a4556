/* Expressions, from the operators that bind least to those that bind most. */
#include "router/jinja/parser.h"

static struct node *make_operation(struct parser *parser, enum operation operation, struct node *subject,
                                   struct node *operand)
{
    struct node *node = parser_node(parser, NODE_OPERATION, subject);
    node->operation = operation;
    node->operand = operand;
    return node;
}

/* Takes one of the operators from `first` to `last`, if one is next. */
static bool accept_operator(struct parser *parser, enum operation first, enum operation last,
                            enum operation *found)
{
    for (*found = first; *found <= last; ++*found)
        if (parser_accept(parser, operator_symbol(*found))) return true;
    return false;
}

static struct node *parse_chain(struct parser *parser, enum operation first, enum operation last,
                                parse_rule *parse_operand)
{
    struct node *node = parse_operand(parser);
    for (enum operation found; accept_operator(parser, first, last, &found);) {
        if (found == OPERATOR_REMAINDER && node->value.kind == VALUE_STRING)
            node = parser_lacking(parser, "formatting operator", span_of("%"));
        node = make_operation(parser, found, node, parse_operand(parser));
    }
    return node;
}

static struct node *parse_signed(struct parser *parser)
{
    const bool is_negative = parser_accept(parser, "-");
    if (!is_negative && !parser_accept(parser, "+")) return parse_postfixes(parser, parse_primary(parser));
    struct node *node = parser_node(parser, NODE_SIGN, parser_descend(parser, parse_signed));
    node->value = value_integer(is_negative ? -1 : 1);
    return node;
}

static struct node *parse_filtered(struct parser *parser)
{
    struct node *node = parse_signed(parser);
    for (;;) {
        if (parser_accept(parser, "|"))
            node = parse_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else
            return node;
    }
}

static struct node *parse_power(struct parser *parser)
{
    return parse_chain(parser, OPERATOR_POWER, OPERATOR_POWER, parse_filtered);
}

static struct node *parse_product(struct parser *parser)
{
    return parse_chain(parser, OPERATOR_MULTIPLY, OPERATOR_REMAINDER, parse_power);
}

static struct node *parse_concatenation(struct parser *parser)
{
    return parse_chain(parser, OPERATOR_CONCATENATE, OPERATOR_CONCATENATE, parse_product);
}

static struct node *parse_sum(struct parser *parser)
{
    return parse_chain(parser, OPERATOR_ADD, OPERATOR_SUBTRACT, parse_concatenation);
}

static bool accept_comparison(struct parser *parser, enum operation *found)
{
    if (!lexeme_is(parser->next, "not") || !lexeme_is(parser->next + 1, "in"))
        return accept_operator(parser, OPERATOR_EQUAL, OPERATOR_IN, found);
    parser->next += 2;
    *found = OPERATOR_NOT_IN;
    return true;
}

static struct node *parse_comparison(struct parser *parser)
{
    struct node *subject = parse_sum(parser), *links = NULL, **end = &links;
    for (enum operation found; accept_comparison(parser, &found); end = &(*end)->next)
        *end = make_operation(parser, found, NULL, parse_sum(parser));
    if (!links) return subject;
    struct node *comparison = parser_node(parser, NODE_COMPARISON, subject);
    comparison->items = links;
    return comparison;
}

static struct node *parse_not(struct parser *parser)
{
    if (!parser_accept(parser, "not")) return parse_comparison(parser);
    return parser_node(parser, NODE_NOT, parser_descend(parser, parse_not));
}

static struct node *parse_logic(struct parser *parser, const char *word, enum node_kind kind,
                                parse_rule *parse_operand)
{
    struct node *node = parse_operand(parser);
    while (parser_accept(parser, word)) {
        node = parser_node(parser, kind, node);
        node->operand = parse_operand(parser);
    }
    return node;
}

static struct node *parse_and(struct parser *parser)
{
    return parse_logic(parser, "and", NODE_AND, parse_not);
}

struct node *parse_or(struct parser *parser)
{
    return parse_logic(parser, "or", NODE_OR, parse_and);
}

static struct node *parse_conditional(struct parser *parser)
{
    const struct node *unknown = parser->unknown;
    struct node *node = parse_or(parser);
    while (parser_accept(parser, "if")) {
        node = parser_node(parser, NODE_CONDITIONAL, node);
        node->condition = parse_or(parser);
        if (parser_accept(parser, "else")) node->otherwise = parse_expression(parser);
        parser->unknown = unknown;
    }
    return node;
}

struct node *parse_expression(struct parser *parser)
{
    return parser_descend(parser, parse_conditional);
}
