/* The input's first byte chooses a worker with a tiny model, which then runs each part as a Plan. One
 * with masked work takes two more parts, as the frames of Masks. */
#include "common/numbers.h"
#include "tests/fuzz/fuzz.h"
#include "tests/unit/worker/paged_runner.h"
#include "tests/unit/worker/seeded_adapter.h"
#include "worker/plan_message.h"

enum { MAX_PLANS = 8, BATCH_ROWS = 24, FILLED_PLACES = 2, PAGED_WORKER = 4 };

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

struct feed {
    struct span *input;
    struct arena *arena;
    bool was_asked;
};

static bool check_drafts(void *context, const struct drafts *drafts, struct error *err)
{
    (void)context, (void)err;
    size_t ids = 0;
    for (size_t i = 0; i < drafts->counts.count; i++) ids += drafts->counts.items[i];
    CHECK(ids == drafts->ids.count);
    for (size_t i = 0; i < ids; i++) CHECK(drafts->ids.items[i] < TINY_VOCABULARY);
    return true;
}

static bool are_masks_early(void *context, uint32_t milliseconds)
{
    (void)milliseconds;
    return ((const struct feed *)context)->input->size % 2;
}

static bool feed_masks(void *context, struct masks *masks, struct error *err)
{
    struct feed *feed = context;
    feed->was_asked = true;
    const struct span message = fuzz_take_part(feed->input), words = fuzz_take_part(feed->input);
    return masks_unpack(message, words, feed->arena, &(uint64_t){0}, masks, err);
}

static void reset_slots(struct model_runner *runner)
{
    struct sequence_settings settings[TINY_SLOTS];
    const struct word_list zero = {(const uint32_t[]){0}, 1};
    const struct word_list pages = {(const uint32_t[MAX_BLOCK_PAGES]){0},
                                    cache_block_pages(model_runner_limits(runner)->cache)};
    struct work work[TINY_SLOTS];
    for (uint32_t slot = 0; slot < TINY_SLOTS; slot++) {
        settings[slot] = plain_settings(1);
        if (model_runner_limits(runner)->states) settings[slot].state = slot;
        work[slot] =
            (struct work){.slot = slot, .open = &settings[slot], .tokens = zero, .blocks = pages, .count = 1};
    }
    /* Every other state becomes a snapshot of one position. */
    _Static_assert(TINY_STATES == 2 * TINY_SLOTS, "Each slot writes one.");
    struct snapshot snapshots[TINY_SLOTS];
    for (uint32_t slot = 0; slot < TINY_SLOTS; slot++)
        snapshots[slot] = (struct snapshot){slot, 1, TINY_SLOTS + slot};
    const struct plan plan = {.work = work,
                              .work_count = TINY_SLOTS,
                              .snapshots = snapshots,
                              .snapshot_count = model_runner_limits(runner)->states ? TINY_SLOTS : 0};
    struct step_result result;
    struct error err;
    CHECK(model_runner_run(runner, &plan, &result, &err));
}

/* Making a worker takes far longer than a step, so each is kept, and its slots are reset after each input. */
static struct model_runner *choose_runner(uint8_t choice)
{
    static const struct tiny_options options[] = {
        {BATCH_ROWS, .drafter = TINY_NO_DRAFTER},
        {BATCH_ROWS, .drafter = TINY_SELF_DRAFTER, .has_adapter_pool = true},
        {BATCH_ROWS, .drafter = TINY_TWIN_DRAFTER, .twin_context = 20},
        {BATCH_ROWS, .drafter = TINY_TWIN_DRAFTER, .like_a_gpu = true, .has_adapter_pool = true},
        [PAGED_WORKER] = {.batch_rows = BATCH_ROWS}, /* With sliding pages and routed experts. */
        {BATCH_ROWS, .drafter = TINY_SELF_DRAFTER, .hybrid = true},
        {BATCH_ROWS, .drafter = TINY_TWIN_DRAFTER, .like_a_gpu = true, .hybrid = true},
    };
    static struct tiny_worker workers[COUNT_OF(options)];
    choice %= COUNT_OF(options);
    if (!workers[choice].device) {
        workers[choice] =
            (choice == PAGED_WORKER ? paged_worker_create : tiny_worker_create)(options[choice]);
        for (uint32_t place = 1; options[choice].has_adapter_pool && place <= FILLED_PLACES; place++)
            CHECK(seeded_adapter_load(workers[choice], place, (struct seeded_adapter){place, .rank = place}));
        reset_slots(workers[choice].runner);
    }
    return workers[choice].runner;
}

/* Returns whether the slots may have changed. */
static bool run_plan(struct model_runner *runner, struct span *input, struct arena *arena)
{
    struct feed feed = {input, .arena = arena};
    struct plan plan;
    struct step_result result;
    struct error err = {0};
    if (!plan_unpack(fuzz_take_part(input), arena, &(uint64_t){0}, &plan, &err)) {
        fuzz_check_refusal(&err);
        return false;
    }
    plan.mask_source = &(struct mask_source){&feed, check_drafts, are_masks_early, feed_masks};
    if (model_runner_run(runner, &plan, &result, &err)) {
        check_result(runner, &plan, &result);
        return plan.work_count > 0 || plan.state_copy_count > 0;
    }
    fuzz_check_refusal(&err);
    if (feed.was_asked) reset_slots(runner);
    return false;
}

void fuzz_one(struct span input)
{
    if (input.size == 0) return;
    struct model_runner *runner = choose_runner((uint8_t)input.data[0]);
    bool has_run = false;
    input = span_from(input, 1);
    for (int i = 0; i < MAX_PLANS && input.size > 0; i++) {
        struct arena arena = {0};
        has_run |= run_plan(runner, &input, &arena);
        arena_free(&arena);
    }
    if (has_run) reset_slots(runner);
}
