/* How requests that begin alike come to hold the same blocks, so that a prefix is computed and charged for
 * once: whether it is cached, in use, or still being computed for another. */
#include "common/numbers.h"
#include "router/schedule/state.h"

/* The cache holds no logits, so a position whose row is wanted must be run, and so must the last. */
static uint32_t skippable_positions(const struct sequence *sequence)
{
    return MIN(sequence_wanted_rows(sequence).first, sequence_run_end(sequence) - 1);
}

/* What the cache has of the job's prompt, up to `limit` positions. */
static struct found_prefix search_prompt(const struct scheduler *scheduler, const struct job *job,
                                         uint32_t limit)
{
    const struct keyed_tokens prompt = {job->request->prompt.ids, job->prompt_keys};
    return prefix_search(&(struct prefix){0}, scheduler->pool, prompt, MIN(limit, job->request->prompt.count),
                         SEARCH_FAR);
}

struct block_counts count_shared_blocks(const struct scheduler *scheduler, const struct sequence *sequence)
{
    if (!scheduler->prefix_cache) return (struct block_counts){0};
    const struct found_prefix found = search_prompt(scheduler, sequence->job, skippable_positions(sequence));
    struct block_counts shared = {
        found.referenced_blocks,
        cache_passed_blocks(scheduler->capacity.cache, found.blocks * TOKENS_PER_BLOCK)};
    for (uint32_t i = shared.sliding; scheduler->capacity.cache.sliding_pages && i < found.blocks; i++)
        shared.sliding += block_pool_peek(scheduler->pool, BLOCK_SLIDING,
                                          &sequence->job->prompt_keys.keys[i]) == BLOCK_REFERENCED;
    return shared;
}

uint32_t count_found_blocks(const struct scheduler *scheduler, const struct job *job)
{
    if (!scheduler->prefix_cache || scheduler->capacity.cache.sliding_pages == 0) return 0;
    return search_prompt(scheduler, job, MAX(reply_prompt_position(job->reply), 1) - 1).blocks;
}

/* A key stands for all that comes before it, so one comparison is enough. */
static bool leads(const struct scheduler *scheduler, const struct sequence *sequence, const struct job *job)
{
    const uint32_t next = sequence->prefix.keyed_blocks;
    const struct prompt_keys own = sequence->job->prompt_keys;
    if (next >= own.count || next < job->found_blocks || sequence->job->paused ||
        next >= (reply_prompt_position(job->reply) - 1) / TOKENS_PER_BLOCK)
        return false;
    const struct block_key *key = &job->prompt_keys.keys[next];
    return memcmp(key, &own.keys[next], sizeof *key) == 0 &&
           (block_pool_lacks(scheduler->pool, BLOCK_FULL, key) ||
            block_pool_lacks(scheduler->pool, BLOCK_SLIDING, key));
}

bool follows_another(struct scheduler *scheduler, struct job *job)
{
    if (!scheduler->prefix_cache || job->running_count > 0 || job->stem.computed > 0) return false;
    if (job->following_round == scheduler->round) return true;
    struct sequence *leader;
    TAILQ_FOREACH_REVERSE(leader, &scheduler->running, sequence_list, link) {
        if (!leads(scheduler, leader, job)) continue;
        const uint32_t rows = job->request->prompt.count - leader->prefix.computed;
        if (leader->followed_round != scheduler->round || rows < leader->follower_rows)
            leader->follower_rows = rows;
        leader->followed_round = job->following_round = scheduler->round;
        return true;
    }
    return false;
}

/* With one block more, for a prompt that comes again and must run its last token. */
static void watch_window(struct scheduler *scheduler, const struct job *job, uint32_t end, bool watches)
{
    if (end == 0 || scheduler->capacity.cache.sliding_pages == 0) return;
    for (uint32_t i = cache_passed_blocks(scheduler->capacity.cache, end * TOKENS_PER_BLOCK - 1); i < end;
         i++)
        block_pool_watch(scheduler->pool, &job->prompt_keys.keys[i], watches);
}

/* Later requests mostly part from a sequence where its own hit ended, or where its prompt does. While it
 * runs it watches both windows, or all the blocks that streams pass meanwhile would push them out. */
static void move_watch(struct scheduler *scheduler, const struct job *job, uint32_t *end, uint32_t new_end)
{
    if (*end == new_end) return;
    watch_window(scheduler, job, *end, false);
    *end = new_end;
    watch_window(scheduler, job, *end, true);
}

void stop_watching(struct scheduler *scheduler, struct sequence *sequence)
{
    move_watch(scheduler, sequence->job, &sequence->prompt_end, 0);
    move_watch(scheduler, sequence->job, &sequence->hit_end, 0);
}

void skip_cached(struct scheduler *scheduler, struct sequence *sequence, enum search search)
{
    if (!scheduler->prefix_cache || sequence->open_rows > 0) return;
    const uint32_t prompt_tokens = sequence->job->request->prompt.count;
    const uint32_t prompt_left = prompt_tokens - MIN(sequence->prefix.computed, prompt_tokens);
    const uint32_t skipped =
        prefix_skip_cached(&sequence->prefix, scheduler->pool, sequence_keyed_tokens(sequence),
                           skippable_positions(sequence), search);
    if (skipped > 0)
        move_watch(scheduler, sequence->job, &sequence->hit_end,
                   MIN(sequence->prefix.keyed_blocks, sequence->job->prompt_keys.count));
    if (sequence->counts_cached)
        reply_usage(sequence->job->reply)->cached_prompt_tokens += MIN(skipped, prompt_left);
}

void publish_blocks(struct scheduler *scheduler, struct sequence *sequence)
{
    if (scheduler->prefix_cache)
        prefix_publish(&sequence->prefix, scheduler->pool, sequence_keyed_tokens(sequence));
}

void slide_window(struct scheduler *scheduler, struct sequence *sequence)
{
    struct prefix *prefix = &sequence->prefix;
    const uint32_t passed = cache_passed_blocks(scheduler->capacity.cache, prefix->computed);
    if (passed == prefix->passed_blocks) return;
    if (prefix->keyed_blocks < passed) publish_blocks(scheduler, sequence);
    const struct job *job = sequence->job;
    if (prefix->keyed_blocks >= job->prompt_keys.count)
        move_watch(scheduler, job, &sequence->prompt_end, job->prompt_keys.count);
    prefix_slide(prefix, scheduler->pool);
}
