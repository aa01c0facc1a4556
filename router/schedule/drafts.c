/* Asks the draft policy about the sequences that decode, and fits its answer into the step. */
#include "common/numbers.h"
#include "router/schedule/state.h"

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
static void add_draft(struct scheduler *scheduler, struct planned *work, const struct draft_choice *choice,
                      struct step_budget *budget)
{
    struct prefix *prefix = &work->sequence->prefix;
    const uint32_t end = work->first + work->count, words = row_words(work->sequence, end);
    uint32_t tokens = MIN(choice->tokens, MIN(budget->rows, budget->report_words / words));
    if (!prefix_grow(prefix, scheduler->pool, end + tokens))
        tokens = (uint32_t)prefix->blocks.count * TOKENS_PER_BLOCK - end;
    work->draft_tokens = tokens;
    work->usual_draft_tokens = choice->usual_tokens;
    work->draft_row_words = words;
    work->guessed = !choice->by_worker;
    work->guess = choice->guess.ids;
    budget->rows -= tokens;
    budget->report_words -= tokens * words;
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
    if (count > 0) draft_policy_choose(&scheduler->drafts, choices, count, prompt_waits);
    for (uint32_t i = 0; i < count; i++) add_draft(scheduler, &step->planned[i], &choices[i], budget);
}

bool drafts_would_pay(struct scheduler *scheduler)
{
    struct draft_choice *choices = scheduler->choices;
    uint32_t count = 0;
    bool prompt_waits = false;
    struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        if (!sequence_can_run(sequence)) continue;
        if (sequence_decodes(sequence))
            offer_to_draft(scheduler, sequence, &choices[count++]);
        else
            prompt_waits = true;
    }
    if (count > 0) draft_policy_choose(&scheduler->drafts, choices, count, prompt_waits);
    for (uint32_t i = 0; i < count; i++)
        if (choices[i].tokens > 0) return true;
    return false;
}
