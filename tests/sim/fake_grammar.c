#include "tests/sim/fake_grammar.h"

#include <check.h>

#include "common/memory.h"
#include "router/grammar/matcher.h"
#include "tests/sim/fake_worker.h"
#include "tests/sim/random.h"

enum { STATES = 40, FAILING_STATE = 7, USUAL_WORK = 2000, SLOW_WORK = 50000000 };

struct grammar {
    uint32_t number;
};

struct matcher {
    const struct grammar *grammar;
    struct id_list states; /* At the start, and after each id. */
    uint64_t work;
};

static uint64_t offers;

struct grammar *fake_grammar(uint32_t number)
{
    static struct grammar grammars[FAKE_GRAMMARS];
    grammars[number].number = number;
    return &grammars[number];
}

/* A third of the states force one id. The others allow most, and a few of them the end. */
uint32_t fake_grammar_mask(const struct grammar *grammar, uint32_t state)
{
    if (grammar->number == FAILING_GRAMMAR && state == FAILING_STATE) return 0;
    const uint64_t bits = mix(mix(grammar->number, 0), state);
    const uint32_t forced = 1U << (1 + (bits >> 56) % 5);
    if (state % 3 == 1) return forced;
    const uint32_t ids = (uint32_t)(bits | bits >> FAKE_VOCABULARY) % (1U << FAKE_VOCABULARY) | forced;
    return state % 4 == 2 ? ids | 1U << FAKE_EOS_ID : ids & ~(1U << FAKE_EOS_ID);
}

uint32_t fake_grammar_next(const struct grammar *grammar, uint32_t state, uint32_t id)
{
    if (state == STATE_OUTSIDE || id == FAKE_EOS_ID || !(fake_grammar_mask(grammar, state) >> id & 1))
        return STATE_OUTSIDE;
    return (uint32_t)(mix(mix(state, grammar->number << 8), id) % STATES);
}

uint64_t fake_grammar_offers(void)
{
    return offers;
}

#define REPLACE(name) __typeof__(name) fake_##name __asm__("__wrap_" #name)
REPLACE(grammar_release);
REPLACE(matcher_create);
REPLACE(matcher_destroy);
REPLACE(matcher_accept);
REPLACE(matcher_roll_back);
REPLACE(matcher_fill_mask);
REPLACE(matcher_forced_tokens);
REPLACE(matcher_work);

void fake_grammar_release(struct grammar *grammar)
{
    (void)grammar;
}

struct matcher *fake_matcher_create(const struct grammar *grammar, const uint32_t *ending_ids,
                                    uint32_t ending_count)
{
    if (ending_count != 1 || ending_ids[0] != FAKE_EOS_ID) ck_abort_msg("a matcher has the wrong ending ids");
    struct matcher *matcher = NEW(struct matcher);
    matcher->grammar = grammar;
    id_list_push(&matcher->states, 0);
    return matcher;
}

void fake_matcher_destroy(struct matcher *matcher)
{
    if (matcher) id_list_free(&matcher->states);
    free(matcher);
}

static uint32_t present_state(const struct matcher *matcher)
{
    const uint32_t state = matcher->states.ids[matcher->states.count - 1];
    if (state == STATE_OUTSIDE) ck_abort_msg("a matcher is used after an ending id");
    return state;
}

bool fake_matcher_accept(struct matcher *matcher, uint32_t id)
{
    const uint32_t state = present_state(matcher);
    offers++;
    if (!(fake_grammar_mask(matcher->grammar, state) >> id & 1)) return false;
    id_list_push(&matcher->states, fake_grammar_next(matcher->grammar, state, id));
    return true;
}

void fake_matcher_roll_back(struct matcher *matcher, uint32_t count)
{
    if (count >= matcher->states.count) ck_abort_msg("a matcher is rolled back past its start");
    matcher->states.count -= count;
}

bool fake_matcher_fill_mask(struct matcher *matcher, uint32_t *words, struct error *err)
{
    const uint32_t number = matcher->grammar->number, state = present_state(matcher);
    matcher->work += number == SLOW_GRAMMAR ? SLOW_WORK : USUAL_WORK;
    if (number == UNEVEN_GRAMMAR && state % 10 == 9) matcher->work += 4 * (uint64_t)SLOW_WORK;
    words[0] = fake_grammar_mask(matcher->grammar, state);
    return words[0] != 0 || error_set(err, ERROR_INVALID, "the grammar allows no token");
}

uint64_t fake_matcher_work(const struct matcher *matcher)
{
    return matcher->work;
}

/* Now and then the last is wrong, as when a model splits the text otherwise. */
uint32_t fake_matcher_forced_tokens(struct matcher *matcher, uint32_t *ids, uint32_t most)
{
    uint32_t count = 0;
    for (uint32_t state = present_state(matcher); count < most; count++) {
        const uint32_t mask = fake_grammar_mask(matcher->grammar, state);
        if (__builtin_popcount(mask) != 1) break;
        ids[count] = (uint32_t)__builtin_ctz(mask);
        state = fake_grammar_next(matcher->grammar, state, ids[count]);
    }
    if (count > 0 && matcher->states.count % 8 == 0) ids[count - 1]++;
    return count;
}
