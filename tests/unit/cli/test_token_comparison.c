#include "cli/verify/compare.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"

enum { LIST_SIZE = 2 };

static ApiCandidates *zero_candidates(struct arena *arena)
{
    ApiCandidates *candidates = API_NEW(arena, candidates);
    candidates->n_ids = candidates->n_values = LIST_SIZE;
    candidates->ids = ARENA_ARRAY(arena, uint32_t, LIST_SIZE);
    candidates->values = ARENA_ARRAY(arena, float, LIST_SIZE);
    return candidates;
}

/* All zeros, so that a flipped sign bit makes a number that == calls equal. */
static ApiToken *zero_token(struct arena *arena)
{
    ApiToken *token = API_NEW(arena, token);
    token->logprobs = API_NEW(arena, logprobs);
    token->logprobs->top = zero_candidates(arena);
    token->logprobs->selected = zero_candidates(arena);
    token->logprobs->row =
        (ProtobufCBinaryData){LIST_SIZE * sizeof(float), arena_allocate(arena, LIST_SIZE, sizeof(float))};
    return token;
}

START_TEST(every_bit_of_every_field_counts)
{
    struct arena arena = {0};
    ApiToken *expected = zero_token(&arena), *actual = zero_token(&arena);
    ApiLogprobs *logprobs = actual->logprobs;
    void *const words[] = {&actual->id,
                           &actual->position,
                           &logprobs->raw,
                           &logprobs->processed,
                           &logprobs->value,
                           &logprobs->rank,
                           &logprobs->entropy,
                           &logprobs->kept,
                           &logprobs->kept_log_mass,
                           &logprobs->allowed_log_mass,
                           &logprobs->top->ids[1],
                           &logprobs->top->values[1],
                           &logprobs->selected->ids[1],
                           &logprobs->selected->values[1],
                           logprobs->row.data + sizeof(float)};
    struct error err;
    uint64_t numbers = 0;
    ck_assert(compare_tokens(expected, actual, &numbers, &err));
    ck_assert_uint_eq(numbers, 6 + 3 * LIST_SIZE);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        for (uint32_t bit = 1; bit; bit <<= 1) {
            memcpy(words[i], &bit, sizeof bit);
            ck_assert_msg(!compare_tokens(expected, actual, &numbers, &err), "field %zu, bit %#x", i, bit);
        }
        memset(words[i], 0, sizeof(uint32_t));
    }
    arena_free(&arena);
}
END_TEST

START_TEST(tokens_without_logprobs_prove_nothing)
{
    const ApiToken token = LOCKSTEP__V1__TOKEN__INIT;
    struct error err;
    ck_assert(!compare_tokens(&token, &token, &(uint64_t){0}, &err));
}
END_TEST

START_TEST(every_bit_of_the_experts_counts)
{
    uint8_t zeros[6] = {0}, bytes[sizeof zeros] = {0};
    const ApiToken expected = {.routed_experts = {sizeof zeros, zeros}};
    ApiToken actual = {.routed_experts = {sizeof bytes, bytes}};
    struct error err;
    uint64_t numbers = 0;
    ck_assert(compare_experts(&expected, &actual, &numbers, &err));
    ck_assert_uint_eq(numbers, 3);
    for (size_t bit = 0; bit < 8 * sizeof bytes; bit++) {
        memset(bytes, 0, sizeof bytes);
        bytes[bit / 8] = (uint8_t)(1U << bit % 8);
        ck_assert_msg(!compare_experts(&expected, &actual, &numbers, &err), "bit %zu", bit);
    }
    ck_assert_str_eq(err.message, "routed_experts[2] is 32768, not 0");
    actual.routed_experts.len = 4;
    ck_assert(!compare_experts(&expected, &actual, &numbers, &err));
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, every_bit_of_every_field_counts);
    tcase_add_test(tests, every_bit_of_the_experts_counts);
    tcase_add_test(tests, tokens_without_logprobs_prove_nothing);
}
