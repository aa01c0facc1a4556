#include "router/grammar/schema/automaton.h"

#include <stdlib.h>

#include "router/grammar/schema.h"

/* xgrammar walks the vocabulary for each state, which takes long if many tokens match there. */
enum { LONG_RUN = 5, LARGE_SET = 26, FEW_FOLLOWERS = 4 };

static uint32_t character_count(struct edges edges)
{
    uint32_t count = 0;
    for (size_t i = 0; i < edges.count; i++) count += edges.items[i].last - edges.items[i].first + 1;
    return count;
}

/* xgrammar counts a run only up to a given byte that is not in it. */
static bool can_count(struct terms *terms, const struct term *run, struct term *next)
{
    if (!term_is_run(run) || (run->max == UNBOUNDED ? run->min : run->max) < LONG_RUN ||
        character_count(run->left->edges) < LARGE_SET)
        return false;
    if (next == terms->empty) return true;
    const struct edges edges = term_edges(terms, next);
    if ((run->may_hold & json_escaped()) || character_count(edges) > FEW_FOLLOWERS) return false;
    for (const struct edge *edge = edges.items; edge < edges.items + edges.count; edge++)
        if (edge->last > 127 || (ascii_range(edge->first, edge->last) & (run->may_hold | json_escaped())))
            return false;
    return true;
}

static struct state *new_state(struct terms *terms, struct term *term)
{
    struct state *state = term->state = ARENA_NEW(&terms->work->arena, struct state);
    state->term = term;
    struct term *first = term->kind == TERM_THEN ? term->left : term;
    struct term *rest = term->kind == TERM_THEN ? term->right : terms->empty;
    if (can_count(terms, first, rest)) {
        state->run = first;
        term = rest;
    }
    state->accepts = state->is_live = term->is_nullable;
    const struct edges edges = term_edges(terms, term);
    state->edges.items = ARENA_ARRAY(&terms->work->arena, struct edge, edges.count);
    for (size_t i = 0; i < edges.count; i++) /* UTF-8 has no surrogates. */
        if (edges.items[i].first < 0xd800 || edges.items[i].last > 0xdfff)
            state->edges.items[state->edges.count++] = edges.items[i];
    return state;
}

/* Most edges lead to later states, so few passes are needed. */
static void find_live(struct work *work, struct state **states, size_t count)
{
    for (bool changed = true; changed && work_spend(work, count);) {
        changed = false;
        for (size_t i = count; i-- > 0;) {
            struct state *state = states[i];
            for (size_t j = 0; !state->is_live && j < state->edges.count; j++)
                if (state->edges.items[j].rest->state->is_live) changed = state->is_live = true;
        }
    }
}

static int compare_edges(const void *left, const void *right)
{
    const struct edge *a = left, *b = right;
    if (a->rest != b->rest) return a->rest->id < b->rest->id ? -1 : 1;
    return (a->first > b->first) - (a->first < b->first);
}

static void keep_live_edges(struct edges *edges)
{
    size_t kept = 0;
    for (size_t i = 0; i < edges->count; i++)
        if (edges->items[i].rest->state->is_live) edges->items[kept++] = edges->items[i];
    edges->count = kept;
    qsort(edges->items, kept, sizeof *edges->items, compare_edges);
}

bool automaton_loops_on_most(const struct state *state)
{
    for (size_t i = 0; i < state->edges.count; i++)
        if (state->edges.items[i].last == LAST_CHARACTER) return state->edges.items[i].rest == state->term;
    return false;
}

/* Runs are counted, and the steps to a state that takes any text are shared, so neither adds to it. */
static uint32_t breadth_of(const struct state *state)
{
    enum { MOST_LETTERS = 20, BREADTH_OF_PROSE = 4 };
    if (state->run) return 0;
    ascii_set set = 0;
    for (const struct edge *edge = state->edges.items; edge < state->edges.items + state->edges.count; edge++)
        if (!automaton_loops_on_most(edge->rest->state)) set |= ascii_range(edge->first, edge->last);
    if (__builtin_popcountll((uint64_t)((set & ascii_range('a', 'z')) >> 'a')) < MOST_LETTERS) return 0;
    return set & ascii_range(' ', ' ') ? BREADTH_OF_PROSE : 1;
}

struct state *automaton_explore(struct terms *terms, struct term *term)
{
    if (term->state) return term->state;
    struct state **states = NULL;
    size_t count = 0;
    *WORK_PUSH(terms->work, states, count) = new_state(terms, term);
    for (size_t i = 0; i < count; i++) {
        const struct edges edges = states[i]->edges;
        for (size_t j = 0; j < edges.count; j++)
            if (!edges.items[j].rest->state)
                *WORK_PUSH(terms->work, states, count) = new_state(terms, edges.items[j].rest);
        if (count > SCHEMA_MAX_STATES || !work_spend(terms->work, edges.count)) return NULL;
    }
    find_live(terms->work, states, count);
    for (size_t i = 0; i < count; i++) keep_live_edges(&states[i]->edges);
    for (size_t i = 0; i < count; i++) terms->breadth += breadth_of(states[i]);
    return term->state;
}
