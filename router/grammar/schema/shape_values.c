/* enum and const, less the values that the keywords beside them rule out. */
#include <math.h>

#include "router/grammar/schema/shape.h"

unsigned value_type(const struct json_object *value)
{
    long double number;
    switch (json_object_get_type(value)) {
    case json_type_null: return TYPE_NULL;
    case json_type_boolean: return TYPE_BOOLEAN;
    case json_type_string: return TYPE_STRING;
    case json_type_array: return TYPE_ARRAY;
    case json_type_object: return TYPE_OBJECT;
    default:
        return !number_read(value, &number) ? 0 : number == floorl(number) ? TYPE_INTEGER : TYPE_FRACTION;
    }
}

struct span value_key(struct shapes *shapes, struct json_object *value)
{
    long double number;
    if (number_read(value, &number))
        return span_of(arena_format(&shapes->terms->work->arena, "%La", number == 0 ? 0 : number));
    struct span key;
    key.data = json_object_to_json_string_length(value, JSON_C_TO_STRING_NOSLASHESCAPE, &key.size);
    work_spend(shapes->terms->work, key.size / 16);
    return key;
}

bool shape_may_admit(struct shapes *shapes, const struct shape *shape, struct json_object *value)
{
    const unsigned type = value_type(value) & shape->types;
    long double number;
    if (!type || type == TYPE_ARRAY || type == TYPE_OBJECT) return type != 0;
    if (shape->has_values && !table_find(&shape->listed_by_key, value_key(shapes, value))) return false;
    if (number_read(value, &number)) return range_holds(shape->range, number);
    return type != TYPE_STRING || term_matches(shapes->terms, shape->possible_string, json_span(value));
}

static bool is_written(struct shapes *shapes, const struct shape *shape, struct term *multiples,
                       struct json_object *value)
{
    long double number;
    if (!(value_type(value) & shape->types)) return false;
    if (number_read(value, &number))
        return range_holds(shape->range, number) && number_is_among(shapes->terms, multiples, number);
    if (value_type(value) == TYPE_STRING) return term_matches(shapes->terms, shape->string, json_span(value));
    return term_matches(shapes->terms, shapes->allowed_text, value_key(shapes, value));
}

struct listing {
    uint32_t lists; /* How many in a row, from the first, hold the value. */
};

static void note_value(struct shapes *shapes, struct shape *shape, struct json_object *value, uint32_t list)
{
    struct work *work = shapes->terms->work;
    const struct span key = value_key(shapes, value);
    struct listing *listing = table_find(&shape->listed_by_key, key);
    if (!listing && list == 0) {
        listing = *table_place(work, &shape->listed_by_key, key) = ARENA_NEW(&work->arena, struct listing);
        *WORK_PUSH(work, shape->listed, shape->listed_count) = value;
    }
    if (listing && listing->lists == list) listing->lists++;
}

/* Returns the number of lists. */
static uint32_t note_lists(struct shapes *shapes, struct shape *shape)
{
    uint32_t lists = 0;
    FOR_EACH_NODE(node, shape) {
        if (node->has_const) note_value(shapes, shape, node->constant, lists++);
        if (!node->enumeration) continue;
        for (size_t i = 0;
             i < json_object_array_length(node->enumeration) && work_spend(shapes->terms->work, 1); i++)
            note_value(shapes, shape, json_object_array_get_idx(node->enumeration, i), lists);
        lists++;
    }
    return lists;
}

bool shape_list_values(struct shapes *shapes, struct shape *shape, struct term *multiples)
{
    unsigned unchecked = 0;
    FOR_EACH_NODE(node, shape) unchecked |= node->hinted_types & (TYPE_ARRAY | TYPE_OBJECT);
    const uint32_t lists = note_lists(shapes, shape);
    for (size_t i = 0; i < shape->listed_count; i++) {
        struct json_object *value = shape->listed[i];
        const struct listing *listing = table_find(&shape->listed_by_key, value_key(shapes, value));
        if (listing->lists < lists || !is_written(shapes, shape, multiples, value)) continue;
        if (value_type(value) & unchecked)
            return shape_refuse(shapes, shape, KEYWORDS("const", "enum"), ERROR_UNSUPPORTED,
                                "an array or object in it cannot be enforced beside keywords for its parts");
        *WORK_PUSH(shapes->terms->work, shape->values, shape->value_count) = value;
    }
    return true;
}
