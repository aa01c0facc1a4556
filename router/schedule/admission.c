/* Who holds slots, blocks and states.
 *
 * A sequence is admitted when those of its known tokens that it shares with nobody would fit, and takes
 * blocks as it comes to them. Of sliding pages it needs only a window's.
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

static void set_may_leave_stem(struct sequence *sequence, bool may)
{
    sequence->job->stem_makers += (uint32_t)may - sequence->may_leave_stem;
    sequence->may_leave_stem = may;
}

static void stop_running(struct scheduler *scheduler, struct sequence *sequence)
{
    drop_open_work(scheduler, sequence);
    set_may_leave_stem(sequence, false);
    TAILQ_REMOVE(&scheduler->running, sequence, link);
    publish_blocks(scheduler, sequence);
    prefix_release(&sequence->prefix, scheduler->pool);
    block_pool_release(scheduler->states, sequence->state);
    stop_watching(scheduler, sequence);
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
        release_stem(scheduler, job);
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

uint32_t chunk_limit(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct capacity *capacity = &scheduler->capacity;
    if (capacity->cache.sliding_pages == 0) return UINT32_MAX;
    /* Every other sequence is left its next block. */
    const uint32_t others = capacity->slots - (uint32_t)scheduler->free_slots.count - 1;
    const uint32_t room = block_pool_room(scheduler->pool) / cache_block_pages(capacity->cache);
    const uint32_t blocks = (uint32_t)sequence->prefix.blocks.count + room - MIN(room, others);
    /* Its open step will give pages back. Without one, it must go on. */
    const uint32_t least = sequence->open_rows ? 0 : sequence_run_start(sequence) / TOKENS_PER_BLOCK + 1;
    return (uint32_t)MIN((uint64_t)MAX(blocks, least) * TOKENS_PER_BLOCK, UINT32_MAX);
}

/* The pages for so many more blocks, when only `most_sliding` have sliding ones at a time. */
static int64_t count_pages(struct cache_shape shape, struct block_counts blocks, uint32_t most_sliding)
{
    return (int64_t)blocks.full * shape.full_pages +
           (int64_t)MIN(blocks.sliding, most_sliding) * shape.sliding_pages;
}

/* The pages that nobody holds or counts on. Each running sequence counts on the blocks for its known
 * tokens and one more, so that admitting a newcomer does not lead straight to preempting it. It does not
 * count on getting back the window that it has, which others may share. */
static int64_t spare_pages(const struct scheduler *scheduler)
{
    const struct cache_shape shape = scheduler->capacity.cache;
    int64_t spare = block_pool_room(scheduler->pool);
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        const uint32_t wanted = DIVIDE_UP(sequence_run_end(sequence), TOKENS_PER_BLOCK) + sequence->draws;
        const uint32_t more = wanted - MIN(wanted, (uint32_t)sequence->prefix.blocks.count);
        spare -= count_pages(shape, (struct block_counts){more, more}, cache_sliding_blocks(shape));
    }
    return spare;
}

static int64_t pages_to_start(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct capacity *capacity = &scheduler->capacity;
    const struct prefix *stem = &sequence->job->stem;
    const uint32_t stem_blocks = stem->computed / TOKENS_PER_BLOCK;
    const struct block_counts shared = stem->computed > 0 ? (struct block_counts){stem_blocks, stem_blocks}
                                                          : count_shared_blocks(scheduler, sequence);
    const uint32_t blocks = DIVIDE_UP(sequence_run_end(sequence), TOKENS_PER_BLOCK);
    /* If waiting can bring room for whole chunks, that is better than running a prompt block by block. */
    const uint32_t chunk_blocks = TAILQ_EMPTY(&scheduler->running)
                                      ? 0
                                      : MIN(capacity->batch_rows / TOKENS_PER_BLOCK, capacity->kv_blocks / 8);
    return count_pages(capacity->cache, (struct block_counts){blocks - shared.full, blocks - shared.sliding},
                       cache_sliding_blocks(capacity->cache) + chunk_blocks);
}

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

/* The earliest job of the party with the fewest running sequences, so that a request with many branches or
 * prompts does not shut others out. */
static struct job *next_job(struct scheduler *scheduler)
{
    struct job *job, *best = NULL;
    uint32_t stems = 0;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        if (scheduler->states && waits_for_stems(scheduler, job, &stems)) continue;
        if (best && job->party->running_count >= best->party->running_count) continue;
        if (!can_start_sequence(job) || follows_another(scheduler, job)) continue;
        if (job->party->running_count == 0) return job;
        best = job;
    }
    return best;
}

static struct prefix share_prompt(struct scheduler *scheduler, const struct job *job,
                                  const struct prefix *source, uint32_t positions)
{
    struct prefix shared = prefix_share(source, scheduler->pool, positions);
    shared.key = shared.keyed_blocks ? job->prompt_keys.keys[shared.keyed_blocks - 1] : job->salt;
    return shared;
}

void leave_stem(struct scheduler *scheduler, struct sequence *sequence, uint32_t state)
{
    struct job *job = sequence->job;
    const uint32_t length = job_stem_length(job);
    if (!job_lacks_stem(job) || sequence->prefix.computed < length) return;
    if (sequence->prefix.passed_blocks > cache_passed_blocks(scheduler->capacity.cache, length) ||
        (scheduler->states && state == BLOCK_NONE)) {
        set_may_leave_stem(sequence, false);
        return;
    }
    job->stem = share_prompt(scheduler, job, &sequence->prefix, length);
    job->stem_state = state;
    block_pool_retain(scheduler->states, state);
}

void release_stem(struct scheduler *scheduler, struct job *job)
{
    prefix_release(&job->stem, scheduler->pool);
    block_pool_release(scheduler->states, job->stem_state);
    job->stem_state = BLOCK_NONE;
}

/* Starts from the job's stem, or from the cache if that reaches further. The stem's last block, if not full,
 * is copied, as each branch goes on in it. */
static void start_prefix(struct scheduler *scheduler, struct sequence *sequence)
{
    const struct prefix *stem = &sequence->job->stem;
    struct prefix *fork = &sequence->prefix;
    const uint32_t last = stem->computed / TOKENS_PER_BLOCK;
    *fork = share_prompt(scheduler, sequence->job, stem, last * TOKENS_PER_BLOCK);
    /* At once, or it would count on blocks that it will never take. */
    skip_cached(scheduler, sequence, SEARCH_FAR);
    if (fork->computed >= stem->computed) return;
    CHECK(prefix_grow(fork, scheduler->pool, stem->computed));
    add_block_copy(scheduler, stem->blocks.ids[last], fork->blocks.ids[last]);
    add_block_copy(scheduler, prefix_sliding_block(stem, last), prefix_sliding_block(fork, last));
    fork->computed = stem->computed;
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
    if (pages_to_start(scheduler, sequence) > spare_pages(scheduler) || !make_room_for_state(scheduler))
        return false;

    TAILQ_REMOVE(&job->preempted, sequence, link);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    job->running_count++;
    job->party->running_count++;
    sequence->slot = scheduler->free_slots.ids[--scheduler->free_slots.count];
    sequence->sent_tokens = sequence->sent_blocks = 0;
    set_may_leave_stem(sequence, true);
    start_prefix(scheduler, sequence);
    if (scheduler->states) start_state(scheduler, sequence);
    if (!job_has_waiting_branches(job)) release_stem(scheduler, job);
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
        const bool lacks_room = scheduler->free_slots.count > 0;
        if (!lacks_room || !drop_stem(scheduler, TAILQ_EMPTY(&scheduler->running), long_ago)) return;
    }
}
