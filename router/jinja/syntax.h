/* A parsed template. Beside each kind stand the members that it uses; [brackets] mean "or NULL". */
#pragma once

#include "router/jinja/builtin.h"
#include "router/jinja/operators.h"

enum node_kind {
    NODE_CONSTANT,    /* value */
    NODE_VARIABLE,    /* name */
    NODE_LIST,        /* items */
    NODE_TUPLE,       /* items */
    NODE_DICT,        /* items: a key, its value, a key... */
    NODE_ATTRIBUTE,   /* subject.name */
    NODE_SUBSCRIPT,   /* subject[operand] */
    NODE_SLICE,       /* subject[items]: start, stop and step */
    NODE_CALL,        /* subject(items) */
    NODE_BUILTIN,     /* [subject] | builtin(items), or a test; without a subject, of a block's text */
    NODE_NAMED,       /* name=[operand]: an argument, or a parameter and its default */
    NODE_SPREAD,      /* *operand or **operand, as an argument; name is the stars */
    NODE_SIGN,        /* -subject or +subject; value is -1 or 1 */
    NODE_NOT,         /* not subject */
    NODE_AND,         /* subject and operand */
    NODE_OR,          /* subject or operand */
    NODE_OPERATION,   /* subject operation operand; in a comparison's items, without the subject */
    NODE_COMPARISON,  /* subject items, as in a < b <= c */
    NODE_CONDITIONAL, /* subject if condition else [otherwise] */
    NODE_CAPTURE,     /* The text of body, through the filters in items */
    NODE_LACKING,     /* What the engine lacks, which fails if it is reached; name is the message */

    NODE_PRINT,    /* subject */
    NODE_IF,       /* condition, body, [otherwise] */
    NODE_FOR,      /* for target in subject if [condition], body, [otherwise] */
    NODE_SET,      /* target = subject */
    NODE_MACRO,    /* name(items), body */
    NODE_SCOPE,    /* body, after the assignments in items */
    NODE_BREAK,    /* nothing */
    NODE_CONTINUE, /* nothing */
};

struct node {
    enum node_kind kind;
    enum operation operation;
    uint32_t line;
    struct span name;
    struct value value;
    const struct builtin *builtin;
    struct node *subject, *operand, *condition, *target;
    struct node *items, *body, *otherwise; /* Lists. */
    struct node *next;
};
