/* A grammar can only offer the branches of a oneOf side by side. That is right if nothing that one branch
 * writes is valid under another, which this proves, or else refuses. */
#include "router/grammar/schema/shape.h"

enum { MAX_LEVELS = 4 }; /* Of members and items, within which two branches must differ. */

static bool excludes(struct shapes *shapes, const struct shape *written, const struct shape *other,
                     int depth);

static bool counts_differ(struct counts a, struct counts b)
{
    return a.max < b.min || b.max < a.min;
}

static bool excludes_strings(struct shapes *shapes, const struct shape *written, const struct shape *other)
{
    const struct state *both =
        automaton_explore(shapes->terms, term_and(shapes->terms, written->string, other->possible_string));
    shapes->terms->work->exhausted |= !both;
    return both && !both->is_live;
}

static bool excludes_arrays(struct shapes *shapes, const struct array_shape *written,
                            const struct array_shape *other, int depth)
{
    if (!other->rest) return false;
    if (counts_differ((struct counts){written->count.min, written->most_written}, other->count)) return true;
    const uint32_t present = counts_intersect(written->count, other->count).min;
    for (size_t i = 0; depth > 0 && i < present && i <= written->prefix_count + other->prefix_count; i++)
        if (excludes(shapes, array_item(written, i), array_item(other, i), depth - 1)) return true;
    return false;
}

static bool lacks_required(const struct object_shape *written, const struct object_shape *other)
{
    for (size_t i = 0; i < other->member_count; i++) {
        if (!other->members[i]->is_required) continue;
        const struct member *member = table_find(&written->by_name, span_of(other->members[i]->name));
        if (member ? !member->value->is_live : written->extra_count == 0) return true;
    }
    return false;
}

static bool excludes_objects(struct shapes *shapes, const struct object_shape *written,
                             const struct object_shape *other, int depth)
{
    for (size_t i = 0; depth > 0 && other->others && i < written->member_count; i++) {
        const struct member *member = written->members[i];
        const struct member *rival = table_find(&other->by_name, span_of(member->name));
        if (!work_spend(shapes->terms->work, 1)) return false;
        if ((member->is_always_written || (rival && rival->is_required)) &&
            excludes(shapes, member->value, rival ? rival->value : other->others, depth - 1))
            return true;
    }
    return work_spend(shapes->terms->work, other->member_count) && lacks_required(written, other);
}

static bool admits_none(struct shapes *shapes, const struct shape *shape, struct json_object *const *values,
                        size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!work_spend(shapes->terms->work, 1) || shape_may_admit(shapes, shape, values[i])) return false;
    return true;
}

static bool excludes_plain(struct shapes *shapes, const struct shape *written, const struct shape *other,
                           int depth)
{
    if (written->has_values) return admits_none(shapes, other, written->values, written->value_count);
    const unsigned shared = written->written_types & other->types;
    if (shared && other->has_values) return admits_none(shapes, written, other->listed, other->listed_count);
    return !(shared & (TYPE_NULL | TYPE_BOOLEAN)) &&
           (!(shared & TYPE_NUMBER) || range_is_empty(range_intersect(written->range, other->range))) &&
           (!(shared & TYPE_STRING) || excludes_strings(shapes, written, other)) &&
           (!(shared & TYPE_ARRAY) || excludes_arrays(shapes, &written->array, &other->array, depth)) &&
           (!(shared & TYPE_OBJECT) || excludes_objects(shapes, &written->object, &other->object, depth));
}

/* Whether it can prove that no value which `written` writes is valid under `other`. */
static bool excludes(struct shapes *shapes, const struct shape *written, const struct shape *other, int depth)
{
    if (!written->is_live) return true;
    if (!work_enter(shapes->terms->work)) return false;
    bool proven = true;
    if (written->branch_count > 0)
        for (size_t i = 0; proven && i < written->branch_count; i++)
            proven = excludes(shapes, written->branches[i], other, depth);
    else if (other->branch_count > 0)
        for (size_t i = 0; proven && i < other->branch_count; i++)
            proven = excludes(shapes, written, other->branches[i], depth);
    else
        proven = excludes_plain(shapes, written, other, depth);
    work_leave(shapes->terms->work);
    return proven;
}

/* The values that tell a branch from the others: those of its member `name`, or without one its own. */
static const struct shape *tag_of(const struct shape *branch, const char *name)
{
    if (!name) return branch->has_values ? branch : NULL;
    const struct member *member = table_find(&branch->object.by_name, span_of(name));
    if (branch->types != TYPE_OBJECT || !branch->object.others || !member || !member->is_always_written)
        return NULL;
    return tag_of(member->value, NULL);
}

static bool tags_differ(struct shapes *shapes, const struct shape *choice, const char *name)
{
    struct table owners = {0};
    for (size_t i = 0; i < choice->branch_count; i++) {
        const struct shape *tag = tag_of(choice->branches[i], name);
        if (!tag) return false;
        for (size_t j = 0; j < tag->listed_count; j++) {
            void **owner = table_place(shapes->terms->work, &owners, value_key(shapes, tag->listed[j]));
            if (*owner || (value_type(tag->listed[j]) & (TYPE_ARRAY | TYPE_OBJECT))) return false;
            *owner = choice->branches[i];
        }
    }
    return true;
}

/* The usual case, in linear time. */
static bool is_tagged(struct shapes *shapes, const struct shape *choice)
{
    const struct object_shape *first = &choice->branches[0]->object;
    for (size_t i = 0; i < first->member_count && !shapes->terms->work->exhausted; i++)
        if (tags_differ(shapes, choice, first->members[i]->name)) return true;
    return tags_differ(shapes, choice, NULL);
}

static bool check_choice(struct shapes *shapes, const struct shape *choice)
{
    struct work *work = shapes->terms->work;
    if (is_tagged(shapes, choice)) return true;
    for (size_t i = 0; i < choice->branch_count; i++) {
        const struct shape *written = choice->branches[i];
        for (size_t j = 0; written->is_live && j < choice->branch_count; j++) {
            const struct shape *other = choice->branches[j];
            if (i == j || excludes(shapes, written, other, 1) || excludes(shapes, written, other, MAX_LEVELS))
                continue;
            const char *reason = arena_format(
                &work->arena,
                "cannot be enforced, since a value may meet both branch %zu and branch %zu; use anyOf", i, j);
            return node_refuse(shapes->document, choice->one_of, "oneOf", ERROR_UNSUPPORTED,
                               work->exhausted ? "is too large to show that its branches differ; use anyOf"
                                               : reason);
        }
    }
    return true;
}

bool shapes_check_one_of(struct shapes *shapes)
{
    for (size_t i = 0; i < shapes->count; i++)
        if (shapes->all[i]->one_of && !check_choice(shapes, shapes->all[i])) return false;
    return true;
}
