#include "cli/client/reply.h"

#include "common/memory.h"

void reply_start_generate(struct reply *reply, struct connection *connection,
                          const ApiGenerateRequest *request)
{
    reply->ended = false;
    if (reply->token_count == 0) reply->routed_count = 0; /* The prompt's will come again. */
    ApiGenerateRequest pinned = *request;
    if (!pinned.model.len) pinned.model = message_bytes(connection_model(connection));
    if (!pinned.fingerprint.len) pinned.fingerprint = message_bytes(connection_fingerprint(connection));
    connection_start(connection, METHOD_GENERATE, &pinned.base, &reply->arena, reply);
}

void reply_start_score(struct reply *reply, struct connection *connection, const ApiScoreRequest *request)
{
    reply->ended = false;
    ApiScoreRequest pinned = *request;
    if (!pinned.model.len) pinned.model = message_bytes(connection_model(connection));
    if (!pinned.fingerprint.len) pinned.fingerprint = message_bytes(connection_fingerprint(connection));
    connection_start(connection, METHOD_SCORE, &pinned.base, &reply->arena, reply);
}

static void add_tokens(struct reply *reply, ApiToken *const *tokens, size_t count, bool of_prompt)
{
    reply->tokens =
        memory_reserve(reply->tokens, &reply->token_capacity, reply->token_count + count, sizeof(ApiToken *));
    for (size_t i = 0; i < count; i++) {
        const bool is_routed = tokens[i]->routed_experts.len > 0;
        if (!of_prompt || !is_routed || tokens[i]->logprobs) reply->tokens[reply->token_count++] = tokens[i];
        if (!is_routed) continue;
        reply->routed = memory_reserve(reply->routed, &reply->routed_capacity, reply->routed_count + 1,
                                       sizeof(ApiToken *));
        reply->routed[reply->routed_count++] = tokens[i];
    }
}

static void add_totals(struct reply *reply, ProtobufCBinaryData fingerprint, const ApiUsage *usage)
{
    if (fingerprint.len) reply->fingerprint = message_span(fingerprint);
    if (usage) reply->usage = *usage;
    reply->complete |= usage != NULL;
}

static void add_generated(struct reply *reply, const ApiGenerateResponse *response)
{
    add_tokens(reply, response->prompt_tokens, response->n_prompt_tokens, true);
    add_tokens(reply, response->tokens, response->n_tokens, false);
    buffer_append(&reply->text, message_span(response->text));
    if (response->finish_reason) reply->finish_reason = response->finish_reason;
    if (response->fingerprint.len) reply->seed = response->seed;
    add_totals(reply, response->fingerprint, response->usage);
}

static void add_scored(struct reply *reply, const ApiScoreResponse *response)
{
    add_tokens(reply, response->prompt_tokens, response->n_prompt_tokens, true);
    add_tokens(reply, response->tokens, response->n_tokens, false);
    add_totals(reply, response->fingerprint, response->usage);
}

bool reply_advance(struct connection *connection, struct reply **changed, struct error *err)
{
    struct call_event event;
    const bool ok = connection_next(connection, &event, err);
    struct reply *reply = *changed = event.tag;
    reply->ended = !event.response;
    if (reply->ended)
        return reply->complete ||
               (ok && error_set(err, ERROR_UNAVAILABLE, "the stream ended before its last message"));
    if (event.response->descriptor == &lockstep__v1__score_response__descriptor)
        add_scored(reply, (const ApiScoreResponse *)event.response);
    else
        add_generated(reply, (const ApiGenerateResponse *)event.response);
    return true;
}

uint32_t *reply_ids(struct reply *reply)
{
    uint32_t *ids = ARENA_ARRAY(&reply->arena, uint32_t, reply->token_count);
    for (size_t i = 0; i < reply->token_count; i++) ids[i] = reply->tokens[i]->id;
    return ids;
}

void reply_free(struct reply *reply)
{
    arena_free(&reply->arena);
    free(reply->tokens);
    free(reply->routed);
    buffer_free(&reply->text);
    *reply = (struct reply){0};
}
