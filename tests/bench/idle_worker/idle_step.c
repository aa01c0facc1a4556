/* Takes the place of model_runner_run in a worker that is otherwise real, to time the router. It makes up
 * tokens, and sleeps for IDLE_STEP_MICROSECONDS and IDLE_ROW_MICROSECONDS for each row, as if a device ran.
 * IDLE_COPIED_PERCENT of an output repeat its prompt, and the rest is random. Its own drafter guesses the
 * repeated tokens. Before each step it logs
 *
 *   gap NANOSECONDS SEQUENCES DRAFTED ACCEPTED
 *
 * with the time since the last step ended, which is how long the device would have had nothing to do. */
#include <stdio.h>

#include "common/buffer.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "worker/step/model_runner.h"

struct slot {
    struct report_shape shape;
    struct id_list prompt;
    uint32_t prompt_tokens;
};

static struct slot slots[MAX_SLOTS];
static struct outcome outcomes[MAX_SLOTS];
static struct id_list reports;
static uint64_t ended_nanoseconds;

static uint64_t number_in(const char *variable)
{
    const char *text = getenv(variable);
    return text ? strtoull(text, NULL, 10) : 0;
}

static uint32_t random_below(uint32_t end)
{
    static uint64_t state;
    state = state * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)(state >> 32) % end;
}

static void add_row(struct report_shape shape, uint32_t token, uint32_t vocabulary)
{
    const struct report_row row = {token, .valid = 1, -1, -1, -1, .rank = 1, 1, vocabulary, 0};
    uint32_t header[REPORT_HEADER_WORDS];
    memcpy(header, &row, sizeof row);
    id_list_append(&reports, header, REPORT_HEADER_WORDS);
    for (uint32_t i = REPORT_HEADER_WORDS; i < report_words(shape); i++)
        id_list_push(&reports, random_below(vocabulary));
}

static const struct slot *update_slot(const struct work *work)
{
    struct slot *slot = &slots[work->slot];
    const struct sequence_settings *open = work->open;
    CHECK(!work->selected_ids && !(open && (open->whole_row || open->selected_ids.count)));
    if (open) {
        slot->shape.top = open->top;
        slot->prompt.count = 0;
        slot->prompt_tokens = open->prompt_tokens;
    }
    id_list_append(&slot->prompt, work->tokens.items,
                   MIN(work->tokens.count, slot->prompt_tokens - slot->prompt.count));
    return slot;
}

static struct outcome answer_work(const struct work *work, uint32_t vocabulary, uint64_t copied_percent)
{
    const struct slot *slot = update_slot(work);
    struct outcome outcome = {.drafted = work->draft_limit && work->draft_usual
                                             ? MIN(work->draft_usual, work->draft_limit)
                                             : work_most_drafts(work)};
    for (uint32_t i = 0; i < work->reported + outcome.accepted; i++) {
        const uint32_t position = work->first + work->count - work->reported + i + 1;
        const uint32_t copy = slot->prompt.ids[position % slot->prompt.count];
        const uint32_t token = random_below(100) < copied_percent ? copy : random_below(vocabulary);
        add_row(slot->shape, token, vocabulary);
        if (i + 1 >= work->reported && outcome.accepted < outcome.drafted)
            outcome.accepted += token == (work->draft.count ? work->draft.items[outcome.accepted] : copy);
    }
    return outcome;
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
    (void)err;
    const uint64_t started = clock_nanoseconds();
    const uint64_t copied_percent = number_in("IDLE_COPIED_PERCENT");
    uint64_t rows = 0;
    struct outcome sum = {0};
    uint32_t draft_passes = 0;
    reports.count = 0;
    for (size_t i = 0; i < plan->work_count; i++) {
        outcomes[i] = answer_work(&plan->work[i], model_runner_limits(runner)->vocabulary, copied_percent);
        rows += plan->work[i].count;
        sum.drafted += outcomes[i].drafted;
        sum.accepted += outcomes[i].accepted;
        if (plan->work[i].draft_limit) draft_passes = MAX(draft_passes, outcomes[i].drafted);
    }
    if (ended_nanoseconds)
        fprintf(stderr, "gap %ju %zu %u %u\n", (uintmax_t)(started - ended_nanoseconds), plan->work_count,
                sum.drafted, sum.accepted);
    const uint64_t microseconds =
        number_in("IDLE_STEP_MICROSECONDS") + (rows + sum.drafted) * number_in("IDLE_ROW_MICROSECONDS");
    *result = (struct step_result){
        .outcomes = outcomes,
        .reports = {reports.ids, reports.count},
        .verify_nanoseconds = 1 + 1000 * microseconds,
        .draft_passes = draft_passes,
    };
    /* Steps that mostly run prompts are not measured, and need not be waited for. */
    if (rows <= 4 * plan->work_count) sleep_until(started + result->verify_nanoseconds);
    ended_nanoseconds = clock_nanoseconds();
    return true;
}
