/* The fields of Sampling that remove tokens outright: allowed_token_ids and bad_words. */
#include "common/bounds.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/request/fields.h"

static const char BAD_WORDS[] = "sampling.bad_words";

static bool read_allowed_ids(const struct served_model *model, const Lockstep__V1__Sampling *message,
                             struct request *request, struct error *err)
{
    const uint32_t *ids = message->allowed_token_ids;
    if (message->n_allowed_token_ids == 0) return true;
    if (!check_ids(model, ids, message->n_allowed_token_ids, "sampling.allowed_token_ids", err)) return false;
    uint32_t word_count = 0;
    for (size_t i = 0; i < message->n_allowed_token_ids; i++)
        word_count = MAX(word_count, ids[i] / MASK_WORD_IDS + 1);
    uint32_t *words = ARENA_ARRAY(&request->arena, uint32_t, word_count);
    for (size_t i = 0; i < message->n_allowed_token_ids; i++)
        words[ids[i] / MASK_WORD_IDS] |= 1U << ids[i] % MASK_WORD_IDS;
    request->allowed_mask = (struct ids){words, word_count};
    return true;
}

static bool refuse_many_tokens(struct error *err)
{
    return error_set(err, ERROR_INVALID, "%s: more than the limit of %d tokens, with each word counted twice",
                     BAD_WORDS, MAX_BAD_WORD_TOKENS);
}

static bool add_spelling(const struct served_model *model, struct span text, struct id_list *out,
                         struct error *err)
{
    const size_t first = out->count;
    bool passed_limit = false;
    const struct encode_options options = {
        .parse_special_tokens = true, .token_limit = MAX_BAD_WORD_TOKENS, .passed_limit = &passed_limit};
    if (!tokenizer_encode(model->tokenizer, text, options, out, err))
        return passed_limit ? refuse_many_tokens(err) : error_prefix(err, "%s", BAD_WORDS);
    if (out->count > MAX_BAD_WORD_TOKENS) return refuse_many_tokens(err);
    if (out->count == first)
        return error_set(err, ERROR_INVALID, "%s: \"%.*s\" has no tokens", BAD_WORDS, SPAN_EXCERPT(text));
    if (!check_ids(model, out->ids + first, out->count - first, BAD_WORDS, err)) return false;
    out->ids[out->count - 1] |= BAD_WORD_END;
    return true;
}

/* A word has other tokens after a space than at the start of a line. One that is all spaces stays as it is.
 */
static bool add_bad_word(const struct served_model *model, struct span word, struct id_list *out,
                         struct error *err)
{
    if (!check_utf8(word, BAD_WORDS, err)) return false;
    struct span bare = word;
    while (bare.size > 0 && bare.data[0] && strchr(" \t\n\v\f\r", bare.data[0])) bare = span_from(bare, 1);
    if (bare.size == 0) return add_spelling(model, word, out, err);
    struct buffer spaced = {0};
    buffer_append_byte(&spaced, ' ');
    buffer_append(&spaced, bare);
    const bool ok =
        add_spelling(model, bare, out, err) && add_spelling(model, buffer_span(&spaced), out, err);
    buffer_free(&spaced);
    return ok;
}

static bool read_bad_words(const struct served_model *model, const Lockstep__V1__Sampling *message,
                           struct request *request, struct error *err)
{
    struct id_list words = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < message->n_bad_words; i++)
        ok = add_bad_word(model, message_span(message->bad_words[i]), &words, err);
    if (ok) request->bad_words = ids_copy(words.ids, words.count, &request->arena);
    id_list_free(&words);
    return ok;
}

/* ---- Whether a token is always left */

struct census {
    const struct request *request;
    uint32_t *marks; /* [vocabulary]: the last round that counted the id as removed. */
    uint32_t round, open_count;
};

static bool is_open(const struct census *census, uint32_t id)
{
    const struct ids mask = census->request->allowed_mask;
    return mask_allows(mask.ids, mask.count, id) && census->marks[id] != UINT32_MAX;
}

/* Whether the bad words remove every open id after `output`; if that is NULL, after any outputs together. */
static bool removes_all(struct census *census, const uint32_t *output, uint32_t output_count)
{
    const struct ids words = census->request->bad_words;
    uint32_t removed = 0;
    census->round++;
    for (uint32_t at = 0; at < words.count; at++) {
        const uint32_t id = words.ids[at] & ~BAD_WORD_END;
        const bool applies =
            output ? bad_word_is_due(words.ids, at, output, output_count) : words.ids[at] & BAD_WORD_END;
        if (!applies || !is_open(census, id) || census->marks[id] == census->round) continue;
        census->marks[id] = census->round;
        removed++;
    }
    return removed == census->open_count;
}

/* The most is removed after an output that ends with all but the last token of some word. */
static bool could_remove_all(struct census *census)
{
    const struct ids words = census->request->bad_words;
    if (!removes_all(census, NULL, 0)) return false;
    for (uint32_t first = 0, at = 0; at < words.count; at++) {
        if (!(words.ids[at] & BAD_WORD_END)) continue;
        if (removes_all(census, words.ids + first, at - first)) return true;
        first = at + 1;
    }
    return false;
}

static uint32_t allowed_count(const struct served_model *model, struct ids mask)
{
    uint32_t count = mask.count ? 0 : model->vocabulary_size;
    for (uint32_t i = 0; i < mask.count; i++) count += (uint32_t)__builtin_popcount(mask.ids[i]);
    return count;
}

static bool check_tokens_left(const struct served_model *model, const struct request *request,
                              struct error *err)
{
    const struct ids endings = request->sampling.min_tokens ? request->ending_ids : (struct ids){0};
    struct census census = {request, .open_count = allowed_count(model, request->allowed_mask)};
    if (census.open_count > endings.count + request->bad_words.count) return true;
    census.marks = NEW_ARRAY(uint32_t, model->vocabulary_size);
    for (uint32_t i = 0; i < endings.count; i++) {
        census.open_count -= is_open(&census, endings.ids[i]);
        census.marks[endings.ids[i]] = UINT32_MAX;
    }
    bool ok = census.open_count > 0 ||
              error_set(err, ERROR_INVALID,
                        "sampling.min_tokens: would remove every token, since every id ends the output");
    if (ok && could_remove_all(&census))
        ok = error_set(err, ERROR_INVALID, "%s: could remove every token that is allowed", BAD_WORDS);
    free(census.marks);
    return ok;
}

bool read_removed_tokens(const struct served_model *model, const Lockstep__V1__Sampling *message,
                         struct request *request, struct error *err)
{
    return !message ||
           (read_allowed_ids(model, message, request, err) && read_bad_words(model, message, request, err) &&
            check_tokens_left(model, request, err));
}
