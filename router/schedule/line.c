/* Whose sequence starts next. Tenants take turns by their weights. Within one, the priority decides, and then
 * the request with the fewest running sequences.
 *
 * A tenant that lacks pages, and has a right to them, becomes the head of the line. Others pass it only
 * within their own due, and must give way to it in the end, so nobody starves. */
#include "router/schedule/state.h"

/* A reader that is only a little slow should not lose its blocks to a newcomer. */
static const double PAUSE_GRACE_SECONDS = 0.5;

/* Each refusal for lack of pages costs a pass over the running sequences. */
enum { MOST_REFUSALS = 4 };

static bool can_start_sequence(const struct job *job)
{
    if (job->paused) return false;
    if (!TAILQ_EMPTY(&job->preempted)) return true;
    if (job->started_count == job->sequence_count) return false;
    /* While a sibling computes the stem, the others wait for it. */
    return job->stem_makers == 0 || job->stem.computed == job_stem_length(job);
}

/* The stems of a batch may have half of the states for snapshots. A further prompt would find none for its
 * own, and be computed again, so its slot is better left to their branches. `stems` counts the jobs so far
 * that have one or are about to. */
static bool waits_for_stems(const struct scheduler *scheduler, const struct job *job, uint32_t *stems)
{
    if (job->sequence_count == 1 || job->paused) return false;
    *stems += job_has_waiting_branches(job) && (job->stem.computed > 0 || job->stem_makers > 0);
    return job->started_count == 0 && job->party->running_count > 0 &&
           *stems > (scheduler->capacity.states - scheduler->capacity.slots) / 2;
}

/* Of the first priority that has any: the earliest job of the party with the fewest running sequences, so
 * that a request with many branches or prompts does not shut others out. A tenant with nothing left to start
 * leaves the line. */
static struct job *next_job(struct scheduler *scheduler, struct tenant *tenant)
{
    struct job *job, *best = NULL;
    uint32_t stems = 0;
    bool waits = false;
    TAILQ_FOREACH(job, &tenant->jobs, tenant_link) {
        if (best && job->priority > best->priority) break;
        waits = waits || (!job->paused && job_has_waiting_branches(job));
        if (scheduler->states && waits_for_stems(scheduler, job, &stems)) continue;
        if (best && job->party->running_count >= best->party->running_count) continue;
        if (!can_start_sequence(job) || follows_another(scheduler, job)) continue;
        if (job->party->running_count == 0) return job;
        best = job;
    }
    tenant_set_waits(tenant, waits);
    return best;
}

/* One request may use all its tenant's slots, but gives up to half of them to those who have none. */
static bool preempt_for_new_party(struct scheduler *scheduler, const struct job *job)
{
    if (job->party->running_count > 0) return false;
    struct sequence *sequence;
    TAILQ_FOREACH_REVERSE(sequence, &job->tenant->running, sequence_list, tenant_link) {
        if (sequence->job->priority < job->priority) break;
        if (sequence->job->party->running_count <= DIVIDE_UP(job->tenant->running_count, 2) ||
            !may_be_displaced(scheduler, sequence))
            continue;
        preempt_sequence(scheduler, sequence);
        return true;
    }
    return false;
}

/* Takes the last of its tenant's sequences of a later priority, if those have what the job lacks. */
static bool preempt_for_priority(struct scheduler *scheduler, struct job *job, enum lack lack)
{
    struct sequence *last = TAILQ_LAST(&job->tenant->running, sequence_list), *sequence;
    if (!last || last->job->priority <= job->priority || !may_be_displaced(scheduler, last)) return false;
    if (lack == LACKS_PAGES) {
        int64_t missing = missing_pages(scheduler, next_sequence(job));
        TAILQ_FOREACH(sequence, &job->tenant->running, tenant_link)
            if (sequence->job->priority > job->priority) missing -= most_pages_of(scheduler, sequence);
        if (missing > 0) return false;
    }
    preempt_sequence(scheduler, last);
    return true;
}

/* Takes one thing from somebody who has less right to it. */
static bool make_room(struct scheduler *scheduler, struct job *job, enum lack *lack, bool is_new)
{
    const double long_ago = scheduler->now_seconds - PAUSE_GRACE_SECONDS;
    if (preempt_paused(scheduler, long_ago)) return true;
    struct tenant *giver = *lack == LACKS_SLOT ? find_slot_giver(scheduler, job->tenant, is_new) : NULL;
    /* A slot that it could not use would only go back. */
    if (giver && missing_pages(scheduler, next_sequence(job)) > 0) *lack = LACKS_PAGES;
    if (*lack == LACKS_SLOT)
        return (giver && give_way(scheduler, giver)) || preempt_for_priority(scheduler, job, *lack) ||
               preempt_for_new_party(scheduler, job);
    return drop_stem(scheduler, TAILQ_EMPTY(&scheduler->running), long_ago) ||
           (*lack == LACKS_PAGES ? claim_pages(scheduler, next_sequence(job))
                                 : claim_state(scheduler, job->tenant)) ||
           preempt_for_priority(scheduler, job, *lack);
}

/* Starts one of the tenant's sequences, or says why not. */
static enum lack seat(struct scheduler *scheduler, struct tenant *tenant, bool is_new)
{
    /* Or two tenants could take slots and pages from each other for ever. */
    if (tenant->yielded_round == scheduler->round) return LACKS_JOB;
    const uint64_t yields = scheduler->yields;
    enum lack lack;
    struct job *job;
    do {
        job = next_job(scheduler, tenant);
        lack = job ? try_admit(scheduler, job) : LACKS_JOB;
    } while (job && lack != LACKS_NOTHING && make_room(scheduler, job, &lack, is_new));

    if (lack == LACKS_PAGES) weigh_pages(scheduler, tenant);
    struct head *head = &scheduler->head;
    if (head->tenant == tenant && (lack == LACKS_NOTHING || lack == LACKS_JOB)) head->tenant = NULL;
    const bool has_right = tenant->running_count == 0 || scheduler->yields > yields;
    if (!head->tenant && has_right && (lack == LACKS_PAGES || lack == LACKS_STATE))
        *head = (struct head){tenant, head->number + 1, scheduler->step};
    return lack;
}

static void serve_line(struct scheduler *scheduler)
{
    for (uint32_t refusals = 0; refusals < MOST_REFUSALS;) {
        struct tenant *head = scheduler->head.tenant;
        struct tenant *tenant = head && !head->is_aside
                                    ? head
                                    : tenants_next_in_line(&scheduler->tenants, scheduler->capacity.slots);
        if (!tenant) return;
        const enum lack lack = seat(scheduler, tenant, false);
        if (lack == LACKS_NOTHING) continue;
        if (lack == LACKS_SLOT && tenant != head) return;
        tenant_set_aside(tenant);
        refusals += lack != LACKS_JOB;
    }
}

/* The line stops at the first who gets no slot. One further back may still have a claim on a flood's, or a
 * new job that goes before its own. */
static void serve_news(struct scheduler *scheduler)
{
    for (struct tenant *tenant; (tenant = tenants_next_with_news(&scheduler->tenants));)
        while (is_shared(scheduler) && tenant->waits && seat(scheduler, tenant, true) == LACKS_NOTHING) {
        }
}

void admit_sequences(struct scheduler *scheduler, double now_seconds)
{
    scheduler->round++;
    scheduler->now_seconds = now_seconds;
    tenants_forget_idle(&scheduler->tenants, (struct pools){scheduler->pool, scheduler->states}, now_seconds);
    keep_promises(scheduler);
    serve_line(scheduler);
    serve_news(scheduler);
    tenants_recall(&scheduler->tenants);
}
