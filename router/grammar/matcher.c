#include "router/grammar/matcher.h"

#include <xxhash.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/sampling.h"
#include "router/grammar/bounds.h"
#include "router/grammar/compiled.h"

/* Forced text is only a draft, so little is spent on it. */
enum { MOST_FORCED_BYTES = 256, FORCED_BYTES_PER_TOKEN = 16, MOST_FORCED_WORK = 64 << 10 };

/* A state with a longer description is unlikely to come again. */
enum { MOST_STATE_WORDS = 4096 };

/* What the output has cost up to some token. Masks are left out: which were asked for depends on drafts. */
struct tally {
    int64_t work, bytes;
};

struct matcher {
    const struct grammar *grammar;
    struct matcher_commons *commons;
    const uint32_t *ending_ids;
    uint32_t ending_count;
    struct shim_parser *parser;
    size_t parser_bytes; /* As the commons count them. */
    uint64_t work;

    /* The ids accepted are those that the parser followed, then any past a limit, then perhaps an ending. */
    struct tally *tallies;
    size_t followed_count, tally_capacity;
    uint32_t unfollowed_count;
    bool has_ended;
    bool was_crowded_out; /* The limit passed was that of all parsers. */
};

struct matcher *matcher_create(const struct grammar *grammar, const uint32_t *ending_ids,
                               uint32_t ending_count)
{
    struct matcher *matcher = NEW(struct matcher);
    matcher->grammar = grammar;
    matcher->commons = grammar->commons;
    matcher->ending_ids = ending_ids;
    matcher->ending_count = ending_count;
    matcher->parser = shim_parser_create(grammar->shim);
    return matcher;
}

void matcher_destroy(struct matcher *matcher)
{
    if (!matcher) return;
    matcher->commons->parser_bytes -= matcher->parser_bytes;
    shim_parser_destroy(matcher->parser);
    free(matcher->tallies);
    free(matcher);
}

static bool is_ending(const struct matcher *matcher, uint32_t id)
{
    for (uint32_t i = 0; i < matcher->ending_count; i++)
        if (matcher->ending_ids[i] == id) return true;
    return false;
}

static bool is_crowded_out(struct matcher *matcher)
{
    const size_t bytes = shim_parser_bytes(matcher->parser);
    if (bytes != matcher->parser_bytes) matcher->commons->parser_bytes += bytes - matcher->parser_bytes;
    matcher->parser_bytes = bytes;
    return bytes > (size_t)SMALL_PARSER_MIB << 20 &&
           matcher->commons->parser_bytes > (size_t)MAX_ALL_PARSERS_MIB << 20;
}

static enum shim_result follow(struct matcher *matcher, uint32_t id)
{
    matcher->was_crowded_out = is_crowded_out(matcher);
    if (matcher->was_crowded_out) return SHIM_OUT_OF_WORK;
    const size_t count = matcher->followed_count,
                 size = tokenizer_piece(matcher->commons->tokenizer, id).size;
    struct tally tally = count ? matcher->tallies[count - 1] : (struct tally){0};
    tally.bytes += size ? (int64_t)size : 1;
    const int64_t saved = FIRST_OUTPUT_WORK + OUTPUT_WORK_PER_BYTE * tally.bytes - tally.work;
    const int64_t allowed = saved < MAX_TOKEN_WORK ? saved : MAX_TOKEN_WORK;
    int64_t left = allowed;
    const enum shim_result result = shim_parser_accept(matcher->parser, id, &left);
    matcher->work += (uint64_t)(allowed - left);
    if (result != SHIM_DONE) return result;
    if (shim_parser_state_count(matcher->parser) > MAX_PARSER_STATES) {
        shim_parser_roll_back(matcher->parser);
        return SHIM_OUT_OF_WORK;
    }
    tally.work += allowed - left;
    RESERVE(matcher->tallies, matcher->tally_capacity, count + 1);
    matcher->tallies[matcher->followed_count++] = tally;
    return SHIM_DONE;
}

bool matcher_accept(struct matcher *matcher, uint32_t id)
{
    if (matcher->has_ended || id >= matcher->commons->vocabulary_size) return false;
    const bool is_lost = matcher->unfollowed_count > 0;
    if (is_ending(matcher, id))
        return matcher->has_ended = is_lost || shim_parser_is_complete(matcher->parser);
    const enum shim_result result = is_lost ? SHIM_OUT_OF_WORK : follow(matcher, id);
    matcher->unfollowed_count += result == SHIM_OUT_OF_WORK;
    return result != SHIM_REFUSED;
}

void matcher_roll_back(struct matcher *matcher, uint32_t count)
{
    for (; count > 0; count--) {
        if (matcher->has_ended) {
            matcher->has_ended = false;
        } else if (matcher->unfollowed_count > 0) {
            matcher->unfollowed_count--;
        } else {
            CHECK(matcher->followed_count-- > 0);
            shim_parser_roll_back(matcher->parser);
        }
    }
}

static void set_ending_ids(const struct matcher *matcher, uint32_t *words)
{
    const bool is_complete = shim_parser_is_complete(matcher->parser);
    for (uint32_t i = 0; i < matcher->ending_count; i++) {
        const uint32_t id = matcher->ending_ids[i], bit = 1U << id % MASK_WORD_IDS;
        if (id >= matcher->commons->vocabulary_size) continue;
        words[id / MASK_WORD_IDS] = (words[id / MASK_WORD_IDS] & ~bit) | (is_complete ? bit : 0);
    }
}

static bool any_is_set(const uint32_t *words, uint32_t count)
{
    /* All are 0 if the first is and each equals the next, which memcmp finds faster than a loop. */
    return words[0] || memcmp(words, words + 1, (count - 1) * sizeof *words) != 0;
}

/* The description decides the work as well as the mask, so the cache holds none that would pass the limit. */
static bool find_mask(struct matcher *matcher, uint32_t *words, int64_t *work)
{
    int32_t state[MOST_STATE_WORDS];
    const size_t size = shim_parser_describe(matcher->parser, state, MOST_STATE_WORDS, work);
    if (size == 0) return shim_parser_fill_mask(matcher->parser, words, work) == SHIM_DONE;
    const XXH128_hash_t hash = XXH3_128bits(state, size * sizeof *state);
    const struct mask_key key = {matcher->grammar->number, {hash.low64, hash.high64}};
    if (mask_cache_find(matcher->commons->masks, &key, words)) return true;
    if (shim_parser_fill_mask(matcher->parser, words, work) != SHIM_DONE) return false;
    mask_cache_store(matcher->commons->masks, &key, words);
    return true;
}

static bool find_mask_within_limit(struct matcher *matcher, uint32_t *words)
{
    int64_t allowed = (int64_t)MASK_WORK_PER_ID * matcher->commons->vocabulary_size;
    if (allowed < LEAST_MASK_WORK) allowed = LEAST_MASK_WORK;
    int64_t left = allowed;
    const bool found = find_mask(matcher, words, &left);
    matcher->work += (uint64_t)(allowed - left);
    return found;
}

bool matcher_fill_mask(struct matcher *matcher, uint32_t *words, struct error *err)
{
    CHECK(!matcher->has_ended);
    if (matcher->unfollowed_count > 0 && matcher->was_crowded_out)
        return error_set(err, ERROR_UNAVAILABLE, "the server is full: following grammars takes over %d MiB",
                         MAX_ALL_PARSERS_MIB);
    if (matcher->unfollowed_count > 0 || !find_mask_within_limit(matcher, words))
        return error_set(err, ERROR_INVALID, "the grammar is too ambiguous to follow past %zu tokens",
                         matcher->followed_count);
    const uint32_t size = matcher->commons->vocabulary_size, tail = size % MASK_WORD_IDS;
    if (tail) words[size / MASK_WORD_IDS] &= (1U << tail) - 1;
    set_ending_ids(matcher, words);
    return any_is_set(words, size / MASK_WORD_IDS + (tail > 0)) ||
           error_set(err, ERROR_INVALID, "the grammar allows no token after the first %zu",
                     matcher->followed_count);
}

uint64_t matcher_work(const struct matcher *matcher)
{
    return matcher->work;
}

uint32_t matcher_forced_tokens(struct matcher *matcher, uint32_t *ids, uint32_t most)
{
    if (matcher->has_ended || matcher->unfollowed_count > 0 || most == 0) return 0;
    char text[MOST_FORCED_BYTES];
    const size_t wanted = ((size_t)most + 1) * FORCED_BYTES_PER_TOKEN;
    bool ends;
    struct span rest = {text, shim_parser_forced_text(matcher->parser, text,
                                                      wanted < sizeof text ? wanted : sizeof text,
                                                      MOST_FORCED_WORK, &ends)};
    uint32_t count = 0;
    while (count < most && rest.size > 0) {
        uint32_t id;
        bool may_go_on;
        const size_t size = shim_longest_piece(matcher->grammar->shim, rest, &id, &may_go_on);
        /* The model tends to join the end of this text with what it chooses next. */
        if (size == 0 || (may_go_on && !ends) || is_ending(matcher, id)) break;
        ids[count++] = id;
        rest = span_from(rest, size);
    }
    return count;
}
