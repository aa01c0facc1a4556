#include "router/grammar/schema/term.h"

#include "common/numbers.h"
#include "common/utf8.h"

typedef struct term *operation(struct terms *terms, struct term *a, struct term *b);

static uint32_t saturate(uint64_t length)
{
    return (uint32_t)MIN(length, UNBOUNDED);
}

static bool divides_evenly(const struct term *multiple)
{
    uint64_t remainder = multiple->remainder;
    for (uint32_t i = 0; i < multiple->places; i++) remainder = remainder * 10 % multiple->modulus;
    return remainder == 0;
}

static void describe(struct term *term, bool is_nullable, uint64_t shortest, uint64_t longest,
                     ascii_set holds)
{
    term->is_nullable = is_nullable;
    term->shortest = saturate(shortest);
    term->longest = saturate(longest);
    term->may_hold = holds;
}

static void describe_compound(struct term *term)
{
    const struct term *a = term->left, *b = term->right;
    switch (term->kind) {
    case TERM_THEN:
        describe(term, a->is_nullable && b->is_nullable, (uint64_t)a->shortest + b->shortest,
                 (uint64_t)a->longest + b->longest, a->may_hold | b->may_hold);
        break;
    case TERM_OR:
        describe(term, a->is_nullable || b->is_nullable, MIN(a->shortest, b->shortest),
                 MAX(a->longest, b->longest), a->may_hold | b->may_hold);
        break;
    case TERM_AND:
        describe(term, a->is_nullable && b->is_nullable, MAX(a->shortest, b->shortest),
                 MIN(a->longest, b->longest), a->may_hold & b->may_hold);
        break;
    case TERM_REPEAT:
        describe(term, term->min == 0, (uint64_t)a->shortest * term->min, (uint64_t)a->longest * term->max,
                 a->may_hold);
        break;
    case TERM_NOT: describe(term, !a->is_nullable, 0, UNBOUNDED, ~(ascii_set)0); break;
    case TERM_MULTIPLE:
    case TERM_DECIMALS: describe(term, divides_evenly(term), 0, UNBOUNDED, ascii_range('.', '9')); break;
    default: describe(term, term->kind == TERM_EMPTY, 0, 0, 0);
    }
}

static struct term *add_term(struct terms *terms, const struct term *model)
{
    struct term *term = ARENA_NEW(&terms->work->arena, struct term);
    *term = *model;
    term->id = terms->count++;
    return term;
}

static struct term *compound(struct terms *terms, const struct term *model)
{
    const uint32_t key[] = {model->kind, model->left ? model->left->id : model->places,
                            model->right ? model->right->id : model->modulus, model->min + model->remainder,
                            model->max};
    void **place = table_place(terms->work, &terms->compounds, BYTES_OF(key));
    if (!*place) describe_compound(*place = add_term(terms, model));
    return *place;
}

static struct term *pair(struct terms *terms, enum term_kind kind, struct term *left, struct term *right)
{
    return compound(terms, &(struct term){.kind = kind, .left = left, .right = right});
}

/* Every edge must lead to the empty text. */
static struct term *set_of(struct terms *terms, struct edges edges)
{
    if (edges.count == 0) return terms->nothing;
    const struct span key = {(const char *)edges.items, edges.count * sizeof *edges.items};
    void **place = table_place(terms->work, &terms->sets, key);
    if (*place) return *place;
    ascii_set holds = 0;
    for (size_t i = 0; i < edges.count; i++) holds |= ascii_range(edges.items[i].first, edges.items[i].last);
    *place = add_term(terms, &(struct term){.kind = TERM_SET, .has_edges = true, .edges = edges});
    describe(*place, false, 1, 1, holds);
    return *place;
}

static struct edges edges_with_room(struct terms *terms, size_t count)
{
    work_spend(terms->work, count);
    return (struct edges){ARENA_ARRAY(&terms->work->arena, struct edge, count), 0};
}

static void add_edge(struct edges *edges, uint32_t first, uint32_t last, struct term *rest)
{
    if (rest->kind == TERM_NOTHING) return;
    struct edge *previous = edges->count ? &edges->items[edges->count - 1] : NULL;
    if (previous && previous->rest == rest && previous->last + 1 == first)
        previous->last = last;
    else
        edges->items[edges->count++] = (struct edge){first, last, rest};
}

/* What `character` leaves. Drops the edges below it, and lowers `*last` to where that answer ends. */
static struct term *rest_at(struct terms *terms, struct edges *edges, uint32_t character, uint32_t *last)
{
    for (; edges->count > 0 && edges->items->last < character; edges->count--) edges->items++;
    if (edges->count == 0) return terms->nothing;
    const bool within = edges->items->first <= character;
    *last = MIN(*last, within ? edges->items->last : edges->items->first - 1);
    return within ? edges->items->rest : terms->nothing;
}

static struct edges combine(struct terms *terms, struct edges a, struct edges b, operation *apply)
{
    if (terms->work->exhausted) return (struct edges){0};
    struct edges result = edges_with_room(terms, 2 * (a.count + b.count) + 1);
    for (uint32_t first = 0, last; first <= LAST_CHARACTER; first = last + 1) {
        last = LAST_CHARACTER;
        struct term *after_a = rest_at(terms, &a, first, &last), *after_b = rest_at(terms, &b, first, &last);
        add_edge(&result, first, last, apply(terms, after_a, after_b));
    }
    return result;
}

void terms_begin(struct terms *terms, struct work *work)
{
    *terms = (struct terms){.work = work};
    terms->nothing = compound(terms, &(struct term){.kind = TERM_NOTHING});
    terms->empty = compound(terms, &(struct term){.kind = TERM_EMPTY});
    terms->any_character = term_range(terms, 0, LAST_CHARACTER);
    terms->anything = term_repeat(terms, terms->any_character, 0, UNBOUNDED);
}

struct term *term_range(struct terms *terms, uint32_t first, uint32_t last)
{
    struct edges edges = edges_with_room(terms, 1);
    if (first <= last) add_edge(&edges, first, last, terms->empty);
    return set_of(terms, edges);
}

struct term *term_literal(struct terms *terms, struct span text)
{
    struct term *term = terms->empty;
    for (size_t at = text.size, size; at-- > 0 && !terms->work->exhausted;) {
        if ((text.data[at] & 0xc0) == 0x80) continue;
        const uint32_t character = (uint32_t)utf8_decode(span_from(text, at), &size);
        term = term_then(terms, term_range(terms, character, character), term);
    }
    return term;
}

struct term *term_then(struct terms *terms, struct term *first, struct term *second)
{
    if (first == terms->nothing || second == terms->empty) return first;
    if (second == terms->nothing || first == terms->empty) return second;
    if (first == terms->anything && second == first) return first;
    if (first->kind != TERM_THEN) return pair(terms, TERM_THEN, first, second);
    if (!work_enter(terms->work)) return terms->nothing;
    struct term *rest = term_then(terms, first->right, second);
    work_leave(terms->work);
    return term_then(terms, first->left, rest);
}

/* The operands of an OR or AND form a list without repeats, the newest first. That keeps the derivatives of a
 * term finite in number. Either list may be NULL. */
static struct term *join(struct terms *terms, enum term_kind kind, struct term *a, struct term *b)
{
    if (!a || !b || a == b) return a ? a : b;
    if (!work_enter(terms->work)) return terms->nothing;
    struct term *first_a = a->kind == kind ? a->left : a, *first_b = b->kind == kind ? b->left : b;
    struct term *first = first_a->id > first_b->id ? first_a : first_b;
    if (first == first_a) a = a->kind == kind ? a->right : NULL;
    if (first == first_b) b = b->kind == kind ? b->right : NULL;
    struct term *rest = join(terms, kind, a, b);
    work_leave(terms->work);
    return rest ? pair(terms, kind, first, rest) : first;
}

struct term *term_or(struct terms *terms, struct term *a, struct term *b)
{
    if (a == b || a == terms->anything || b == terms->nothing) return a;
    if (b == terms->anything || a == terms->nothing) return b;
    if (a->kind == TERM_SET && b->kind == TERM_SET)
        return set_of(terms, combine(terms, a->edges, b->edges, term_or));
    return join(terms, TERM_OR, a, b);
}

/* Drops what `term` already ensures from a limit on length alone. */
static struct term *loosen(struct terms *terms, struct term *limit, const struct term *term)
{
    if (!term_is_run(limit) || limit->left != terms->any_character) return limit;
    return term_repeat(terms, limit->left, term->shortest >= limit->min ? 0 : limit->min,
                       term->longest <= limit->max ? UNBOUNDED : limit->max);
}

struct term *term_and(struct terms *terms, struct term *a, struct term *b)
{
    if (a == terms->nothing || b == terms->nothing) return terms->nothing;
    if (a == terms->empty || b == terms->empty)
        return a->is_nullable && b->is_nullable ? terms->empty : terms->nothing;
    if (a->shortest > b->longest || b->shortest > a->longest) return terms->nothing;
    if (a->kind == TERM_SET && b->kind == TERM_SET)
        return set_of(terms, combine(terms, a->edges, b->edges, term_and));
    if (term_is_run(a) && term_is_run(b))
        return term_repeat(terms, term_and(terms, a->left, b->left), MAX(a->min, b->min),
                           MIN(a->max, b->max));
    a = loosen(terms, a, b);
    b = loosen(terms, b, a);
    if (a == terms->anything || b == terms->anything) return a == terms->anything ? b : a;
    return join(terms, TERM_AND, a, b);
}

struct term *term_not(struct terms *terms, struct term *term)
{
    if (term == terms->nothing) return terms->anything;
    if (term == terms->anything) return terms->nothing;
    return term->kind == TERM_NOT ? term->left : pair(terms, TERM_NOT, term, NULL);
}

struct term *term_repeat(struct terms *terms, struct term *term, uint32_t min, uint32_t max)
{
    if (min > max) return terms->nothing;
    if (term->is_nullable) min = 0;
    if (max == 0 || term == terms->empty) return terms->empty;
    if (term == terms->nothing) return min == 0 ? terms->empty : term;
    if (min == 1 && max == 1) return term;
    return compound(terms, &(struct term){.kind = TERM_REPEAT, .left = term, .min = min, .max = max});
}

static struct term *empty_unless(struct terms *terms, struct term *rest, struct term *unused)
{
    (void)unused;
    return rest == terms->nothing ? terms->empty : terms->nothing;
}

struct term *term_other_character(struct terms *terms, struct term *set)
{
    return set_of(terms, combine(terms, term_edges(terms, set), (struct edges){0}, empty_unless));
}

/* One remainder stands for all that no later digit can tell apart. */
static uint32_t remainder_of(uint64_t value, uint32_t modulus, uint32_t places)
{
    uint32_t telling = modulus;
    for (uint32_t i = 0; i < MAX(places, 1); i++) telling /= (telling % 2 ? 1 : 2) * (telling % 5 ? 1 : 5);
    const uint32_t remainder = (uint32_t)(value % telling);
    return places == 0 && remainder == 0 && value % modulus != 0 ? telling : remainder;
}

static struct term *multiple(struct terms *terms, enum term_kind kind, uint32_t modulus, uint64_t value,
                             uint32_t places)
{
    const uint32_t remainder = remainder_of(value, modulus, places);
    if (kind == TERM_DECIMALS && places == 0)
        return remainder ? terms->nothing : term_repeat(terms, term_range(terms, '0', '0'), 0, UNBOUNDED);
    return compound(
        terms, &(struct term){.kind = kind, .modulus = modulus, .remainder = remainder, .places = places});
}

struct term *term_multiple(struct terms *terms, uint32_t modulus, uint32_t places)
{
    return multiple(terms, TERM_MULTIPLE, modulus, 0, places);
}

static struct edges multiple_edges(struct terms *terms, const struct term *term)
{
    struct edges edges = edges_with_room(terms, 11);
    const uint32_t places = term->places - (term->kind == TERM_DECIMALS);
    if (term->kind == TERM_MULTIPLE)
        add_edge(&edges, '.', '.', multiple(terms, TERM_DECIMALS, term->modulus, term->remainder, places));
    for (uint32_t digit = 0; digit <= 9; digit++)
        add_edge(&edges, '0' + digit, '0' + digit,
                 multiple(terms, term->kind, term->modulus, term->remainder * 10ull + digit, places));
    return edges;
}

static struct edges edges_followed_by(struct terms *terms, struct term *term, struct term *next)
{
    const struct edges edges = term_edges(terms, term);
    struct edges result = edges_with_room(terms, edges.count);
    for (size_t i = 0; i < edges.count; i++)
        add_edge(&result, edges.items[i].first, edges.items[i].last,
                 term_then(terms, edges.items[i].rest, next));
    return result;
}

static struct term *negate(struct terms *terms, struct term *rest, struct term *unused)
{
    (void)unused;
    return term_not(terms, rest);
}

static struct edges derive(struct terms *terms, struct term *term)
{
    if (term->kind == TERM_MULTIPLE || term->kind == TERM_DECIMALS) return multiple_edges(terms, term);
    if (!term->left) return (struct edges){0};
    if (term->kind == TERM_REPEAT) {
        const uint32_t min = term->min - (term->min > 0), max = term->max - (term->max != UNBOUNDED);
        return edges_followed_by(terms, term->left, term_repeat(terms, term->left, min, max));
    }
    const bool in_turn = term->kind == TERM_THEN;
    const struct edges left =
        in_turn ? edges_followed_by(terms, term->left, term->right) : term_edges(terms, term->left);
    if (term->kind == TERM_NOT) return combine(terms, left, (struct edges){0}, negate);
    if (in_turn && !term->left->is_nullable) return left;
    return combine(terms, left, term_edges(terms, term->right), term->kind == TERM_AND ? term_and : term_or);
}

struct edges term_edges(struct terms *terms, struct term *term)
{
    if (term->has_edges || !work_enter(terms->work)) return term->edges;
    term->edges = derive(terms, term);
    term->has_edges = true;
    work_leave(terms->work);
    return term->edges;
}

bool term_matches(struct terms *terms, struct term *term, struct span text)
{
    for (size_t at = 0, size; at < text.size && term != terms->anything; at += size) {
        const uint32_t character = (uint32_t)utf8_decode(span_from(text, at), &size);
        struct edges edges = term_edges(terms, term);
        uint32_t last = LAST_CHARACTER;
        if (edges.count == 0 || !work_spend(terms->work, 1 + edges.count / 16)) return false;
        term = rest_at(terms, &edges, character, &last);
    }
    return term->is_nullable;
}
