/* The part of model_runner.h that runs a plan. */
#include "common/check.h"
#include "common/clock.h"
#include "worker/step/plan_check.h"
#include "worker/step/runner_parts.h"

/* ---- Drafting */

static void make_copies(struct model_runner *runner, const struct plan *plan)
{
    for (size_t i = 0; i < plan->copy_count; i++) {
        cache_copy_page(&runner->cache.pages, runner->device, plan->copies[i].from, plan->copies[i].to);
        if (drafter_has_cache(runner)) runner->drafter->follow_copy(runner->drafter, plan->copies[i]);
    }
    for (size_t i = 0; i < plan->state_copy_count; i++)
        state_cache_copy(runner->cache.states, plan->state_copies[i].from, plan->state_copies[i].to);
}

static bool wants_draft(const struct model_runner *runner, const struct work *work)
{
    return runner->drafter && work->draft.count == 0 && work->draft_limit > 0;
}

/* Sets each outcome's `drafted`, and returns the drafter's passes. */
static uint32_t draft(struct model_runner *runner, const struct plan *plan)
{
    struct drafter *drafter = runner->drafter;
    uint32_t count = 0;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        const uint32_t end = work->first + work->count;
        if (drafter_has_cache(runner))
            drafter->invalidate(drafter, runner->sequences, work, end + work_most_drafts(work));
        if (wants_draft(runner, work))
            runner->requests[count++] = (struct draft_request){.slot = work->slot,
                                                               .first = work->first,
                                                               .position = end - 1,
                                                               .limit = work->draft_limit,
                                                               .usual = work->draft_usual};
    }
    const uint32_t passes = count ? drafter->draft(drafter, runner->sequences, runner->requests, count) : 0;
    const struct draft_request *request = runner->requests;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct work *work = &plan->work[i];
        const uint32_t drafted =
            wants_draft(runner, work) ? (request++)->drafted : (uint32_t)work->draft.count;
        runner->outcomes[i] = (struct outcome){.drafted = drafted};
    }
    return passes;
}

/* ---- Verifying */

/* Adds the work's rows to the pass. Its reports begin at `*words`, which moves past them. */
static struct placement add_work(struct model_runner *runner, const struct work *work, uint32_t drafted,
                                 uint32_t *words)
{
    const uint32_t end = work->first + work->count;
    const struct sequence *sequence = &runner->sequences->slots[work->slot];
    const uint32_t last_token = sequence->token_count - 1;
    const uint32_t first_masked = work->reported - work_masked_rows(work, sequence->sampler.prompt_tokens);
    struct placement placement = {.first_word = *words};
    pass_add_rows(runner->pass, work->slot, work->first, work->count + drafted);
    for (uint32_t i = 0; i < work->reported + drafted; i++) {
        struct sample_row row = sequences_sample_row(runner->sequences, work->slot, end - work->reported + i);
        const bool is_bare = row.position + 1 < sequence->numbers_from;
        if (work->selected_ids && !is_bare)
            sequences_select_ids(runner->sequences, &row, work->selected_ids[i]);
        row.task = row.position < last_token ? SAMPLE_KNOWN : SAMPLE_DRAW;
        row.report_first = *words;
        placement.bare_rows += is_bare;
        if (!is_bare) {
            const uint32_t sample = pass_add_sample(runner->pass, &row);
            if (work->masked && i >= first_masked) masking_add(runner->masking, sample);
        }
        const uint32_t number_words = is_bare ? REPORT_HEADER_WORDS : report_words(row.shape),
                       row_words = number_words + sequence->shape.routed;
        if (sequence->shape.routed)
            routed_add(runner->routed, pass_want_row(runner->pass, row.position), *words + number_words);
        if (row.position == last_token) {
            placement.row_words = row_words;
            pass_add_span(runner->pass,
                          (struct draft_span){row.slot, row.position, *words, placement.row_words, drafted});
        }
        *words += row_words;
        if (i < work->reported) placement.reported_words += row_words;
    }
    return placement;
}

/* For the rows that were added last. The work's snapshots begin at `*next`, which moves past them. */
static void move_state(struct model_runner *runner, const struct plan *plan, size_t index, size_t *next)
{
    const struct work *work = &plan->work[index];
    const uint32_t rows = work->count + runner->outcomes[index].drafted;
    pass_move_state(runner->pass, &runner->sequences->states->tracks[work->slot], rows,
                    work->first + work->count);
    for (; *next < plan->snapshot_count && plan->snapshots[*next].slot == work->slot; ++*next) {
        const struct snapshot snapshot = plan->snapshots[*next];
        if (snapshot.positions <= work->first + rows)
            pass_add_snapshot(runner->pass, snapshot.positions, snapshot.state);
    }
}

static bool verify(struct model_runner *runner, const struct plan *plan, uint64_t *idle_nanoseconds,
                   struct error *err)
{
    uint32_t words = 0;
    for (size_t i = 0, snapshot = 0; i < plan->work_count; i++) {
        runner->placements[i] = add_work(runner, &plan->work[i], runner->outcomes[i].drafted, &words);
        if (runner->sequences->states) move_state(runner, plan, i, &snapshot);
    }
    sequences_send_selected_ids(runner->sequences);
    if (!masking_run(runner->masking, runner->pass, plan->mask_source, runner->last_verify_nanoseconds,
                     idle_nanoseconds, err)) {
        routed_forget(runner->routed);
        return false;
    }
    struct device *device = runner->device;
    if (words)
        device->ops->download(device->backend, runner->output, runner->device_output,
                              ((size_t)runner->first_report_word + words) * sizeof(uint32_t));
    routed_download(runner->routed);
    return device_finish(device, err);
}

/* ---- Collecting */

/* Writes what no kernel does: the rows without numbers, and the routed experts. */
static void complete_reports(struct model_runner *runner, const struct plan *plan, uint32_t *reports)
{
    for (size_t i = 0; i < plan->work_count; i++) {
        const uint32_t row_words =
            REPORT_HEADER_WORDS + runner->sequences->slots[plan->work[i].slot].shape.routed;
        uint32_t *words = reports + runner->placements[i].first_word;
        for (uint32_t row = 0; row < runner->placements[i].bare_rows; row++, words += row_words)
            *(struct report_row *)words = (struct report_row){.valid = 1};
    }
    routed_write(runner->routed, reports);
}

/* FNV-1a, a word at a time, over the tokens of some rows. */
static uint64_t hash_tokens(uint64_t hash, const uint32_t *rows, uint32_t row_words, uint32_t count)
{
    for (size_t i = 0; i < count; i++)
        hash = (hash ^ ((const struct report_row *)(rows + i * row_words))->token) * 0x100000001b3;
    return hash;
}

/* Closes the gaps that the rows of rejected drafts leave, and counts the new tokens. */
static void collect(struct model_runner *runner, const struct plan *plan, struct step_result *result)
{
    const uint32_t *accepted = runner->output;
    uint32_t *reports = runner->output + runner->first_report_word;
    complete_reports(runner, plan, reports);
    size_t kept_words = 0;
    result->token_hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < plan->work_count; i++) {
        const struct placement place = runner->placements[i];
        struct outcome *outcome = &runner->outcomes[i];
        if (place.row_words) {
            outcome->accepted = *accepted++;
            CHECK(outcome->accepted <= outcome->drafted);
            runner->sequences->slots[plan->work[i].slot].token_count += outcome->accepted + 1;
            const uint32_t *drawn = reports + place.first_word + place.reported_words - place.row_words;
            result->token_hash =
                hash_tokens(result->token_hash, drawn, place.row_words, outcome->accepted + 1);
        }
        const size_t words = place.reported_words + outcome->accepted * place.row_words;
        if (kept_words < place.first_word)
            memmove(reports + kept_words, reports + place.first_word, words * sizeof *reports);
        kept_words += words;
    }
    result->outcomes = runner->outcomes;
    result->reports = (struct word_list){reports, kept_words};
}

bool model_runner_run(struct model_runner *runner, const struct plan *plan, struct step_result *result,
                      struct error *err)
{
    struct states *states = runner->sequences->states;
    if (!plan_check(plan, runner->sequences->slots, &runner->limits, err) ||
        !plan_check_states(plan, states, &runner->limits, err))
        return false;
    make_copies(runner, plan);
    sequences_apply(runner->sequences, plan);
    if (states) states_begin(states, plan);

    const uint64_t started = clock_nanoseconds();
    result->draft_passes = draft(runner, plan);
    const uint64_t drafted = clock_nanoseconds();
    uint64_t idle_nanoseconds;
    if (!masking_send_drafts(runner->masking, plan, runner->outcomes, err) ||
        !verify(runner, plan, &idle_nanoseconds, err))
        return false;
    collect(runner, plan, result);
    if (states) states_commit(states, plan, runner->outcomes);
    const bool timed_apart = result->draft_passes && runner->device->backend->shares_host_memory;
    result->draft_nanoseconds = timed_apart ? drafted - started : 0;
    result->verify_nanoseconds = clock_nanoseconds() - started - result->draft_nanoseconds - idle_nanoseconds;
    runner->last_verify_nanoseconds = result->verify_nanoseconds;
    return true;
}
