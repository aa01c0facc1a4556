#include "router/output/datum.h"

#include <ctype.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "router/output/transcript.h"

enum {
    MAX_WRITTEN_ZEROS = 308, /* A whole number with more of them keeps its exponent. */
    HUGE_EXPONENT = 1 << 30,
};

void datum_items_push(struct datum_items *items, struct span key, struct datum item)
{
    RESERVE(items->at, items->capacity, items->count + 1);
    item.key = key;
    items->at[items->count++] = item;
}

struct datum datum_list(struct datum_items *items, struct arena *arena)
{
    struct datum *kept = ARENA_ARRAY(arena, struct datum, items->count);
    for (size_t i = 0; i < items->count; i++) kept[i] = items->at[i];
    const struct datum list = {.kind = DATUM_LIST, .items = kept, .count = items->count};
    free(items->at);
    *items = (struct datum_items){0};
    return list;
}

static int compare_keys(const void *first, const void *second)
{
    const struct span a = (*(const struct datum *const *)first)->key;
    const struct span b = (*(const struct datum *const *)second)->key;
    if (a.size != b.size) return a.size < b.size ? -1 : 1;
    return a.size == 0 ? 0 : memcmp(a.data, b.data, a.size);
}

static int compare_keys_and_places(const void *first, const void *second)
{
    const struct datum *a = *(const struct datum *const *)first, *b = *(const struct datum *const *)second;
    const int order = compare_keys(first, second);
    return order != 0 ? order : (a > b) - (a < b);
}

static struct datum as_object(struct datum list, struct arena *arena)
{
    list.kind = DATUM_OBJECT;
    list.by_key = ARENA_ARRAY(arena, const struct datum *, list.count);
    for (size_t i = 0; i < list.count; i++) list.by_key[i] = &list.items[i];
    qsort(list.by_key, list.count, sizeof(const struct datum *), compare_keys_and_places);
    return list;
}

/* The value for the key at `place` of the sorted items, where it comes first. */
static struct datum merge_repeats(const struct datum *object, size_t place, bool lists_repeats,
                                  struct arena *arena)
{
    const struct datum **repeats = object->by_key + place;
    size_t count = 1;
    while (place + count < object->count && compare_keys(repeats, repeats + count) == 0) count++;
    if (count == 1 || !lists_repeats) return *repeats[count - 1];
    struct datum_items items = {0};
    for (size_t i = 0; i < count; i++) datum_items_push(&items, span_of(""), *repeats[i]);
    return datum_list(&items, arena);
}

struct datum datum_object(struct datum_items *items, bool lists_repeats, struct arena *arena)
{
    const struct datum all = as_object(datum_list(items, arena), arena);
    size_t distinct = MIN(all.count, 1);
    for (size_t i = 1; i < all.count; i++) distinct += compare_keys(all.by_key + i - 1, all.by_key + i) != 0;
    if (distinct == all.count) return all;

    size_t *places = NEW_ARRAY(size_t, all.count);
    for (size_t i = 0; i < all.count; i++) places[all.by_key[i] - all.items] = i;
    for (size_t i = 0; i < all.count; i++)
        if (places[i] == 0 || compare_keys(all.by_key + places[i] - 1, all.by_key + places[i]) != 0)
            datum_items_push(items, all.items[i].key, merge_repeats(&all, places[i], lists_repeats, arena));
    free(places);
    return as_object(datum_list(items, arena), arena);
}

const struct datum *datum_find(const struct datum *object, struct span key)
{
    if (!object || object->kind != DATUM_OBJECT) return NULL;
    const struct datum *sought = &(struct datum){.key = key};
    const struct datum **found =
        bsearch(&sought, object->by_key, object->count, sizeof(const struct datum *), compare_keys);
    return found ? *found : NULL;
}

const struct datum *datum_member(const struct datum *object, const char *key)
{
    return datum_find(object, span_of(key));
}

static void write_string(struct span text, struct buffer *out)
{
    static const char named[] = "\"\\\b\f\n\r\t", names[] = "\"\\bfnrt";
    const uint8_t *bytes = (const uint8_t *)text.data;
    size_t written = 0;
    buffer_append_byte(out, '"');
    for (size_t at = 0; at < text.size; at++) {
        const bool is_surrogate = bytes[at] == 0xed && at + 2 < text.size && bytes[at + 1] >= 0xa0;
        if (bytes[at] >= 0x20 && bytes[at] != '"' && bytes[at] != '\\' && !is_surrogate) continue;
        buffer_append(out, text_between(text, written, at));
        const char *found = memchr(named, bytes[at], sizeof named - 1);
        if (found)
            buffer_append(out, (struct span){(char[]){'\\', names[found - named]}, 2});
        else if (is_surrogate)
            buffer_printf(out, "\\u%04x", 0xd000U | (bytes[at + 1] & 0x3fU) << 6 | (bytes[at + 2] & 0x3fU));
        else
            buffer_printf(out, "\\u%04x", bytes[at]);
        at += is_surrogate ? 2 : 0;
        written = at + 1;
    }
    buffer_append(out, span_from(text, written));
    buffer_append_byte(out, '"');
}

static void write_items(const struct datum *datum, struct buffer *out)
{
    const bool is_object = datum->kind == DATUM_OBJECT;
    buffer_append_byte(out, is_object ? '{' : '[');
    for (size_t i = 0; i < datum->count; i++) {
        if (i > 0) buffer_append_string(out, ", ");
        if (is_object) {
            write_string(datum->items[i].key, out);
            buffer_append_string(out, ": ");
        }
        datum_write(&datum->items[i], out);
    }
    buffer_append_byte(out, is_object ? '}' : ']');
}

void datum_write(const struct datum *datum, struct buffer *out)
{
    switch (datum->kind) {
    case DATUM_NULL: buffer_append_string(out, "null"); break;
    case DATUM_BOOLEAN:
    case DATUM_NUMBER: buffer_append(out, datum->text); break;
    case DATUM_STRING: write_string(datum->text, out); break;
    case DATUM_LIST:
    case DATUM_OBJECT: write_items(datum, out); break;
    }
}

struct decimal {
    struct buffer digits, exponent_digits;
    size_t whole_digits;
    bool is_negative, has_point, has_exponent, shrinks;
};

static bool take_one_of(struct span *text, const char *bytes)
{
    if (text->size == 0 || text->data[0] == '\0' || !strchr(bytes, text->data[0])) return false;
    *text = span_from(*text, 1);
    return true;
}

/* An underscore may stand between two digits. */
static size_t take_digits(struct span *text, struct buffer *out)
{
    size_t count = 0;
    for (; text->size > 0 && isdigit((uint8_t)text->data[0]); count++) {
        buffer_append_byte(out, text->data[0]);
        const bool is_joined = text->size > 2 && text->data[1] == '_' && isdigit((uint8_t)text->data[2]);
        *text = span_from(*text, 1 + is_joined);
    }
    return count;
}

static bool take_sign(struct span *text)
{
    return !take_one_of(text, "+") && take_one_of(text, "-");
}

static bool read_decimal(struct span text, struct decimal *decimal)
{
    decimal->is_negative = take_sign(&text);
    decimal->whole_digits = take_digits(&text, &decimal->digits);
    decimal->has_point = take_one_of(&text, ".");
    if (decimal->has_point) take_digits(&text, &decimal->digits);
    decimal->has_exponent = take_one_of(&text, "eE");
    decimal->shrinks = decimal->has_exponent && take_sign(&text);
    if (decimal->has_exponent && take_digits(&text, &decimal->exponent_digits) == 0) return false;
    return decimal->digits.size > 0 && text.size == 0;
}

static struct span without_leading_zeros(struct span digits)
{
    while (digits.size > 0 && digits.data[0] == '0') digits = span_from(digits, 1);
    return digits;
}

/* The value is `*significant` times ten to the power of the result. */
static int64_t split_scale(const struct decimal *decimal, struct span *significant)
{
    int64_t exponent = 0;
    for (size_t i = 0; i < decimal->exponent_digits.size && exponent < HUGE_EXPONENT; i++)
        exponent = exponent * 10 + decimal->exponent_digits.data[i] - '0';
    int64_t scale =
        (decimal->shrinks ? -exponent : exponent) - (int64_t)(decimal->digits.size - decimal->whole_digits);
    *significant = without_leading_zeros(buffer_span(&decimal->digits));
    for (; significant->size > 0 && significant->data[significant->size - 1] == '0'; scale++)
        significant->size--;
    return significant->size > 0 ? scale : 0;
}

static void write_as_spelled(const struct decimal *decimal, struct buffer *out)
{
    const struct span digits = buffer_span(&decimal->digits);
    const struct span whole = without_leading_zeros(text_between(digits, 0, decimal->whole_digits));
    buffer_append(out, whole.size > 0 ? whole : span_of("0"));
    if (decimal->has_point)
        buffer_printf(out, ".%s",
                      decimal->whole_digits < digits.size ? digits.data + decimal->whole_digits : "0");
    if (decimal->has_exponent)
        buffer_printf(out, "e%s%s", decimal->shrinks ? "-" : "", decimal->exponent_digits.data);
}

static bool write_decimal(const struct decimal *decimal, enum number_form form, struct buffer *out)
{
    struct span significant;
    const int64_t scale = split_scale(decimal, &significant);
    if (form == NUMBER_WHOLE && scale < 0) return false;
    if (form == NUMBER_DIGITS && (decimal->has_point || decimal->has_exponent)) return false;
    if (decimal->is_negative) buffer_append_byte(out, '-');
    if (form == NUMBER_WHOLE && significant.size == 0) {
        buffer_append_byte(out, '0');
    } else if (form == NUMBER_WHOLE && scale <= MAX_WRITTEN_ZEROS) {
        buffer_append(out, significant);
        memset(buffer_extend(out, (size_t)scale), '0', (size_t)scale);
    } else {
        write_as_spelled(decimal, out);
    }
    return true;
}

bool datum_read_number(struct span text, enum number_form form, struct arena *arena, struct datum *out)
{
    struct decimal decimal = {0};
    struct buffer json = {0};
    const bool ok = read_decimal(text_strip(text), &decimal) && write_decimal(&decimal, form, &json);
    if (ok) *out = (struct datum){.kind = DATUM_NUMBER, .text = arena_copy(arena, buffer_span(&json))};
    buffer_free(&json);
    buffer_free(&decimal.digits);
    buffer_free(&decimal.exponent_digits);
    return ok;
}
