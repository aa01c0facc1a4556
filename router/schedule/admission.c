/* Who holds slots, blocks and states.
 *
 * A sequence is admitted when those of its known tokens that it shares with nobody would fit, and takes
 * blocks as it comes to them. Of sliding pages it needs only a window's.
 * When outputs outgrow the cache, its tenant's last sequence is preempted, to run again from its tokens. The
 * earliest of the tenants' first sequences can take everything, so one always gets on.
 */
#include <math.h>

#include "common/check.h"
#include "common/numbers.h"
#include "router/schedule/state.h"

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
    tenants_stop_sequence(sequence);
    weigh_pages(scheduler, sequence->job->tenant);
    sequence->job->party->running_count--;
}

void preempt_sequence(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->reached = MAX(sequence->reached, sequence->prefix.computed);
    stop_running(scheduler, sequence);
    sequence->counts_cached = false;
    TAILQ_INSERT_HEAD(&sequence->job->preempted, sequence, link);
    tenant_set_waits(sequence->job->tenant, true);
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

bool preempt_paused(struct scheduler *scheduler, double seconds)
{
    struct sequence *sequence;
    TAILQ_FOREACH_REVERSE(sequence, &scheduler->running, sequence_list, link) {
        if (!paused_since(sequence->job, seconds)) continue;
        preempt_sequence(scheduler, sequence);
        return true;
    }
    return false;
}

bool drop_stem(struct scheduler *scheduler, bool any, double seconds)
{
    struct job *job;
    TAILQ_FOREACH_REVERSE(job, &scheduler->stems, job_list, stem_link) {
        if (!any && !paused_since(job, seconds)) continue;
        release_stem(scheduler, job);
        return true;
    }
    return false;
}

/* One that has no work in this plan, or NULL: the last after `needy` in its tenant. A tenant's first may also
 * take the latest of a later job than its own. */
static struct sequence *find_later(const struct scheduler *scheduler, const struct sequence *needy)
{
    const struct tenant *tenant = needy->job->tenant;
    struct sequence *sequence = TAILQ_LAST(&tenant->running, sequence_list);
    for (; sequence != needy; sequence = TAILQ_PREV(sequence, sequence_list, tenant_link))
        if (sequence->planned_step != scheduler->step) return sequence;
    if (needy != TAILQ_FIRST(&tenant->running)) return NULL;
    struct sequence *latest = NULL;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (sequence->planned_step != scheduler->step && sequence->job->number > needy->job->number &&
            (!latest || sequence->job->number >= latest->job->number))
            latest = sequence;
    return latest;
}

static bool preempt_later(struct scheduler *scheduler, const struct sequence *needy)
{
    struct sequence *sequence = find_later(scheduler, needy);
    if (sequence) preempt_sequence(scheduler, sequence);
    return sequence != NULL;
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
    /* Every other sequence is left its next block, unless this one is another caller's way in. */
    const uint32_t others =
        is_shared(scheduler) && sequence->is_short && sequence->job->tenant->running_count == 1
            ? 0
            : running_count(scheduler) - 1 + scheduler->kept_pages / cache_block_pages(capacity->cache);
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

/* The blocks that it lacks for its known tokens and `further` more. */
static struct block_counts blocks_to_come(const struct sequence *sequence, uint32_t further)
{
    const uint32_t wanted = DIVIDE_UP(sequence_run_end(sequence), TOKENS_PER_BLOCK) + further;
    const uint32_t more = wanted - MIN(wanted, (uint32_t)sequence->prefix.blocks.count);
    return (struct block_counts){more, more};
}

int64_t promised_pages(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct cache_shape shape = scheduler->capacity.cache;
    return count_pages(shape, blocks_to_come(sequence, sequence->draws), cache_sliding_blocks(shape));
}

int64_t most_pages_of(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const uint32_t blocks = (uint32_t)sequence->prefix.blocks.count;
    const struct block_counts held = {blocks, blocks - sequence->prefix.passed_blocks};
    return count_pages(scheduler->capacity.cache, held, UINT32_MAX) + promised_pages(scheduler, sequence);
}

int64_t spare_pages(const struct scheduler *scheduler)
{
    int64_t spare = block_pool_room(scheduler->pool);
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) spare -= promised_pages(scheduler, sequence);
    return spare;
}

int64_t pages_after_known_tokens(const struct scheduler *scheduler)
{
    int64_t left = block_pool_room(scheduler->pool);
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        left -= count_pages(scheduler->capacity.cache, blocks_to_come(sequence, 0), 1);
    return left;
}

int64_t pages_to_start(const struct scheduler *scheduler, const struct sequence *sequence)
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

static struct prefix share_prompt(struct scheduler *scheduler, const struct job *job,
                                  const struct prefix *source, uint32_t positions)
{
    struct prefix shared = prefix_share(source, scheduler->pool, positions);
    shared.key = shared.keyed_blocks ? job->prompt_keys.keys[shared.keyed_blocks - 1] : job->salt;
    shared.holder = &job->tenant->pages;
    return shared;
}

static void list_stem(struct scheduler *scheduler, struct job *job)
{
    struct job *before = TAILQ_LAST(&scheduler->stems, job_list);
    while (before && before->number > job->number) before = TAILQ_PREV(before, job_list, stem_link);
    if (before)
        TAILQ_INSERT_AFTER(&scheduler->stems, before, job, stem_link);
    else
        TAILQ_INSERT_HEAD(&scheduler->stems, job, stem_link);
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
    list_stem(scheduler, job);
    job->stem_state = state;
    block_pool_retain(scheduler->states, state);
}

void release_stem(struct scheduler *scheduler, struct job *job)
{
    if (job->stem.computed > 0) TAILQ_REMOVE(&scheduler->stems, job, stem_link);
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

struct sequence *next_sequence(struct job *job)
{
    if (TAILQ_EMPTY(&job->preempted)) {
        struct sequence *started = job_start_sequence(job);
        started->counts_cached = started->number == 0;
        TAILQ_INSERT_HEAD(&job->preempted, started, link);
    }
    return TAILQ_FIRST(&job->preempted);
}

enum lack try_admit(struct scheduler *scheduler, struct job *job)
{
    if (scheduler->free_slots.count == 0) return LACKS_SLOT;
    struct sequence *sequence = next_sequence(job);
    if (missing_pages(scheduler, sequence) > 0) return LACKS_PAGES;
    if (!make_room_for_state(scheduler)) return LACKS_STATE;

    TAILQ_REMOVE(&job->preempted, sequence, link);
    TAILQ_INSERT_TAIL(&scheduler->running, sequence, link);
    job->party->running_count++;
    sequence->slot = scheduler->free_slots.ids[--scheduler->free_slots.count];
    sequence->sent_tokens = sequence->sent_blocks = 0;
    set_may_leave_stem(sequence, true);
    start_prefix(scheduler, sequence);
    if (scheduler->states) start_state(scheduler, sequence);
    if (!job_has_waiting_branches(job)) release_stem(scheduler, job);
    sequence->is_short = sequence_rows_left(sequence) <= SHORT_ROWS;
    tenants_start_sequence(sequence);
    note_admission(scheduler, sequence);
    return LACKS_NOTHING;
}
