#include "router/grammar/schema/shape.h"

#include "common/numbers.h"
#include "router/grammar/schema.h"
#include "router/grammar/schema/pattern.h"
#include "router/grammar/schema/string_format.h"

struct gathering {
    struct part items[SCHEMA_MAX_PARTS];
    size_t count;
};

bool shape_refuse(struct shapes *shapes, const struct shape *shape, const char *const *keywords,
                  enum error_kind kind, const char *reason)
{
    const struct node *place = shapes->document->root;
    for (;; keywords++) {
        for (size_t i = shape->parts.count; i-- > 0;) {
            const struct node *node = shape->parts.items[i].node;
            if (json_object_object_get_ex(node->json, *keywords, NULL))
                return node_refuse(shapes->document, node, *keywords, kind, reason);
            if (node->parent) place = node;
        }
        if (!keywords[1]) return node_refuse(shapes->document, place, *keywords, kind, reason);
    }
}

bool shape_explore(struct shapes *shapes, const struct shape *shape, struct term *term,
                   const char *const *keywords)
{
    struct terms *terms = shapes->terms;
    const uint64_t earlier = terms->breadth;
    const bool fits = automaton_explore(terms, term);
    shapes->breadth += terms->breadth - earlier;
    if (fits && shapes->breadth <= SCHEMA_MAX_BREADTH) return true;
    struct arena *arena = &terms->work->arena;
    const char *reason =
        fits ? arena_format(arena,
                            "with the schema's other strings, takes too long to compile: they pass the limit "
                            "of %d in breadth. Lower a maxLength, or drop the pattern beside it",
                            SCHEMA_MAX_BREADTH)
             : arena_format(arena, "with the keywords beside it, takes more than the limit of %d states",
                            SCHEMA_MAX_STATES);
    return shape_refuse(shapes, shape, keywords, ERROR_UNSUPPORTED, reason);
}

static bool add_part(struct shapes *shapes, struct gathering *parts, struct part part)
{
    for (size_t i = 0; i < parts->count; i++)
        if (parts->items[i].node == part.node && parts->items[i].role == part.role) return true;
    if (parts->count == SCHEMA_MAX_PARTS)
        return node_refuse(shapes->document, part.node, "allOf", ERROR_UNSUPPORTED,
                           arena_format(&shapes->terms->work->arena,
                                        "more than the limit of %d schemas apply to one value",
                                        SCHEMA_MAX_PARTS));
    parts->items[parts->count++] = part;
    return true;
}

/* What a schema extends comes before it, since that is the order of the properties. */
static bool gather(struct shapes *shapes, struct gathering *parts, struct node *node)
{
    if (!work_spend(shapes->terms->work, 1) || !node_read(shapes->document, node)) return false;
    if (node->target && !gather(shapes, parts, node->target)) return false;
    for (size_t i = 0; i < node->all_of.count; i++)
        if (!gather(shapes, parts, node->all_of.items[i])) return false;
    return (!node->asserts || add_part(shapes, parts, (struct part){node, PART_KEYWORDS, 0})) &&
           (!node->any_of.count || add_part(shapes, parts, (struct part){node, PART_ANY_OF, 0})) &&
           (!node->one_of.count || add_part(shapes, parts, (struct part){node, PART_ONE_OF, 0}));
}

static struct shape *shape_of(struct shapes *shapes, const struct gathering *parts)
{
    struct work *work = shapes->terms->work;
    const struct span key = {(const char *)parts->items, parts->count * sizeof *parts->items};
    void **place = table_place(work, &shapes->by_parts, key);
    if (*place) return *place;
    struct shape *shape = *place = ARENA_NEW(&work->arena, struct shape);
    shape->id = (uint32_t)shapes->count;
    shape->parts = (struct parts){ARENA_ARRAY(&work->arena, struct part, parts->count), parts->count};
    memcpy(shape->parts.items, key.data, key.size);
    return *WORK_PUSH(work, shapes->all, shapes->count) = shape;
}

struct shape *shape_for(struct shapes *shapes, struct nodes nodes)
{
    struct gathering parts;
    parts.count = 0;
    for (size_t i = 0; i < nodes.count; i++)
        if (!gather(shapes, &parts, nodes.items[i])) return NULL;
    return shape_of(shapes, &parts);
}

static bool expand_choice(struct shapes *shapes, struct shape *shape, size_t chosen)
{
    const struct part choice = shape->parts.items[chosen];
    const struct nodes branches = choice.role == PART_ANY_OF ? choice.node->any_of : choice.node->one_of;
    if (choice.role == PART_ONE_OF) shape->one_of = choice.node;
    for (size_t i = 0; i < branches.count; i++) {
        struct gathering parts;
        parts.count = 0;
        for (size_t j = 0; j < shape->parts.count; j++)
            if (j != chosen) parts.items[parts.count++] = shape->parts.items[j];
        if (shape->one_of && choice.node->discriminator)
            add_part(shapes, &parts, (struct part){choice.node, PART_DISCRIMINATOR, 0});
        if (!gather(shapes, &parts, branches.items[i])) return false;
        *WORK_PUSH(shapes->terms->work, shape->branches, shape->branch_count) = shape_of(shapes, &parts);
    }
    return true;
}

/* Without "type", keywords leave the other types free. But who writes "properties" wants an object. */
static void merge_types(struct shape *shape)
{
    unsigned hinted = 0;
    bool has_type = false;
    shape->types = TYPE_ANY;
    FOR_EACH_NODE(node, shape) {
        shape->types &= node->types;
        shape->has_values |= node->enumeration || node->has_const;
        hinted |= node->hinted_types;
        has_type |= node->has_type;
    }
    shape->written_types = shape->has_values ? 0 : has_type || !hinted ? shape->types : shape->types & hinted;
}

struct term *shapes_allow(struct shapes *shapes, struct term *term)
{
    struct terms *terms = shapes->terms;
    if (shapes->allowed_text == terms->anything || !(term->may_hold & ascii_range('<', '<'))) return term;
    /* To count characters and to watch for a marker as well would take too many states. */
    const bool is_counted = term_is_run(term) && (term->max != UNBOUNDED || term->min > 1);
    return term_and(terms, term, is_counted ? pattern_term(terms, "[^<]*") : shapes->allowed_text);
}

static bool names_bracket(const struct shape *shape)
{
    FOR_EACH_NODE(node, shape)
        if (node->pattern.certain && strchr(json_object_get_string(json_member(node->json, "pattern")), '<'))
            return true;
    return false;
}

/* For the same reason a pattern with a long limit does without "<". NULL if there is no need. */
static struct term *without_markers(struct shapes *shapes, struct term *term, struct counts length)
{
    enum { SHORT_LIMIT = 32 };
    struct terms *terms = shapes->terms;
    if (shapes->allowed_text == terms->anything || !(term->may_hold & ascii_range('<', '<')) ||
        length.max <= SHORT_LIMIT || term->longest <= length.max)
        return NULL;
    struct term *others = term_other_character(terms, term_range(terms, '<', '<'));
    return term_and(terms, term, term_repeat(terms, others, length.min, length.max));
}

static bool expand_string(struct shapes *shapes, struct shape *shape)
{
    struct terms *terms = shapes->terms;
    struct counts length = {0, UNBOUNDED};
    FOR_EACH_NODE(node, shape) length = counts_intersect(length, node->length);
    struct pattern string = {terms->anything, terms->anything};
    FOR_EACH_NODE(node, shape) {
        if (node->format.size)
            string.certain =
                term_and(terms, string.certain, string_format_term(terms, node->format, length.max));
        if (!node->pattern.certain) continue;
        string.certain = term_and(terms, string.certain, node->pattern.certain);
        string.possible = term_and(terms, string.possible, node->pattern.possible);
    }
    struct term *lengths = term_repeat(terms, terms->any_character, length.min, length.max);
    shape->string = shapes_allow(shapes, term_and(terms, string.certain, lengths));
    shape->possible_string = term_and(terms, string.possible, lengths);
    if (!(shape->written_types & TYPE_STRING)) return true;
    const char *const *keywords = KEYWORDS("maxLength", "pattern", "minLength", "format");
    struct term *plain = names_bracket(shape) ? NULL : without_markers(shapes, string.certain, length);
    if (plain && !shape_explore(shapes, shape, plain, keywords)) return false;
    if (plain && plain->state->is_live) shape->string = plain;
    return shape_explore(shapes, shape, shape->string, keywords);
}

static bool expand_number(struct shapes *shapes, struct shape *shape, struct term **multiples)
{
    shape->range = range_of_all();
    FOR_EACH_NODE(node, shape) {
        shape->range = range_intersect(shape->range, node->range);
        if (node->multiples) *multiples = term_and(shapes->terms, *multiples, node->multiples);
    }
    if (!(shape->written_types & TYPE_NUMBER)) return true;
    shape->number = number_term(shapes->terms, shape->range, *multiples, !(shape->types & TYPE_FRACTION));
    return shape_explore(shapes, shape, shape->number, KEYWORDS("multipleOf"));
}

static struct shape *item_shape(struct shapes *shapes, const struct shape *shape, size_t index)
{
    struct node *items[SCHEMA_MAX_PARTS];
    size_t count = 0;
    FOR_EACH_NODE(node, shape) {
        items[count] = index < node->prefix_items.count ? node->prefix_items.items[index] : node->items;
        count += items[count] != NULL;
    }
    return shape_for(shapes, (struct nodes){items, count});
}

static bool expand_array(struct shapes *shapes, struct shape *shape)
{
    struct array_shape *array = &shape->array;
    bool has_items = false, is_unique = false;
    array->count.max = UNBOUNDED;
    FOR_EACH_NODE(node, shape) {
        array->count = counts_intersect(array->count, node->item_count);
        array->prefix_count = MAX(array->prefix_count, node->prefix_items.count);
        has_items |= node->items != NULL;
        is_unique |= node->has_unique_items;
    }
    const bool is_tuple = array->prefix_count > 0 && !has_items && array->count.min <= array->prefix_count;
    array->most_written = is_tuple ? (uint32_t)MIN(array->count.max, array->prefix_count) : array->count.max;
    if (is_unique && array->most_written > 1)
        return shape_refuse(shapes, shape, KEYWORDS("uniqueItems"), ERROR_UNSUPPORTED, "cannot be enforced");
    array->prefix = ARENA_ARRAY(&shapes->terms->work->arena, struct shape *, array->prefix_count);
    for (size_t i = 0; i < array->prefix_count; i++) {
        array->prefix[i] = item_shape(shapes, shape, i);
        if (!array->prefix[i]) return false;
    }
    array->rest = item_shape(shapes, shape, array->prefix_count);
    return array->rest != NULL;
}

bool shape_expand(struct shapes *shapes, struct shape *shape)
{
    if (shape->is_expanded) return true;
    shape->is_expanded = true;
    if (!work_spend(shapes->terms->work, 1 + shape->parts.count)) return false;
    for (size_t i = 0; i < shape->parts.count; i++)
        if (shape->parts.items[i].role == PART_ANY_OF || shape->parts.items[i].role == PART_ONE_OF)
            return expand_choice(shapes, shape, i);
    merge_types(shape);
    struct term *multiples = shapes->terms->anything;
    return (!(shape->types & TYPE_STRING) || expand_string(shapes, shape)) &&
           (!(shape->types & TYPE_NUMBER) || expand_number(shapes, shape, &multiples)) &&
           (!(shape->written_types & TYPE_ARRAY) || expand_array(shapes, shape)) &&
           (!(shape->written_types & TYPE_OBJECT) || shape_expand_object(shapes, shape)) &&
           (!shape->has_values || shape_list_values(shapes, shape, multiples));
}

struct shape *shapes_build(struct shapes *shapes, struct nodes nodes)
{
    struct shape *root = shape_for(shapes, nodes);
    if (!root) return NULL;
    for (size_t i = 0; i < shapes->count; i++)
        if (!shape_expand(shapes, shapes->all[i])) return NULL;
    return shapes_find_live(shapes, root) && shapes_check_one_of(shapes) ? root : NULL;
}
