/* Takes the place of model_runner_run in a worker that is otherwise real, to time the router. It makes up
 * tokens, and sleeps for IDLE_STEP_MICROSECONDS and IDLE_ROW_MICROSECONDS for each row, as if a device ran.
 * IDLE_COPIED_PERCENT of an output repeat its prompt, and the rest is random. Its own drafter guesses the
 * repeated tokens, and takes no time. A masked row gets a token that its mask allows. For each step it logs
 *
 *   gap NANOSECONDS SEQUENCES DRAFTED ACCEPTED
 *
 * with the time since the last step ended, and that by which the masks came after the model's pass: together,
 * how long the device would have had nothing to do. */
#include <stdio.h>

#include "common/buffer.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/work_row.h"
#include "worker/step/model_runner.h"
#include "worker/step/plan_check.h"

struct slot {
    struct report_shape shape;
    struct id_list prompt;
    uint32_t prompt_tokens;
};

static struct slot slots[MAX_SLOTS];
static struct outcome outcomes[MAX_SLOTS];
static struct id_list reports;
static uint64_t ended_nanoseconds, random_state;
static uint32_t *mask_table;
static bool *filled_places;

static uint64_t number_in(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : 0;
}

static uint32_t random_below(uint32_t end)
{
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(random_state >> 32) % end;
}

static void add_row(struct report_shape shape, uint32_t token, uint32_t vocabulary)
{
    const struct report_row row = {token, .valid = 1, -1, -1, -1, .rank = 1, 1, vocabulary, 0, 0};
    uint32_t header[REPORT_HEADER_WORDS];
    memcpy(header, &row, sizeof row);
    id_list_append(&reports, header, REPORT_HEADER_WORDS);
    for (uint32_t i = REPORT_HEADER_WORDS; i < report_words(shape); i++)
        id_list_push(&reports, random_below(vocabulary));
}

static void update_slot(const struct work *work)
{
    struct slot *slot = &slots[work->slot];
    const struct sequence_settings *open = work->open;
    CHECK(!work->selected_ids && !(open && (open->whole_row || open->selected_ids.count)));
    if (open) {
        slot->shape.top = open->top;
        slot->prompt.count = 0;
        slot->prompt_tokens = open->prompt_tokens;
        random_state += open->seed;
    }
    id_list_append(&slot->prompt, work->tokens.items,
                   MIN(work->tokens.count, slot->prompt_tokens - slot->prompt.count));
}

static uint32_t copied_token(const struct work *work, uint32_t position)
{
    const struct id_list *prompt = &slots[work->slot].prompt;
    return prompt->ids[position % prompt->count];
}

static uint32_t draft_token(const struct work *work, uint32_t index)
{
    return work->draft.count ? work->draft.items[index]
                             : copied_token(work, work->first + work->count + index);
}

static uint32_t masked_rows(const struct work *work)
{
    return work_masked_rows(work, slots[work->slot].prompt_tokens);
}

struct totals {
    uint32_t rows, masked_rows, drafted, accepted, draft_passes;
};

static struct totals draft(const struct plan *plan)
{
    struct totals totals = {0};
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        update_slot(work);
        const uint32_t drafted = work->draft_limit && work->draft_usual
                                     ? MIN(work->draft_usual, work->draft_limit)
                                     : work_most_drafts(work);
        outcomes[i] = (struct outcome){.drafted = drafted};
        totals.rows += work->count;
        totals.drafted += drafted;
        if (work->masked) totals.masked_rows += masked_rows(work) + drafted;
        if (work->draft_limit) totals.draft_passes = MAX(totals.draft_passes, drafted);
    }
    return totals;
}

/* ---- Masks */

static bool send_drafts(const struct plan *plan, struct error *err)
{
    static struct id_list counts, ids;
    counts.count = ids.count = 0;
    for (size_t i = 0; i < plan->work_count; i++) {
        if (!work_sends_draft(&plan->work[i])) continue;
        id_list_push(&counts, outcomes[i].drafted);
        for (uint32_t j = 0; j < outcomes[i].drafted; j++) id_list_push(&ids, draft_token(&plan->work[i], j));
    }
    const struct drafts drafts = {{counts.ids, counts.count}, {ids.ids, ids.count}};
    return counts.count == 0 || plan->mask_source->send_drafts(plan->mask_source->context, &drafts, err);
}

/* The copy stands for a real worker's, to the memory from which the device fetches them. */
static bool receive_masks(const struct plan *plan, const struct step_limits *limits, uint32_t rows,
                          struct masks *masks, struct error *err)
{
    const size_t words = limits_mask_words(limits);
    if (!mask_table) {
        mask_table = NEW_ARRAY(uint32_t, limits->mask_places * words);
        filled_places = NEW_ARRAY(bool, limits->mask_places);
    }
    CHECK(rows <= limits->mask_places);
    if (!plan->mask_source->receive(plan->mask_source->context, masks, err) ||
        !masks_check(masks, rows, limits, filled_places, err))
        return false;
    for (size_t i = 0; i < masks->written.count; i++)
        memcpy(mask_table + masks->written.items[i] * words, masks->words.items + i * words,
               words * sizeof(uint32_t));
    return true;
}

/* `wanted` if the mask allows it, or else the first id that it allows from a random one on. */
static uint32_t allowed_token(uint32_t wanted, uint32_t place, const struct step_limits *limits)
{
    if (place == NO_MASK) return wanted;
    const uint32_t word_count = limits_mask_words(limits), *words = mask_table + (size_t)place * word_count;
    if (mask_allows(words, word_count, wanted)) return wanted;
    for (uint32_t id = random_below(limits->vocabulary);;) {
        const uint32_t later_bits = words[id / MASK_WORD_IDS] >> id % MASK_WORD_IDS;
        id += later_bits ? (uint32_t)__builtin_ctz(later_bits) : MASK_WORD_IDS - id % MASK_WORD_IDS;
        if (id >= limits->vocabulary)
            id = 0;
        else if (later_bits)
            return id;
    }
}

/* ---- The step */

/* `places` are the work's own. */
static void answer_work(const struct work *work, const struct step_limits *limits, const uint32_t *places,
                        uint64_t copied_percent, struct outcome *outcome)
{
    const uint32_t first_masked = work->reported - masked_rows(work);
    for (uint32_t i = 0; i < work->reported + outcome->accepted; i++) {
        const uint32_t copy = copied_token(work, work->first + work->count - work->reported + i + 1);
        uint32_t token = random_below(100) < copied_percent ? copy : random_below(limits->vocabulary);
        if (places && i >= first_masked) token = allowed_token(token, places[i - first_masked], limits);
        add_row(slots[work->slot].shape, token, limits->vocabulary);
        if (i + 1 >= work->reported && outcome->accepted < outcome->drafted)
            outcome->accepted += token == draft_token(work, outcome->accepted);
    }
}

/* Returns the count of accepted tokens. */
static uint32_t answer(const struct plan *plan, const struct step_limits *limits, const uint32_t *places)
{
    const uint64_t copied_percent = number_in("IDLE_COPIED_PERCENT");
    uint32_t accepted = 0;
    reports.count = 0;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        answer_work(work, limits, work->masked ? places : NULL, copied_percent, &outcomes[i]);
        if (work->masked) places += masked_rows(work) + outcomes[i].drafted;
        accepted += outcomes[i].accepted;
    }
    return accepted;
}

static void sleep_until(uint64_t nanoseconds)
{
    const struct timespec until = {(time_t)(nanoseconds / 1000000000), (long)(nanoseconds % 1000000000)};
    while (clock_nanoseconds() < nanoseconds) clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

__typeof__(model_runner_run) idle_step __asm__("__wrap_model_runner_run");

bool idle_step(struct model_runner *runner, const struct plan *plan, struct step_result *result,
               struct error *err)
{
    const uint64_t started = clock_nanoseconds();
    const struct step_limits *limits = model_runner_limits(runner);
    struct totals totals = draft(plan);
    const uint64_t microseconds = number_in("IDLE_STEP_MICROSECONDS") +
                                  (totals.rows + totals.drafted) * number_in("IDLE_ROW_MICROSECONDS");
    const uint64_t pass_ends = started + 1000 * microseconds;

    struct masks masks = {0};
    if (totals.masked_rows &&
        !(send_drafts(plan, err) && receive_masks(plan, limits, totals.masked_rows, &masks, err)))
        return false;
    const uint64_t masks_came = clock_nanoseconds();
    const uint64_t late_nanoseconds =
        totals.masked_rows && masks_came > pass_ends ? masks_came - pass_ends : 0;

    totals.accepted = answer(plan, limits, masks.places.items);
    if (ended_nanoseconds)
        fprintf(stderr, "gap %ju %zu %u %u\n", (uintmax_t)(started - ended_nanoseconds + late_nanoseconds),
                plan->work_count, totals.drafted, totals.accepted);
    *result = (struct step_result){
        .outcomes = outcomes,
        .reports = {reports.ids, reports.count},
        .verify_nanoseconds = 1 + 1000 * microseconds,
        .draft_passes = totals.draft_passes,
    };
    /* Steps that mostly run prompts are not measured, and need not be waited for. */
    if (totals.rows <= 4 * plan->work_count) sleep_until(pass_ends);
    ended_nanoseconds = clock_nanoseconds();
    return true;
}
