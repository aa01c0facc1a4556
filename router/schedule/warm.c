/* Keeps the scheduler's state in the CPU's caches while a step runs. Within milliseconds other work pushes it
 * out, and the workers would then wait for thousands of misses between a result and the next plan. */
#include "common/prefetch.h"
#include "router/schedule/state.h"

/* Holds the cost to a few percent of a core. */
enum { SEQUENCES_PER_MILLISECOND = 256 };

static void prefetch_end(const struct id_list *list)
{
    enum { NEAR_IDS = 4 };
    const size_t first = list->count - MIN(list->count, NEAR_IDS);
    const size_t end = MIN(list->count + NEAR_IDS, list->capacity);
    if (end > 0) prefetch(list->ids + first, (end - first) * sizeof *list->ids);
}

static void prefetch_sequence(const struct sequence *sequence)
{
    const struct job *job = sequence->job;
    prefetch(sequence, sizeof *sequence);
    prefetch(job, offsetof(struct job, error.message));
    prefetch(job->request, sizeof *job->request);
    reply_prefetch(job->reply, sequence->number);
    prefetch_end(&sequence->tokens);
    prefetch_end(&sequence->prefix.blocks);
    prefetch_end(&sequence->prefix.sliding);
    if (sequence->proposer) proposer_prefetch(sequence->proposer, sequence_history(sequence));
}

uint32_t scheduler_keep_warm(const struct scheduler *scheduler)
{
    const struct step *step = &scheduler->steps[0];
    if (scheduler->open_steps != 1 || !gap_matters(scheduler, step)) return 0;
    const uint32_t count = step->planned_count;
    for (uint32_t i = 0; i < count; i++)
        if (step->planned[i].sequence) prefetch_sequence(step->planned[i].sequence);
    prefetch(scheduler->steps[1].planned, count * sizeof *step->planned);
    prefetch(scheduler->choices, count * sizeof *scheduler->choices);
    prefetch(scheduler->work, count * sizeof *scheduler->work);
    return DIVIDE_UP(count, SEQUENCES_PER_MILLISECOND);
}
