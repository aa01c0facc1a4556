/* The keywords: a row for each one that asserts something. Any other is an annotation. */
#include "router/grammar/schema/node.h"

#include <math.h>

#include "common/numbers.h"
#include "router/grammar/schema.h"
#include "router/grammar/schema/pattern.h"
#include "router/grammar/schema/string_format.h"

struct reading {
    struct document *document;
    struct work *work;
    struct node *node;
    const char *keyword;
    struct json_object *value;
};

static bool malformed(const struct reading *reading, const char *reason)
{
    return node_refuse(reading->document, reading->node, reading->keyword, ERROR_INVALID, reason);
}

static bool unsupported(const struct reading *reading, const char *reason)
{
    return node_refuse(reading->document, reading->node, reading->keyword, ERROR_UNSUPPORTED, reason);
}

static bool expect(const struct reading *reading, enum json_type type)
{
    if (json_object_is_type(reading->value, type)) return true;
    return malformed(reading, type == json_type_array    ? "must be a list"
                              : type == json_type_object ? "must be an object"
                              : type == json_type_string ? "must be a string"
                                                         : "must be true or false");
}

static bool is_keyword(const struct reading *reading, const char *keyword)
{
    return strcmp(reading->keyword, keyword) == 0;
}

static bool is_literal(const struct json_object *json, bool value)
{
    return json_object_is_type(json, json_type_boolean) && (bool)json_object_get_boolean(json) == value;
}

static bool allows_all(const struct json_object *json)
{
    return is_literal(json, true) ||
           (json_object_is_type(json, json_type_object) && json_object_object_length(json) == 0);
}

static struct node *child(const struct reading *reading, struct json_object *json, const char *name)
{
    return node_at(reading->document, json, reading->node, reading->keyword, name);
}

static bool read_list(const struct reading *reading, struct nodes *nodes)
{
    if (!expect(reading, json_type_array)) return false;
    for (size_t i = 0; i < json_object_array_length(reading->value) && !reading->work->exhausted; i++) {
        const char *name = arena_format(&reading->work->arena, "%zu", i);
        *WORK_PUSH(reading->work, nodes->items, nodes->count) =
            child(reading, json_object_array_get_idx(reading->value, i), name);
    }
    return true;
}

static bool read_combiner(const struct reading *reading)
{
    struct node *node = reading->node;
    struct nodes *nodes = is_keyword(reading, "allOf")   ? &node->all_of
                          : is_keyword(reading, "anyOf") ? &node->any_of
                                                         : &node->one_of;
    return read_list(reading, nodes) && (nodes->count > 0 || malformed(reading, "must not be empty"));
}

static bool read_reference(const struct reading *reading)
{
    if (!expect(reading, json_type_string)) return false;
    reading->node->target = node_resolve(reading->document, reading->node, json_span(reading->value));
    return reading->node->target != NULL;
}

static unsigned type_named(struct span name)
{
    static const struct {
        const char *name;
        unsigned type;
    } types[] = {{"null", TYPE_NULL},     {"boolean", TYPE_BOOLEAN}, {"integer", TYPE_INTEGER},
                 {"number", TYPE_NUMBER}, {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (span_is(name, types[i].name)) return types[i].type;
    return 0;
}

static bool read_type(const struct reading *reading)
{
    const bool is_list = json_object_is_type(reading->value, json_type_array);
    unsigned types = 0;
    for (size_t i = 0; i < (is_list ? json_object_array_length(reading->value) : 1); i++) {
        const unsigned type =
            type_named(json_span(is_list ? json_object_array_get_idx(reading->value, i) : reading->value));
        if (!type)
            return malformed(reading, "must be null, boolean, integer, number, string, array or object");
        types |= type;
    }
    reading->node->types &= types;
    reading->node->has_type = true;
    return true;
}

static bool read_enum(const struct reading *reading)
{
    reading->node->enumeration = reading->value;
    return expect(reading, json_type_array);
}

static bool read_const(const struct reading *reading)
{
    reading->node->constant = reading->value;
    reading->node->has_const = true;
    return true;
}

/* zod writes {"not": {}} for a value that must be absent. */
static bool read_not(const struct reading *reading)
{
    if (!allows_all(reading->value))
        return is_literal(reading->value, false) || unsupported(reading, "cannot be enforced");
    reading->node->types = 0;
    return true;
}

/* In draft 4, exclusiveMinimum and exclusiveMaximum are flags on the other two. */
static bool read_bound(const struct reading *reading)
{
    const bool is_exclusive = reading->keyword[0] == 'e', is_lower = strstr(reading->keyword, "inimum");
    if (is_exclusive && json_object_is_type(reading->value, json_type_boolean)) return true;
    struct range range = range_of_all();
    struct bound *bound = is_lower ? &range.lower : &range.upper;
    if (!number_read(reading->value, &bound->value)) return malformed(reading, "must be a finite number");
    const struct json_object *flag =
        json_member(reading->node->json, is_lower ? "exclusiveMinimum" : "exclusiveMaximum");
    bound->is_exclusive = is_exclusive || is_literal(flag, true);
    reading->node->range = range_intersect(reading->node->range, range);
    return true;
}

static bool read_multiple(const struct reading *reading)
{
    long double step;
    if (!number_read(reading->value, &step) || step <= 0)
        return malformed(reading, "must be a positive number");
    reading->node->multiples = number_multiples(reading->document->terms, reading->value);
    return reading->node->multiples || unsupported(reading, "cannot be enforced with so many digits");
}

static bool read_count(const struct reading *reading)
{
    struct node *node = reading->node;
    const char subject = reading->keyword[3];
    struct counts *counts = subject == 'L'   ? &node->length
                            : subject == 'I' ? &node->item_count
                                             : &node->property_count;
    long double count;
    if (!number_read(reading->value, &count) || count < 0 || count != floorl(count))
        return malformed(reading, "must be a whole number, and not negative");
    if (reading->keyword[1] == 'a')
        counts->max = (uint32_t)MIN(count, MAX_COUNT);
    else if (count <= MAX_COUNT)
        counts->min = (uint32_t)count;
    else
        return unsupported(reading, "is more than an output can hold");
    return true;
}

static bool read_pattern_text(const struct reading *reading, struct span text, struct pattern *out)
{
    struct error cause;
    return pattern_read(reading->document->terms, text, PATTERN_SEARCHED, out, &cause) ||
           node_refuse(reading->document, reading->node, reading->keyword, cause.kind, cause.message);
}

static bool read_pattern(const struct reading *reading)
{
    return expect(reading, json_type_string) &&
           read_pattern_text(reading, json_span(reading->value), &reading->node->pattern);
}

static bool read_format(const struct reading *reading)
{
    const enum format_support support = string_format_support(json_span(reading->value));
    if (support == FORMAT_REFUSED) return unsupported(reading, "this format cannot be enforced");
    if (support == FORMAT_ENFORCED) {
        reading->node->format = json_span(reading->value);
        reading->node->hinted_types |= TYPE_STRING;
        reading->node->asserts = true;
    }
    return true;
}

static bool read_prefix_items(const struct reading *reading)
{
    return read_list(reading, &reading->node->prefix_items);
}

/* Before draft 2020-12, a list of items was the prefix, and additionalItems the rest. */
static bool read_items(const struct reading *reading)
{
    struct node *node = reading->node;
    if (!json_object_is_type(reading->value, json_type_array)) {
        node->items = child(reading, reading->value, NULL);
        return true;
    }
    if (json_member(node->json, "prefixItems"))
        return malformed(reading, "must not be a list beside prefixItems");
    struct json_object *rest = json_member(node->json, "additionalItems");
    if (rest) node->items = node_at(reading->document, rest, node, "additionalItems", NULL);
    return read_prefix_items(reading);
}

static bool read_unique_items(const struct reading *reading)
{
    reading->node->has_unique_items = is_literal(reading->value, true);
    return expect(reading, json_type_boolean);
}

static bool read_properties(const struct reading *reading)
{
    reading->node->properties = reading->value;
    return expect(reading, json_type_object);
}

static bool read_required(const struct reading *reading)
{
    if (!expect(reading, json_type_array)) return false;
    for (size_t i = 0; i < json_object_array_length(reading->value); i++) {
        struct json_object *name = json_object_array_get_idx(reading->value, i);
        if (!json_object_is_type(name, json_type_string) ||
            strlen(json_object_get_string(name)) != json_span(name).size)
            return malformed(reading, "must hold only strings, without NUL");
    }
    reading->node->required = reading->value;
    return true;
}

static bool read_pattern_properties(const struct reading *reading)
{
    if (!expect(reading, json_type_object)) return false;
    struct node *node = reading->node;
    json_object_object_foreach(reading->value, text, value) {
        if (reading->work->exhausted) break;
        struct pattern_property *property = WORK_PUSH(reading->work, node->patterns, node->pattern_count);
        property->value = child(reading, value, text);
        if (!read_pattern_text(reading, span_of(text), &property->names)) return false;
    }
    return true;
}

static bool read_additional(const struct reading *reading)
{
    reading->node->additional = child(reading, reading->value, NULL);
    return true;
}

static bool read_names(const struct reading *reading)
{
    reading->node->names = child(reading, reading->value, NULL);
    return true;
}

static bool refuse(const struct reading *reading)
{
    return unsupported(reading, "cannot be enforced");
}

static bool refuse_unless_idle(const struct reading *reading)
{
    return allows_all(reading->value) || refuse(reading);
}

static bool refuse_condition(const struct reading *reading)
{
    const struct json_object *json = reading->node->json;
    return (!json_member(json, "then") && !json_member(json, "else")) || refuse(reading);
}

enum { ANY_VALUE = 1 << 7 }; /* For a keyword that asserts, and is about no type. */

static const struct keyword {
    const char *name;
    bool (*read)(const struct reading *reading);
    unsigned about;
} keywords[] = {
    {"type", read_type, ANY_VALUE},
    {"properties", read_properties, TYPE_OBJECT},
    {"required", read_required, TYPE_OBJECT},
    {"additionalProperties", read_additional, TYPE_OBJECT},
    {"patternProperties", read_pattern_properties, TYPE_OBJECT},
    {"propertyNames", read_names, TYPE_OBJECT},
    {"minProperties", read_count, TYPE_OBJECT},
    {"maxProperties", read_count, TYPE_OBJECT},
    {"$ref", read_reference, 0},
    {"allOf", read_combiner, 0},
    {"anyOf", read_combiner, 0},
    {"oneOf", read_combiner, 0},
    {"enum", read_enum, ANY_VALUE},
    {"const", read_const, ANY_VALUE},
    {"not", read_not, ANY_VALUE},
    {"items", read_items, TYPE_ARRAY},
    {"prefixItems", read_prefix_items, TYPE_ARRAY},
    {"minItems", read_count, TYPE_ARRAY},
    {"maxItems", read_count, TYPE_ARRAY},
    {"uniqueItems", read_unique_items, TYPE_ARRAY},
    {"minimum", read_bound, TYPE_NUMBER},
    {"maximum", read_bound, TYPE_NUMBER},
    {"exclusiveMinimum", read_bound, TYPE_NUMBER},
    {"exclusiveMaximum", read_bound, TYPE_NUMBER},
    {"multipleOf", read_multiple, TYPE_NUMBER},
    {"minLength", read_count, TYPE_STRING},
    {"maxLength", read_count, TYPE_STRING},
    {"pattern", read_pattern, TYPE_STRING},
    {"format", read_format, 0},
    {"if", refuse_condition, 0},
    {"contains", refuse, 0},
    {"dependencies", refuse_unless_idle, 0},
    {"dependentRequired", refuse_unless_idle, 0},
    {"dependentSchemas", refuse_unless_idle, 0},
    {"unevaluatedItems", refuse_unless_idle, 0},
    {"unevaluatedProperties", refuse_unless_idle, 0},
    {"$dynamicRef", refuse, 0},
    {"$recursiveRef", refuse, 0},
    {"disallow", refuse, 0},
    {"divisibleBy", refuse, 0},
    {"extends", refuse, 0},
};

static const struct keyword *keyword_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (name[0] == keywords[i].name[0] && strcmp(name, keywords[i].name) == 0) return &keywords[i];
    return NULL;
}

static bool read_keywords(struct reading *reading)
{
    struct node *node = reading->node;
    json_object_object_foreach(node->json, name, value) {
        const struct keyword *keyword = keyword_named(name);
        /* Some generators write null for what they leave unset. */
        if (!keyword || (!value && keyword->read != read_const)) continue;
        reading->keyword = keyword->name;
        reading->value = value;
        if (!keyword->read(reading)) return false;
        node->asserts |= keyword->about != 0;
        node->hinted_types |= keyword->about & TYPE_ANY;
    }
    struct json_object *tag = json_member(json_member(node->json, "discriminator"), "propertyName");
    if (json_object_is_type(tag, json_type_string)) node->discriminator = json_object_get_string(tag);
    return true;
}

static bool read_applied(const struct reading *reading, struct node *applied, uint32_t depth);

static bool read_all_applied(struct reading *reading, const char *keyword, struct nodes nodes, uint32_t depth)
{
    reading->keyword = keyword;
    for (size_t i = 0; i < nodes.count; i++)
        if (!read_applied(reading, nodes.items[i], depth)) return false;
    return true;
}

static bool read_node(struct document *document, struct node *node, uint32_t depth)
{
    if (node->progress == NODE_READ) return true;
    struct reading reading = {document, document->terms->work, node, "the schema", node->json};
    node->progress = NODE_READING;
    node->asserts = is_literal(node->json, false);
    if (node->asserts) node->types = 0;
    const bool ok =
        json_object_is_type(node->json, json_type_boolean) ||
        (expect(&reading, json_type_object) && read_keywords(&reading) &&
         read_all_applied(&reading, "$ref", (struct nodes){&node->target, !!node->target}, depth) &&
         read_all_applied(&reading, "allOf", node->all_of, depth) &&
         read_all_applied(&reading, "anyOf", node->any_of, depth) &&
         read_all_applied(&reading, "oneOf", node->one_of, depth));
    node->progress = NODE_READ;
    return ok;
}

static bool read_applied(const struct reading *reading, struct node *applied, uint32_t depth)
{
    if (applied->progress == NODE_READING)
        return malformed(reading, "leads back to itself, without an array or object between");
    if (depth < SCHEMA_MAX_PARTS && !read_node(reading->document, applied, depth + 1)) return false;
    reading->node->height = MAX(reading->node->height, applied->height + 1);
    if (depth + reading->node->height <= SCHEMA_MAX_PARTS) return true;
    return malformed(reading, arena_format(&reading->work->arena, "is in a chain longer than the limit of %d",
                                           SCHEMA_MAX_PARTS));
}

bool node_read(struct document *document, struct node *node)
{
    return read_node(document, node, 0);
}
