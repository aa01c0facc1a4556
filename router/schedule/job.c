#include "router/schedule/job.h"

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"

static bool generates(const struct job *job)
{
    return !job->request->scoring && reply_needs_output(job->reply);
}

struct job *job_create(const struct request *request, const struct served_model *model, bool look_up)
{
    struct job *job = NEW(struct job);
    job->request = request;
    job->priority = request->priority;
    job->arrived_seconds = request->origin.arrived_seconds;
    job->reply = reply_create(request, model);
    job->salt = salt_key(request->cache_salt);
    job->prompt_keys = prompt_keys_create(job->salt, request->prompt);
    job->sequence_count = reply_needs_output(job->reply) ? request->branch_count : 1;
    job->stem_state = BLOCK_NONE;
    TAILQ_INIT(&job->preempted);
    guess_sources_init(&job->guess_sources, request,
                       look_up && generates(job) && request->max_draft_tokens > 0);
    if (request->grammar && generates(job)) {
        job->first_cursor = cursor_create(request);
        cursor_seek(job->first_cursor, request->branches[0].known);
        cursor_take_work(job->first_cursor); /* No step has waited for it. */
    }
    return job;
}

void job_set_adapter_key(struct job *job, const struct block_key *key)
{
    job->salt = key_mixed(job->salt, key);
    prompt_keys_set_adapter(&job->prompt_keys, key);
}

void job_destroy(struct job *job)
{
    CHECK(!job->scheduled && !job->changed);
    guess_sources_free(&job->guess_sources);
    cursor_destroy(job->first_cursor);
    reply_destroy(job->reply);
    free(job->prompt_keys.keys);
    free(job->partings);
    free(job);
}

struct sequence *job_start_sequence(struct job *job)
{
    const struct request *request = job->request;
    struct sequence *sequence = NEW(struct sequence);
    sequence->job = job;
    sequence->state = BLOCK_NONE;
    sequence->draws = generates(job);
    sequence->number = job->started_count++;
    id_list_append(&sequence->tokens, request->prompt.ids, request->prompt.count);
    if (reply_needs_output(job->reply)) {
        const struct ids known = request->branches[sequence->number].known;
        id_list_append(&sequence->tokens, known.ids, known.count);
        if (request->grammar)
            sequence->cursor = job->first_cursor ? job->first_cursor : cursor_create(request);
        job->first_cursor = NULL;
    }
    if (job->guess_sources.in_context || request->prediction.count > 0)
        sequence->proposer = proposer_create(&job->guess_sources);
    return sequence;
}

void sequence_destroy(struct sequence *sequence)
{
    CHECK(sequence->prefix.blocks.count == 0);
    proposer_destroy(sequence->proposer);
    cursor_destroy(sequence->cursor);
    id_list_free(&sequence->tokens);
    free(sequence);
}

void sequence_reserve_step(struct sequence *sequence)
{
    enum { STEP_TOKENS = MAX_DRAFT_TOKENS + 1 };
    struct id_list *tokens = &sequence->tokens, *blocks = &sequence->prefix.blocks;
    RESERVE(tokens->ids, tokens->capacity, tokens->count + STEP_TOKENS);
    RESERVE(blocks->ids, blocks->capacity, blocks->count + DIVIDE_UP(STEP_TOKENS, TOKENS_PER_BLOCK) + 1);
    struct id_list *sliding = &sequence->prefix.sliding;
    if (sliding->count > 0) RESERVE(sliding->ids, sliding->capacity, blocks->capacity);
}

bool sequence_can_run(const struct sequence *sequence)
{
    const struct request *request = sequence->job->request;
    if (sequence->job->paused) return false;
    if (!sequence->draws) return sequence_rows_left(sequence) > 0;
    return sequence_rows_end(sequence) - request->prompt.count < request->stop.max_tokens;
}

struct row_range sequence_wanted_rows(const struct sequence *sequence)
{
    const struct reply *reply = sequence->job->reply;
    const uint32_t output = reply_needs_output(reply) ? reply_output_count(reply, sequence->number) : 0;
    return (struct row_range){reply_prompt_position(reply) + output - 1, sequence_rows_end(sequence)};
}
