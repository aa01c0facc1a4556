#include "tests/unit/unit.h"
#include "tests/unit/worker/paged_runner.h"

enum { ROWS = 32, PROMPT = 9, NUMBERS_FROM = 5, OTHER_ROWS = 3, DRAFTS = 2 };

static const uint32_t prompt[PROMPT] = {5, 9, 2, 7, 7, 1, 30, 4, 8};
static const struct report_shape shape = {.top = 2, .routed = 5};

/* Runs the prompt behind another sequence, and returns its rows. The first describes position 1. */
static const uint32_t *run_prompt(struct tiny_worker worker, bool routed, struct word_list draft,
                                  uint32_t accepted)
{
    const struct sequence_settings other = plain_settings(OTHER_ROWS);
    struct sequence_settings settings = plain_settings(PROMPT);
    settings.top = shape.top;
    settings.routed_experts = routed;
    settings.numbers_from = routed ? NUMBERS_FROM : 0;
    const struct work work[] = {
        {0, &other, {prompt, OTHER_ROWS}, {(const uint32_t[]){0, 1}, 2}, .count = OTHER_ROWS, .reported = 1},
        {1,
         &settings,
         {prompt, PROMPT},
         {(const uint32_t[]){2, 3}, 2},
         draft,
         .count = PROMPT,
         .reported = PROMPT},
    };
    struct step_result result;
    struct error err;
    ck_assert(model_runner_run(worker.runner, &(struct plan){.work = work, .work_count = 2}, &result, &err));
    ck_assert_uint_eq(result.outcomes[1].accepted, accepted);
    const uint32_t row_words = report_words(shape) - (routed ? 0 : shape.routed);
    const uint32_t saved_words = routed ? (NUMBERS_FROM - 1) * 2 * shape.top : 0;
    ck_assert_uint_eq(result.reports.count,
                      REPORT_HEADER_WORDS + (PROMPT + accepted) * row_words - saved_words);
    return result.reports.items + REPORT_HEADER_WORDS;
}

static void assert_picks_of_row(const uint32_t *words, uint32_t batch_row)
{
    uint16_t picks[CLAIMED_EXPERT_LAYERS * CLAIMED_TOP_K + 1] = {0};
    for (uint32_t i = 0; i < CLAIMED_EXPERT_LAYERS * CLAIMED_TOP_K; i++)
        picks[i] = (uint16_t)claimed_expert(i / CLAIMED_TOP_K, batch_row, i % CLAIMED_TOP_K);
    ck_assert_mem_eq(words, picks, sizeof picks);
}

START_TEST(rows_end_with_the_picks_of_their_own_position)
{
    const struct tiny_worker worker = paged_worker_create((struct tiny_options){ROWS, .like_a_gpu = _i});
    enum { NUMBER_WORDS = REPORT_HEADER_WORDS + 4 };
    uint32_t plain[PROMPT + 1][NUMBER_WORDS], draft[DRAFTS] = {0};
    draft[0] = run_prompt(worker, false, (struct word_list){0}, 0)[(PROMPT - 1) * NUMBER_WORDS];
    memcpy(plain, run_prompt(worker, false, (struct word_list){draft, 1}, 1), sizeof plain);
    draft[1] = (plain[PROMPT][0] + 1) % TINY_VOCABULARY;

    const uint32_t finishes = tiny_finishes;
    const uint32_t *words = run_prompt(worker, true, (struct word_list){draft, DRAFTS}, 1);
    ck_assert_uint_eq(tiny_finishes, finishes + _i);
    const uint32_t bare[REPORT_HEADER_WORDS] = {0, 1};
    for (uint32_t position = 0; position <= PROMPT; position++) {
        const bool is_bare = position + 1 < NUMBERS_FROM;
        const size_t number_words = is_bare ? REPORT_HEADER_WORDS : NUMBER_WORDS;
        ck_assert_mem_eq(words, is_bare ? bare : plain[position], number_words * sizeof *words);
        assert_picks_of_row(words + number_words, OTHER_ROWS + position);
        words += number_words + shape.routed;
    }
    device_destroy(worker.device);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, rows_end_with_the_picks_of_their_own_position, 0, 2);
}
