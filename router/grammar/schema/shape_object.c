/* The members of an object: those that its schemas name, and then those that the model may. */
#include "router/grammar/schema/shape.h"

static void push_node(struct shapes *shapes, struct nodes *nodes, struct node *node)
{
    if (node) *WORK_PUSH(shapes->terms->work, nodes->items, nodes->count) = node;
}

static struct member *member_named(struct shapes *shapes, struct object_shape *object, const char *name)
{
    struct work *work = shapes->terms->work;
    void **place = table_place(work, &object->by_name, span_of(name));
    if (*place) return *place;
    struct member *member = *place = ARENA_NEW(&work->arena, struct member);
    member->name = name;
    return *WORK_PUSH(work, object->members, object->member_count) = member;
}

static void list_members(struct shapes *shapes, struct shape *shape)
{
    struct object_shape *object = &shape->object;
    FOR_EACH_NODE(node, shape) {
        if (!node->properties) continue;
        for (struct lh_entry *entry = json_object_get_object(node->properties)->head; entry;
             entry = entry->next)
            member_named(shapes, object, lh_entry_k(entry))->is_declared = true;
    }
    FOR_EACH_NODE(node, shape) {
        for (size_t i = 0; node->required && i < json_object_array_length(node->required); i++) {
            const char *name = json_object_get_string(json_object_array_get_idx(node->required, i));
            struct member *member = member_named(shapes, object, name);
            member->is_required = member->is_always_written = true;
        }
    }
    for (const struct part *part = shape->parts.items; part < shape->parts.items + shape->parts.count;
         part++) {
        if (part->role != PART_DISCRIMINATOR) continue;
        struct member *member = table_find(&object->by_name, span_of(part->node->discriminator));
        if (member) member->is_always_written = true;
    }
}

/* Adds the strings that a shape of strings writes. */
static bool add_names(struct shapes *shapes, struct shape *shape, struct term **names)
{
    struct terms *terms = shapes->terms;
    if (!shape_expand(shapes, shape) || !work_enter(terms->work)) return false;
    bool ok = true;
    for (size_t i = 0; ok && i < shape->branch_count; i++) ok = add_names(shapes, shape->branches[i], names);
    for (size_t i = 0; i < shape->value_count; i++)
        *names = term_or(terms, *names, term_literal(terms, json_span(shape->values[i])));
    if (shape->written_types & TYPE_STRING) *names = term_or(terms, *names, shape->string);
    work_leave(terms->work);
    return ok;
}

static struct term *allowed_names(struct shapes *shapes, const struct shape *shape)
{
    struct nodes nodes = {0};
    FOR_EACH_NODE(node, shape) push_node(shapes, &nodes, node->names);
    if (nodes.count == 0) return shapes->allowed_text;
    push_node(shapes, &nodes, shapes->only_strings);
    struct shape *strings = shape_for(shapes, nodes);
    struct term *names = shapes->terms->nothing;
    return strings && add_names(shapes, strings, &names) ? names : NULL;
}

static struct shape *member_shape(struct shapes *shapes, const struct shape *shape, const char *name,
                                  struct term *allowed)
{
    struct terms *terms = shapes->terms;
    struct nodes nodes = {0};
    if (!term_matches(terms, allowed, span_of(name))) push_node(shapes, &nodes, shapes->no_value);
    FOR_EACH_NODE(node, shape) {
        struct json_object *declared;
        bool is_covered = json_object_object_get_ex(node->properties, name, &declared);
        if (is_covered)
            push_node(shapes, &nodes, node_at(shapes->document, declared, node, "properties", name));
        for (size_t i = 0; i < node->pattern_count && work_spend(terms->work, 1); i++) {
            const struct pattern_property *property = &node->patterns[i];
            if (!term_matches(terms, property->names.possible, span_of(name))) continue;
            push_node(shapes, &nodes, property->value);
            is_covered |= term_matches(terms, property->names.certain, span_of(name));
        }
        if (!is_covered) push_node(shapes, &nodes, node->additional);
    }
    return shape_for(shapes, nodes);
}

/* For the names that match `chosen`, which may be NULL, and no other pattern. */
static struct extra extra_for(struct shapes *shapes, const struct shape *shape,
                              const struct pattern_property *chosen, struct term *names)
{
    struct terms *terms = shapes->terms;
    struct nodes nodes = {0};
    FOR_EACH_NODE(node, shape) {
        struct node *value = node->additional;
        for (size_t i = 0; i < node->pattern_count && work_spend(terms->work, 1); i++) {
            const struct pattern_property *property = &node->patterns[i];
            if (property == chosen) value = property->value;
            names = term_and(terms, names,
                             property == chosen ? property->names.certain
                                                : term_not(terms, property->names.possible));
        }
        push_node(shapes, &nodes, value);
    }
    return (struct extra){names, shape_for(shapes, nodes)};
}

static bool is_false(const struct shape *shape)
{
    FOR_EACH_NODE(node, shape) {
        if (node->types == 0) return true;
    }
    return false;
}

static bool add_extra(struct shapes *shapes, struct shape *shape, struct extra extra)
{
    struct terms *terms = shapes->terms;
    struct object_shape *object = &shape->object;
    if (!extra.value || is_false(extra.value)) return extra.value != NULL;
    struct term *taken = terms->nothing;
    for (size_t i = 0; i < object->member_count; i++)
        taken = term_or(terms, taken, term_literal(terms, span_of(object->members[i]->name)));
    extra.names = term_and(terms, extra.names, term_not(terms, taken));
    if (!shape_explore(shapes, shape, extra.names,
                       KEYWORDS("propertyNames", "patternProperties", "additionalProperties", "required")))
        return false;
    if (extra.names->state->is_live) *WORK_PUSH(terms->work, object->extras, object->extra_count) = extra;
    return true;
}

/* An object that describes its members gets no others, unless it says that it may. */
static bool add_extras(struct shapes *shapes, struct shape *shape, struct term *allowed)
{
    bool describes = false, invites = false, has_patterns = false;
    FOR_EACH_NODE(node, shape) {
        describes |= node->properties || node->pattern_count > 0;
        invites |= node->additional != NULL;
        has_patterns |= node->pattern_count > 0 || node->names;
        for (size_t i = 0; i < node->pattern_count; i++)
            if (!add_extra(shapes, shape, extra_for(shapes, shape, &node->patterns[i], allowed)))
                return false;
    }
    const struct extra others = extra_for(shapes, shape, NULL, allowed);
    if (!has_patterns) shape->object.others = others.value;
    return describes && !invites ? others.value != NULL : add_extra(shapes, shape, others);
}

bool shape_expand_object(struct shapes *shapes, struct shape *shape)
{
    struct object_shape *object = &shape->object;
    struct term *allowed = allowed_names(shapes, shape);
    if (!allowed) return false;
    object->count.max = UNBOUNDED;
    FOR_EACH_NODE(node, shape) object->count = counts_intersect(object->count, node->property_count);
    list_members(shapes, shape);
    uint32_t always_written = 0;
    for (size_t i = 0; i < object->member_count; i++) {
        struct member *member = object->members[i];
        member->value = member_shape(shapes, shape, member->name, allowed);
        if (!member->value || shapes->terms->work->exhausted) return false;
        always_written += member->is_always_written;
    }
    if (!add_extras(shapes, shape, allowed)) return false;
    return object->extra_count == 0 || object->count.min <= always_written + 1 ||
           shape_refuse(
               shapes, shape, KEYWORDS("minProperties"), ERROR_UNSUPPORTED,
               "cannot be enforced beyond one more than are required, since the model may repeat a name");
}
