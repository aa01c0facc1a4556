#include "router/jinja/compare.h"

#include "common/memory.h"
#include "common/numbers.h"

/* How many items at the start of both are equal. */
static size_t shared_prefix(struct runtime *runtime, struct items a, struct items b)
{
    size_t count = 0;
    while (count < MIN(a.count, b.count) && values_equal(runtime, a.at[count], b.at[count])) count++;
    return count;
}

static bool dicts_equal(struct runtime *runtime, const struct dict *a, const struct dict *b)
{
    if (a->keys.count != b->keys.count) return false;
    for (size_t i = 0; i < a->keys.count; i++) {
        const struct value *other = dict_find(runtime, b, a->keys.at[i]);
        if (!other || !values_equal(runtime, a->values.at[i], *other)) return false;
    }
    return true;
}

static bool same_kind_equal(struct runtime *runtime, struct value a, struct value b)
{
    switch (a.kind) {
    case VALUE_UNDEFINED:
    case VALUE_NONE: return true;
    case VALUE_LARGE_INTEGER: return a.large_integer == b.large_integer;
    case VALUE_STRING:
        return a.text.size == b.text.size && runtime_spend_bytes(runtime, a.text.size / 8) &&
               span_equal(marked_span(a.text), marked_span(b.text));
    case VALUE_DICT: return a.dict == b.dict || dicts_equal(runtime, a.dict, b.dict);
    case VALUE_NAMESPACE: return a.dict == b.dict;
    case VALUE_LOOP: return a.loop == b.loop;
    case VALUE_MACRO: return a.macro.definition == b.macro.definition;
    case VALUE_BUILTIN: return a.builtin.function == b.builtin.function && a.builtin.self == b.builtin.self;
    default:
        return a.items.count == b.items.count && shared_prefix(runtime, a.items, b.items) == a.items.count;
    }
}

bool values_equal(struct runtime *runtime, struct value a, struct value b)
{
    if (!runtime_enter(runtime)) return false;
    bool equal;
    if (value_is_integral(a) && value_is_integral(b))
        equal = a.integer == b.integer;
    else if (value_is_number(a) && value_is_number(b))
        equal = value_real(a) == value_real(b);
    else
        equal = a.kind == b.kind && same_kind_equal(runtime, a, b);
    runtime_leave(runtime);
    return equal;
}

/* UTF-8 sorts as its code points do. */
static bool text_is_less(struct runtime *runtime, struct marked a, struct marked b)
{
    const size_t size = MIN(a.size, b.size);
    const int order = runtime_spend_bytes(runtime, size / 8) && size ? memcmp(a.data, b.data, size) : 0;
    return order ? order < 0 : a.size < b.size;
}

static bool items_are_less(struct runtime *runtime, struct items a, struct items b)
{
    const size_t at = shared_prefix(runtime, a, b);
    if (at == MIN(a.count, b.count)) return a.count < b.count;
    if (!runtime_enter(runtime)) return false;
    const bool less = value_is_less(runtime, a.at[at], b.at[at]);
    runtime_leave(runtime);
    return less;
}

bool value_is_less(struct runtime *runtime, struct value a, struct value b)
{
    if (value_is_integral(a) && value_is_integral(b)) return a.integer < b.integer;
    if (value_is_number(a) && value_is_number(b)) return value_real(a) < value_real(b);
    if (a.kind == b.kind && a.kind == VALUE_STRING) return text_is_less(runtime, a.text, b.text);
    if (a.kind == b.kind && (a.kind == VALUE_LIST || a.kind == VALUE_TUPLE))
        return items_are_less(runtime, a.items, b.items);
    return runtime_fail(runtime, "%s and %s have no order", value_type_name(a), value_type_name(b));
}

bool value_contains(struct runtime *runtime, struct value container, struct value item)
{
    if (container.kind == VALUE_STRING) {
        if (item.kind == VALUE_STRING)
            return runtime_spend_bytes(runtime, container.text.size) &&
                   marked_find(container.text, marked_span(item.text), 0) != SIZE_MAX;
        value_refuse(runtime, item, "a search in a string");
        return false;
    }
    const struct items items = value_iterate(runtime, container);
    for (size_t i = 0; i < items.count; i++)
        if (values_equal(runtime, items.at[i], item)) return true;
    return false;
}

/* A merge sort of positions. qsort is not stable, and may misbehave once a comparison has failed. */
struct sorting {
    struct runtime *runtime;
    const struct value *keys;
    bool descending;
    size_t *spare;
};

static bool goes_before(const struct sorting *sorting, size_t a, size_t b)
{
    return runtime_spend(sorting->runtime, 1) &&
           value_is_less(sorting->runtime, sorting->keys[sorting->descending ? b : a],
                         sorting->keys[sorting->descending ? a : b]);
}

static void sort_positions(const struct sorting *sorting, size_t *positions, size_t count)
{
    if (count < 2) return;
    const size_t half = count / 2;
    sort_positions(sorting, positions, half);
    sort_positions(sorting, positions + half, count - half);
    const size_t *first = memcpy(sorting->spare, positions, half * sizeof *positions);
    for (size_t left = 0, right = half, at = 0; left < half; at++) {
        const bool takes_right = right < count && goes_before(sorting, positions[right], first[left]);
        positions[at] = takes_right ? positions[right++] : first[left++];
    }
}

struct items items_sorted(struct runtime *runtime, struct items items, struct items keys, bool descending)
{
    struct items sorted = {0};
    if (runtime->failed) return sorted;
    size_t *positions = NEW_ARRAY(size_t, 2 * items.count);
    for (size_t i = 0; i < items.count; i++) positions[i] = i;
    sort_positions(&(struct sorting){runtime, keys.at, descending, positions + items.count}, positions,
                   items.count);
    for (size_t i = 0; i < items.count; i++) items_push(runtime, &sorted, items.at[positions[i]]);
    free(positions);
    return sorted;
}
