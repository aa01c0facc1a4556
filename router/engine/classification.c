#include "router/engine/classification.h"

#include "common/cancel.h"
#include "common/memory.h"
#include "common/message.h"
#include "router/request/reply.h"
#include "router/request/task_pool.h"

enum { RESULT_BYTES = 128 };

struct classification {
    struct arena arena;
    struct classifier classifier;
    Lockstep__V1__ClassifyResponse *response;
    struct stream **streams; /* One for each result. Each is released when it has been read. */
    size_t read_count, submitted_count;
};

static struct classification *create(struct classifier classifier, size_t count)
{
    struct classification *classification = NEW(struct classification);
    struct arena *arena = &classification->arena;
    Lockstep__V1__ClassifyResponse *response =
        message_create(&lockstep__v1__classify_response__descriptor, arena);
    response->usage = message_create(&lockstep__v1__usage__descriptor, arena);
    response->results = ARENA_ARRAY(arena, Lockstep__V1__Classification *, count);
    response->n_results = count;
    for (size_t i = 0; i < count; i++)
        response->results[i] = message_create(&lockstep__v1__classification__descriptor, arena);
    classification->classifier = classifier;
    classification->response = response;
    classification->streams = ARENA_ARRAY(arena, struct stream *, count);
    return classification;
}

static bool read_prompts(struct classification *classification, struct classification_caller caller,
                         struct request *shared, const Lockstep__V1__ClassifyRequest *message,
                         struct request **requests, struct error *err)
{
    size_t bound_bytes = 0;
    for (size_t i = 0; i < message->n_prompts; i++) {
        if (!check_not_cancelled(err)) return false;
        Lockstep__V1__Classification *result = classification->response->results[i];
        requests[i] =
            validate_classified_prompt(caller.model, shared, message, i, &result->prompt_tokens, err);
        if (!requests[i])
            return message->n_prompts > 1 && error_set(err, err->kind, "%s (in prompt %zu)", err->message, i);
        if (requests[i]->chat_time.is_chat)
            SET_OPTIONAL(result, time_unix_seconds, requests[i]->chat_time.unix_seconds);
        classification->response->usage->prompt_tokens += result->prompt_tokens;
        bound_bytes += reply_memory_bound(requests[i]);
        if (bound_bytes > memory_budget_most_reply_bytes(caller.share->budget))
            return error_set(err, ERROR_INVALID, "prompts: the batch is too large; send fewer prompts");
    }
    return true;
}

/* Takes over each request that it tries. */
static bool submit(struct classification *classification, struct classification_caller caller,
                   struct request **requests, struct error *err)
{
    for (size_t i = 1; i < classification->response->n_results; i++) request_lead(requests[0], requests[i]);
    engine_begin_batch(caller.engine);
    size_t *count = &classification->submitted_count;
    for (; *count < classification->response->n_results && check_not_cancelled(err); ++*count) {
        classification->streams[*count] =
            engine_submit(caller.engine, requests[*count], caller.origin, caller.waker, err);
        requests[*count] = NULL;
        if (!classification->streams[*count]) break;
    }
    engine_end_batch(caller.engine);
    return *count == classification->response->n_results;
}

struct classification *classification_start(struct classification_caller caller,
                                            const Lockstep__V1__ClassifyRequest *message, struct error *err)
{
    struct request *shared = validate_classify(caller.model, message, err);
    if (!shared) return NULL;
    const size_t count = message->n_prompts;
    const size_t reply_bytes = count * (RESULT_BYTES + 2 * sizeof(float) * caller.model->classifier.labels);
    struct classification *classification = create(caller.model->classifier, count);
    struct request **requests = NEW_ARRAY(struct request *, count);
    const bool ok = reply_share_ask(caller.share, caller.share->bytes + reply_bytes, err) &&
                    read_prompts(classification, caller, shared, message, requests, err) &&
                    submit(classification, caller, requests, err);
    for (size_t i = 0; i < count; i++) request_destroy(requests[i]);
    free(requests);
    request_destroy(shared);
    if (ok) return classification;
    classification_destroy(classification);
    return NULL;
}

static void keep_scores(struct classification *classification, const struct chunk_token *token)
{
    Lockstep__V1__Classification *result = classification->response->results[classification->read_count];
    const uint32_t labels = classification->classifier.labels;
    result->n_logits = result->n_probabilities = labels;
    result->logits = ARENA_ARRAY(&classification->arena, float, 2 * (size_t)labels);
    result->probabilities = result->logits + labels;
    memcpy(result->logits, report_whole_values(token->row, token->shape), labels * sizeof(float));
    label_probabilities(classification->classifier, result->logits, result->probabilities);
}

static void end_stream(struct classification *classification, struct usage usage)
{
    Lockstep__V1__ClassifyResponse *response = classification->response;
    struct stream *stream = classification->streams[classification->read_count++];
    response->usage->cached_prompt_tokens += usage.cached_prompt_tokens;
    if (response->fingerprint.len == 0)
        response->fingerprint =
            message_bytes(arena_copy(&classification->arena, span_of(stream_fingerprint(stream))));
    stream_release(stream);
}

const Lockstep__V1__ClassifyResponse *classification_take(struct classification *classification,
                                                          struct error *err)
{
    err->kind = ERROR_NONE;
    while (classification->read_count < classification->submitted_count) {
        struct chunk *chunk = stream_take(classification->streams[classification->read_count], err);
        if (!chunk) return NULL;
        if (chunk->token_count > 0) keep_scores(classification, chunk->tokens);
        if (chunk->ends_reply) end_stream(classification, chunk->usage);
        chunk_destroy(chunk);
    }
    return classification->response;
}

bool classification_is_heavy(const struct classification *classification)
{
    return classification->submitted_count - classification->read_count > MOST_INLINE_FREED_STREAMS;
}

void classification_destroy(struct classification *classification)
{
    if (!classification) return;
    for (size_t i = classification->read_count; i < classification->submitted_count; i++)
        stream_release(classification->streams[i]);
    arena_free(&classification->arena);
    free(classification);
}
