#include "cli/verify/sequel.h"

#include "common/numbers.h"

enum {
    ADDED_TOKENS = 96, /* More than a server runs at once just to be done with a prompt. */
    SIBLINGS = 2,      /* The second shows the server where prompts part. */
    NEIGHBOUR_TOKENS = 256,
};

static const struct way uncached = {0}, mispredicted = {.drafting = DRAFT_PARTLY_WRONG};

static size_t prompt_tokens(const ApiGenerateRequest *request)
{
    return request->prompt->token_ids->n_ids;
}

/* The turn's prompt and output, over and over. */
static ApiPrompt *next_prompt(const struct probe *turn, size_t room, struct arena *arena)
{
    const size_t asked = prompt_tokens(turn->request), period = asked + turn->alone.token_count;
    const size_t count = MIN(period + ADDED_TOKENS, room);
    uint32_t *ids = ARENA_ARRAY(arena, uint32_t, count);
    for (size_t i = 0; i < count; i++) {
        const size_t at = i % period;
        ids[i] = at < asked ? turn->request->prompt->token_ids->ids[at] : turn->alone.tokens[at - asked]->id;
    }
    return api_id_prompt(arena, ids, count);
}

struct sequel sequel_create(struct probe *first_turn, const ApiGenerateRequest *like, struct probe_plan plan,
                            struct arena *arena)
{
    const uint32_t context_tokens = plan.model->limits->context_tokens;
    ApiGenerateRequest *request = ARENA_NEW(arena, ApiGenerateRequest);
    *request = *like;
    request->prompt = next_prompt(first_turn, context_tokens - plan.output_tokens, arena);
    request->cache_salt = fresh_salt(arena);
    if (request->return_routed_experts)
        request->routed_experts_prompt_start = (uint32_t)prompt_tokens(request) - 1;
    return (struct sequel){
        {.request = request}, first_turn, plan_free_probes(plan) + CONSTRAINED_PROBES, context_tokens};
}

static bool run_to_end(struct connection *connection, const ApiGenerateRequest *request, struct error *err)
{
    struct reply reply = {0}, *changed;
    bool ok = true;
    reply_start_generate(&reply, connection, request);
    while (ok && !reply.ended) ok = reply_advance(connection, &changed, err);
    reply_free(&reply);
    return ok;
}

static void set_max_tokens(ApiGenerateRequest *request, uint32_t max_tokens, struct arena *arena)
{
    const Lockstep__V1__Stopping *shared = request->stopping;
    request->stopping = ARENA_NEW(arena, Lockstep__V1__Stopping);
    *request->stopping = *shared;
    API_SET(request->stopping, max_tokens, max_tokens);
}

/* With drafts, so that what it leaves in the cache was written beside rejected ones. */
static bool run_first_turn(struct connection *connection, struct sequel *sequel,
                           const ApiGenerateRequest *next, struct arena *arena, struct error *err)
{
    ApiGenerateRequest request = probe_request(sequel->first_turn, &mispredicted, arena);
    request.cache_salt = next->cache_salt;
    request.logprobs = NULL;
    return run_to_end(connection, &request, err);
}

static bool run_siblings(struct connection *connection, const ApiGenerateRequest *like, struct arena *arena,
                         struct error *err)
{
    const size_t count = prompt_tokens(like);
    uint32_t *ids =
        memcpy(ARENA_ARRAY(arena, uint32_t, count), like->prompt->token_ids->ids, count * sizeof *ids);
    ApiGenerateRequest request = *like;
    set_max_tokens(&request, 1, arena);
    for (uint32_t i = 0, own = ids[count / 2]; i < SIBLINGS; i++) {
        ids[count / 2] = own < SIBLINGS ? own + 1 + i : i;
        request.prompt = api_id_prompt(arena, ids, count);
        if (!run_to_end(connection, &request, err)) return false;
    }
    return true;
}

/* Returns once it streams. */
static bool start_neighbour(struct connection *connection, struct sequel *sequel, struct reply *neighbour,
                            struct error *err)
{
    ApiGenerateRequest request = probe_request(sequel->first_turn, &uncached, &neighbour->arena);
    const size_t room = sequel->context_tokens - prompt_tokens(&request);
    set_max_tokens(&request, (uint32_t)MIN(room, (size_t)NEIGHBOUR_TOKENS), &neighbour->arena);
    request.logprobs = NULL;
    reply_start_generate(neighbour, connection, &request);
    while (neighbour->token_count == 0 && !neighbour->ended)
        if (!reply_advance(connection, &neighbour, err)) return false;
    return true;
}

/* A server sends the logprobs of each chunk of a prompt as it has them, which shows the chunks. */
static void ask_for_prompt_logprobs(ApiGenerateRequest *request, struct arena *arena)
{
    const Lockstep__V1__LogprobOptions *shared = request->logprobs;
    request->logprobs = ARENA_NEW(arena, Lockstep__V1__LogprobOptions);
    *request->logprobs = *shared;
    const size_t count = prompt_tokens(request);
    API_SET(request->logprobs, prompt_from, (uint32_t)(count - MIN(count - 1, (size_t)ADDED_TOKENS)));
}

/* Leaves only the output's tokens in `reply`. Counts the responses that came before them. */
static bool gather(struct connection *connection, const ApiGenerateRequest *request, struct reply *reply,
                   uint32_t *prompt_chunks, struct error *err)
{
    reply_start_generate(reply, connection, request);
    while (!reply->ended) {
        struct reply *changed;
        if (!reply_advance(connection, &changed, err)) return false;
        if (reply->token_count == 0 || reply->tokens[0]->position >= prompt_tokens(request)) continue;
        reply->token_count = 0; /* A response has tokens of the prompt or of the output, never both. */
        ++*prompt_chunks;
    }
    return true;
}

static bool prepare(enum prelude prelude, struct connection *connection, struct sequel *sequel,
                    ApiGenerateRequest *request, struct reply *neighbour, struct error *err)
{
    struct arena *arena = &neighbour->arena;
    if (prelude == PRELUDE_FIRST_TURN) return run_first_turn(connection, sequel, request, arena, err);
    if (prelude == PRELUDE_SIBLINGS) return run_siblings(connection, request, arena, err);
    ask_for_prompt_logprobs(request, arena);
    return start_neighbour(connection, sequel, neighbour, err);
}

static bool run_once(struct trial *trial, struct connection *connection, struct sequel *sequel,
                     struct error *err)
{
    struct reply reply = {0}, neighbour = {0};
    ApiGenerateRequest request = probe_request(&sequel->probe, &uncached, &reply.arena);
    trial->prompt_chunks = 0;
    const bool ok = prepare(trial->way->prelude, connection, sequel, &request, &neighbour, err) &&
                    gather(connection, &request, &reply, &trial->prompt_chunks, err);
    connection_cancel_calls(connection);
    if (ok) trial_judge(trial, &sequel->probe, sequel->number, &reply, 0);
    reply_free(&neighbour);
    reply_free(&reply);
    return ok;
}

bool sequel_run(struct trial *trial, struct connection *connection, struct sequel *sequel,
                uint32_t patience_seconds, struct error *err)
{
    if (trial->way->prelude == PRELUDE_FIRST_TURN)
        trial->shallow_hit_tokens = prompt_tokens(sequel->first_turn->request);
    struct patience patience = {.seconds = patience_seconds};
    while (!run_once(trial, connection, sequel, err))
        if (!patience_wait(&patience, connection_reach(connection), err))
            return error_prefix(err, "%s", trial->way->name);
    return true;
}
