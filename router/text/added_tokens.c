#include "router/text/added_tokens.h"

#include "common/bounds.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/utf8.h"
#include "router/text/unicode.h"

enum { MAX_SPELLING_BYTES = 1024 };

static bool load_token(struct added_token *token, const struct json_object *json, struct loading *loading)
{
    token->spelling = json_span(json_member(json, "content"));
    if (token->spelling.size == 0 || token->spelling.size > MAX_SPELLING_BYTES ||
        !utf8_valid(token->spelling))
        return error_set(loading->err, ERROR_INVALID, "content: must be a string of 1 to %d bytes",
                         MAX_SPELLING_BYTES);
    digest_text(loading, token->spelling);
    if (!load_flag(loading, json, "special", &token->special)) return false;
    token->normalized = !token->special;
    return load_flag(loading, json, "normalized", &token->normalized) &&
           load_flag(loading, json, "single_word", &token->single_word) &&
           load_flag(loading, json, "lstrip", &token->strips_left) &&
           load_flag(loading, json, "rstrip", &token->strips_right);
}

static bool respell(struct added_token *token, const struct normalizer *normalizer, struct loading *loading)
{
    token->content = token->spelling = arena_copy(loading->arena, token->spelling);
    if (!token->normalized) return true;
    struct normalizing run = {
        .normalizer = normalizer, .matcher = pattern_matcher_create(MAX_SPELLING_BYTES), .err = loading->err};
    struct marked text = unmarked(token->content);
    const bool ok = normalizer_apply(&run, &text);
    token->spelling = arena_copy(loading->arena, marked_span(text));
    token->respelled = !span_equal(token->spelling, token->content);
    marked_free(&run.storage);
    pattern_matcher_destroy(run.matcher);
    return ok;
}

static void add_to_set(struct added_tokens *added, struct added_token token)
{
    struct added_set *set = token.normalized ? &added->normalized : &added->raw;
    set->tokens[set->count++] = token;
    set->first_bytes[(uint8_t)token.spelling.data[0]] = true;
    added->id_end = MAX(added->id_end, token.id + 1);
}

static int compare_spellings(const void *first, const void *second)
{
    const struct span a = ((const struct added_token *)first)->spelling;
    const struct span b = ((const struct added_token *)second)->spelling;
    const int order = memcmp(a.data, b.data, MIN(a.size, b.size));
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static bool sort_set(struct added_set *set, struct error *err)
{
    qsort(set->tokens, set->count, sizeof *set->tokens, compare_spellings);
    for (size_t i = 1; i < set->count; i++)
        if (span_equal(set->tokens[i - 1].spelling, set->tokens[i].spelling))
            return error_set(err, ERROR_INVALID, "\"%.*s\" is listed twice",
                             SPAN_EXCERPT(set->tokens[i].spelling));
    return true;
}

bool added_tokens_load(struct added_tokens *added, const struct json_object *list,
                       const struct vocabulary *vocabulary, const struct normalizer *normalizer,
                       struct loading *loading)
{
    if (list && !json_object_is_type(list, json_type_array))
        return error_set(loading->err, ERROR_INVALID, "must be an array");
    const size_t count = list ? json_object_array_length(list) : 0;
    if (count > MAX_VOCABULARY - vocabulary->size)
        return error_set(loading->err, ERROR_INVALID, "more tokens than the limit of %d", MAX_VOCABULARY);
    added->raw.tokens = ARENA_ARRAY(loading->arena, struct added_token, count);
    added->normalized.tokens = ARENA_ARRAY(loading->arena, struct added_token, count);
    added->id_end = vocabulary->size;

    /* Like the tokenizers library, this numbers new tokens in order, whatever ids the file states. */
    uint32_t next_id = vocabulary->token_count;
    for (size_t i = 0; i < count; i++) {
        struct added_token token = {0};
        if (!load_token(&token, json_object_array_get_idx(list, i), loading) ||
            !respell(&token, normalizer, loading))
            return error_prefix(loading->err, "entry %zu", i);
        token.id = vocabulary_find(vocabulary, token.content);
        if (token.id == NO_TOKEN) token.id = next_id++;
        add_to_set(added, token);
    }
    return sort_set(&added->raw, loading->err) && sort_set(&added->normalized, loading->err);
}

/* The first token in [low, high) whose byte at `depth` is at least `byte`. They all share the bytes
 * before that one; a token that ends there sorts first. */
static size_t first_with_byte(const struct added_set *set, size_t low, size_t high, size_t depth, int byte)
{
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        const struct span spelling = set->tokens[middle].spelling;
        if (spelling.size <= depth || (uint8_t)spelling.data[depth] < byte)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const struct added_token *longest_prefix(const struct added_set *set, struct span text)
{
    const struct added_token *longest = NULL;
    size_t low = 0, high = set->count;
    for (size_t depth = 0; depth < text.size && low < high; depth++) {
        const uint8_t byte = (uint8_t)text.data[depth];
        low = first_with_byte(set, low, high, depth, byte);
        high = first_with_byte(set, low, high, depth, byte + 1);
        if (low < high && set->tokens[low].spelling.size == depth + 1) longest = &set->tokens[low];
    }
    return longest;
}

static int32_t character_at(struct marked text, size_t at, size_t *size)
{
    return utf8_decode(span_from(marked_span(text), at), size);
}

static int32_t character_before(struct marked text, size_t end, size_t *size)
{
    size_t start = end - 1;
    while (start > 0 && (text.data[start] & 0xc0) == 0x80) start--;
    return character_at(text, start, size);
}

static bool touches_word(struct marked text, size_t start, size_t end)
{
    size_t size;
    return (start > 0 && unicode_is_word(character_before(text, start, &size))) ||
           (end < text.size && unicode_is_word(character_at(text, end, &size)));
}

/* Whether the token spelled from `start` up to search->scanned counts as one. */
static bool accept(struct added_search *search, const struct added_token *token, size_t start)
{
    const struct marked spelled = marked_slice(search->text, start, search->scanned);
    if (token->special && !search->parse_special) return false;
    const bool is_protected = token->special || (search->control_tokens && search->control_tokens[token->id]);
    if (is_protected && marked_anywhere(spelled)) {
        /* A client's bytes must not hide a token of the template that they run into. */
        const char *trusted = memchr(spelled.marks + 1, 0, spelled.size - 1);
        if (trusted) search->scanned = start + (size_t)(trusted - spelled.marks);
        return false;
    }
    return !token->single_word || !touches_word(search->text, start, search->scanned);
}

static size_t skip_spaces_left(const struct added_search *search, size_t at)
{
    size_t size;
    while (at > search->consumed && unicode_is_space(character_before(search->text, at, &size))) at -= size;
    return at;
}

/* Remembers where a run ends, since every space in it might be a token that asks again. */
static size_t skip_spaces_right(struct added_search *search)
{
    size_t at = MAX(search->scanned, search->spaces_end), size;
    while (at < search->text.size && unicode_is_space(character_at(search->text, at, &size))) at += size;
    search->spaces_end = at;
    return at;
}

const struct added_token *added_search_next(struct added_search *search, struct marked *before)
{
    const struct marked text = search->text;
    while (search->scanned < text.size) {
        size_t start = search->scanned++;
        if (!search->set->first_bytes[(uint8_t)text.data[start]]) continue;
        const struct added_token *token = longest_prefix(search->set, span_from(marked_span(text), start));
        if (!token) continue;
        search->scanned = start + token->spelling.size;
        if (!accept(search, token, start)) continue;
        if (token->strips_left) start = skip_spaces_left(search, start);
        *before = marked_slice(text, MIN(search->consumed, start), start);
        search->consumed = token->strips_right ? skip_spaces_right(search) : search->scanned;
        return token;
    }
    *before = marked_slice(text, search->consumed, text.size);
    return NULL;
}
