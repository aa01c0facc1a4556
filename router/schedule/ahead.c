/* Whether to plan a step while the one before it is open, so that the workers never wait for the router. */
#include "router/schedule/state.h"

/* A step planned ahead makes newcomers wait one step longer. That is worth it while the router's work, a few
 * microseconds for each sequence, would take a percent of the time. */
static const double AHEAD_SECONDS_PER_SEQUENCE = 300e-6;
enum { LEAST_AHEAD_SEQUENCES = 32 };

/* A suspect must have the workers to itself, whether it runs already or is about to. */
static bool has_suspect(struct scheduler *scheduler)
{
    if (!scheduler->may_have_suspect) return false;
    bool has_struck = false;
    const struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (is_suspect(job)) return true;
        has_struck |= job->strikes >= STRIKES_TO_SUSPECT;
    }
    scheduler->may_have_suspect = has_struck;
    return false;
}

bool gap_matters(const struct scheduler *scheduler, const struct step *step)
{
    if (step->planned_count < LEAST_AHEAD_SEQUENCES) return false;
    uint32_t rows = 0;
    for (uint32_t i = 0; i < step->planned_count; i++) rows += step->planned[i].count;
    const struct pass_cost *cost = &scheduler->drafts.verify;
    const double seconds = cost->floor_seconds * pass_cost_relative(cost, rows);
    return seconds > 0 && seconds < AHEAD_SECONDS_PER_SEQUENCE * step->planned_count;
}

static bool may_follow(const struct scheduler *scheduler, const struct step *step)
{
    if (scheduler->plan_ahead == PLAN_AHEAD_NEVER) return false;
    for (uint32_t i = 0; i < step->planned_count; i++)
        if (step->planned[i].draft_tokens > 0) return false; /* Its next position is not known. */
    return scheduler->plan_ahead == PLAN_AHEAD_ALWAYS || gap_matters(scheduler, step);
}

bool plans_ahead(struct scheduler *scheduler)
{
    struct step *last = &scheduler->steps[scheduler->open_steps - 1];
    if (last->masks != MASKS_NONE_OWED) return false;
    last->awaited = last->awaited || !may_follow(scheduler, last) || has_suspect(scheduler) ||
                    drafts_would_pay(scheduler);
    return !last->awaited;
}
