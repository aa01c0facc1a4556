#include <math.h>
#include <stddef.h>

#include "common/buffer.h"
#include "common/numbers.h"
#include "common/work_row.h"
#include "kernels/math/formats.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/plan_message.h"
#include "worker/step/plan_check.h"

enum { ROWS = 40, LIST_WORDS = 128, TRIALS = 120 };

/* A good plan as plain words, any of which a test may spoil. */
struct words {
    uint32_t copy_from, copy_to, slot, other_slot, first, count, reported, draft_limit, draft_usual;
    uint32_t token_count, token, block_count, block, draft_count, draft, bias_id, ending_id, selected_id;
    uint32_t prompt_tokens, mode, top, top_k, min_tokens, opens, routed_experts, numbers_from, adapter;
    float bias_value, temperature, top_p, min_p, repetition_penalty, presence_penalty;
};

static const struct words good = {
    .copy_from = 5,
    .copy_to = 6,
    .slot = 1,
    .other_slot = 2,
    .count = 30,
    .reported = 2,
    .draft_limit = 2,
    .token_count = 30,
    .block_count = 2,
    .block = 1,
    .bias_id = 7,
    .prompt_tokens = 30,
    .top = 3,
    .opens = 1,
    .temperature = 1,
    .top_p = 1,
    .repetition_penalty = 1,
};

static bool run_words(struct tiny_worker worker, const struct words *words, struct error *err)
{
    const uint32_t tokens[LIST_WORDS] = {words->token}, blocks[LIST_WORDS] = {0, words->block};
    const uint32_t draft[LIST_WORDS] = {words->draft}, bias_ids[] = {3, words->bias_id}, other_block = 9;
    const float bias_values[] = {1, words->bias_value};
    const struct sequence_settings other = plain_settings(1);
    const struct sequence_settings settings = {
        .prompt_tokens = words->prompt_tokens,
        .sampling = {words->repetition_penalty, words->presence_penalty, 0, words->min_tokens,
                     words->temperature, words->top_k, words->top_p, words->min_p},
        .bias_ids = {bias_ids, 2},
        .bias_values = bias_values,
        .ending_ids = {&words->ending_id, 1},
        .selected_ids = {&words->selected_id, 1},
        .mode = words->mode,
        .top = words->top,
        .numbers_from = words->numbers_from,
        .adapter = words->adapter,
        .routed_experts = words->routed_experts,
    };
    const struct work work[] = {
        {.slot = words->slot,
         .open = words->opens ? &settings : NULL,
         .tokens = {tokens, words->token_count % LIST_WORDS},
         .blocks = {blocks, words->block_count % LIST_WORDS},
         .draft = {draft, words->draft_count % LIST_WORDS},
         .first = words->first,
         .count = words->count,
         .reported = words->reported,
         .draft_limit = words->draft_limit,
         .draft_usual = words->draft_usual},
        {.slot = words->other_slot,
         .open = &other,
         .tokens = {tokens + 1, 1},
         .blocks = {&other_block, 1},
         .count = 1},
    };
    const struct block_copy copy = {words->copy_from, words->copy_to};
    struct step_result result;
    return model_runner_run(worker.runner, &(struct plan){&copy, work, 1, .work_count = COUNT_OF(work)},
                            &result, err);
}

#define AT(field) offsetof(struct words, field)
enum { NAN_BITS = 0x7fc00000, INFINITY_BITS = FLOAT_INFINITY_BITS, TWO_BITS = 0x40000000 };

static const struct {
    size_t offset;
    uint32_t value;
    const char *message;
} faults[] = {
    {AT(copy_from), TINY_BLOCKS, "copies[0]"},
    {AT(copy_to), UINT32_MAX, "copies[0]"},
    {AT(copy_to), 5, "copies[0]"},
    {AT(slot), TINY_SLOTS, "work[0]: slot: does not exist"},
    {AT(other_slot), 1, "work[1]: slot: has other work"},
    {AT(opens), 0, "slot: holds no sequence"},
    {AT(first), UINT32_MAX, "count: past the sequence's tokens"},
    {AT(count), 0, "count: must be at least 1"},
    {AT(count), 29, "draft: only for work that draws"},
    {AT(reported), 0, "draft: only for work that draws"},
    {AT(reported), 31, "reported: more than count"},
    {AT(draft_limit), 3, "blocks: do not cover"},
    {AT(draft_limit), UINT32_MAX, "draft_limit"},
    {AT(draft_count), MAX_DRAFT_TOKENS + 1, "draft: 16 items"},
    {AT(token_count), TINY_CONTEXT + 2, "tokens: past the context"},
    {AT(token), TINY_VOCABULARY, "tokens: 101 is not below 101"},
    {AT(block_count), 7, "blocks: past the context"},
    {AT(block), TINY_BLOCKS, "blocks: 24 is not below 24"},
    {AT(bias_id), 3, "bias_ids: must be distinct"},
    {AT(bias_id), TINY_VOCABULARY, "bias_ids"},
    {AT(bias_value), NAN_BITS, "bias_values"},
    {AT(ending_id), TINY_VOCABULARY, "ending_ids"},
    {AT(selected_id), TINY_VOCABULARY, "selected_ids"},
    {AT(prompt_tokens), 31, "draws within the prompt"},
    {AT(mode), REPORT_TOKEN_ONLY, "mode: reports no values"},
    {AT(mode), REPORT_TOKEN_ONLY + 1, "mode: unknown"},
    {AT(top), TINY_VOCABULARY + 1, "top:"},
    {AT(routed_experts), 1, "routed_experts: the model has none"},
    {AT(numbers_from), 31, "numbers_from: past the prompt"},
    {AT(adapter), 1, "adapter: no such place"},
    {AT(temperature), 0, "temperature"},
    {AT(temperature), INFINITY_BITS, "temperature"},
    {AT(top_p), NAN_BITS, "top_p"},
    {AT(min_p), TWO_BITS, "min_p"},
    {AT(repetition_penalty), 0, "repetition_penalty"},
    {AT(presence_penalty), INFINITY_BITS, "presence_penalty"},
};

START_TEST(a_bad_plan_is_refused_by_name_and_harms_nothing)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, .drafter = TINY_TWIN_DRAFTER});
    struct words words = good;
    memcpy((char *)&words + faults[_i].offset, &faults[_i].value, sizeof(uint32_t));
    struct error err;
    ck_assert(!run_words(worker, &words, &err));
    ck_assert_int_eq(err.kind, ERROR_INVALID);
    assert_error(&err, faults[_i].message);
    ck_assert(run_words(worker, &good, &err));
    device_destroy(worker.device);
}

START_TEST(a_plan_with_too_many_rows_is_refused)
{
    const struct tiny_worker worker = tiny_worker_create((struct tiny_options){.batch_rows = 32});
    struct error err;
    ck_assert(!run_words(worker, &good, &err));
    assert_error(&err, "work[1]: count: more rows than a batch holds");
    device_destroy(worker.device);
}

static uint32_t awkward_word(uint64_t *random)
{
    static const uint32_t edges[] = {0,         1,         15, 16, 31, TINY_CONTEXT, TINY_VOCABULARY - 1,
                                     INT32_MAX, UINT32_MAX};
    switch (random_below(random, 3)) {
    case 0: return edges[random_below(random, COUNT_OF(edges))];
    case 1: return random_below(random, 40);
    default: return (uint32_t)random_next(random);
    }
}

/* The sanitizers judge those that are accepted. */
START_TEST(spoilt_plans_are_refused_or_run)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){ROWS, _i % 3, .like_a_gpu = _i / 3});
    uint64_t random = (uint64_t)_i;
    uint32_t accepted = 0, refused = 0;
    for (uint32_t trial = 0; trial < TRIALS; trial++) {
        struct words words = good;
        for (uint32_t changes = 1 + random_below(&random, 3); changes > 0; changes--) {
            const uint32_t word = awkward_word(&random),
                           index = random_below(&random, sizeof words / sizeof word);
            memcpy((char *)&words + index * sizeof word, &word, sizeof word);
        }
        struct error err;
        if (run_words(worker, &words, &err))
            accepted++;
        else
            refused += err.kind == ERROR_INVALID;
    }
    ck_assert(accepted > 0 && refused > 0 && accepted + refused == TRIALS);
    device_destroy(worker.device);
}

#define BYTES(literal)               \
    {                                \
        literal, sizeof(literal) - 1 \
    }

/* Each is a plan of one work, and then these fields of Plan: 0x1a is `work`, 0x25 one of `ids`, 0x2a one of
 * `opened`, in which 0x22 is `bias_ids`, and 0x32 one of `selected_ids`. */
static const struct {
    struct work_row row;
    struct span fields;
    const char *message;
} messages[] = {
    {{0}, BYTES("\x22\x7f"), "not a valid"},
    {{0}, BYTES("\x1a\x01\x00"), "work: ends within a row"},
    {{.token_count = 1, .draft_count = 1}, BYTES("\x25\x07\x00\x00\x00"), "work[0]: ids: too few"},
    {{0}, BYTES("\x25\x07\x00\x00\x00"), "work: leaves ids"},
    {{.flags = WORK_OPENS}, BYTES(""), "work[0]: opened: too few"},
    {{.flags = WORK_OPENS}, BYTES("\x2a\x03\x22\x01\x07"), "work[0]: bias_values"},
    {{.reported = 2, .flags = WORK_SELECTS}, BYTES("\x32\x00"), "work[0]: selected_ids"},
};

START_TEST(a_message_that_is_no_plan_is_refused)
{
    struct buffer bytes = {0};
    buffer_append(&bytes, (struct span){(const char[]){0x1a, sizeof(struct work_row)}, 2});
    buffer_append(&bytes, (struct span){(const char *)&messages[_i].row, sizeof(struct work_row)});
    buffer_append(&bytes, messages[_i].fields);
    struct arena arena = {0};
    struct plan plan;
    struct error err;
    uint64_t step;
    ck_assert(!plan_unpack(buffer_span(&bytes), &arena, &step, &plan, &err));
    assert_error(&err, messages[_i].message);
    arena_free(&arena);
    buffer_free(&bytes);
}

/* ---- Masks */

enum { MASK_WORDS = DIVIDE_UP(TINY_VOCABULARY, MASK_WORD_IDS), ALLOWED_ID = TINY_VOCABULARY - 1 };

/* Good masks for a plan with one masked row, as plain words. */
struct mask_words {
    uint32_t written_count, written, place_count, place, word_count, last_word, prompt_tokens;
};

static const struct mask_words good_masks = {
    1, ROWS - 1, 1, ROWS - 1, MASK_WORDS, 1 << ALLOWED_ID % MASK_WORD_IDS, .prompt_tokens = 2};

static bool give_masks(void *context, struct masks *masks, struct error *err)
{
    (void)err;
    const struct mask_words *given = context;
    static uint32_t written[LIST_WORDS], places[LIST_WORDS], words[LIST_WORDS];
    written[0] = given->written;
    places[0] = given->place;
    words[MASK_WORDS - 1] = given->last_word;
    *masks = (struct masks){
        {written, given->written_count}, {places, given->place_count}, {words, given->word_count}};
    return true;
}

static bool run_masks(struct tiny_worker worker, struct mask_words words, struct step_result *result,
                      struct error *err)
{
    const struct sequence_settings settings = plain_settings(words.prompt_tokens);
    const struct work work = {.open = &settings,
                              .tokens = {(const uint32_t[]){1, ALLOWED_ID, ALLOWED_ID}, 3},
                              .blocks = {(const uint32_t[]){0}, 1},
                              .count = 2,
                              .reported = 1,
                              .masked = true};
    const struct mask_source source = {&words, .receive = give_masks};
    return model_runner_run(worker.runner, &(struct plan){.work = &work, .work_count = 1, &source}, result,
                            err);
}

#define MASKS_AT(field) offsetof(struct mask_words, field)

static const struct {
    size_t offset;
    uint32_t value;
    const char *message;
} mask_faults[] = {
    {MASKS_AT(prompt_tokens), 3, "work[0]: flags: masked, but no row"},
    {MASKS_AT(place_count), 0, "places: 0, but 1 rows are masked"},
    {MASKS_AT(place_count), 2, "places: 2, but 1 rows are masked"},
    {MASKS_AT(place), ROWS, "places[0]: 40 holds no mask"},
    {MASKS_AT(place), 0, "places[0]: 0 holds no mask"},
    {MASKS_AT(written), ROWS, "written: 40 is not below 40"},
    {MASKS_AT(written), NO_MASK, "is not below 40"},
    {MASKS_AT(written_count), ROWS + 1, "written: 41 items"},
    {MASKS_AT(written_count), 2, "written: 2 masks of 4 words, but 4 words came"},
    {MASKS_AT(word_count), MASK_WORDS + 1, "but 5 words came"},
    {MASKS_AT(last_word), 0, "written[0]: its mask allows no id"},
    {MASKS_AT(last_word), UINT32_MAX << TINY_VOCABULARY % MASK_WORD_IDS, "written[0]: its mask allows no id"},
};

START_TEST(bad_masks_are_refused_by_name_and_harm_no_later_step)
{
    const struct tiny_worker worker = tiny_worker_create((struct tiny_options){.batch_rows = ROWS});
    struct mask_words words = good_masks;
    memcpy((char *)&words + mask_faults[_i].offset, &mask_faults[_i].value, sizeof(uint32_t));
    struct step_result result;
    struct error err;
    ck_assert(!run_masks(worker, words, &result, &err));
    ck_assert_int_eq(err.kind, ERROR_INVALID);
    assert_error(&err, mask_faults[_i].message);
    ck_assert(run_masks(worker, good_masks, &result, &err));
    const struct report_row *row = (const struct report_row *)result.reports.items;
    ck_assert(result.reports.count == REPORT_HEADER_WORDS && row->kept == 1 && row->processed == 0);
    device_destroy(worker.device);
}

START_TEST(a_plan_with_more_masked_rows_than_places_is_refused)
{
    struct step_limits limits = {TINY_VOCABULARY,    TINY_CONTEXT,       .kv_blocks = 1,
                                 .slots = 1,         .batch_rows = ROWS, .report_words = UINT32_MAX,
                                 .cache = FLAT_CACHE};
    const struct sequence_settings settings = plain_settings(2);
    const struct work work = {.open = &settings,
                              .tokens = {(const uint32_t[4]){0}, 4},
                              .blocks = {(const uint32_t[]){0}, 1},
                              .count = 4,
                              .reported = 4,
                              .draft_limit = 2,
                              .masked = true};
    const struct plan plan = {.work = &work, .work_count = 1};
    struct error err;
    limits.mask_places = 3 + 2;
    ck_assert(plan_check(&plan, &(struct sequence){0}, &limits, &err));
    limits.mask_places--;
    ck_assert(!plan_check(&plan, &(struct sequence){0}, &limits, &err));
    assert_error(&err, "more masked rows than the table has places");
}

START_TEST(the_words_of_masks_may_lie_anywhere_but_must_be_whole)
{
    static const _Alignas(uint32_t) char frame[] = "?\x01\x02\x03\x04?";
    const struct span message = BYTES("\x08\x09\x15\x07\x00\x00\x00"); /* Step 9 writes place 7. */
    struct arena arena = {0};
    struct masks masks;
    struct error err;
    uint64_t step;
    ck_assert(masks_unpack(message, (struct span){frame + 1, 4}, &arena, &step, &masks, &err));
    ck_assert(step == 9 && masks.written.count == 1 && masks.written.items[0] == 7);
    ck_assert(masks.words.count == 1 && (uintptr_t)masks.words.items % sizeof(uint32_t) == 0);
    ck_assert_uint_eq(masks.words.items[0], 0x04030201);
    ck_assert(!masks_unpack(message, (struct span){frame + 1, 5}, &arena, &step, &masks, &err));
    assert_error(&err, "end within a word");
    arena_free(&arena);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_bad_plan_is_refused_by_name_and_harms_nothing, 0, COUNT_OF(faults));
    tcase_add_test(tests, a_plan_with_too_many_rows_is_refused);
    tcase_add_loop_test(tests, spoilt_plans_are_refused_or_run, 0, 6);
    tcase_add_loop_test(tests, a_message_that_is_no_plan_is_refused, 0, COUNT_OF(messages));
    tcase_add_loop_test(tests, bad_masks_are_refused_by_name_and_harm_no_later_step, 0,
                        COUNT_OF(mask_faults));
    tcase_add_test(tests, a_plan_with_more_masked_rows_than_places_is_refused);
    tcase_add_test(tests, the_words_of_masks_may_lie_anywhere_but_must_be_whole);
}
