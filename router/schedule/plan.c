/* What a step runs. Sequences that only need their next token come first, then their drafts, and the
 * rows that are left go to prompts and scored items. */
#include "common/numbers.h"
#include "router/schedule/state.h"

/* Takes from the budget as many of the positions before `end` as it allows, and returns their end. */
static uint32_t afford(const struct sequence *sequence, struct row_range wanted, uint32_t end,
                       struct step_budget *budget)
{
    const uint32_t first = sequence_run_start(sequence);
    end = MIN(end, first + budget->rows);
    for (uint32_t position = MAX(first, wanted.first); position < MIN(end, wanted.end); position++) {
        const uint32_t words = row_words(sequence, position);
        const uint32_t masks = row_is_masked(sequence, position);
        if (words > budget->report_words || masks > budget->masks) {
            end = position;
        } else {
            budget->report_words -= words;
            budget->masks -= masks;
        }
    }
    budget->rows -= end - first;
    return end;
}

static void add_work(struct scheduler *scheduler, struct sequence *sequence, uint32_t end,
                     struct step_budget *budget)
{
    const uint32_t most_masks = affordable_masks(scheduler, sequence, budget);
    struct step_budget left = {budget->rows, budget->report_words, most_masks};
    const uint32_t first = sequence_run_start(sequence);
    const struct row_range wanted = sequence_wanted_rows(sequence);
    end = afford(sequence, wanted, end, &left);
    if (end == first || !secure_blocks(scheduler, sequence, end)) return;
    const uint32_t first_reported = MAX(first, wanted.first), reported_end = MIN(end, wanted.end);
    sequence->planned_step = scheduler->step;
    struct step *step = next_step(scheduler);
    step->planned[step->planned_count++] = (struct planned){
        .sequence = sequence,
        .first = first,
        .count = end - first,
        .reported = reported_end > first_reported ? reported_end - first_reported : 0,
        .draws = sequence->draws && end == sequence_run_end(sequence),
        .reported_words = budget->report_words - left.report_words,
        .masked_rows = most_masks - left.masks,
    };
    budget->rows = left.rows;
    budget->report_words = left.report_words;
    take_masks(sequence, most_masks - left.masks, budget);
}

static void add_chunk(struct scheduler *scheduler, struct sequence *sequence, struct step_budget *budget)
{
    /* A state is restored only as its sequence is admitted. */
    if (!scheduler->states) skip_cached(scheduler, sequence, SEARCH_NEAR);
    uint32_t end = MIN(sequence_run_end(sequence), sequence_run_start(sequence) + budget->rows);
    /* A chunk that ends with a block can go on through blocks that a neighbour has cached meanwhile. */
    if (end < sequence_run_end(sequence) && budget->rows >= 4 * TOKENS_PER_BLOCK)
        end -= end % TOKENS_PER_BLOCK;
    add_work(scheduler, sequence, MIN(end, chunk_limit(scheduler, sequence)), budget);
}

static bool wants_work(struct scheduler *scheduler, const struct sequence *sequence, const struct job *only)
{
    return sequence->planned_step != scheduler->step && (!only || sequence->job == only) &&
           may_have_work(scheduler, sequence);
}

/* A short prompt that waits for a long one's first blocks lends it its place. */
static uint32_t urgent_rows(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const uint32_t own = sequence_rows_left(sequence);
    return sequence->followed_round == scheduler->round ? MIN(own, sequence->follower_rows) : own;
}

/* The sequence with the least left to prefill, or NULL if none has any. */
static struct sequence *shortest_prefill(struct scheduler *scheduler, const struct job *only)
{
    struct sequence *sequence, *shortest = NULL;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (!sequence_decodes(sequence) && wants_work(scheduler, sequence, only) &&
            (!shortest || urgent_rows(scheduler, sequence) < urgent_rows(scheduler, shortest)))
            shortest = sequence;
    return shortest;
}

static uint32_t furthest_prefill(struct scheduler *scheduler, const struct job *only)
{
    uint32_t position = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (wants_work(scheduler, sequence, only) && !sequence_decodes(sequence))
            position = MAX(position, sequence_run_start(sequence));
    return position;
}

static void add_prefills(struct scheduler *scheduler, const struct job *only, struct step_budget *budget)
{
    /* Every other step begins with the shortest, so that it does not wait out a long prompt. */
    struct sequence *sequence = scheduler->step % 2 ? shortest_prefill(scheduler, only) : NULL;
    if (sequence && budget->rows > 0) add_chunk(scheduler, sequence, budget);
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (budget->rows > 0 && wants_work(scheduler, sequence, only) && !sequence_decodes(sequence))
            add_chunk(scheduler, sequence, budget);
}

static void add_decodes(struct scheduler *scheduler, const struct job *only, struct step_budget *budget)
{
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (wants_work(scheduler, sequence, only) && sequence_decodes(sequence))
            add_work(scheduler, sequence, sequence_run_end(sequence), budget);
}

/* A running suspect, or NULL. */
static const struct job *find_suspect(const struct scheduler *scheduler)
{
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (is_suspect(sequence->job)) return sequence->job;
    return NULL;
}

/* Whether all that is left of it is a short end behind a long prefix. */
static bool is_short_tail(const struct sequence *sequence)
{
    enum { SHORT_ROWS = 4 * TOKENS_PER_BLOCK, MOST_TAIL_ROWS = 16 * TOKENS_PER_BLOCK, PREFIX_PER_TAIL = 8 };
    const uint32_t start = sequence_run_start(sequence);
    const uint32_t tail_rows = MIN(MAX(start / PREFIX_PER_TAIL, SHORT_ROWS), MOST_TAIL_ROWS);
    return start >= SHORT_ROWS && sequence_rows_left(sequence) <= tail_rows;
}

/* Whether the next step's streams are owed a steady pace beside the prompts. Nobody is owed one beside
 * their own batch, and streams that have only just begun let those who came with them catch up. */
static bool streams_need_pace(struct scheduler *scheduler, const struct job *only)
{
    enum { MOST_YOUNG_TOKENS = 16 };
    const struct step *step = next_step(scheduler);
    if (step->planned_count == 0) return false;
    const struct party *sole = step->planned[0].sequence->job->party;
    bool all_young = true;
    const struct sequence *sequence;
    for (uint32_t i = 0; i < step->planned_count; i++) {
        sequence = step->planned[i].sequence;
        if (sequence->job->party != sole) sole = NULL;
        all_young &= sequence->tokens.count <= sequence->job->request->prompt.count + MOST_YOUNG_TOKENS;
    }
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (wants_work(scheduler, sequence, only) && !sequence_decodes(sequence) &&
            sequence->job->party != sole && !(all_young && is_short_tail(sequence)))
            return true;
    return false;
}

static void choose_work(struct scheduler *scheduler)
{
    const struct capacity *capacity = &scheduler->capacity;
    const struct job *only = find_suspect(scheduler);
    const bool prompt_waits = shortest_prefill(scheduler, only) != NULL;

    /* A quarter of the rows and masks is kept for prompts, and goes back if they cannot use it. A lone row is
     * the streams', which come to an end as the prompts may not. */
    const uint32_t kept_rows =
        prompt_waits && capacity->batch_rows > 1 ? DIVIDE_UP(capacity->batch_rows, 4) : 0;
    const uint32_t kept_masks = prompt_waits ? DIVIDE_UP(capacity->mask_places, 4) : 0;
    struct step_budget budget = {capacity->batch_rows - kept_rows, capacity->report_words,
                                 capacity->mask_places - kept_masks};
    add_decodes(scheduler, only, &budget);
    if (scheduler->open_steps == 0) add_drafts(scheduler, prompt_waits, &budget);
    budget.rows += kept_rows;
    budget.masks += kept_masks;
    if (!prompt_waits) return;

    const uint32_t stream_rows = capacity->batch_rows - budget.rows;
    next_step(scheduler)->paced = streams_need_pace(scheduler, only);
    if (next_step(scheduler)->paced)
        budget.rows = MIN(budget.rows, pace_prompt_rows(&scheduler->pace, &scheduler->drafts.verify,
                                                        stream_rows, furthest_prefill(scheduler, only)));
    add_prefills(scheduler, only, &budget);
    add_decodes(scheduler, only, &budget);
}

static void open_step(struct scheduler *scheduler)
{
    struct step *step = next_step(scheduler);
    step->masks = first_mask_state(step);
    for (const struct planned *work = step->planned; work < step->planned + step->planned_count; work++) {
        work->sequence->open_rows += work->count;
        work->sequence->open_draws += work->draws;
    }
    scheduler->open_steps++;
    scheduler->step++;
}

const Lockstep__Worker__V1__Plan *scheduler_plan(struct scheduler *scheduler, double now_seconds)
{
    if (scheduler_is_empty(scheduler) || scheduler->open_steps == MAX_OPEN_STEPS) return NULL;
    arena_clear(&scheduler->arena);
    lockstep__worker__v1__plan__init(&scheduler->plan);
    scheduler->plan.step = scheduler->step;
    if (scheduler->open_steps > 0 && !plans_ahead(scheduler)) return NULL;
    admit_sequences(scheduler, now_seconds);
    mask_grants_begin_step(&scheduler->masking.grants, scheduler->pace.usual_seconds);
    do choose_work(scheduler);
    while (next_step(scheduler)->planned_count == 0 && mask_grants_forgive(&scheduler->masking.grants));
    plan_snapshots(scheduler);
    describe_work(scheduler);
    if (next_step(scheduler)->planned_count + scheduler->plan.n_copies + scheduler->plan.n_state_copies == 0)
        return NULL;
    open_step(scheduler);
    return &scheduler->plan;
}
