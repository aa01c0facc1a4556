/* Finds the shapes that have a value. The others are left out of the grammar, where a model would get stuck.
 */
#include "common/numbers.h"
#include "router/grammar/schema/shape.h"

/* How many items it can have. */
static uint32_t most_items(const struct array_shape *array)
{
    for (size_t i = 0; i <= array->prefix_count && i < array->most_written; i++)
        if (!array_item(array, i)->is_live) return (uint32_t)i;
    return array->most_written;
}

static bool object_is_live(const struct object_shape *object)
{
    uint32_t least = 0, most = 0;
    for (size_t i = 0; i < object->extra_count; i++) most |= object->extras[i].value->is_live;
    for (size_t i = 0; i < object->member_count; i++) {
        const struct member *member = object->members[i];
        if (member->is_always_written && !member->value->is_live) return false;
        least += member->is_always_written;
        most += member->value->is_live;
    }
    return MAX(least, object->count.min) <= MIN(most, object->count.max);
}

static unsigned live_types(const struct shape *shape)
{
    unsigned types = shape->written_types;
    if ((types & TYPE_NUMBER) && !shape->number->state->is_live) types &= ~TYPE_NUMBER;
    if ((types & TYPE_STRING) && !shape->string->state->is_live) types &= ~TYPE_STRING;
    if ((types & TYPE_ARRAY) && most_items(&shape->array) < shape->array.count.min) types &= ~TYPE_ARRAY;
    if ((types & TYPE_OBJECT) && !object_is_live(&shape->object)) types &= ~TYPE_OBJECT;
    return types;
}

static bool has_value(struct work *work, const struct shape *shape)
{
    work_spend(work, 1 + (shape->branch_count + shape->object.member_count + shape->array.prefix_count) / 8);
    for (size_t i = 0; i < shape->branch_count; i++)
        if (shape->branches[i]->is_live) return true;
    return shape->value_count > 0 || live_types(shape) != 0;
}

/* A shape that this one needs and that has no value, or NULL if the fault is its own. */
static struct shape *dead_part(const struct shape *shape)
{
    if (shape->branch_count > 0) return shape->branches[0];
    for (size_t i = 0; i < shape->object.member_count; i++) {
        const struct member *member = shape->object.members[i];
        if (member->is_always_written && !member->value->is_live) return member->value;
    }
    if (!(shape->written_types & TYPE_ARRAY)) return NULL;
    const uint32_t most = most_items(&shape->array);
    return most < shape->array.most_written ? array_item(&shape->array, most) : NULL;
}

static bool is_ruled_out(const struct shape *shape)
{
    FOR_EACH_NODE(node, shape) {
        if (json_object_is_type(node->json, json_type_boolean)) return true;
    }
    return false;
}

static bool refuse_dead(struct shapes *shapes, struct shape *shape)
{
    for (struct shape *part; (part = dead_part(shape)) != NULL && !is_ruled_out(part); shape = part) {
        shape->is_visited = true;
        if (part->is_visited)
            return shape_refuse(shapes, shape, KEYWORDS("required", "minItems", "$ref"), ERROR_INVALID,
                                "every value must hold another through $ref, so none can end");
    }
    const unsigned types = shape->written_types;
    const char *const *keywords =
        shape->branch_count > 0 ? KEYWORDS("anyOf", "oneOf")
        : shape->has_values     ? KEYWORDS("const", "enum")
        : types & TYPE_OBJECT   ? KEYWORDS("minProperties", "maxProperties", "required")
        : types & TYPE_ARRAY    ? KEYWORDS("minItems")
        : types & TYPE_STRING   ? KEYWORDS("pattern", "minLength", "maxLength", "format")
        : types & TYPE_NUMBER
            ? KEYWORDS("multipleOf", "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
            : KEYWORDS("not", "type", "the schema");
    return shape_refuse(shapes, shape, keywords, ERROR_INVALID,
                        "no value can be written that meets it and the keywords beside it");
}

bool shapes_find_live(struct shapes *shapes, struct shape *root)
{
    struct work *work = shapes->terms->work;
    /* A part mostly comes after its whole, but definitions may refer to each other in either order. */
    for (bool changed = true, ascends = false; changed; ascends = !ascends) {
        changed = false;
        for (size_t i = 0; i < shapes->count; i++) {
            struct shape *shape = shapes->all[ascends ? i : shapes->count - 1 - i];
            if (!shape->is_live && has_value(work, shape)) changed = shape->is_live = true;
        }
        if (!work_spend(work, shapes->count / 8)) return false;
    }
    if (!root->is_live) return refuse_dead(shapes, root);
    for (size_t i = 0; i < shapes->count; i++) {
        struct shape *shape = shapes->all[i];
        shape->written_types = live_types(shape);
        if (shape->array.rest) shape->array.most_written = most_items(&shape->array);
    }
    return true;
}

struct leaves shape_leaves(struct work *work, struct shape *shape)
{
    struct leaves reached = {0};
    *WORK_PUSH(work, reached.items, reached.count) = shape;
    for (size_t i = 0; i < reached.count; i++) {
        const struct shape *choice = reached.items[i];
        work_spend(work, 1 + choice->branch_count);
        for (size_t j = 0; j < choice->branch_count; j++) {
            struct shape *branch = choice->branches[j];
            if (!branch->is_live || branch->is_visited) continue;
            branch->is_visited = true;
            *WORK_PUSH(work, reached.items, reached.count) = branch;
        }
    }
    struct leaves leaves = {reached.items, 0};
    for (size_t i = 0; i < reached.count; i++) {
        reached.items[i]->is_visited = false;
        if (reached.items[i]->branch_count == 0) leaves.items[leaves.count++] = reached.items[i];
    }
    return leaves;
}
