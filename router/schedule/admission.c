/* Who holds slots and blocks.
 *
 * A sequence is admitted when those of its known tokens that it shares with nobody would fit, and takes
 * blocks as it comes to them.
 * When outputs outgrow the cache, the latest sequence is preempted, to run again from its tokens. The
 * earliest one can take everything, and nobody is admitted past one that waits for room, so nobody starves.
 */
#include <math.h>

#include "common/check.h"
#include "common/numbers.h"
#include "router/schedule/state.h"

/* A reader that is only a little slow should not lose its blocks to a newcomer. */
static const double PAUSE_GRACE_SECONDS = 0.5;

/* Workers run steps in order, so its slot and blocks can go to another at once. */
static void drop_open_work(struct scheduler *scheduler, struct sequence *sequence)
{
    for (struct step *step = scheduler->steps; step < scheduler->steps + scheduler->open_steps; step++)
        for (uint32_t i = 0; i < step->planned_count; i++)
            if (step->planned[i].sequence == sequence) step->planned[i].sequence = NULL;
    sequence->open_rows = sequence->open_draws = 0;
}

static void stop_running(struct scheduler *scheduler, struct sequence *sequence)
{
    drop_open_work(scheduler, sequence);
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    publish_blocks(scheduler, sequence);
    prefix_release(&sequence->prefix, scheduler->pool);
    id_list_push(&scheduler->free_slots, sequence->slot);
    sequence->job->running_count--;
    sequence->job->party->running_count--;
}

void preempt_sequence(struct scheduler *scheduler, struct sequence *sequence)
{
    stop_running(scheduler, sequence);
    sequence->counts_cached = false;
    TAILQ_INSERT_HEAD(&sequence->job->preempted, sequence, link);
}

void retire_sequence(struct scheduler *scheduler, struct sequence *sequence)
{
    stop_running(scheduler, sequence);
    sequence_destroy(sequence);
}

static bool paused_since(const struct job *job, double seconds)
{
    return job->paused && job->paused_at_seconds <= seconds;
}

/* Preempts one sequence that has been paused since `seconds`. */
static bool preempt_paused(struct scheduler *scheduler, double seconds)
{
    struct sequence *sequence;
    TAILQ_FOREACH_REVERSE(sequence, &scheduler->running, sequence_list, link) {
        if (!paused_since(sequence->job, seconds)) continue;
        preempt_sequence(scheduler, sequence);
        return true;
    }
    return false;
}

/* Drops the stem of one job: any, or only one that has been paused since `seconds`. */
static bool drop_stem(struct scheduler *scheduler, bool any, double seconds)
{
    struct job *job;
    TAILQ_FOREACH_REVERSE(job, &scheduler->jobs, job_list, link) {
        if (job->stem.blocks.count == 0 || !(any || paused_since(job, seconds))) continue;
        prefix_release(&job->stem, scheduler->pool);
        return true;
    }
    return false;
}

static bool preempt_later(struct scheduler *scheduler, const struct sequence *needy)
{
    struct sequence *sequence;
    TAILQ_FOREACH_REVERSE(sequence, &scheduler->running, sequence_list, link) {
        if (sequence == needy) break;
        if (sequence->planned_step == scheduler->step) continue;
        preempt_sequence(scheduler, sequence);
        return true;
    }
    return false;
}

/* One request may use every slot, but gives up to half of them to those who have none. */
static bool preempt_for_newcomer(struct scheduler *scheduler, const struct job *newcomer)
{
    if (scheduler->free_slots.count > 0 || newcomer->party->running_count > 0) return false;
    struct sequence *sequence;
    TAILQ_FOREACH_REVERSE(sequence, &scheduler->running, sequence_list, link) {
        if (sequence->job->party->running_count <= DIVIDE_UP(scheduler->capacity.slots, 2)) continue;
        preempt_sequence(scheduler, sequence);
        return true;
    }
    return false;
}

bool secure_blocks(struct scheduler *scheduler, struct sequence *sequence, uint32_t positions)
{
    while (!prefix_grow(&sequence->prefix, scheduler->pool, positions))
        if (!preempt_paused(scheduler, INFINITY) && !preempt_later(scheduler, sequence) &&
            !drop_stem(scheduler, true, 0))
            return false;
    return true;
}

/* The blocks that nobody holds or counts on. Each running sequence counts on those for its known
 * tokens and one more, so that admitting a newcomer does not lead straight to preempting it. */
static int64_t spare_blocks(const struct scheduler *scheduler)
{
    const struct block_census census = block_pool_census(scheduler->pool);
    int64_t spare = census.free + census.cached;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        const int64_t wanted = DIVIDE_UP(sequence_run_end(sequence), TOKENS_PER_BLOCK) + sequence->draws;
        spare -= MAX(wanted - (int64_t)sequence->prefix.blocks.count, 0);
    }
    return spare;
}

static bool can_start_sequence(const struct job *job)
{
    if (job->paused) return false;
    if (!TAILQ_EMPTY(&job->preempted)) return true;
    if (job->started_count == job->sequence_count) return false;
    /* While a sibling computes the stem, the others wait for it. */
    return job->running_count == 0 || job->stem.computed == job_stem_length(job);
}

/* The earliest job of the party with the fewest running sequences, so that a request with many branches or
 * prompts does not shut others out. */
static struct job *next_job(struct scheduler *scheduler)
{
    struct job *job, *best = NULL;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (best && job->party->running_count >= best->party->running_count) continue;
        if (!can_start_sequence(job) || follows_another(scheduler, job)) continue;
        if (job->party->running_count == 0) return job;
        best = job;
    }
    return best;
}

/* Starts from the job's stem. Its last block, if not full, is copied, as each branch goes on in it. */
static struct prefix fork_stem(struct scheduler *scheduler, const struct job *job)
{
    const struct prefix *stem = &job->stem;
    struct prefix fork =
        prefix_share(stem, scheduler->pool, stem->computed / TOKENS_PER_BLOCK * TOKENS_PER_BLOCK);
    if (fork.computed < stem->computed) {
        CHECK(prefix_grow(&fork, scheduler->pool, stem->computed));
        add_block_copy(scheduler, stem->blocks.ids[stem->blocks.count - 1],
                       fork.blocks.ids[fork.blocks.count - 1]);
        fork.computed = stem->computed;
    }
    if (fork.keyed_blocks == 0) fork.key = job->salt;
    return fork;
}

static bool try_admit(struct scheduler *scheduler, struct job *job)
{
    if (scheduler->free_slots.count == 0) return false;
    if (TAILQ_EMPTY(&job->preempted)) {
        struct sequence *started = job_start_sequence(job);
        started->counts_cached = started->number == 0;
        TAILQ_INSERT_HEAD(&job->preempted, started, link);
    }
    struct sequence *sequence = TAILQ_FIRST(&job->preempted);
    const uint32_t shared = job->stem.computed > 0 ? job->stem.computed / TOKENS_PER_BLOCK
                                                   : count_shared_blocks(scheduler, sequence);
    const uint32_t needed = DIVIDE_UP(sequence_run_end(sequence), TOKENS_PER_BLOCK) - shared;
    if (needed > spare_blocks(scheduler)) return false;

    TAILQ_REMOVE(&job->preempted, sequence, link);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    job->running_count++;
    job->party->running_count++;
    sequence->slot = scheduler->free_slots.ids[--scheduler->free_slots.count];
    sequence->sent_tokens = sequence->sent_blocks = 0;
    sequence->prefix = fork_stem(scheduler, job);
    skip_cached(scheduler, sequence); /* At once, or it would count on blocks that it will never take. */
    if (job->started_count == job->sequence_count && TAILQ_EMPTY(&job->preempted))
        prefix_release(&job->stem, scheduler->pool);
    return true;
}

void admit_sequences(struct scheduler *scheduler, double now_seconds)
{
    const double long_ago = now_seconds - PAUSE_GRACE_SECONDS;
    scheduler->round++;
    for (struct job *job = next_job(scheduler); job; job = next_job(scheduler)) {
        if (try_admit(scheduler, job) || preempt_paused(scheduler, long_ago) ||
            preempt_for_newcomer(scheduler, job))
            continue;
        const bool lacks_blocks = scheduler->free_slots.count > 0;
        if (!lacks_blocks || !drop_stem(scheduler, TAILQ_EMPTY(&scheduler->running), long_ago)) return;
    }
}
