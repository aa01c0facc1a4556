#include "common/numbers.h"
#include "router/draft/proposer.h"
#include "tests/unit/unit.h"

enum { FILE_TOKENS = 200, EDIT_AT = 100 };

/* A text in which every line begins alike, as in code, so that short matches are ambiguous. */
static uint32_t file_token(uint32_t i)
{
    return i % 8 < 3 ? i % 8 : 1000 + i;
}

/* Feeds `output` in steps that take up to `most` right guesses and a token more. Counts the wrong guesses. */
static uint32_t count_misses(const struct request *request, bool in_context, const struct id_list *output,
                             uint32_t most)
{
    struct guess_sources sources;
    guess_sources_init(&sources, request, in_context);
    struct proposer *proposer = proposer_create(&sources);
    struct id_list history = {0};
    id_list_append(&history, request->prompt.ids, request->prompt.count);
    uint32_t misses = 0;
    for (size_t i = 0; i < output->count; i++) {
        struct guess guess;
        proposer_propose(proposer, (struct ids){history.ids, (uint32_t)history.count}, MAX_DRAFT_TOKENS,
                         &guess);
        uint32_t taken = 0;
        for (; taken < MIN(most, guess.count) && i + 1 < output->count && guess.ids[taken] == output->ids[i];
             taken++)
            id_list_push(&history, output->ids[i++]);
        misses += taken >= guess.count || guess.ids[taken] != output->ids[i];
        id_list_push(&history, output->ids[i]);
    }
    id_list_free(&history);
    proposer_destroy(proposer);
    guess_sources_free(&sources);
    return misses;
}

static const struct {
    uint32_t removed, inserted;
} edits[] = {{0, 0}, {1, 1}, {0, 5}, {20, 0}, {9, 30}};

START_TEST(a_guess_finds_its_place_again_after_an_edit)
{
    const uint32_t removed = edits[_i / 2].removed, inserted = edits[_i / 2].inserted, question = 77;
    const bool in_prompt = _i % 2;
    uint32_t file[FILE_TOKENS];
    struct id_list output = {0};
    for (uint32_t i = 0; i < FILE_TOKENS; i++) {
        file[i] = file_token(i);
        for (uint32_t j = 0; i == EDIT_AT && j < inserted; j++) id_list_push(&output, 5000 + j);
        if (i < EDIT_AT || i >= EDIT_AT + removed) id_list_push(&output, file[i]);
    }
    struct request request = {.prompt = {&question, 1}, .stop.max_tokens = 1000};
    *(in_prompt ? &request.prompt : &request.prediction) = (struct ids){file, FILE_TOKENS};
    request.prediction_index = text_index_of(request.prediction, &request.arena);
    /* Each search may need a line's ambiguous beginning and two tokens more. */
    const uint32_t searches = in_prompt + (removed != inserted);
    for (uint32_t most = 0; most < MAX_DRAFT_TOKENS; most++)
        ck_assert_uint_le(count_misses(&request, in_prompt, &output, most), inserted + 5 * searches);
    arena_free(&request.arena);
    id_list_free(&output);
}
END_TEST

START_TEST(an_output_that_loops_is_guessed_beyond_its_end)
{
    static const uint32_t history[] = {9, 1, 2, 3, 1, 2, 3, 1}, expected[] = {2, 3, 1, 2, 3, 1, 2};
    const struct request request = {.prompt = {history, 1}, .stop.max_tokens = 100};
    struct guess_sources sources;
    guess_sources_init(&sources, &request, true);
    struct proposer *proposer = proposer_create(&sources);
    struct guess guess;
    proposer_propose(proposer, (struct ids){history, COUNT_OF(history)}, COUNT_OF(expected), &guess);
    ck_assert_uint_eq(guess.count, COUNT_OF(expected));
    ck_assert_mem_eq(guess.ids, expected, sizeof expected);
    proposer_destroy(proposer);
    guess_sources_free(&sources);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_guess_finds_its_place_again_after_an_edit, 0, 2 * COUNT_OF(edits));
    tcase_add_test(tests, an_output_that_loops_is_guessed_beyond_its_end);
}
