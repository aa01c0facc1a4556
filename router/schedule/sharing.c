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
    return prefix_search(&(struct prefix){0}, scheduler->pool, scheduler->states, prompt,
                         MIN(limit, job->request->prompt.count), SEARCH_FAR);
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
    if (!scheduler->prefix_cache || (scheduler->capacity.cache.sliding_pages == 0 && !scheduler->states))
        return 0;
    return search_prompt(scheduler, job, MAX(reply_prompt_position(job->reply), 1) - 1).blocks;
}

/* A key stands for all that comes before it, so one comparison is enough. */
static bool share_block(const struct job *job, const struct job *other, uint32_t block)
{
    return block < other->prompt_keys.count &&
           block < (reply_prompt_position(job->reply) - 1) / TOKENS_PER_BLOCK &&
           memcmp(&job->prompt_keys.keys[block], &other->prompt_keys.keys[block], sizeof(struct block_key)) ==
               0;
}

/* The blocks that `job` could take from `other`, which are known to be at least `least`. */
static uint32_t count_common_blocks(const struct job *job, const struct job *other, uint32_t least)
{
    for (uint32_t most = other->prompt_keys.count; least < most;) {
        const uint32_t middle = most - (most - least) / 2;
        if (share_block(job, other, middle - 1))
            least = middle;
        else
            most = middle - 1;
    }
    return least;
}

/* How many blocks of the job's prompt a wait for this sequence would bring, or 0. Without states that is one
 * more at a time. With them, a hit is possible only where the two prompts part. */
static uint32_t blocks_to_await(const struct scheduler *scheduler, const struct sequence *sequence,
                                const struct job *job)
{
    const uint32_t next = sequence->prefix.keyed_blocks;
    if (sequence->job->paused || !share_block(job, sequence->job, next)) return 0;
    const uint32_t blocks = scheduler->states ? count_common_blocks(job, sequence->job, next + 1) : next + 1;
    const struct block_key *key = &job->prompt_keys.keys[blocks - 1];
    const bool lacks = block_pool_lacks(scheduler->pool, BLOCK_FULL, key) ||
                       block_pool_lacks(scheduler->pool, BLOCK_SLIDING, key) ||
                       (scheduler->states && block_pool_lacks(scheduler->states, BLOCK_FULL, key));
    return lacks && blocks > job->found_blocks && blocks >= job->awaited_blocks ? blocks : 0;
}

static void follow(struct scheduler *scheduler, struct job *job, struct sequence *leader, uint32_t blocks)
{
    const uint32_t rows = job->request->prompt.count - leader->prefix.computed;
    if (leader->followed_round != scheduler->round || rows < leader->follower_rows)
        leader->follower_rows = rows;
    leader->followed_round = job->following_round = scheduler->round;
    if (!scheduler->states) return;
    mark_parting(leader->job, blocks);
    /* There may be no room for that snapshot. Waiting for shorter prefixes instead could go on for ever. */
    job->awaited_blocks = blocks;
}

/* What a job has found or awaited may go while it waits for a slot. A running sequence takes no snapshot from
 * the cache, so all who counted on that one would compute their prefix side by side. */
static void forget_lost_snapshots(struct scheduler *scheduler, struct job *job)
{
    if (job->following_round + 1 < scheduler->round) job->awaited_blocks = 0;
    if (job->found_blocks == 0) return;
    const struct block_key *key = &job->prompt_keys.keys[job->found_blocks - 1];
    if (block_pool_lacks(scheduler->states, BLOCK_FULL, key) ||
        block_pool_lacks(scheduler->pool, BLOCK_FULL, key))
        job->found_blocks = 0;
}

bool follows_another(struct scheduler *scheduler, struct job *job)
{
    if (!scheduler->prefix_cache || job->running_count > 0 || job->stem.computed > 0) return false;
    if (job->following_round == scheduler->round) return true;
    if (scheduler->states) forget_lost_snapshots(scheduler, job);
    struct sequence *sequence, *leader = NULL;
    uint32_t most_blocks = 0;
    TAILQ_FOREACH_REVERSE(sequence, &job->tenant->running, sequence_list, tenant_link) {
        const uint32_t blocks = blocks_to_await(scheduler, sequence, job);
        if (blocks <= most_blocks) continue;
        leader = sequence;
        most_blocks = blocks;
        if (!scheduler->states) break;
    }
    if (leader) follow(scheduler, job, leader, most_blocks);
    return leader != NULL;
}

/* A window has one block more, for a prompt that comes again and must run its last token. */
static void watch_end(struct scheduler *scheduler, const struct job *job, uint32_t end, bool watches)
{
    if (end == 0) return;
    if (scheduler->states)
        block_pool_watch(scheduler->states, BLOCK_FULL, &job->prompt_keys.keys[end - 1], watches);
    if (scheduler->capacity.cache.sliding_pages == 0) return;
    for (uint32_t i = cache_passed_blocks(scheduler->capacity.cache, end * TOKENS_PER_BLOCK - 1); i < end;
         i++)
        block_pool_watch(scheduler->pool, BLOCK_SLIDING, &job->prompt_keys.keys[i], watches);
}

/* Later requests mostly part from a sequence where its own hit ended, or where its prompt does. While it
 * runs it watches both windows, or all the blocks that streams pass meanwhile would push them out. */
void move_watch(struct scheduler *scheduler, const struct job *job, uint32_t *end, uint32_t new_end)
{
    if (*end == new_end) return;
    watch_end(scheduler, job, *end, false);
    *end = new_end;
    watch_end(scheduler, job, *end, true);
}

void stop_watching(struct scheduler *scheduler, struct sequence *sequence)
{
    move_watch(scheduler, sequence->job, &sequence->prompt_end, 0);
    move_watch(scheduler, sequence->job, &sequence->hit_end, 0);
}

void skip_cached(struct scheduler *scheduler, struct sequence *sequence, enum search search)
{
    struct prefix *prefix = &sequence->prefix;
    if (!scheduler->prefix_cache || sequence->open_rows > 0 || prefix->keyed_blocks < prefix->blocks.count)
        return;
    struct job *job = sequence->job;
    const struct keyed_tokens tokens = sequence_keyed_tokens(sequence);
    const struct found_prefix found = prefix_search(prefix, scheduler->pool, scheduler->states, tokens,
                                                    skippable_positions(sequence), search);
    const uint32_t prompt_left =
        job->request->prompt.count - MIN(prefix->computed, job->request->prompt.count);
    const uint32_t skipped = prefix_skip_cached(prefix, scheduler->pool, tokens, found.blocks);
    if (skipped > 0)
        move_watch(scheduler, job, &sequence->hit_end, MIN(found.blocks, job->prompt_keys.count));
    if (sequence->counts_cached) reply_usage(job->reply)->cached_prompt_tokens += MIN(skipped, prompt_left);
    /* An earlier request came so far with this one, and a third may well do the same. */
    if (scheduler->states && found.matched_blocks > found.blocks)
        mark_parting(job, MIN(found.matched_blocks, job->prompt_keys.count));
}

void publish_blocks(struct scheduler *scheduler, struct sequence *sequence)
{
    struct prefix *prefix = &sequence->prefix;
    if (!scheduler->prefix_cache || prefix->keyed_blocks >= prefix->computed / TOKENS_PER_BLOCK) return;
    /* The client's salt comes after the caller; see request_set_origin. */
    const struct request *request = sequence->job->request;
    prefix_publish(prefix, scheduler->pool, sequence_keyed_tokens(sequence),
                   span_from(request->cache_salt, sizeof request->origin.caller.id));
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
