/* The states of recurrent layers: drafts leave no trace, snapshots stand for what they say, and a plan that
 * would read a wrong state is refused. test_worker_model_runner.c has random batches and masks. */
#include <stddef.h>

#include "tests/unit/unit.h"
#include "tests/unit/worker/stream.h"

enum { PROMPT = 9, SNAPSHOT = TINY_SLOTS, OTHER_SNAPSHOT, COPY, EMPTY };

static struct tiny_worker hybrid_worker(enum tiny_drafter drafter)
{
    return tiny_worker_create((struct tiny_options){ROWS, drafter, .hybrid = true});
}

static struct stream whole_stream(struct tiny_worker worker)
{
    struct stream stream = stream_create(0, PROMPT, 1);
    run_until(worker, &stream, TINY_CONTEXT, 0);
    return stream;
}

static void assert_same_rows(const struct stream *stream, const struct stream *known, uint32_t first)
{
    ck_assert_uint_gt(stream->computed, first);
    ck_assert_mem_eq(stream->rows + first + 1, known->rows + first + 1,
                     (stream->computed - first) * sizeof *known->rows);
}

/* Its draft is valid until the next call. */
static struct work scripted_work(struct stream *stream, const struct stream *known, uint32_t length,
                                 uint32_t right)
{
    static uint32_t draft[MAX_DRAFT_TOKENS];
    for (uint32_t i = 0; i < length; i++)
        draft[i] = (known->tokens[stream->token_count + i] + (i == right)) % TINY_VOCABULARY;
    struct work work = next_work(stream, ROWS, 0);
    work.draft = (struct word_list){draft, length};
    return work;
}

static void run_scripted(struct tiny_worker worker, struct stream *stream, const struct stream *known,
                         uint32_t length, uint32_t right)
{
    ck_assert_uint_eq(run_one(worker, stream, scripted_work(stream, known, length, right)).outcomes->accepted,
                      right);
}

static void run_with_snapshots(struct tiny_worker worker, struct stream *stream, struct work work,
                               const struct snapshot *snapshots, size_t count)
{
    run_plan(worker, stream,
             (struct plan){.work = &work, .work_count = 1, .snapshots = snapshots, .snapshot_count = count});
}

/* The same sequence in the next slot, which shares its blocks. */
static struct stream sequel(const struct stream *stream, uint32_t positions, uint32_t state)
{
    struct stream next = *stream;
    next.slot++;
    next.opened = false;
    next.computed = positions;
    next.token_count = MAX(positions + 1, stream->settings.prompt_tokens);
    next.settings.state = state;
    next.drafted = next.accepted = 0;
    memset(next.rows, 0, sizeof next.rows);
    return next;
}

static void assert_refused(struct tiny_worker worker, struct plan plan, const char *words)
{
    struct step_result result;
    struct error err;
    ck_assert(!model_runner_run(worker.runner, &plan, &result, &err));
    ck_assert_int_eq(err.kind, ERROR_INVALID);
    assert_error(&err, words);
}

static void assert_work_refused(struct tiny_worker worker, struct work work, const char *words)
{
    assert_refused(worker, (struct plan){.work = &work, .work_count = 1}, words);
}

/* ---- Drafts */

/* Between the two comes nothing, a step without a draft, or one with the self drafter's. */
START_TEST(every_pair_of_accepted_counts_gives_the_bits_of_no_drafts)
{
    static const uint32_t counts[] = {0, 1, 2, 3, 4, MAX_DRAFT_TOKENS - 1, MAX_DRAFT_TOKENS};
    const struct tiny_worker worker = hybrid_worker(TINY_SELF_DRAFTER);
    const struct stream known = whole_stream(worker);
    for (size_t pair = 0; pair < COUNT_OF(counts) * COUNT_OF(counts); pair++) {
        const uint32_t first = counts[pair / COUNT_OF(counts)], second = counts[pair % COUNT_OF(counts)];
        struct stream stream = stream_create(0, PROMPT, 1);
        run_scripted(worker, &stream, &known, MAX(first, 4), first);
        if (_i) run_one(worker, &stream, next_work(&stream, ROWS, _i == 2 ? MAX_DRAFT_TOKENS : 0));
        run_scripted(worker, &stream, &known, MAX(second, 4), second);
        run_until(worker, &stream, stream.computed + 2, 0);
        assert_same_rows(&stream, &known, 0);
    }
    device_destroy(worker.device);
}

START_TEST(a_slot_shows_nothing_of_its_last_owner)
{
    const struct tiny_worker worker = hybrid_worker(_i);
    for (uint32_t prompt_tokens = 1; prompt_tokens <= 3; prompt_tokens++) {
        struct stream earlier = stream_create(0, 30, 7), stream = stream_create(0, prompt_tokens, 2);
        run_until(worker, &earlier, 40, 3);
        run_one(worker, &stream, next_work(&stream, prompt_tokens == 1 ? ROWS : 1, 3));
        run_until(worker, &stream, 12, 3);
        assert_equals_solo_run(&stream, 0);
        if (_i == TINY_TWIN_DRAFTER) assert_always_right(&stream);
    }
    device_destroy(worker.device);
}

/* ---- Snapshots */

START_TEST(a_snapshot_within_a_draft_stands_only_if_that_is_accepted)
{
    enum { LENGTH = 4 };
    const struct tiny_worker worker = hybrid_worker(TINY_NO_DRAFTER);
    const struct stream known = whole_stream(worker);
    for (uint32_t right = 0; right <= LENGTH; right++) {
        for (uint32_t depth = 0; depth <= LENGTH; depth++) {
            struct stream stream = stream_create(0, PROMPT, 1);
            run_scripted(worker, &stream, &known, LENGTH, 2);
            const struct snapshot snapshot = {0, stream.token_count + depth, SNAPSHOT};
            run_with_snapshots(worker, &stream, scripted_work(&stream, &known, LENGTH, right), &snapshot, 1);
            struct stream next = sequel(&known, snapshot.positions, SNAPSHOT);
            if (depth > right) {
                assert_work_refused(worker, next_work(&next, ROWS, 0), "stands at 0");
                continue;
            }
            run_until(worker, &next, 24, 0);
            assert_same_rows(&next, &known, snapshot.positions);
        }
    }
    device_destroy(worker.device);
}

START_TEST(a_snapshot_past_the_guesses_is_dropped)
{
    const struct tiny_worker worker = hybrid_worker(TINY_TWIN_DRAFTER);
    struct stream stream = stream_create(0, PROMPT, 1);
    struct work work = next_work(&stream, ROWS, MAX_DRAFT_TOKENS);
    work.draft_usual = 1;
    const struct snapshot snapshots[] = {{0, PROMPT + 1, SNAPSHOT}, {0, PROMPT + MAX_DRAFT_TOKENS, COPY}};
    run_with_snapshots(worker, &stream, work, snapshots, COUNT_OF(snapshots));
    ck_assert_uint_lt(stream.drafted, MAX_DRAFT_TOKENS);
    assert_refused(worker,
                   (struct plan){.state_copies = &(struct block_copy){COPY, 1}, .state_copy_count = 1},
                   "holds no snapshot");
    struct stream next = sequel(&stream, PROMPT + 1, SNAPSHOT);
    run_until(worker, &next, 30, 2);
    assert_always_right(&next);
    assert_equals_solo_run(&next, PROMPT + 1);
    device_destroy(worker.device);
}

START_TEST(a_copy_of_a_copy_may_come_with_the_opening_or_before_it)
{
    const struct tiny_worker worker = hybrid_worker(_i % 3);
    const bool apart = _i >= 3;
    struct stream stream = stream_create(0, 30, 1);
    run_with_snapshots(worker, &stream, next_work(&stream, ROWS, 2), &(struct snapshot){0, 29, SNAPSHOT}, 1);
    const struct block_copy copies[] = {{SNAPSHOT, OTHER_SNAPSHOT}, {OTHER_SNAPSHOT, COPY}};
    for (uint32_t seed = 2; seed < 4; seed++) {
        struct stream next = sequel(&stream, 29, COPY);
        next.settings.seed = seed;
        const struct work work = next_work(&next, ROWS, 3);
        if (apart) run_plan(worker, &next, (struct plan){.state_copies = copies, .state_copy_count = 2});
        run_plan(
            worker, &next,
            (struct plan){
                .work = &work, .work_count = 1, .state_copies = copies, .state_copy_count = apart ? 0 : 2});
        run_until(worker, &next, 50, 3);
        assert_equals_solo_run(&next, 29);
        if (_i % 3 == TINY_TWIN_DRAFTER) assert_always_right(&next);
    }
    device_destroy(worker.device);
}

/* A pass has 8 rows, so the first sequence costs the drafter 9 passes before its first guess. */
START_TEST(a_draft_model_starts_a_next_turn_from_a_snapshot_of_its_own)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){8, TINY_TWIN_DRAFTER, .hybrid = true});
    for (uint32_t seed = 0; seed < 6; seed++) {
        /* Each takes the blocks of the one before, which may have had a later snapshot. */
        const uint32_t boundary = seed % 2 ? 32 : 48;
        struct stream stream = stream_create(0, boundary + 25, seed), other = stream_create(1, 5, seed);
        run_until(worker, &other, 12, 2); /* It leaves a state in the slot of the next turn. */
        run_until(worker, &stream, 71, 0);
        run_with_snapshots(worker, &stream, next_work(&stream, 1, 0), &(struct snapshot){0, 72, SNAPSHOT}, 1);
        ck_assert_uint_eq(run_one(worker, &stream, next_work(&stream, 8, 1)).draft_passes, 9 + 1);
        struct stream next = sequel(&stream, 72, SNAPSHOT);
        ck_assert_uint_eq(run_one(worker, &next, next_work(&next, 8, 1)).draft_passes,
                          (72 - boundary) / 8 + 1);
        run_until(worker, &next, TINY_CONTEXT, 4);
        assert_always_right(&next);
    }
    device_destroy(worker.device);
}

START_TEST(a_draft_model_copies_a_snapshot_only_once_it_is_written)
{
    const struct tiny_worker worker = hybrid_worker(TINY_TWIN_DRAFTER);
    struct stream streams[2] = {stream_create(0, 50, 1)};
    run_with_snapshots(worker, streams, next_work(streams, ROWS, 0), &(struct snapshot){0, 48, SNAPSHOT}, 1);
    streams[1] = sequel(streams, 48, SNAPSHOT);
    streams[1].settings.seed++;
    streams[1].blocks[3]++;
    const struct work work[] = {next_work(&streams[0], ROWS, 8), next_work(&streams[1], ROWS, 8)};
    run_plan(worker, streams, (struct plan){.work = work, .work_count = COUNT_OF(work)});
    assert_always_right(&streams[0]);
    assert_always_right(&streams[1]);
    device_destroy(worker.device);
}

/* ---- Refusals */

/* A good plan: slot 0 goes on from PROMPT and takes two snapshots, and slot 1 opens on a copy. */
struct words {
    uint32_t from, to, first, opening_state, opening_first;
    struct snapshot early, late;
};

static const struct words good = {SNAPSHOT,          COPY, PROMPT, COPY, 5, {0, PROMPT + 1, SNAPSHOT},
                                  {0, PROMPT + 3, 3}};

#define AT(field) offsetof(struct words, field)

static const struct {
    size_t offset;
    uint32_t value;
    const char *message;
} faults[] = {
    {AT(from), TINY_STATES, "state_copies[0]: 8 and 6 are not two of the 8 states"},
    {AT(to), UINT32_MAX, "are not two of"},
    {AT(to), SNAPSHOT, "are not two of"},
    {AT(from), EMPTY, "state_copies[0]: 7 holds no snapshot"},
    {AT(from), 0, "0 holds no snapshot"},
    {AT(from), OTHER_SNAPSHOT, "work[1]: first: 5, but state 6 stands at 6"},
    {AT(to), 0, "work[0]: slot: its state 0 is no longer its own"},
    {AT(first), PROMPT - 1, "work[0]: first: 8, but state 0 stands at 9"},
    {AT(first), 0, "work[0]: first: 0, but"},
    {AT(opening_first), 4, "work[1]: first: 4, but state 6 stands at 5"},
    {AT(opening_state), EMPTY, "state 7 stands at 0"},
    {AT(opening_state), TINY_STATES, "work[1]: state: 8 is not below 8"},
    {AT(opening_state), 0, "work[1]: state: 0 is used twice"},
    {AT(opening_state), SNAPSHOT, "work[1]: state: 4 is used twice"},
    {AT(early.state), 0, "snapshots[0]: state: 0 is used twice"},
    {AT(late.state), SNAPSHOT, "snapshots[1]: state: 4 is used twice"},
    {AT(late.state), STATE_NONE, "is not below 8"},
    {AT(early.positions), PROMPT, "snapshots[0]: its 9 positions are not above 9 and at most 12"},
    {AT(late.positions), PROMPT + 1, "snapshots[1]: its 10 positions"},
    {AT(late.positions), PROMPT + 4, "snapshots[1]: its 13 positions"},
    {AT(early.slot), 2, "snapshots[0]: not in the order of the work"},
    {AT(late.slot), UINT32_MAX, "snapshots[1]: not in the order of the work"},
};

static void run_words(struct tiny_worker worker, struct stream *streams, struct words words,
                      const char *refusal)
{
    struct work work[] = {next_work(&streams[0], ROWS, 2), next_work(&streams[1], ROWS, 0)};
    work[0].first = words.first;
    work[0].count = PROMPT + 1 - words.first;
    work[1].first = words.opening_first;
    streams[1].settings.state = words.opening_state;
    const struct plan plan = {.work = work,
                              .work_count = COUNT_OF(work),
                              .state_copies = &(struct block_copy){words.from, words.to},
                              .state_copy_count = 1,
                              .snapshots = (struct snapshot[]){words.early, words.late},
                              .snapshot_count = 2};
    if (refusal)
        assert_refused(worker, plan, refusal);
    else
        run_plan(worker, streams, plan);
}

START_TEST(a_plan_with_a_wrong_state_is_refused_and_changes_nothing)
{
    const struct tiny_worker worker = hybrid_worker(TINY_SELF_DRAFTER);
    struct stream streams[2] = {stream_create(0, PROMPT, 1)};
    const struct snapshot snapshots[] = {{0, 5, SNAPSHOT}, {0, 6, OTHER_SNAPSHOT}};
    run_with_snapshots(worker, streams, next_work(streams, ROWS, 0), snapshots, COUNT_OF(snapshots));
    streams[1] = sequel(streams, 5, COPY);
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        struct words words = good;
        memcpy((char *)&words + faults[i].offset, &faults[i].value, sizeof(uint32_t));
        run_words(worker, streams, words, faults[i].message);
    }
    run_words(worker, streams, good, NULL);
    assert_equals_solo_run(&streams[0], 0);
    assert_equals_solo_run(&streams[1], 5);
    device_destroy(worker.device);
}

START_TEST(a_sequence_ends_when_its_state_is_given_away)
{
    const struct tiny_worker worker = hybrid_worker(TINY_NO_DRAFTER);
    struct stream stream = stream_create(1, PROMPT, 1), other = stream_create(2, PROMPT, 2);
    run_until(worker, &stream, PROMPT, 0);
    if (_i) other.settings.state = 1;
    run_with_snapshots(worker, &other, next_work(&other, ROWS, 0), &(struct snapshot){2, PROMPT, 1}, !_i);
    assert_work_refused(worker, next_work(&stream, ROWS, 0), "no longer its own");
    device_destroy(worker.device);
}

static bool is_ready(void *context, uint32_t milliseconds)
{
    (void)context, (void)milliseconds;
    return true;
}

static bool give_no_masks(void *context, struct masks *masks, struct error *err)
{
    (void)context, (void)err;
    *masks = (struct masks){0};
    return true;
}

START_TEST(a_step_whose_masks_are_refused_leaves_no_state_to_trust)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, .like_a_gpu = _i, .hybrid = true});
    struct stream stream = stream_create(0, PROMPT, 1);
    run_until(worker, &stream, PROMPT, 0);
    struct work work = next_work(&stream, ROWS, 0);
    work.masked = true;
    const struct plan plan = {.work = &work,
                              .work_count = 1,
                              .mask_source =
                                  &(struct mask_source){.wait = is_ready, .receive = give_no_masks},
                              .snapshots = &(struct snapshot){0, PROMPT + 1, SNAPSHOT},
                              .snapshot_count = 1};
    assert_refused(worker, plan, "places: 0");
    assert_work_refused(worker, next_work(&stream, ROWS, 0), "no longer its own");
    assert_refused(worker,
                   (struct plan){.state_copies = &(struct block_copy){SNAPSHOT, 1}, .state_copy_count = 1},
                   "holds no snapshot");
    stream = stream_create(0, PROMPT, 1);
    run_until(worker, &stream, 20, 0);
    assert_equals_solo_run(&stream, 0);
    device_destroy(worker.device);
}

START_TEST(a_model_without_states_refuses_to_have_one_named)
{
    const struct tiny_worker worker = tiny_worker_create((struct tiny_options){.batch_rows = ROWS});
    struct stream stream = stream_create(0, PROMPT, 1);
    stream.settings.state = _i == 0;
    const struct work work = next_work(&stream, ROWS, 0);
    const struct plan plan = {.work = &work,
                              .work_count = 1,
                              .state_copies = &(struct block_copy){0, 1},
                              .state_copy_count = _i == 1,
                              .snapshots = &(struct snapshot){0, 1, 0},
                              .snapshot_count = _i == 2};
    assert_refused(worker, plan, "state: the model has no recurrent layers");
    device_destroy(worker.device);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_pair_of_accepted_counts_gives_the_bits_of_no_drafts, 0, 3);
    tcase_add_loop_test(tests, a_slot_shows_nothing_of_its_last_owner, 0, 3);
    tcase_add_test(tests, a_snapshot_within_a_draft_stands_only_if_that_is_accepted);
    tcase_add_test(tests, a_snapshot_past_the_guesses_is_dropped);
    tcase_add_loop_test(tests, a_copy_of_a_copy_may_come_with_the_opening_or_before_it, 0, 6);
    tcase_add_test(tests, a_draft_model_starts_a_next_turn_from_a_snapshot_of_its_own);
    tcase_add_test(tests, a_draft_model_copies_a_snapshot_only_once_it_is_written);
    tcase_add_test(tests, a_plan_with_a_wrong_state_is_refused_and_changes_nothing);
    tcase_add_loop_test(tests, a_sequence_ends_when_its_state_is_given_away, 0, 2);
    tcase_add_loop_test(tests, a_step_whose_masks_are_refused_leaves_no_state_to_trust, 0, 2);
    tcase_add_loop_test(tests, a_model_without_states_refuses_to_have_one_named, 0, 3);
}
