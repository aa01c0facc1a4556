/* The life of a job: how it enters, and every way that it leaves. */
#include "common/check.h"
#include "common/memory.h"
#include "router/events/journal.h"
#include "router/schedule/state.h"

static void free_step(struct step *step)
{
    free(step->planned);
    free(step->snapshots);
}

static void take_capacity(struct scheduler *scheduler, struct capacity capacity)
{
    scheduler->capacity = capacity;
    block_pool_destroy(scheduler->pool);
    block_pool_destroy(scheduler->states);
    tenants_reset_holders(&scheduler->tenants);
    /* A prefix whose window or snapshot has gone runs again beside its old full blocks. Those would be the
     * next to go, and take the prefix with them. */
    const bool renews = capacity.cache.sliding_pages > 0 || capacity.states > 0;
    scheduler->pool = block_pool_create(capacity.kv_blocks, capacity.cache, renews);
    scheduler->states = capacity.states ? block_pool_create(capacity.states, FLAT_CACHE, true) : NULL;
    block_pool_set_journal(scheduler->pool, scheduler->journal, false);
    if (scheduler->states) block_pool_set_journal(scheduler->states, scheduler->journal, true);
    journal_cleared(scheduler->journal, capacity.cache);
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) {
        free_step(&scheduler->steps[i]);
        scheduler->steps[i] = (struct step){.planned = NEW_ARRAY(struct planned, capacity.slots)};
    }
    free(scheduler->choices);
    free(scheduler->work);
    free(scheduler->turns);
    scheduler->choices = NEW_ARRAY(struct draft_choice, capacity.slots);
    scheduler->work = NEW_ARRAY(struct work_row, capacity.slots);
    scheduler->turns = NEW_ARRAY(struct turn, 2 * (size_t)capacity.slots);
    scheduler->open_steps = 0;
    reset_masks(scheduler);
    scheduler->free_slots.count = 0;
    for (uint32_t slot = capacity.slots; slot-- > 0;) id_list_push(&scheduler->free_slots, slot);
}

struct scheduler *scheduler_create(struct capacity capacity, struct scheduler_options options)
{
    struct scheduler *scheduler = NEW(struct scheduler);
    scheduler->prefix_cache = options.prefix_cache;
    scheduler->journal = options.journal;
    scheduler->forced_drafts = options.forced_drafts;
    scheduler->plan_ahead = options.plan_ahead;
    scheduler->drafts = (struct draft_policy){
        .fixed_tokens = options.draft_tokens,
        .worker_drafts = options.worker_drafts,
        .worker_demanded = options.worker_demanded,
        .sparsity = options.sparsity,
        .verify = pass_cost_unmeasured(),
        .draft = pass_cost_unmeasured(),
    };
    scheduler->pace = pace_unmeasured();
    scheduler->step = 1;
    TAILQ_INIT(&scheduler->jobs);
    TAILQ_INIT(&scheduler->changed);
    TAILQ_INIT(&scheduler->stems);
    TAILQ_INIT(&scheduler->running);
    tenants_init(&scheduler->tenants);
    take_capacity(scheduler, capacity);
    return scheduler;
}

void scheduler_destroy(struct scheduler *scheduler)
{
    if (!scheduler) return;
    CHECK(TAILQ_EMPTY(&scheduler->jobs) && block_pool_census(scheduler->pool).referenced == 0);
    block_pool_destroy(scheduler->pool);
    block_pool_destroy(scheduler->states);
    tenants_free(&scheduler->tenants);
    id_list_free(&scheduler->free_slots);
    free(scheduler->choices);
    free(scheduler->work);
    free(scheduler->turns);
    id_list_free(&scheduler->ids);
    free_masks(scheduler);
    buffer_free(&scheduler->rows);
    arena_free(&scheduler->arena);
    for (size_t i = 0; i < MAX_OPEN_STEPS; i++) free_step(&scheduler->steps[i]);
    free(scheduler);
}

/* The prompts of a batch have one time of arrival, and are added in a row but for a few others between. */
static struct party *party_of(const struct job *job)
{
    enum { MOST_BETWEEN = 256 };
    const struct job *other = TAILQ_PREV(job, job_list, tenant_link);
    for (int i = 0; other && i <= MOST_BETWEEN; i++, other = TAILQ_PREV(other, job_list, tenant_link))
        if (other->arrived_seconds == job->arrived_seconds) return other->party;
    return NEW(struct party);
}

void scheduler_add(struct scheduler *scheduler, struct job *job)
{
    tenants_add_job(&scheduler->tenants, job);
    job->number = scheduler->added_jobs++;
    job->party = party_of(job);
    job->party->job_count++;
    job->scheduled = true;
    job->found_blocks = count_found_blocks(scheduler, job);
    const struct request *request = job->request;
    if (scheduler->states && request->unshared_tokens > 0)
        mark_parting(job, (request->prompt.count - request->unshared_tokens) / TOKENS_PER_BLOCK);
    TAILQ_INSERT_TAIL(&scheduler->jobs, job, link);
}

void mark_changed(struct scheduler *scheduler, struct job *job)
{
    if (!job->changed) TAILQ_INSERT_TAIL(&scheduler->changed, job, changed_link);
    job->changed = true;
}

static void unmark_changed(struct scheduler *scheduler, struct job *job)
{
    if (job->changed) TAILQ_REMOVE(&scheduler->changed, job, changed_link);
    job->changed = false;
}

struct job *scheduler_next_changed(struct scheduler *scheduler)
{
    settle_result(scheduler);
    struct job *job = TAILQ_FIRST(&scheduler->changed);
    if (job) unmark_changed(scheduler, job);
    return job;
}

void end_job(struct scheduler *scheduler, struct job *job)
{
    struct tenant *tenant = job->tenant;
    for (struct sequence *sequence = TAILQ_FIRST(&tenant->running), *next; job->running_count > 0;
         sequence = next) {
        next = TAILQ_NEXT(sequence, tenant_link);
        if (sequence->job == job) retire_sequence(scheduler, sequence);
    }
    for (struct sequence *sequence = TAILQ_FIRST(&job->preempted), *next; sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        sequence_destroy(sequence);
    }
    TAILQ_INIT(&job->preempted);
    release_stem(scheduler, job);
    TAILQ_REMOVE(&scheduler->jobs, job, link);
    tenants_remove_job(job);
    if (scheduler->head.tenant == tenant && TAILQ_EMPTY(&tenant->jobs)) scheduler->head.tenant = NULL;
    if (--job->party->job_count == 0) free(job->party);
    job->party = NULL;
    job->scheduled = false;
    mark_changed(scheduler, job);
}

void scheduler_fail_job(struct scheduler *scheduler, struct job *job, const struct error *cause)
{
    job->error = *cause;
    (job->scheduled ? end_job : mark_changed)(scheduler, job);
}

void scheduler_remove(struct scheduler *scheduler, struct job *job)
{
    if (job->scheduled) end_job(scheduler, job);
    unmark_changed(scheduler, job);
}

void scheduler_pause(struct job *job, bool paused, double now_seconds)
{
    if (paused == job->paused) return;
    if (paused) job->paused_at_seconds = now_seconds;
    if (job->scheduled)
        tenants_pause_job(job, paused);
    else
        job->paused = paused;
}

uint32_t scheduler_open_steps(const struct scheduler *scheduler)
{
    return scheduler->open_steps;
}

uint64_t scheduler_next_step_number(const struct scheduler *scheduler)
{
    return scheduler->step;
}

void close_oldest_step(struct scheduler *scheduler)
{
    CHECK(scheduler->open_steps > 0);
    struct step *oldest = &scheduler->steps[0];
    release_snapshots(scheduler, oldest);
    const struct step emptied = {.planned = oldest->planned,
                                 .snapshots = oldest->snapshots,
                                 .snapshot_capacity = oldest->snapshot_capacity};
    for (size_t i = 1; i < MAX_OPEN_STEPS; i++) scheduler->steps[i - 1] = scheduler->steps[i];
    scheduler->steps[MAX_OPEN_STEPS - 1] = emptied;
    scheduler->open_steps--;
}

void scheduler_fail_step(struct scheduler *scheduler, const struct error *cause)
{
    const struct step *step = &scheduler->steps[0];
    for (uint32_t i = 0; i < step->planned_count; i++)
        if (step->planned[i].sequence) scheduler_fail_job(scheduler, step->planned[i].sequence->job, cause);
    close_oldest_step(scheduler);
}

void scheduler_fail_all(struct scheduler *scheduler, const struct error *cause)
{
    while (!scheduler_is_empty(scheduler))
        scheduler_fail_job(scheduler, TAILQ_FIRST(&scheduler->jobs), cause);
}

void scheduler_fail_adapter(struct scheduler *scheduler, const struct adapter *adapter,
                            const struct error *cause)
{
    for (struct job *job = TAILQ_FIRST(&scheduler->jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        if (job->adapter == adapter) scheduler_fail_job(scheduler, job, cause);
    }
}

bool scheduler_is_empty(const struct scheduler *scheduler)
{
    return TAILQ_EMPTY(&scheduler->jobs);
}

static bool has_work(const struct scheduler *scheduler, const struct job *job)
{
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (sequence->job == job && sequence->open_rows > 0) return true;
    return false;
}

/* All of them, since a worker that dies can take its last result with it. */
void scheduler_blame_open_steps(struct scheduler *scheduler)
{
    uint32_t blamed = 0;
    struct job *job, *last = NULL;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (job->running_count == 0 || !has_work(scheduler, job)) continue;
        scheduler->may_have_suspect |= ++job->strikes >= STRIKES_TO_SUSPECT;
        blamed++;
        last = job;
    }
    if (blamed != 1 || last->strikes < STRIKES_TO_FAIL) return;
    struct error cause;
    error_set(&cause, ERROR_INTERNAL, "the workers failed %u times while running this request",
              last->strikes);
    scheduler_fail_job(scheduler, last, &cause);
}

void scheduler_restart(struct scheduler *scheduler, struct capacity capacity)
{
    while (!TAILQ_EMPTY(&scheduler->running))
        preempt_sequence(scheduler, TAILQ_LAST(&scheduler->running, sequence_list));
    while (!TAILQ_EMPTY(&scheduler->stems)) release_stem(scheduler, TAILQ_FIRST(&scheduler->stems));
    take_capacity(scheduler, capacity);
}

void scheduler_set_worker_drafter(struct scheduler *scheduler, bool drafts, bool demanded, bool with_self)
{
    scheduler->drafts.worker_drafts = drafts;
    scheduler->drafts.worker_demanded = demanded;
    scheduler->drafts.drafts_with_self = with_self;
}

struct cache_census scheduler_count_pages(const struct scheduler *scheduler)
{
    return block_pool_census(scheduler->pool);
}

struct cache_census scheduler_count_blocks(const struct scheduler *scheduler)
{
    const struct cache_census pages = scheduler_count_pages(scheduler);
    const uint32_t each = cache_block_pages(scheduler->capacity.cache);
    struct cache_census blocks = {.cached = pages.cached / each,
                                  .referenced = DIVIDE_UP(pages.referenced, each),
                                  .total = pages.total / each};
    blocks.free = blocks.total - blocks.referenced - blocks.cached;
    return blocks;
}

struct cache_census scheduler_count_states(const struct scheduler *scheduler)
{
    return scheduler->states ? block_pool_census(scheduler->states) : (struct cache_census){0};
}

struct scheduler_load scheduler_count_load(const struct scheduler *scheduler)
{
    return (struct scheduler_load){scheduler->tenants.waiting_jobs, running_count(scheduler)};
}
