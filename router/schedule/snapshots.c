/* The states of a model with recurrent layers. Each running sequence has one of its own, and all the others
 * are for snapshots.
 *
 * Cached keys and values serve any prefix, but a state serves one position, so a hit needs a snapshot just
 * there. They are taken where later requests are likely to part from a sequence. A step writes them as its
 * rows go by, and they can be found once its result has shown those rows to be good. */
#include "common/check.h"
#include "common/memory.h"
#include "router/schedule/state.h"

/* ---- Where they are taken */

/* The blocks of its prompt that the next turn of a chat will begin with. */
static uint32_t lasting_blocks(const struct job *job)
{
    /* Its client may have rendered a template, and those end with a few tokens that they later rewrite. */
    enum { USUAL_GENERATION_PROMPT_TOKENS = 8 };
    const struct request *request = job->request;
    const uint32_t rewritten =
        request->chat_time.is_chat ? request->generation_prompt_tokens : USUAL_GENERATION_PROMPT_TOKENS;
    return (request->prompt.count - MIN(rewritten, request->prompt.count)) / TOKENS_PER_BLOCK;
}

void mark_parting(struct job *job, uint32_t blocks)
{
    if (!job->partings) job->partings = NEW_ARRAY(bool, job->prompt_keys.count + 1);
    job->partings[blocks] = true;
}

enum worth {
    WORTH_NOTHING,
    WORTH_A_WHILE, /* The latest boundary. The next one replaces it. */
    WORTH_KEEPING, /* Where the same prompt would go on from. */
    WORTH_ANOTHER, /* It may push out a snapshot that is watched. */
};

/* Of the sequence's state after so many blocks, to the prefix cache. */
static enum worth worth_of(const struct sequence *sequence, uint32_t blocks, bool is_latest)
{
    const struct job *job = sequence->job;
    const bool in_prompt = blocks <= job->prompt_keys.count;
    if (blocks == lasting_blocks(job) || (in_prompt && job->partings && job->partings[blocks]))
        return WORTH_ANOTHER;
    if (blocks == job_stem_length(job) / TOKENS_PER_BLOCK) return WORTH_KEEPING;
    /* The ends of many scored items would flood the cache. */
    return is_latest && (in_prompt || sequence->draws || job->sequence_count == 1) ? WORTH_A_WHILE
                                                                                   : WORTH_NOTHING;
}

/* The states that can be taken, but for the last snapshot that several share: a batch's own snapshots would
 * push its prefix out. */
static uint32_t spare_states(const struct scheduler *scheduler)
{
    return block_pool_room(scheduler->states) - block_pool_has_cached(scheduler->states, WATCHED_BY_SEVERAL);
}

static void add_snapshot(struct scheduler *scheduler, struct planned *work, uint32_t positions)
{
    struct step *step = next_step(scheduler);
    RESERVE(step->snapshots, step->snapshot_capacity, step->snapshot_count + 1);
    step->snapshots[step->snapshot_count++] = (struct snapshot){
        work->sequence->slot, positions,
        block_pool_take(scheduler->states, BLOCK_FULL, &work->sequence->job->tenant->states)};
    work->snapshot_count++;
}

/* Those at the boundaries after `first`, up to `last` positions. `spared` states are left. */
static void add_boundaries(struct scheduler *scheduler, struct planned *work, uint32_t first, uint32_t last,
                           uint32_t spared)
{
    const uint32_t latest = (work->first + work->count + work->draft_tokens) / TOKENS_PER_BLOCK;
    for (uint32_t blocks = first / TOKENS_PER_BLOCK + 1; blocks <= last / TOKENS_PER_BLOCK; blocks++) {
        if (!scheduler->prefix_cache || spare_states(scheduler) <= spared ||
            !block_pool_has_room_for(scheduler->states, &work->sequence->job->tenant->states))
            return;
        const enum worth worth = worth_of(work->sequence, blocks, blocks == latest);
        if (worth == WORTH_ANOTHER ||
            (worth != WORTH_NOTHING && block_pool_has_unwatched_room(scheduler->states)))
            add_snapshot(scheduler, work, blocks * TOKENS_PER_BLOCK);
    }
}

static bool makes_stem(const struct planned *work)
{
    const uint32_t stem = job_stem_length(work->sequence->job);
    return work->first < stem && stem <= work->first + work->count && job_lacks_stem(work->sequence->job);
}

/* A state is left for each of the `later_stems` that the rest of the step makes. */
static void plan_work(struct scheduler *scheduler, struct planned *work, uint32_t later_stems)
{
    const uint32_t stem = job_stem_length(work->sequence->job);
    uint32_t first = work->first;
    work->first_snapshot = (uint32_t)next_step(scheduler)->snapshot_count;
    if (makes_stem(work) && spare_states(scheduler) > 0) {
        add_boundaries(scheduler, work, first, stem - 1, later_stems + 1);
        add_snapshot(scheduler, work, stem);
        first = stem;
    }
    add_boundaries(scheduler, work, first, work->first + work->count + work->draft_tokens, later_stems);
}

void plan_snapshots(struct scheduler *scheduler)
{
    if (!scheduler->states) return;
    const struct step *step = next_step(scheduler);
    uint32_t stems = 0;
    for (uint32_t i = 0; i < step->planned_count; i++) stems += makes_stem(&step->planned[i]);
    for (uint32_t i = 0; i < step->planned_count; i++) {
        stems -= makes_stem(&step->planned[i]);
        plan_work(scheduler, &step->planned[i], stems);
    }
}

/* ---- What becomes of them */

static void publish_snapshot(struct scheduler *scheduler, struct sequence *sequence, struct snapshot snapshot)
{
    const struct job *job = sequence->job;
    const uint32_t blocks = snapshot.positions / TOKENS_PER_BLOCK;
    publish_blocks(scheduler, sequence);
    /* Past the prompt, only the latest boundary has one. */
    CHECK(blocks <= job->prompt_keys.count || blocks == sequence->prefix.keyed_blocks);
    const struct block_key key =
        blocks <= job->prompt_keys.count ? job->prompt_keys.keys[blocks - 1] : sequence->prefix.key;
    const enum worth worth = worth_of(sequence, blocks, true);
    if (sequence->has_passing_key) block_pool_forget(scheduler->states, BLOCK_FULL, &sequence->passing_key);
    /* One that was there before is not this sequence's to give up. */
    sequence->has_passing_key =
        worth == WORTH_A_WHILE && block_pool_lacks(scheduler->states, BLOCK_FULL, &key);
    sequence->passing_key = key;
    block_pool_publish(scheduler->states, snapshot.state, &key, NULL);
    if (worth == WORTH_ANOTHER)
        move_watch(scheduler, job, blocks == lasting_blocks(job) ? &sequence->prompt_end : &sequence->hit_end,
                   blocks);
}

uint32_t keep_snapshots(struct scheduler *scheduler, const struct planned *work)
{
    uint32_t stem_state = BLOCK_NONE;
    for (uint32_t i = 0; i < work->snapshot_count; i++) {
        const struct snapshot snapshot = scheduler->steps[0].snapshots[work->first_snapshot + i];
        if (snapshot.state == BLOCK_NONE || snapshot.positions > work->sequence->prefix.computed) continue;
        if (snapshot.positions == job_stem_length(work->sequence->job)) stem_state = snapshot.state;
        if (scheduler->prefix_cache && snapshot.positions % TOKENS_PER_BLOCK == 0)
            publish_snapshot(scheduler, work->sequence, snapshot);
    }
    return stem_state;
}

void release_snapshots(struct scheduler *scheduler, struct step *step)
{
    for (size_t i = 0; i < step->snapshot_count; i++)
        block_pool_release(scheduler->states, step->snapshots[i].state);
    step->snapshot_count = 0;
}

/* ---- A sequence's own state */

/* Workers run steps in order, so a state that an open step writes can go to another at once. */
bool make_room_for_state(struct scheduler *scheduler)
{
    if (!scheduler->states || spare_states(scheduler) > 0) return true;
    for (struct step *step = scheduler->steps; step < scheduler->steps + scheduler->open_steps; step++) {
        for (size_t i = 0; i < step->snapshot_count; i++) {
            if (step->snapshots[i].state == BLOCK_NONE) continue;
            block_pool_release(scheduler->states, step->snapshots[i].state);
            step->snapshots[i].state = BLOCK_NONE;
            return true;
        }
    }
    return block_pool_room(scheduler->states) > 0;
}

/* The snapshot of all that the sequence has skipped, with a reference; or BLOCK_NONE. */
static uint32_t find_start(struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct job *job = sequence->job;
    if (sequence->prefix.computed == 0) return BLOCK_NONE;
    if (sequence->prefix.computed > job->stem.computed)
        return block_pool_find(scheduler->states, BLOCK_FULL, &sequence->prefix.key, &job->tenant->states);
    block_pool_retain(scheduler->states, job->stem_state);
    return job->stem_state;
}

void start_state(struct scheduler *scheduler, struct sequence *sequence)
{
    const struct job *job = sequence->job;
    uint32_t start = find_start(scheduler, sequence);
    if (block_pool_room(scheduler->states) == 0) {
        /* The snapshot was all the room that there is, so it becomes the sequence's own. */
        block_pool_release(scheduler->states, start);
        start = BLOCK_NONE;
    }
    sequence->state = block_pool_take(scheduler->states, BLOCK_FULL, &job->tenant->states);
    if (start != BLOCK_NONE) add_state_copy(scheduler, start, sequence->state);
    leave_stem(scheduler, sequence, sequence->prefix.computed == job_stem_length(job) ? start : BLOCK_NONE);
    block_pool_release(scheduler->states, start);
    if (sequence->prefix.keyed_blocks >= lasting_blocks(job) && sequence->hit_end != lasting_blocks(job))
        move_watch(scheduler, job, &sequence->prompt_end, lasting_blocks(job));
}
