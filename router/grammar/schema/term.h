/* Regular languages over code points, closed under intersection and complement, so that all that a schema
 * asks of one string or number becomes one term. Terms that are built alike are one object, and what is left
 * of a term after a character (its derivative) is a term, so they also are the states of an automaton. */
#pragma once

#include "router/grammar/schema/work.h"

enum { LAST_CHARACTER = 0x10ffff, MAX_COUNT = 1000000000 };
#define UNBOUNDED UINT32_MAX

/* A bit for each ASCII character. */
typedef unsigned __int128 ascii_set;

static inline ascii_set ascii_range(uint32_t first, uint32_t last)
{
    if (first > 127) return 0;
    return (~(ascii_set)0 << first) & (~(ascii_set)0 >> (last < 127 ? 127 - last : 0));
}

enum term_kind {
    TERM_NOTHING,
    TERM_EMPTY,
    TERM_SET, /* One character. */
    TERM_THEN,
    TERM_OR,
    TERM_AND,
    TERM_NOT,
    TERM_REPEAT,
    TERM_MULTIPLE, /* The digits of a multiple before its point, */
    TERM_DECIMALS, /* and those after it. */
};

/* Each character from `first` to `last` leaves `rest`. */
struct edge {
    uint32_t first, last;
    struct term *rest;
};

/* In ascending order. */
struct edges {
    struct edge *items;
    size_t count;
};

struct term {
    enum term_kind kind;
    uint32_t id; /* Counts up from 0, so it follows from the schema alone. */
    struct term *left, *right;
    uint32_t min, max;                   /* Of a repeat. */
    uint32_t modulus, remainder, places; /* Of a multiple. */

    bool is_nullable;
    uint32_t shortest, longest; /* Bounds on the length of its texts, and */
    ascii_set may_hold;         /* on their characters. Neither need be tight. */

    bool has_edges;
    struct edges edges;
    struct state *state; /* For automaton.c. */
};

/* For a language that is known only roughly: the texts that are in it, and those that may be. */
struct pattern {
    struct term *certain, *possible;
};

struct terms {
    struct work *work;
    struct table compounds, sets;
    uint32_t count;
    struct term *nothing, *empty, *any_character, *anything;
    uint64_t breadth;             /* For automaton.c. */
    struct table own_patterns;    /* For pattern.c. */
    struct pattern shorthands[4]; /* For shorthand.c. */
};

void terms_begin(struct terms *terms, struct work *work);

struct term *term_range(struct terms *terms, uint32_t first, uint32_t last);
struct term *term_literal(struct terms *terms, struct span text);
struct term *term_then(struct terms *terms, struct term *first, struct term *second);
struct term *term_or(struct terms *terms, struct term *a, struct term *b);
struct term *term_and(struct terms *terms, struct term *a, struct term *b);
struct term *term_not(struct terms *terms, struct term *term);
struct term *term_repeat(struct terms *terms, struct term *term, uint32_t min, uint32_t max);

/* Any one character that is not in `set`. */
struct term *term_other_character(struct terms *terms, struct term *set);

/* Digits with at most one point, whose value is a multiple of modulus / 10^places. */
struct term *term_multiple(struct terms *terms, uint32_t modulus, uint32_t places);

/* Whether it repeats one set of characters, as [a-z]{2,8} does. */
static inline bool term_is_run(const struct term *term)
{
    return term->kind == TERM_REPEAT && term->left->kind == TERM_SET;
}

struct edges term_edges(struct terms *terms, struct term *term);
bool term_matches(struct terms *terms, struct term *term, struct span text);
