/* Asks the draft policy about the sequences that decode, and fits its answer into the step. */
#include "common/numbers.h"
#include "router/schedule/state.h"

/* The workers wait while a grammar is asked, for some microseconds a sequence. A crowd would feel that. */
static bool grammars_may_help(const struct scheduler *scheduler, const struct step *step, bool prompt_waits)
{
    return !gap_matters(scheduler, step) && (!prompt_waits || scheduler->drafts.fixed_tokens > 0);
}

static bool has_quick_grammar(const struct sequence *sequence)
{
    return sequence->cursor && !mask_share_is_costly(&sequence->job->party->masks);
}

static bool seek_output_end(const struct sequence *sequence)
{
    return cursor_seek(sequence->cursor, sequence_output(sequence, (uint32_t)sequence->tokens.count));
}

/* How many of the guess's first `most` tokens the grammar lets an output go on after. */
static uint32_t count_allowed(const struct sequence *sequence, const struct guess *guess, uint32_t most)
{
    if (most == 0 || !seek_output_end(sequence)) return 0;
    uint32_t count = 0;
    while (count < most && cursor_try(sequence->cursor, guess->ids[count])) count++;
    cursor_rewind(sequence->cursor);
    return count;
}

static float expected_tokens(const struct guess *guess)
{
    float sum = 0;
    for (uint32_t i = 0; i < guess->count; i++) sum += guess->chances[i];
    return sum;
}

/* A guess that fits may be better still: it goes further, and has the model's own way to split that text. */
static void offer_forced_text(const struct scheduler *scheduler, struct sequence *sequence,
                              struct draft_choice *choice)
{
    if (!has_quick_grammar(sequence) || !scheduler->forced_drafts || choice->most_tokens == 0 ||
        !seek_output_end(sequence))
        return;
    struct guess forced = {.forced = true}, *guess = &choice->guess;
    forced.count = cursor_forced_tokens(sequence->cursor, forced.ids, choice->most_tokens);
    if (forced.count == 0) return;
    draft_policy_rate_forced(&scheduler->drafts, &sequence->forced_acceptance, &forced);
    guess->count = count_allowed(sequence, guess, guess->count);
    if (expected_tokens(&forced) > expected_tokens(guess)) *guess = forced;
}

static void offer_to_draft(const struct scheduler *scheduler, struct sequence *sequence,
                           struct draft_choice *choice)
{
    const struct request *request = sequence->job->request;
    const uint32_t output_left =
        request->stop.max_tokens - (uint32_t)(sequence->tokens.count - request->prompt.count);
    /* The step draws one token more than it accepts. */
    uint32_t most = MIN(request->max_draft_tokens, output_left - 1);
    if (scheduler->drafts.fixed_tokens > 0) most = MIN(most, scheduler->drafts.fixed_tokens);
    *choice = (struct draft_choice){.most_tokens = most, .acceptance = &sequence->acceptance};
    if (sequence->proposer && most > 0)
        proposer_propose(sequence->proposer, sequence_history(sequence), most, &choice->guess);
}

/* A draft takes only what is to spare: it preempts nobody. */
static void add_draft(struct scheduler *scheduler, struct planned *work, struct draft_choice *choice,
                      struct step_budget *budget)
{
    struct prefix *prefix = &work->sequence->prefix;
    const uint32_t end = work->first + work->count, words = row_words(work->sequence, end);
    uint32_t tokens = MIN(choice->tokens, MIN(budget->rows, budget->report_words / words));
    if (work->masked_rows > 0) tokens = MIN(tokens, affordable_masks(scheduler, work->sequence, budget));
    if (block_pool_room(scheduler->pool) >=
        scheduler->kept_pages + cache_block_pages(scheduler->capacity.cache))
        prefix_grow(prefix, scheduler->pool, end + tokens);
    tokens = MIN(tokens, (uint32_t)prefix->blocks.count * TOKENS_PER_BLOCK - end);
    work->draft_tokens = tokens;
    work->usual_draft_tokens = choice->usual_tokens;
    work->draft_row_words = words;
    work->guessed = !choice->by_worker;
    work->guess = &choice->guess;
    budget->rows -= tokens;
    budget->report_words -= tokens * words;
    if (work->masked_rows > 0) take_masks(scheduler, work->sequence, tokens, budget);
}

/* Spares the rows that could never be accepted. */
static void cut_guess(const struct sequence *sequence, struct draft_choice *choice)
{
    if (has_quick_grammar(sequence) && !choice->by_worker && !choice->guess.forced)
        choice->tokens = count_allowed(sequence, &choice->guess, choice->tokens);
}

void add_drafts(struct scheduler *scheduler, bool prompt_waits, struct step_budget *budget)
{
    const struct step *step = next_step(scheduler);
    const uint32_t count = step->planned_count;
    struct draft_choice *choices = scheduler->choices;
    for (uint32_t i = 0; i < count; i++) {
        const struct sequence *sequence = step->planned[i].sequence;
        if (sequence->proposer) proposer_prefetch_search(sequence->proposer, sequence_history(sequence));
    }
    for (uint32_t i = 0; i < count; i++) offer_to_draft(scheduler, step->planned[i].sequence, &choices[i]);
    const bool asks_grammars = grammars_may_help(scheduler, step, prompt_waits);
    for (uint32_t i = 0; asks_grammars && i < count; i++)
        offer_forced_text(scheduler, step->planned[i].sequence, &choices[i]);
    if (count > 0) draft_policy_choose(&scheduler->drafts, choices, count, prompt_waits);
    for (uint32_t i = 0; asks_grammars && i < count; i++) cut_guess(step->planned[i].sequence, &choices[i]);
    for (uint32_t i = 0; i < count; i++) add_draft(scheduler, &step->planned[i], &choices[i], budget);
}

bool drafts_would_pay(struct scheduler *scheduler)
{
    struct draft_choice *choices = scheduler->choices;
    uint32_t count = 0;
    bool prompt_waits = false;
    const bool asks_grammars = grammars_may_help(scheduler, &scheduler->steps[0], false);
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (!may_have_work(scheduler, sequence)) continue;
        if (!sequence_decodes(sequence)) {
            prompt_waits = true;
            continue;
        }
        offer_to_draft(scheduler, sequence, &choices[count]);
        if (asks_grammars) offer_forced_text(scheduler, sequence, &choices[count]);
        count++;
    }
    if (count > 0) draft_policy_choose(&scheduler->drafts, choices, count, prompt_waits);
    for (uint32_t i = 0; i < count; i++)
        if (choices[i].tokens > 0) return true;
    return false;
}
