/* Takes a step's result: hands its rows to the replies, and moves each sequence on. The workers wait
 * meanwhile, so what the next plan does not depend on is left for settle_result. */
#include "common/numbers.h"
#include "router/schedule/state.h"

static uint32_t first_reported(const struct planned *work)
{
    return work->first + work->count - work->reported;
}

static size_t outcome_words(const struct planned *work, uint32_t accepted)
{
    return work->reported_words + (size_t)accepted * work->draft_row_words;
}

static bool check_result(const struct step *step, const Lockstep__Worker__V1__Result *result,
                         struct span rows, struct error *err)
{
    if (step->masks != MASKS_NONE_OWED)
        return error_set(err, ERROR_INTERNAL, "result: it came before its masks");
    if (result->n_drafted != step->planned_count || result->n_accepted != step->planned_count)
        return error_set(err, ERROR_INTERNAL, "result: not one outcome for each of %u sequences",
                         step->planned_count);
    size_t words = 0;
    for (uint32_t i = 0; i < step->planned_count; i++) {
        if (result->drafted[i] > step->planned[i].draft_tokens || result->accepted[i] > result->drafted[i])
            return error_set(err, ERROR_INTERNAL,
                             "result: outcome %u has more draft tokens than were planned", i);
        words += outcome_words(&step->planned[i], result->accepted[i]);
    }
    return words * sizeof(uint32_t) == rows.size ||
           error_set(err, ERROR_INTERNAL, "result: %zu bytes of rows, but the plan asked for %zu", rows.size,
                     words * sizeof(uint32_t));
}

enum progress { GOES_ON, ENDED, FAILED, PUT_OFF };

static enum progress take_row(struct scheduler *scheduler, struct sequence *sequence, uint32_t position,
                              const struct report_row *row)
{
    struct job *job = sequence->job;
    if (!row->valid || row->token >= scheduler->capacity.vocabulary_size) {
        error_set(&job->error, ERROR_INTERNAL, "the model gave NaN or infinity for position %u",
                  position + 1);
        return FAILED;
    }
    job->strikes = 0;
    mark_changed(scheduler, job);
    if (position < job_stem_length(job)) {
        reply_add_prompt_row(job->reply, row);
        return GOES_ON;
    }
    if (sequence->draws) {
        id_list_push(&sequence->tokens, row->token);
        sequence->sent_tokens++;
    }
    return reply_add_row(job->reply, sequence->number, row) ? ENDED : GOES_ON;
}

/* Rows after the one that ends the output are dropped. */
static enum progress take_rows(struct scheduler *scheduler, const struct planned *work, uint32_t accepted,
                               const uint32_t *words)
{
    enum progress progress = GOES_ON;
    for (uint32_t i = 0; i < work->reported + accepted && progress == GOES_ON; i++) {
        const uint32_t position = first_reported(work) + i;
        if (position + 1 == work->barred_token) {
            if (work->put_off) return PUT_OFF;
            work->sequence->job->error = cursor_error(work->sequence->cursor);
            return FAILED;
        }
        if (i >= work->reported) reply_usage(work->sequence->job->reply)->accepted_draft_tokens++;
        progress = take_row(scheduler, work->sequence, position, (const struct report_row *)words);
        words += row_words(work->sequence, position);
    }
    return progress;
}

/* Only positions of accepted tokens are shared with others. */
static void share_blocks(struct scheduler *scheduler, const struct planned *work)
{
    struct sequence *sequence = work->sequence;
    struct job *job = sequence->job;
    /* The next plan may look for a prompt's blocks, but nobody has seen this output yet. */
    if (work->count > 1 || !work->draws || work->first < job->request->prompt.count)
        publish_blocks(scheduler, sequence);
    leave_stem(scheduler, sequence, keep_snapshots(scheduler, work));
    slide_window(scheduler, sequence);
}

static void commit_work(struct scheduler *scheduler, const struct planned *work, uint32_t drafted,
                        uint32_t accepted, const uint32_t *words)
{
    struct sequence *sequence = work->sequence;
    struct job *job = sequence->job;
    sequence->open_rows -= work->count;
    sequence->open_draws -= work->draws;
    if (work->first + work->count <= sequence->reached)
        sequence->owed_steps++;
    else if (sequence->owed_steps > 0)
        sequence->owed_steps--;
    reply_usage(job->reply)->drafted_tokens += drafted;
    if (!work->guessed)
        draft_policy_observe(&scheduler->drafts, &sequence->acceptance, drafted, accepted);
    else if (drafted > 0 && work->guess->forced)
        draft_policy_observe_forced(&scheduler->drafts, &sequence->forced_acceptance, drafted, accepted);

    const enum progress progress = take_rows(scheduler, work, accepted, words);
    if (progress != FAILED) {
        sequence->prefix.computed =
            MIN(work->first + work->count + accepted, (uint32_t)sequence->tokens.count);
        if (progress == PUT_OFF) sequence->prefix.computed = work->barred_token - 1;
        share_blocks(scheduler, work);
        if (!work->draws && !reply_needs_output(job->reply) &&
            sequence->prefix.computed == sequence_run_end(sequence))
            reply_end_without_output(job->reply);
    }
    if (progress == ENDED) retire_sequence(scheduler, sequence);
    if (progress == PUT_OFF) preempt_sequence(scheduler, sequence);
    if (job_ended(job)) end_job(scheduler, job);
}

static void measure_costs(struct scheduler *scheduler, const struct step *step,
                          const Lockstep__Worker__V1__Result *result)
{
    struct step_timing timing = {
        .draft_passes = result->draft_passes,
        .seconds = (double)result->verify_nanoseconds * 1e-9,
        .draft_seconds = (double)result->draft_nanoseconds * 1e-9,
    };
    struct paced_step paced = {.seconds = timing.seconds + timing.draft_seconds};
    for (uint32_t i = 0; i < step->planned_count; i++) {
        const struct planned *work = &step->planned[i];
        timing.rows += work->count + result->drafted[i];
        if (!work->guessed) timing.draft_rows += result->drafted[i];
        if (work->draws && work->count == 1)
            paced.streams++;
        else
            paced.prompt_end = MAX(paced.prompt_end, work->first + work->count);
    }
    draft_policy_measure(&scheduler->drafts, timing);
    if (step->paced || paced.prompt_end == 0)
        pace_measure(&scheduler->pace, &scheduler->drafts.verify, paced);
}

void settle_result(struct scheduler *scheduler)
{
    if (!scheduler->unsettled) return;
    scheduler->unsettled = false;
    struct job *job;
    TAILQ_FOREACH(job, &scheduler->changed, changed_link) reply_settle(job->reply);
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        publish_blocks(scheduler, sequence);
        if (sequence->draws) sequence_reserve_step(sequence);
    }
}

bool scheduler_commit(struct scheduler *scheduler, const Lockstep__Worker__V1__Result *result,
                      struct span rows, struct error *err)
{
    const struct step *step = &scheduler->steps[0];
    if (!check_result(step, result, rows, err)) return false;
    settle_result(scheduler);
    scheduler->unsettled = true;
    buffer_truncate(&scheduler->rows, 0);
    buffer_append(&scheduler->rows, rows);
    if (step->planned_count > 0) measure_costs(scheduler, step, result);
    size_t words = 0;
    for (uint32_t i = 0; i < step->planned_count; i++) {
        const struct planned *work = &step->planned[i];
        if (work->sequence)
            commit_work(scheduler, work, result->drafted[i], result->accepted[i],
                        (const uint32_t *)scheduler->rows.data + words);
        words += outcome_words(work, result->accepted[i]);
    }
    close_oldest_step(scheduler);
    return true;
}
