#include "router/jinja/parser.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/memory.h"

static void fail_at(struct parser *parser, uint32_t line, enum error_kind kind, struct span cause)
{
    /* Two, so that a rule may always look one ahead. */
    static const struct lexeme nothing[2] = {{.kind = LEXEME_END}, {.kind = LEXEME_END}};
    if (parser->failed) return;
    error_set(parser->err, kind, "line %u: %.*s", line, (int)cause.size, cause.data);
    parser->failed = true;
    parser->next = nothing;
}

void parser_fail(struct parser *parser, enum error_kind kind, const char *format, ...)
{
    char cause[sizeof parser->err->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    fail_at(parser, parser->next->line, kind, span_of(cause));
}

#define NOT_SUPPORTED "the %s '%.*s' is not supported"

void parser_refuse(struct parser *parser, const char *what, struct span name)
{
    parser_fail(parser, ERROR_UNSUPPORTED, NOT_SUPPORTED, what, SPAN_EXCERPT(name));
}

struct node *parser_lacking(struct parser *parser, const char *what, struct span name)
{
    char *message = string_format(NOT_SUPPORTED, what, SPAN_EXCERPT(name));
    struct node *node = parser_node(parser, NODE_LACKING, NULL);
    node->name = arena_copy(parser->arena, span_of(message));
    free(message);
    if (!parser->first_lacking) parser->first_lacking = node;
    return node;
}

void parser_refuse_unknown(struct parser *parser)
{
    if (parser->unknown) fail_at(parser, parser->unknown->line, ERROR_UNSUPPORTED, parser->unknown->name);
}

void parser_expected(struct parser *parser, const char *what)
{
    parser_fail(parser, ERROR_INVALID, "expected %s, but found %.*s", what,
                SPAN_EXCERPT(parser->next->source));
}

bool lexeme_is(const struct lexeme *lexeme, const char *text)
{
    return lexeme->kind != LEXEME_TEXT && lexeme->kind != LEXEME_END && span_is(lexeme->source, text);
}

bool parser_accept(struct parser *parser, const char *text)
{
    if (!lexeme_is(parser->next, text)) return false;
    parser->next++;
    return true;
}

void parser_expect(struct parser *parser, const char *text)
{
    if (!parser_accept(parser, text)) parser_expected(parser, text);
}

struct span parser_expect_name(struct parser *parser)
{
    if (parser->next->kind == LEXEME_NAME) return parser->next++->source;
    parser_expected(parser, "a name");
    return span_of("");
}

struct node *parser_descend(struct parser *parser, parse_rule *rule)
{
    if (parser->depth == JINJA_MAX_NESTING)
        parser_fail(parser, ERROR_UNSUPPORTED, "nests deeper than the limit of %d", JINJA_MAX_NESTING);
    if (parser->failed) return parser_constant(parser, UNDEFINED);
    parser->depth++;
    struct node *node = rule(parser);
    parser->depth--;
    return node;
}

struct node *parser_node(struct parser *parser, enum node_kind kind, struct node *subject)
{
    struct node *node = ARENA_NEW(parser->arena, struct node);
    *node = (struct node){.kind = kind, .line = parser->next->line, .subject = subject};
    return node;
}

struct node *parser_constant(struct parser *parser, struct value value)
{
    struct node *node = parser_node(parser, NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

struct node *parse_list(struct parser *parser, parse_rule *parse_item, const char *closing)
{
    struct node *items = NULL, **end = &items;
    while (!parser->failed && !lexeme_is(parser->next, closing)) {
        *end = parse_item(parser);
        while (*end) end = &(*end)->next;
        if (!parser_accept(parser, ",")) break;
    }
    parser_expect(parser, closing);
    return items;
}

static bool ends_tuple(const struct lexeme *lexeme)
{
    return lexeme_is(lexeme, ")") || lexeme_is(lexeme, "%}") || lexeme_is(lexeme, "}}");
}

struct node *parse_tuple(struct parser *parser, parse_rule *parse_item)
{
    struct node *item = parse_item(parser);
    if (!lexeme_is(parser->next, ",")) return item;
    struct node *tuple = parser_node(parser, NODE_TUPLE, NULL);
    tuple->items = item;
    while (parser_accept(parser, ",") && !ends_tuple(parser->next)) item = item->next = parse_item(parser);
    return tuple;
}
