/* A twin of the target, drafting with the request's noise, is right every time exactly if its cache is.
 * So these tests see faults in a drafter's bookkeeping, which no output could show. */
#include <math.h>

#include "common/clock.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/stream.h"

static bool run_random_step(struct tiny_worker worker, struct stream *streams, uint64_t *random)
{
    struct work work[TINY_SLOTS];
    struct plan plan = {.work = work};
    uint32_t room = model_runner_limits(worker.runner)->batch_rows;
    bool unfinished = false;
    for (uint32_t slot = 0; slot < TINY_SLOTS; slot++) {
        if (streams[slot].computed == TINY_CONTEXT) continue;
        unfinished = true;
        if (room == 0 || random_below(random, 4) == 0) continue;
        struct work *next = &work[plan.work_count++];
        *next = next_work(&streams[slot], 1 + random_below(random, room), random_below(random, 6));
        room -= next->count + next->draft_limit;
    }
    run_plan(worker, streams, plan);
    return unfinished;
}

START_TEST(random_batches_give_the_bits_of_solo_runs)
{
    static const uint32_t batch_rows[] = {2, 7, 29, ROWS};
    uint64_t random = (uint64_t)_i;
    const struct tiny_options options = {batch_rows[_i % 4], _i % 3, .like_a_gpu = _i % 12 >= 6,
                                         .hybrid = _i >= 12};
    const struct tiny_worker worker = tiny_worker_create(options);
    const uint32_t recorded_at_start = tiny_recordings;
    struct stream streams[TINY_SLOTS];
    for (uint32_t slot = 0; slot < TINY_SLOTS; slot++)
        streams[slot] = stream_create(slot, 1 + random_below(&random, 50), random_next(&random));
    while (run_random_step(worker, streams, &random)) continue;
    ck_assert_uint_eq(tiny_recordings, recorded_at_start);
    device_destroy(worker.device);
    for (uint32_t slot = 0; slot < TINY_SLOTS; slot++) {
        assert_equals_solo_run(&streams[slot], 0);
        if (options.drafter == TINY_TWIN_DRAFTER) assert_always_right(&streams[slot]);
        if (options.drafter == TINY_SELF_DRAFTER) ck_assert_uint_gt(streams[slot].accepted, 0);
    }
}

START_TEST(a_gpu_is_waited_for_once_a_step_and_replays_what_it_recorded_at_the_start)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, TINY_TWIN_DRAFTER, .like_a_gpu = true, .hybrid = _i});
    const uint32_t recordings = tiny_recordings;
    /* Both passes, and the target's without sampling, at 1, 2, 4, 8, 16, 24, 32, 48 and 64 rows. */
    ck_assert_uint_eq(recordings, 3 * 9);
    struct stream stream = stream_create(0, 20, 1);
    run_until(worker, &stream, 20, 0);
    for (uint32_t step = 0; step < 2; step++) run_one(worker, &stream, next_work(&stream, ROWS, 3));
    const uint32_t finishes = tiny_finishes, replays = tiny_replays, steps = 10;
    for (uint32_t step = 0; step < steps; step++) run_one(worker, &stream, next_work(&stream, ROWS, 3));
    ck_assert_uint_eq(tiny_finishes, finishes + steps);
    ck_assert_uint_eq(tiny_replays, replays + steps * (3 + 1));
    ck_assert_uint_eq(tiny_recordings, recordings);
    device_destroy(worker.device);
}

START_TEST(a_draft_model_forgets_blocks_that_are_used_again)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, .drafter = TINY_TWIN_DRAFTER, .hybrid = _i});
    for (uint32_t seed = 0; seed < 3; seed++) {
        struct stream stream = stream_create(0, 40 - 7 * seed, seed);
        run_until(worker, &stream, 70, 4);
        assert_always_right(&stream);
    }
    device_destroy(worker.device);
}

/* The first sequence has drafted, or has never asked the drafter for anything. */
START_TEST(a_draft_model_follows_shared_and_copied_blocks)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, .drafter = TINY_TWIN_DRAFTER});
    struct stream first = stream_create(0, 44, 1), second = stream_create(1, 50, 2);
    run_until(worker, &first, 60, _i ? 4 : 0);
    second.computed = 2 * TOKENS_PER_BLOCK + 5;
    memcpy(second.tokens, first.tokens, second.computed * sizeof *first.tokens);
    memcpy(second.blocks, first.blocks, 2 * sizeof *first.blocks);
    const struct block_copy copy = {first.blocks[2], second.blocks[2]};
    const struct work work = next_work(&second, ROWS, 4);
    run_plan(worker, &second, (struct plan){&copy, &work, 1, .work_count = 1});
    run_until(worker, &second, 80, 4);
    assert_always_right(&second);
    assert_equals_solo_run(&second, work.first);
    device_destroy(worker.device);
}

START_TEST(a_draft_model_catches_up_after_drafts_of_the_router)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, .drafter = TINY_TWIN_DRAFTER, .hybrid = _i});
    struct stream stream = stream_create(0, 10, 1);
    const uint32_t draft[] = {1, 2, 3, 4, 5};
    for (uint32_t round = 0; round < 10; round++) {
        stream.drafted = stream.accepted = 0;
        run_one(worker, &stream, next_work(&stream, ROWS, 3));
        assert_always_right(&stream);
        struct work work = next_work(&stream, ROWS, 0);
        work.draft = (struct word_list){draft, COUNT_OF(draft)};
        run_one(worker, &stream, work);
    }
    assert_equals_solo_run(&stream, 0);
    device_destroy(worker.device);
}

START_TEST(a_draft_model_stops_at_the_end_of_its_own_context)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, TINY_TWIN_DRAFTER, .twin_context = 32, .hybrid = _i});
    struct stream stream = stream_create(0, 30, 1);
    run_until(worker, &stream, 60, 5);
    ck_assert_uint_eq(stream.drafted, 3); /* From positions 29, 30 and 31. */
    assert_always_right(&stream);
    device_destroy(worker.device);
}

START_TEST(drafts_are_longer_where_the_drafter_is_surer)
{
    enum { USUAL = 3 };
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, .drafter = TINY_TWIN_DRAFTER});
    /* Of the first two guesses of short drafts, and of long ones. */
    double surprise[2] = {0}, drafts[2] = {0};
    for (uint32_t seed = 0; seed < 200; seed++) {
        struct stream stream = stream_create(0, 10, seed);
        struct work work = next_work(&stream, ROWS, MAX_DRAFT_TOKENS);
        work.draft_usual = USUAL;
        run_one(worker, &stream, work);
        if (seed < 50 || stream.drafted == USUAL) continue; /* It first has to learn what is usual. */
        surprise[stream.drafted > USUAL] -= stream.rows[10].raw + stream.rows[11].raw;
        drafts[stream.drafted > USUAL]++;
    }
    ck_assert(drafts[0] > 0 && drafts[1] > 0 && drafts[0] + drafts[1] < 120);
    ck_assert_double_gt(surprise[0] / drafts[0], surprise[1] / drafts[1]);
    device_destroy(worker.device);
}

/* ---- Masks */

static void assert_obeys_masks(const struct stream *stream)
{
    for (uint32_t position = 1; position <= stream->computed; position++) {
        const uint32_t previous = stream->tokens[position - 1];
        const bool is_masked =
            stream->masked && position >= stream->settings.prompt_tokens && rule_applies(previous);
        ck_assert(!is_masked || rule_allows(previous, stream->tokens[position]));
        ck_assert_int_eq(stream->rows[position].allowed_log_mass < 0, is_masked);
    }
}

/* It takes the whole stream for known, and runs it in chunks. */
static void assert_scores_alike(const struct stream *stream, struct tiny_options options)
{
    const struct tiny_worker worker = tiny_worker_create(options);
    struct stream scored = *stream;
    memset(scored.rows, 0, sizeof scored.rows);
    scored.opened = false;
    scored.computed = 0;
    run_until(worker, &scored, stream->computed, 0);
    ck_assert_mem_eq(scored.rows, stream->rows, sizeof scored.rows);
    device_destroy(worker.device);
}

START_TEST(masked_rows_have_the_same_bits_in_any_batch_and_when_scored)
{
    static const uint32_t batch_rows[] = {7, ROWS};
    uint64_t random = (uint64_t)_i;
    const struct tiny_options options = {batch_rows[_i % 2], _i % 3, .like_a_gpu = _i % 12 >= 6,
                                         .hybrid = _i >= 12};
    const struct tiny_worker worker = tiny_worker_create(options);
    const uint32_t recorded_at_start = tiny_recordings;
    struct stream streams[TINY_SLOTS];
    for (uint32_t slot = 0; slot < TINY_SLOTS; slot++) {
        streams[slot] = stream_create(slot, 1 + random_below(&random, 50), random_next(&random));
        streams[slot].masked = slot != 1;
    }
    while (run_random_step(worker, streams, &random)) continue;
    ck_assert_uint_eq(tiny_recordings, recorded_at_start);
    device_destroy(worker.device);
    for (const struct stream *stream = streams; stream < streams + TINY_SLOTS; stream++) {
        assert_obeys_masks(stream);
        assert_equals_solo_run(stream, 0);
        if (options.drafter != TINY_NO_DRAFTER) ck_assert_uint_gt(stream->accepted, 0);
    }
    assert_scores_alike(&streams[0], options);
}

static struct stream masked_stream_after_prompt(struct tiny_worker worker)
{
    struct stream stream = stream_create(0, 10, 1);
    stream.masked = true;
    run_until(worker, &stream, 10, 0);
    return stream;
}

START_TEST(drafts_of_the_router_are_masked_too)
{
    const struct tiny_worker worker = tiny_worker_create((struct tiny_options){.batch_rows = ROWS});
    struct stream known = masked_stream_after_prompt(worker);
    run_until(worker, &known, 20, 0);
    struct stream stream = masked_stream_after_prompt(worker);
    struct work work = next_work(&stream, ROWS, 0);
    work.draft = (struct word_list){known.tokens + stream.token_count, 5};
    run_one(worker, &stream, work);
    assert_always_right(&stream);
    assert_equals_solo_run(&stream, 0);
    device_destroy(worker.device);
}

START_TEST(a_gpu_gets_its_pass_before_the_masks_and_is_waited_for_only_if_it_must_be)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, TINY_TWIN_DRAFTER, .like_a_gpu = true});
    struct stream stream = masked_stream_after_prompt(worker);
    const uint32_t drafts = _i & 1 ? 3 : 0, finishes = tiny_finishes, replays = tiny_replays;
    router.is_late = _i & 2;
    run_one(worker, &stream, next_work(&stream, ROWS, drafts));
    ck_assert_uint_eq(router.replays_at_drafts, drafts ? replays + drafts : 0);
    ck_assert_uint_eq(router.replays_at_masks, replays + drafts + 1);
    ck_assert_uint_eq(tiny_replays, router.replays_at_masks);
    ck_assert_uint_eq(tiny_finishes, finishes + 1 + (drafts > 0) + router.is_late);
    router = (struct mask_router){0};
    device_destroy(worker.device);
}

START_TEST(the_wait_for_masks_is_not_counted_as_verifying)
{
    const struct tiny_worker worker = tiny_worker_create((struct tiny_options){ROWS, .like_a_gpu = _i});
    struct stream stream = masked_stream_after_prompt(worker);
    router.is_late = true;
    const uint64_t started = clock_nanoseconds();
    const struct step_result result = run_one(worker, &stream, next_work(&stream, ROWS, 0));
    ck_assert_uint_le(result.verify_nanoseconds + LATE_MASKS_NANOSECONDS, clock_nanoseconds() - started);
    router = (struct mask_router){0};
    device_destroy(worker.device);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, random_batches_give_the_bits_of_solo_runs, 0, 24);
    tcase_add_loop_test(tests, a_gpu_is_waited_for_once_a_step_and_replays_what_it_recorded_at_the_start, 0,
                        2);
    tcase_add_loop_test(tests, a_draft_model_forgets_blocks_that_are_used_again, 0, 2);
    tcase_add_loop_test(tests, a_draft_model_follows_shared_and_copied_blocks, 0, 2);
    tcase_add_loop_test(tests, a_draft_model_catches_up_after_drafts_of_the_router, 0, 2);
    tcase_add_loop_test(tests, a_draft_model_stops_at_the_end_of_its_own_context, 0, 2);
    tcase_add_test(tests, drafts_are_longer_where_the_drafter_is_surer);
    tcase_add_loop_test(tests, masked_rows_have_the_same_bits_in_any_batch_and_when_scored, 0, 24);
    tcase_add_test(tests, drafts_of_the_router_are_masked_too);
    tcase_add_loop_test(tests, a_gpu_gets_its_pass_before_the_masks_and_is_waited_for_only_if_it_must_be, 0,
                        4);
    tcase_add_loop_test(tests, the_wait_for_masks_is_not_counted_as_verifying, 0, 2);
}
