/* Tarjan's search finds each group of rules that lead to each other, after all that the group leads to. Those
 * have their numbers by then, so two groups are alike if their texts are. */
#include "router/output/format_pool.h"

#include <ctype.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "router/text/loading.h"

struct rule {
    struct span name, body;
    size_t first_use, next_use, end_use; /* In `uses`. */
    struct rule *caller;
    uint32_t place, lowest_place; /* On the stack, from 1. It is 0 until the search comes here. */
    uint32_t number;
    bool has_number;
};

/* A name in a rule's body. */
struct use {
    struct span name;
    struct rule *rule;
};

struct source {
    struct rule *rules; /* Sorted by name. */
    size_t rule_count, rule_capacity;
    struct use *uses;
    size_t use_count, use_capacity;
    struct rule **stack;
    uint32_t stack_size;
    struct buffer key;
};

static int compare_names(const void *first, const void *second)
{
    const struct span a = ((const struct rule *)first)->name, b = ((const struct rule *)second)->name;
    return a.size == b.size ? memcmp(a.data, b.data, a.size) : a.size < b.size ? -1 : 1;
}

static struct rule *rule_named(const struct source *source, struct span name)
{
    CHECK(source->rules);
    struct rule *rule =
        bsearch(&(struct rule){.name = name}, source->rules, source->rule_count, sizeof *rule, compare_names);
    CHECK(rule);
    return rule;
}

static void read_rules(struct source *source, struct span ebnf)
{
    static const char arrow[] = " ::=";
    while (ebnf.size > 0) {
        const char *end = memchr(ebnf.data, '\n', ebnf.size);
        const struct span line = {ebnf.data, end ? (size_t)(end - ebnf.data) : ebnf.size};
        ebnf = span_from(ebnf, line.size + 1);
        const char *space = memchr(line.data, ' ', line.size);
        if (!space) continue;
        const size_t size = (size_t)(space - line.data);
        CHECK(span_starts_with(span_from(line, size), span_of(arrow)));
        RESERVE(source->rules, source->rule_capacity, source->rule_count + 1);
        source->rules[source->rule_count++] =
            (struct rule){.name = {line.data, size}, .body = span_from(line, size + strlen(arrow))};
    }
    CHECK(source->rules);
    qsort(source->rules, source->rule_count, sizeof *source->rules, compare_names);
}

/* Of a string, a class of characters or a name; 1 for anything else. */
static size_t element_size(struct span text)
{
    size_t size = 1;
    if (isalpha((uint8_t)text.data[0])) {
        while (size < text.size && (isalnum((uint8_t)text.data[size]) || strchr("_-", text.data[size])))
            size++;
    } else if (text.data[0] == '"' || text.data[0] == '[') {
        const char close = text.data[0] == '"' ? '"' : ']';
        while (size < text.size && text.data[size] != close) size += 1 + (text.data[size] == '\\');
        size++;
    }
    return size;
}

static void visit(struct source *source, struct rule *rule, struct rule *caller)
{
    source->stack[source->stack_size++] = rule;
    rule->place = rule->lowest_place = source->stack_size;
    rule->caller = caller;
    rule->first_use = rule->next_use = source->use_count;
    for (struct span rest = rule->body; rest.size > 0;) {
        const struct span element = {rest.data, element_size(rest)};
        rest = span_from(rest, element.size);
        if (!islower((uint8_t)element.data[0])) continue; /* Token is a macro. */
        RESERVE(source->uses, source->use_capacity, source->use_count + 1);
        source->uses[source->use_count++] = (struct use){element, rule_named(source, element)};
    }
    rule->end_use = source->use_count;
}

/* A rule that has no number yet goes by its place in the group. */
static void write_name(const struct rule *rule, uint32_t first_place, struct buffer *out)
{
    char name[12], *start = name + sizeof name;
    uint32_t number = rule->has_number ? rule->number : rule->place - first_place;
    do *--start = (char)('0' + number % 10);
    while ((number /= 10) > 0);
    *--start = rule->has_number ? 'r' : '#';
    buffer_append(out, (struct span){start, (size_t)(name + sizeof name - start)});
}

static void write_group(const struct source *source, uint32_t first_place, struct buffer *out)
{
    for (uint32_t i = first_place - 1; i < source->stack_size; i++) {
        const struct rule *rule = source->stack[i];
        write_name(rule, first_place, out);
        buffer_append_string(out, " ::=");
        const char *at = rule->body.data;
        for (size_t j = rule->first_use; j < rule->end_use; j++) {
            const struct use use = source->uses[j];
            buffer_append(out, (struct span){at, (size_t)(use.name.data - at)});
            write_name(use.rule, first_place, out);
            at = use.name.data + use.name.size;
        }
        buffer_append(out, span_from(rule->body, (size_t)(at - rule->body.data)));
        buffer_append_byte(out, '\n');
    }
}

static void take_group(struct rule_pool *pool, struct source *source, uint32_t first_place)
{
    buffer_truncate(&source->key, 0);
    write_group(source, first_place, &source->key);
    const struct json_object *known = json_member(pool->known, source->key.data);
    uint32_t number = known ? (uint32_t)json_object_get_int64(known) : pool->count;
    if (!known) set_member(pool->known, source->key.data, json_object_new_int64(number));
    for (uint32_t i = first_place - 1; i < source->stack_size; i++) {
        source->stack[i]->number = number++;
        source->stack[i]->has_number = true;
    }
    if (!known) write_group(source, first_place, &pool->rules);
    pool->count = MAX(pool->count, number);
    source->stack_size = first_place - 1;
}

/* It does not recurse, since an object's rules form a chain as long as its list of properties. */
static void search(struct rule_pool *pool, struct source *source, struct rule *rule)
{
    visit(source, rule, NULL);
    while (rule) {
        if (rule->next_use == rule->end_use) {
            if (rule->lowest_place == rule->place) take_group(pool, source, rule->place);
            rule = rule->caller;
            continue;
        }
        struct rule *used = source->uses[rule->next_use].rule;
        if (used->place == 0) {
            visit(source, used, rule);
            rule = used;
            continue;
        }
        if (!used->has_number) rule->lowest_place = MIN(rule->lowest_place, used->lowest_place);
        rule->next_use++;
    }
}

uint32_t rule_pool_add(struct rule_pool *pool, struct span ebnf)
{
    if (!pool->known) pool->known = new_object();
    struct source source = {0};
    read_rules(&source, ebnf);
    source.stack = NEW_ARRAY(struct rule *, source.rule_count);
    struct rule *root = rule_named(&source, span_of("root"));
    search(pool, &source, root);
    const uint32_t number = root->number;
    free(source.rules);
    free(source.uses);
    free(source.stack);
    buffer_free(&source.key);
    return number;
}

void rule_pool_free(struct rule_pool *pool)
{
    buffer_free(&pool->rules);
    json_object_put(pool->known);
}
