#include "router/grammar/matcher.h"

#include "common/check.h"
#include "common/memory.h"
#include "common/sampling.h"
#include "router/grammar/bounds.h"
#include "router/grammar/compiled.h"

/* Forced text is only a draft, so little is spent on it. */
enum { MOST_FORCED_BYTES = 256, FORCED_BYTES_PER_TOKEN = 16, MOST_FORCED_WORK = 64 << 10 };

/* What the output has cost up to some token. Masks are left out: which were asked for depends on drafts. */
struct tally {
    int64_t work, bytes;
};

struct matcher {
    const struct grammar *grammar;
    const uint32_t *ending_ids;
    uint32_t ending_count;
    struct shim_parser *parser;

    /* The ids accepted are those that the parser followed, then any past a limit, then perhaps an ending. */
    struct tally *tallies;
    size_t followed_count, tally_capacity;
    uint32_t unfollowed_count;
    bool has_ended;
};

struct matcher *matcher_create(const struct grammar *grammar, const uint32_t *ending_ids,
                               uint32_t ending_count)
{
    struct matcher *matcher = NEW(struct matcher);
    matcher->grammar = grammar;
    matcher->ending_ids = ending_ids;
    matcher->ending_count = ending_count;
    matcher->parser = shim_parser_create(grammar->shim);
    return matcher;
}

void matcher_destroy(struct matcher *matcher)
{
    if (!matcher) return;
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

static enum shim_result follow(struct matcher *matcher, uint32_t id)
{
    const size_t count = matcher->followed_count,
                 size = tokenizer_piece(matcher->grammar->tokenizer, id).size;
    struct tally tally = count ? matcher->tallies[count - 1] : (struct tally){0};
    tally.bytes += size ? (int64_t)size : 1;
    const int64_t saved = FIRST_OUTPUT_WORK + OUTPUT_WORK_PER_BYTE * tally.bytes - tally.work;
    const int64_t allowed = saved < MAX_TOKEN_WORK ? saved : MAX_TOKEN_WORK;
    int64_t left = allowed;
    const enum shim_result result = shim_parser_accept(matcher->parser, id, &left);
    if (result != SHIM_DONE) return result;
    if (shim_parser_state_count(matcher->parser) >
        (size_t)(FIRST_OUTPUT_STATES + OUTPUT_STATES_PER_BYTE * tally.bytes)) {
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
    if (matcher->has_ended || id >= matcher->grammar->vocabulary_size) return false;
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
        if (id >= matcher->grammar->vocabulary_size) continue;
        words[id / MASK_WORD_IDS] = (words[id / MASK_WORD_IDS] & ~bit) | (is_complete ? bit : 0);
    }
}

static bool any_is_set(const uint32_t *words, uint32_t count)
{
    /* All are 0 if the first is and each equals the next, which memcmp finds faster than a loop. */
    return words[0] || memcmp(words, words + 1, (count - 1) * sizeof *words) != 0;
}

bool matcher_fill_mask(struct matcher *matcher, uint32_t *words, struct error *err)
{
    CHECK(!matcher->has_ended);
    int64_t work = MAX_TOKEN_WORK;
    if (matcher->unfollowed_count > 0 || shim_parser_fill_mask(matcher->parser, words, &work) != SHIM_DONE)
        return error_set(err, ERROR_INVALID,
                         "the grammar is too ambiguous: following it passed the limit after %zu tokens",
                         matcher->followed_count);
    const uint32_t size = matcher->grammar->vocabulary_size, tail = size % MASK_WORD_IDS;
    if (tail) words[size / MASK_WORD_IDS] &= (1U << tail) - 1;
    set_ending_ids(matcher, words);
    return any_is_set(words, size / MASK_WORD_IDS + (tail > 0)) ||
           error_set(err, ERROR_INVALID, "the grammar allows no token after the first %zu",
                     matcher->followed_count);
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
