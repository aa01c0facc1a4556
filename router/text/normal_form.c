/* utf8proc decomposes and composes. The ordering between the two is done here, because utf8proc's
 * takes quadratic time on a long run of accents. */
#include "router/text/normal_form.h"

#include <utf8proc.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/utf8.h"
#include "router/text/unicode.h"

enum { FIRST_ACCENT = 0x300, MAX_DECOMPOSITION = 18, COMBINING_CLASSES = 256 };

static const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

static size_t combining_class(uint32_t character)
{
    return (size_t)utf8proc_get_property((int32_t)character)->combining_class;
}

/* Whether a character can change those before it. Beside accents, only some vowel signs (which are
 * marks too) and Hangul's vowels and final consonants can. */
static bool joins_previous(int32_t character)
{
    if (character < FIRST_ACCENT) return false;
    const utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
           (character >= 0x1161 && character <= 0x1175) || (character >= 0x11a8 && character <= 0x11c2);
}

static void decompose(int32_t character, struct normal_form form, struct id_list *out)
{
    int32_t parts[MAX_DECOMPOSITION];
    const utf8proc_ssize_t count = utf8proc_decompose_char(
        character, parts, MAX_DECOMPOSITION, form.compatible ? options | UTF8PROC_COMPAT : options, NULL);
    CHECK(count > 0 && count <= MAX_DECOMPOSITION);
    id_list_append(out, (const uint32_t *)parts, (size_t)count);
}

/* A halfwidth voicing sign, for one, is a letter that stands for an accent. */
static int32_t first_part(int32_t character, struct normal_form form)
{
    int32_t parts[MAX_DECOMPOSITION] = {character};
    if (form.compatible)
        utf8proc_decompose_char(character, parts, MAX_DECOMPOSITION, options | UTF8PROC_COMPAT, NULL);
    return parts[0];
}

/* A counting sort, which keeps the order of accents of one class. */
static void sort_accents(uint32_t *accents, size_t count)
{
    size_t starts[COMBINING_CLASSES + 1] = {0};
    uint32_t *unsorted = memory_duplicate(accents, count * sizeof *accents);
    for (size_t i = 0; i < count; i++) starts[combining_class(unsorted[i]) + 1]++;
    for (size_t i = 1; i < COMBINING_CLASSES; i++) starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++) accents[starts[combining_class(unsorted[i])]++] = unsorted[i];
    free(unsorted);
}

static void order_and_compose(struct id_list *cluster, struct normal_form form)
{
    for (size_t start = 0, end = 0; start < cluster->count; start = ++end) {
        while (end < cluster->count && combining_class(cluster->ids[end]) != 0) end++;
        if (end - start > 1) sort_accents(cluster->ids + start, end - start);
    }
    if (form.composes)
        cluster->count = (size_t)utf8proc_normalize_utf32((int32_t *)cluster->ids,
                                                          (utf8proc_ssize_t)cluster->count, options);
}

/* Decomposes the first character of `text` and all that join it. Returns their size in bytes. */
static size_t read_cluster(struct span text, struct normal_form form, struct id_list *cluster)
{
    size_t at = 0;
    cluster->count = 0;
    for (size_t size; at < text.size; at += size) {
        const int32_t character = utf8_decode(span_from(text, at), &size);
        if (at > 0 && (unicode_is_newer_than_nfc(character) || !joins_previous(first_part(character, form))))
            break;
        if (unicode_is_newer_than_nfc(character)) {
            id_list_push(cluster, (uint32_t)character);
            return size;
        }
        decompose(character, form, cluster);
    }
    return at;
}

/* The end of the ASCII from `start` on, less a last character that an accent may follow. */
static size_t skip_ascii(struct marked text, size_t start)
{
    size_t end = start;
    while (end < text.size && (uint8_t)text.data[end] < 0x80) end++;
    return end == text.size || end == start ? end : end - 1;
}

void normal_form_append(struct marked_buffer *out, struct marked text, struct normal_form form)
{
    struct id_list cluster = {0};
    for (size_t at = 0; at < text.size;) {
        const size_t start = skip_ascii(text, at);
        marked_append(out, marked_slice(text, at, start));
        if (start == text.size) break;
        at = start + read_cluster(span_from(marked_span(text), start), form, &cluster);
        CHECK(cluster.ids != NULL);
        order_and_compose(&cluster, form);
        const bool is_marked = marked_anywhere(marked_slice(text, start, at));
        for (size_t i = 0; i < cluster.count; i++) marked_append_character(out, cluster.ids[i], is_marked);
    }
    id_list_free(&cluster);
}
