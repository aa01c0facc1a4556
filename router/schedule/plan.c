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
    take_masks(scheduler, sequence, most_masks - left.masks, budget);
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

static bool wants_prompt_rows(struct scheduler *scheduler, const struct sequence *sequence)
{
    return !sequence_decodes(sequence) && wants_work(scheduler, sequence);
}

static bool has_waiting_prompt(struct scheduler *scheduler)
{
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (wants_prompt_rows(scheduler, sequence)) return true;
    return false;
}

static uint32_t furthest_prefill(struct turns turns)
{
    uint32_t position = 0;
    for (const struct turn *turn = turns.first; turn < turns.end; turn++)
        position = MAX(position, sequence_run_start(turn->sequence));
    return position;
}

/* Serves the turns in order, or the short ones alone. Returns the rows that they took. */
static uint32_t serve_turns(struct scheduler *scheduler, struct turns turns, enum row_kind kind,
                            bool only_short, struct step_budget *budget)
{
    const uint32_t rows = budget->rows;
    for (const struct turn *turn = turns.first; turn < turns.end && budget->rows > 0; turn++) {
        struct sequence *sequence = turn->sequence;
        /* An earlier turn may have preempted it. */
        if ((only_short && !turn->is_short) || !sequence->prefix.holder || !wants_work(scheduler, sequence) ||
            sequence_decodes(sequence) != (kind == STREAM_ROWS))
            continue;
        const uint32_t before = budget->rows;
        if (kind == STREAM_ROWS)
            add_work(scheduler, sequence, sequence_run_end(sequence), budget);
        else
            add_chunk(scheduler, sequence, budget);
        charge_rows(scheduler, sequence->job->tenant, kind, before - budget->rows);
    }
    return rows - budget->rows;
}

/* What goes first to tenants who have only a short prompt: half of all, if others wait too. In a crowd they
 * get the rows to be through in four steps, whatever the pace. */
static struct step_budget budget_for_short(const struct scheduler *scheduler, struct turns turns,
                                           uint32_t paced_rows, struct step_budget budget)
{
    bool others_wait = false;
    for (const struct turn *turn = turns.first; turn < turns.end; turn++) others_wait |= !turn->is_short;
    if (others_wait) {
        const uint32_t odd = scheduler->step / 2 % 2; /* Rounds up half of the time. */
        budget =
            (struct step_budget){(budget.rows + odd) / 2, budget.report_words / 2, (budget.masks + odd) / 2};
        paced_rows = DIVIDE_UP(paced_rows, 2);
    }
    const bool is_crowded = running_count(scheduler) + scheduler->tenants.waiting_jobs > 2;
    budget.rows = MIN(budget.rows, MAX(paced_rows, is_crowded ? SHORT_ROWS / 4 : 0));
    return budget;
}

/* Returns the rows that they took. */
static uint32_t add_short_prompts(struct scheduler *scheduler, struct turns turns, uint32_t paced_rows,
                                  struct step_budget *budget)
{
    const struct step_budget given = budget_for_short(scheduler, turns, paced_rows, *budget);
    struct step_budget left = given;
    const uint32_t taken = serve_turns(scheduler, turns, PROMPT_ROWS, true, &left);
    budget->rows -= taken;
    budget->report_words -= given.report_words - left.report_words;
    budget->masks -= given.masks - left.masks;
    return taken;
}

/* Leaves in the budget the rows that the pace still allows. */
static void add_prefills(struct scheduler *scheduler, struct step_budget *budget)
{
    struct step *step = next_step(scheduler);
    const struct turns turns = list_turns(scheduler, PROMPT_ROWS);
    const uint32_t stream_rows = scheduler->capacity.batch_rows - budget->rows;
    uint32_t rows = budget->rows;
    if (step->paced)
        rows = MIN(rows, pace_prompt_rows(&scheduler->pace, &scheduler->drafts.verify, stream_rows,
                                          furthest_prefill(turns)));
    const uint32_t taken = add_short_prompts(scheduler, turns, rows, budget);
    /* The pace learns only from steps that kept to it. */
    if (taken > DIVIDE_UP(rows, 2)) step->paced = false;
    budget->rows = MIN(budget->rows, rows - MIN(taken, DIVIDE_UP(rows, 2)));
    serve_turns(scheduler, turns, PROMPT_ROWS, false, budget);
}

/* Returns whether some were left out. Mostly there is room for all, and the order does not matter. */
static bool add_decodes(struct scheduler *scheduler, struct step_budget *budget)
{
    if (scheduler->streams_compete) {
        const struct turns turns = list_turns(scheduler, STREAM_ROWS);
        return serve_turns(scheduler, turns, STREAM_ROWS, false, budget) < turns.end - turns.first;
    }
    bool left_out = false;
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (!wants_work(scheduler, sequence) || !sequence_decodes(sequence)) continue;
        add_work(scheduler, sequence, sequence_run_end(sequence), budget);
        left_out |= sequence->planned_step != scheduler->step;
    }
    return left_out;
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
    enum {
        LEAST_TAIL_ROWS = 4 * TOKENS_PER_BLOCK,
        MOST_TAIL_ROWS = 16 * TOKENS_PER_BLOCK,
        PREFIX_PER_TAIL = 8
    };
    const uint32_t start = sequence_run_start(sequence);
    const uint32_t tail_rows = MIN(MAX(start / PREFIX_PER_TAIL, LEAST_TAIL_ROWS), MOST_TAIL_ROWS);
    return start >= LEAST_TAIL_ROWS && sequence_rows_left(sequence) <= tail_rows;
}

/* Whether the next step's streams are owed a steady pace beside the prompts. Nobody is owed one beside
 * their own batch, and streams that have only just begun let those who came with them catch up. */
static bool streams_need_pace(struct scheduler *scheduler)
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
        if (wants_prompt_rows(scheduler, sequence) && sequence->job->party != sole &&
            !(all_young && is_short_tail(sequence)))
            return true;
    return false;
}

/* A quarter of the rows and masks is kept for prompts, and goes back if they cannot use it. A lone row is the
 * streams', which come to an end as the prompts may not. Several callers' need not, so there a lone row or
 * mask changes hands with each step. So does a quarter of the report, of which one row may need all. */
static struct step_budget kept_for_prompts(const struct scheduler *scheduler)
{
    const struct capacity *capacity = &scheduler->capacity;
    struct step_budget kept = {DIVIDE_UP(capacity->batch_rows, 4), 0, DIVIDE_UP(capacity->mask_places, 4)};
    if (is_shared(scheduler) && scheduler->step % 2) {
        kept.report_words = capacity->report_words / 4;
        return kept;
    }
    if (capacity->batch_rows == 1) kept.rows = 0;
    if (capacity->mask_places == 1 && is_shared(scheduler)) kept.masks = 0;
    return kept;
}

static void choose_work(struct scheduler *scheduler)
{
    const struct capacity *capacity = &scheduler->capacity;
    scheduler->only = find_suspect(scheduler);
    const bool prompt_waits = has_waiting_prompt(scheduler);
    const struct step_budget kept = prompt_waits ? kept_for_prompts(scheduler) : (struct step_budget){0};
    struct step_budget budget = {capacity->batch_rows - kept.rows, capacity->report_words - kept.report_words,
                                 capacity->mask_places - kept.masks};
    scheduler->streams_compete = add_decodes(scheduler, &budget);
    if (scheduler->open_steps == 0) add_drafts(scheduler, prompt_waits, &budget);
    if (!prompt_waits) return;

    budget.rows += kept.rows;
    budget.report_words += kept.report_words;
    budget.masks += kept.masks;
    next_step(scheduler)->paced = streams_need_pace(scheduler);
    add_prefills(scheduler, &budget);
    add_decodes(scheduler, &budget);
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
