/* Recursive descent over the lexemes, with Jinja's grammar. After the first error the parser sees
 * only the end of the template, so that every rule unwinds without checks of its own. */
#pragma once

#include "router/jinja/lexer.h"
#include "router/jinja/syntax.h"

enum { JINJA_MAX_NESTING = 100 };

struct name_list {
    struct span name;
    const struct name_list *next;
};

/* Set the first three members, and zero the rest. */
struct parser {
    const struct lexeme *next;
    struct arena *arena;
    struct error *err;
    uint32_t depth;
    bool in_loop, in_macro;
    bool failed;
    const struct name_list *variables; /* Every mention of one. */
    const struct node *first_lacking;
    const struct node *unknown; /* A filter or test that Jinja lacks too, until an `if` excuses it. */
};

/* The statements of a whole template; see `failed`. */
struct node *parse_template(struct parser *parser);

/* Expressions. None of these returns NULL. */
struct node *parse_expression(struct parser *parser);
struct node *parse_or(struct parser *parser); /* Leaves an `if` that follows. */
struct node *parse_primary(struct parser *parser);
struct node *parse_postfixes(struct parser *parser, struct node *subject);
struct node *parse_filter(struct parser *parser, struct node *subject);
struct node *parse_test(struct parser *parser, struct node *subject);

typedef struct node *parse_rule(struct parser *parser);

/* One item, or with commas a tuple of them. */
struct node *parse_tuple(struct parser *parser, parse_rule *parse_item);

/* A list of items between commas, and the symbol that closes it. */
struct node *parse_list(struct parser *parser, parse_rule *parse_item, const char *closing);

__attribute__((format(printf, 3, 4))) void parser_fail(struct parser *parser, enum error_kind kind,
                                                       const char *format, ...);
void parser_refuse(struct parser *parser, const char *what, struct span name);

/* A node that fails the rendering which reaches it. */
struct node *parser_lacking(struct parser *parser, const char *what, struct span name);

/* Jinja refuses a template for a filter or test that it lacks, unless that stands under an `if` within
 * the same loop, macro or block. Call this where one of those ends. */
void parser_refuse_unknown(struct parser *parser);

void parser_expected(struct parser *parser, const char *what);

/* `text` is a name, a symbol or a tag's bracket. */
bool lexeme_is(const struct lexeme *lexeme, const char *text);
bool parser_accept(struct parser *parser, const char *text);
void parser_expect(struct parser *parser, const char *text);
struct span parser_expect_name(struct parser *parser);

/* Runs a rule that may lead back to itself, within the limit on nesting. */
struct node *parser_descend(struct parser *parser, parse_rule *rule);

__attribute__((returns_nonnull)) struct node *parser_node(struct parser *parser, enum node_kind kind,
                                                          struct node *subject);
struct node *parser_constant(struct parser *parser, struct value value);
