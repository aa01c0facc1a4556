#include "router/output/signatures.h"

#include <ctype.h>
#include <stdatomic.h>
#include <strings.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "router/output/notation.h"
#include "router/output/transcript.h"

enum { MAX_SCHEMAS_VISITED = 256 }; /* For one parameter. */

struct signatures {
    atomic_uint owners;
    struct arena arena;
    struct datum schemas; /* By the function's name. */
};

enum type { TYPE_STRING, TYPE_INTEGER, TYPE_NUMBER, TYPE_BOOLEAN, TYPE_NULL, TYPE_OBJECT, TYPE_ARRAY, TYPES };

static const char *const type_names[TYPES] = {"string", "integer", "number", "boolean",
                                              "null",   "object",  "array"};
static const char *const combiners[] = {"anyOf", "oneOf", "allOf"};
static const struct notation json = {0};

/* References may form cycles. */
struct visits {
    const struct datum *schemas[MAX_SCHEMAS_VISITED];
    size_t count;
};

/* The types that a parameter's schema names, in its order. */
struct type_search {
    const struct datum *root;
    struct arena *arena;
    struct visits for_parameter, for_types;
    enum type types[TYPES];
    size_t count;
    bool has[TYPES];
};

struct signatures *signatures_create(const struct tools *tools)
{
    struct signatures *signatures = NEW(struct signatures);
    atomic_init(&signatures->owners, 1);
    struct datum_items items = {0};
    for (uint32_t i = 0; i < tools->count; i++) {
        struct datum schema;
        const bool is_read =
            notation_read(&json, tools->items[i].parameters_json, &signatures->arena, &schema);
        datum_items_push(&items, tools->items[i].name, is_read ? schema : (struct datum){0});
    }
    signatures->schemas = datum_object(&items, false, &signatures->arena);
    return signatures;
}

struct signatures *signatures_share(struct signatures *signatures)
{
    atomic_fetch_add(&signatures->owners, 1);
    return signatures;
}

void signatures_release(struct signatures *signatures)
{
    if (atomic_fetch_sub(&signatures->owners, 1) > 1) return;
    arena_free(&signatures->arena);
    free(signatures);
}

bool signatures_have(const struct signatures *signatures, struct span name)
{
    return datum_find(&signatures->schemas, name);
}

/* A step of a JSON pointer within a URI. */
static struct span decode_step(struct span step, struct arena *arena)
{
    const char *source = arena_copy(arena, step).data;
    char *key = arena_allocate(arena, step.size, 1);
    size_t size = 0;
    for (const char *at = source; at < source + step.size; at++) {
        if (at[0] == '~' && (at[1] == '0' || at[1] == '1')) {
            key[size++] = *++at == '0' ? '~' : '/';
        } else if (at[0] == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            key[size++] = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        } else {
            key[size++] = *at;
        }
    }
    return (struct span){key, size};
}

static const struct datum *step_into(const struct datum *datum, struct span step, struct arena *arena)
{
    if (datum->kind != DATUM_LIST) return datum_find(datum, decode_step(step, arena));
    const size_t index = strtoul(arena_copy(arena, step).data, NULL, 10);
    return index < datum->count ? &datum->items[index] : NULL;
}

/* What the schema's $ref points to, or NULL. */
static const struct datum *referred(const struct type_search *search, const struct datum *schema)
{
    enum { MAX_REFERENCE_BYTES = 1024 };
    const struct datum *reference = datum_member(schema, "$ref"), *target = search->root;
    if (!reference || reference->text.size > MAX_REFERENCE_BYTES ||
        (!span_is(reference->text, "#") && !span_starts_with(reference->text, span_of("#/"))))
        return NULL;
    const struct span path = reference->text;
    for (size_t start = 2, at = 2; target && at <= path.size; at++) {
        if (at < path.size && path.data[at] != '/') continue;
        target = step_into(target, text_between(path, start, at), search->arena);
        start = at + 1;
    }
    return target;
}

/* The items of a member that is a list. Past the limit, more would tell nothing new. */
static struct datum list_member(const struct datum *schema, const char *key)
{
    const struct datum *list = datum_member(schema, key);
    if (!list || list->kind != DATUM_LIST) return (struct datum){0};
    return (struct datum){.items = list->items, .count = MIN(list->count, MAX_SCHEMAS_VISITED)};
}

static bool is_first_visit(struct visits *visits, const struct datum *schema)
{
    if (!schema || visits->count == MAX_SCHEMAS_VISITED) return false;
    for (size_t i = 0; i < visits->count; i++)
        if (visits->schemas[i] == schema) return false;
    visits->schemas[visits->count++] = schema;
    return true;
}

static void add_type(struct type_search *search, enum type type)
{
    if (!search->has[type]) search->types[search->count++] = type;
    search->has[type] = true;
}

static void add_named_type(struct type_search *search, const struct datum *name)
{
    for (enum type type = 0; type < TYPES; type++)
        if (span_is(name->text, type_names[type])) add_type(search, type);
}

static void add_type_of(struct type_search *search, const struct datum *value)
{
    static const enum type types[] = {
        [DATUM_NULL] = TYPE_NULL,     [DATUM_BOOLEAN] = TYPE_BOOLEAN, [DATUM_NUMBER] = TYPE_NUMBER,
        [DATUM_STRING] = TYPE_STRING, [DATUM_LIST] = TYPE_ARRAY,      [DATUM_OBJECT] = TYPE_OBJECT,
    };
    if (value) add_type(search, types[value->kind]);
}

static void add_own_types(struct type_search *search, const struct datum *schema)
{
    const struct datum *declared = datum_member(schema, "type");
    const struct datum list = list_member(schema, declared ? "type" : "enum");
    if (declared)
        add_named_type(search, declared);
    else
        add_type_of(search, datum_member(schema, "const"));
    for (size_t i = 0; i < list.count; i++) (declared ? add_named_type : add_type_of)(search, &list.items[i]);
}

static void add_types(struct type_search *search, const struct datum *schema)
{
    if (!is_first_visit(&search->for_types, schema)) return;
    add_own_types(search, schema);
    add_types(search, referred(search, schema));
    for (size_t i = 0; i < COUNT_OF(combiners); i++) {
        const struct datum list = list_member(schema, combiners[i]);
        for (size_t j = 0; j < list.count; j++) add_types(search, &list.items[j]);
    }
    const struct datum *nullable = datum_member(schema, "nullable");
    if (nullable && span_is(nullable->text, "true")) add_type(search, TYPE_NULL);
}

static void add_parameter_types(struct type_search *search, const struct datum *schema, struct span name)
{
    if (!is_first_visit(&search->for_parameter, schema)) return;
    add_types(search, datum_find(datum_member(schema, "properties"), name));
    add_parameter_types(search, referred(search, schema), name);
    for (size_t i = 0; i < COUNT_OF(combiners); i++) {
        const struct datum list = list_member(schema, combiners[i]);
        for (size_t j = 0; j < list.count; j++) add_parameter_types(search, &list.items[j], name);
    }
}

static bool is_word(struct span text, const char *word)
{
    return text.size == strlen(word) && strncasecmp(text.data, word, text.size) == 0;
}

static bool convert(struct span text, enum type type, struct arena *arena, struct datum *out)
{
    const struct span word = text_strip(text);
    const bool is_true = is_word(word, "true") || span_is(word, "1");
    switch (type) {
    case TYPE_INTEGER: return datum_read_number(word, NUMBER_WHOLE, arena, out);
    case TYPE_NUMBER: return datum_read_number(word, NUMBER_ANY, arena, out);
    case TYPE_BOOLEAN:
        *out = datum_boolean(is_true);
        return is_true || is_word(word, "false") || span_is(word, "0");
    case TYPE_NULL: *out = (struct datum){0}; return span_is(word, "null") || span_is(word, "None");
    case TYPE_OBJECT: return notation_read(&json, text, arena, out) && out->kind == DATUM_OBJECT;
    case TYPE_ARRAY: return notation_read(&json, text, arena, out) && out->kind == DATUM_LIST;
    default: return false;
    }
}

static struct datum cast_value(const struct type_search *search, const struct datum *value)
{
    const bool reads_as_string = search->has[TYPE_STRING] && value->as_string.data;
    if (!reads_as_string && value->kind != DATUM_STRING) return *value;
    const struct span text = reads_as_string ? value->as_string : value->text;
    struct datum converted;
    for (size_t i = 0; i < search->count; i++)
        if (convert(text, search->types[i], search->arena, &converted)) return converted;
    return datum_string(text);
}

static struct datum cast_argument(const struct type_search *search, const struct datum *value, bool is_typed)
{
    if (is_typed && search->has[TYPE_STRING]) return *value;
    const bool is_one_string = search->has[TYPE_STRING] && value->as_string.data;
    if (value->kind != DATUM_LIST || search->has[TYPE_ARRAY] || is_one_string)
        return cast_value(search, value);
    struct datum_items repeats = {0};
    for (size_t i = 0; i < value->count; i++)
        datum_items_push(&repeats, span_of(""), cast_value(search, &value->items[i]));
    return datum_list(&repeats, search->arena);
}

struct datum signatures_cast(const struct signatures *signatures, struct span name,
                             const struct datum *arguments, bool are_typed, struct arena *arena)
{
    const struct datum *schema = datum_find(&signatures->schemas, name);
    struct datum_items items = {0};
    for (size_t i = 0; i < arguments->count; i++) {
        const struct datum *argument = &arguments->items[i];
        struct type_search search = {.root = schema, .arena = arena};
        add_parameter_types(&search, schema, argument->key);
        datum_items_push(&items, argument->key, cast_argument(&search, argument, are_typed));
    }
    return datum_object(&items, false, arena);
}
