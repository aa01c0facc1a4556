/* What several schemas together ask of one value, with $ref and allOf merged and the choices of anyOf and
 * oneOf drawn to the front. A shape may admit fewer values than its schemas. To show that a value is invalid,
 * it also keeps a few facts that every valid one meets. */
#pragma once

#include "router/grammar/schema/automaton.h"
#include "router/grammar/schema/node.h"

struct part {
    struct node *node;
    enum { PART_KEYWORDS, PART_ANY_OF, PART_ONE_OF, PART_DISCRIMINATOR } role;
    uint32_t no_padding; /* Lists of parts are compared by their bytes. */
};

struct parts {
    struct part *items;
    size_t count;
};

struct member {
    const char *name;
    struct shape *value;
    bool is_declared, is_required;
    bool is_always_written; /* A discriminator is, even where it has a default. */
};

/* Members whose names the model chooses. */
struct extra {
    struct term *names; /* Live. */
    struct shape *value;
};

struct object_shape {
    struct member **members; /* In the order in which they are written. */
    size_t member_count;
    struct table by_name;
    struct extra *extras;
    size_t extra_count;
    struct counts count;
    struct shape *others; /* For a valid value under any other name. NULL if the names have patterns. */
};

struct array_shape {
    struct shape **prefix, *rest;
    size_t prefix_count;
    struct counts count;
    uint32_t most_written;
};

struct shape {
    uint32_t id;
    struct parts parts;
    bool is_expanded, is_live; /* A live shape has a value of finite size. */

    /* A choice has only these. */
    struct shape **branches;
    size_t branch_count;
    const struct node *one_of; /* Set if no value may meet two branches. */

    unsigned types;         /* Of valid values. */
    unsigned written_types; /* In the end, only those that have a value. */
    struct range range;
    struct term *number, *string; /* Explored, if they are written. */
    struct term *possible_string;
    struct array_shape array;
    struct object_shape object;

    /* With enum or const, these values are all that is written. `listed` has every valid one. */
    bool has_values;
    struct json_object **values, **listed;
    size_t value_count, listed_count;
    struct table listed_by_key;

    bool is_visited; /* For one walk at a time. */
};

/* Zeroed, but for the first five. */
struct shapes {
    struct document *document;
    struct terms *terms;
    struct term *allowed_text; /* No name or string may be another. A text without "<" is always one. */
    struct node *only_strings, *no_value; /* {"type": "string"} and false. */
    struct table by_parts;
    struct shape **all;
    size_t count;
    uint64_t breadth; /* Of the automata that may be written, and not of those that only prove something. */
};

/* Each of these fills the document's error when it fails, unless the work is exhausted. */

/* The shape of a value that meets all of `nodes`, with all that it holds. It is live. */
struct shape *shapes_build(struct shapes *shapes, struct nodes nodes);

struct leaves {
    struct shape **items;
    size_t count;
};

/* The live shapes that are no choice, and to which this one leads through its branches. */
struct leaves shape_leaves(struct work *work, struct shape *shape);

/* ---- For the files that build shapes. */

/* It is expanded later. */
struct shape *shape_for(struct shapes *shapes, struct nodes nodes);
bool shape_expand(struct shapes *shapes, struct shape *shape);

bool shape_expand_object(struct shapes *shapes, struct shape *shape);
bool shape_list_values(struct shapes *shapes, struct shape *shape, struct term *multiples);

/* 0 for a number that is not finite. */
unsigned value_type(const struct json_object *value);

/* The same for equal scalars, such as 1 and 1.0. Arrays and objects may be equal although theirs differ. */
struct span value_key(struct shapes *shapes, struct json_object *value);

/* False only if `value` is certainly invalid under a shape that is no choice. */
bool shape_may_admit(struct shapes *shapes, const struct shape *shape, struct json_object *value);

bool shapes_find_live(struct shapes *shapes, struct shape *root);
bool shapes_check_one_of(struct shapes *shapes);

/* Narrows a term of strings to the allowed texts. */
struct term *shapes_allow(struct shapes *shapes, struct term *term);

/* Refuses by the first of these keywords that one of the shape's schemas has, or else by the last. NULL ends
 * the list. */
bool shape_refuse(struct shapes *shapes, const struct shape *shape, const char *const *keywords,
                  enum error_kind kind, const char *reason);
#define KEYWORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Explores a term, or refuses it in that way. */
bool shape_explore(struct shapes *shapes, const struct shape *shape, struct term *term,
                   const char *const *keywords);

/* Runs over the nodes whose own keywords apply. */
// NOLINTBEGIN(bugprone-macro-parentheses): it declares `each`.
#define FOR_EACH_NODE(each, shape)                                                     \
    for (size_t each##_index = 0; each##_index < (shape)->parts.count; each##_index++) \
        for (struct node *each = shape_node(shape, each##_index); each; each = NULL)
// NOLINTEND(bugprone-macro-parentheses)

static inline struct node *shape_node(const struct shape *shape, size_t index)
{
    return shape->parts.items[index].role == PART_KEYWORDS ? shape->parts.items[index].node : NULL;
}

static inline struct counts counts_intersect(struct counts a, struct counts b)
{
    return (struct counts){a.min > b.min ? a.min : b.min, a.max < b.max ? a.max : b.max};
}

static inline struct shape *array_item(const struct array_shape *array, size_t index)
{
    return index < array->prefix_count ? array->prefix[index] : array->rest;
}
