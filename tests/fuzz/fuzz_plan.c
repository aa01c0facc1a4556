/* The input's first byte chooses a worker with a tiny model, which then runs each part as a Plan. */
#include "common/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/worker/paged_runner.h"
#include "worker/plan_message.h"

enum { MAX_PLANS = 8, BATCH_ROWS = 24 };

static void check_result(const struct model_runner *runner, const struct plan *plan,
                         const struct step_result *result)
{
    size_t rows = 0;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct outcome outcome = result->outcomes[i];
        CHECK(outcome.accepted <= outcome.drafted && outcome.drafted <= work_most_drafts(&plan->work[i]));
        rows += plan->work[i].reported + outcome.accepted;
    }
    CHECK(result->reports.count >= rows * REPORT_HEADER_WORDS);
    CHECK(result->reports.count <= model_runner_limits(runner)->report_words);
    CHECK(rows == 0 || ((const struct report_row *)result->reports.items)->token < TINY_VOCABULARY);
}

static void reset_slots(struct model_runner *runner)
{
    const struct sequence_settings settings = plain_settings(1);
    const struct word_list zero = {(const uint32_t[]){0}, 1};
    const struct word_list pages = {(const uint32_t[MAX_BLOCK_PAGES]){0},
                                    cache_block_pages(model_runner_limits(runner)->cache)};
    struct work work[TINY_SLOTS];
    for (uint32_t slot = 0; slot < TINY_SLOTS; slot++)
        work[slot] =
            (struct work){.slot = slot, .open = &settings, .tokens = zero, .blocks = pages, .count = 1};
    struct step_result result;
    struct error err;
    CHECK(model_runner_run(runner, &(struct plan){.work = work, .work_count = TINY_SLOTS}, &result, &err));
}

/* Making a worker takes far longer than a step, so each is kept, and its slots are reset after each input. */
static struct model_runner *choose_runner(uint8_t choice)
{
    static const struct tiny_options options[] = {
        {BATCH_ROWS, .drafter = TINY_NO_DRAFTER},
        {BATCH_ROWS, .drafter = TINY_SELF_DRAFTER},
        {BATCH_ROWS, .drafter = TINY_TWIN_DRAFTER, .twin_context = 20},
        {BATCH_ROWS, .drafter = TINY_TWIN_DRAFTER, .like_a_gpu = true},
        {.batch_rows = BATCH_ROWS}, /* With sliding pages and routed experts. */
    };
    static struct tiny_worker workers[COUNT_OF(options)];
    choice %= COUNT_OF(options);
    if (!workers[choice].device) {
        workers[choice] =
            (choice + 1U < COUNT_OF(options) ? tiny_worker_create : paged_worker_create)(options[choice]);
        reset_slots(workers[choice].runner);
    }
    return workers[choice].runner;
}

void fuzz_one(struct span input)
{
    if (input.size == 0) return;
    struct model_runner *runner = choose_runner((uint8_t)input.data[0]);
    bool has_run = false;
    input = span_from(input, 1);
    for (int i = 0; i < MAX_PLANS && input.size > 0; i++) {
        struct arena arena = {0};
        uint64_t step;
        struct plan plan;
        struct step_result result;
        struct error err = {0};
        if (plan_unpack(fuzz_take_part(&input), &arena, &step, &plan, &err) &&
            model_runner_run(runner, &plan, &result, &err)) {
            check_result(runner, &plan, &result);
            has_run |= plan.work_count > 0;
        } else {
            fuzz_check_refusal(&err);
        }
        arena_free(&arena);
    }
    if (has_run) reset_slots(runner);
}
