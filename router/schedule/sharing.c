/* How requests that begin alike come to hold the same blocks, so that a prefix is computed and charged for
 * once: whether it is cached, in use, or still being computed for another. */
#include "common/numbers.h"
#include "router/schedule/state.h"

/* The cache holds no logits, so a position whose row is wanted must be run, and so must the last. */
static uint32_t skippable_positions(const struct sequence *sequence)
{
    return MIN(sequence_wanted_rows(sequence).first, sequence_run_end(sequence) - 1);
}

uint32_t count_shared_blocks(const struct scheduler *scheduler, const struct sequence *sequence)
{
    if (!scheduler->prefix_cache) return 0;
    const struct prompt_keys prompt = sequence->job->prompt_keys;
    const uint32_t most = MIN(prompt.count, skippable_positions(sequence) / TOKENS_PER_BLOCK);
    uint32_t shared = 0;
    for (uint32_t i = 0; i < most; i++) {
        const enum block_state state = block_pool_peek(scheduler->pool, &prompt.keys[i]);
        if (state == BLOCK_ABSENT) break;
        shared += state == BLOCK_REFERENCED;
    }
    return shared;
}

/* A key stands for all that comes before it, so one comparison is enough. */
static bool leads(const struct scheduler *scheduler, const struct sequence *sequence, const struct job *job)
{
    const uint32_t next = sequence->prefix.keyed_blocks;
    const struct prompt_keys own = sequence->job->prompt_keys;
    if (next >= own.count || sequence->job->paused ||
        next >= (reply_prompt_position(job->reply) - 1) / TOKENS_PER_BLOCK)
        return false;
    const struct block_key *key = &job->prompt_keys.keys[next];
    return memcmp(key, &own.keys[next], sizeof *key) == 0 &&
           block_pool_peek(scheduler->pool, key) == BLOCK_ABSENT;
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

void skip_cached(struct scheduler *scheduler, struct sequence *sequence)
{
    if (!scheduler->prefix_cache || sequence->open_rows > 0) return;
    const uint32_t prompt_tokens = sequence->job->request->prompt.count;
    const uint32_t prompt_left = prompt_tokens - MIN(sequence->prefix.computed, prompt_tokens);
    const uint32_t skipped = prefix_skip_cached(
        &sequence->prefix, scheduler->pool, sequence_keyed_tokens(sequence), skippable_positions(sequence));
    if (sequence->counts_cached)
        reply_usage(sequence->job->reply)->cached_prompt_tokens += MIN(skipped, prompt_left);
}

void publish_blocks(struct scheduler *scheduler, struct sequence *sequence)
{
    if (scheduler->prefix_cache)
        prefix_publish(&sequence->prefix, scheduler->pool, sequence_keyed_tokens(sequence));
}
