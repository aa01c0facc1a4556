#include "cli/verify/probes.h"

#include <sodium.h>

#include "common/numbers.h"

enum { TOP_LOGPROBS = 5, SALT_BYTES = 16, WRONG_DRAFT_PERIOD = 5 };

/* Each is longer than a block of the cache. Some repeat themselves, so that look-up finds drafts. */
static const char *const texts[] = {
    "red, green, blue, red, green, blue, red, green, blue, red, green, blue, red, green, blue, red, green,",
    "The lighthouse keeper climbed the stairs every evening at dusk. One night in November, when the fog had "
    "come in so thick that he could not see the rocks, he found that",
    "def mean(values):\n    return sum(values) / len(values)\n\n\ndef variance(values):\n    centre = "
    "mean(values)\n    return",
    "Z\xc3\xbcrich liegt in der Schweiz. Lyon est en France. Porto fica em Portugal. A traveller who visits "
    "all "
    "three cities by train in one week should know that",
};

static const char REGEX[] = "[a-z]{2,12}(, [a-z]{2,12}){3,11}\\.";
/* With a free string, text that is forced, and choices among a few tokens. */
static const char SCHEMA[] =
    "{\"type\":\"object\",\"properties\":{\"name\":{\"type\":\"string\",\"maxLength\":12},"
    "\"colour\":{\"enum\":[\"red\",\"green\",\"blue\"]},\"count\":{\"type\":\"integer\"}},"
    "\"required\":[\"name\",\"colour\",\"count\"],\"additionalProperties\":false}";

ProtobufCBinaryData fresh_salt(struct arena *arena)
{
    uint8_t bytes[SALT_BYTES];
    char *digits = ARENA_ARRAY(arena, char, 2 * SALT_BYTES + 1);
    randombytes_buf(bytes, sizeof bytes);
    return message_bytes(span_of(sodium_bin2hex(digits, 2 * SALT_BYTES + 1, bytes, sizeof bytes)));
}

/* Once the texts run out, they come again with less of their beginning. */
static ApiPrompt *tokenize(struct connection *connection, struct probe_plan plan, uint32_t index,
                           struct arena *arena, struct error *err)
{
    ApiTokenizeRequest *request = API_NEW(arena, tokenize_request);
    request->prompt = api_text_prompt(arena, span_of(texts[index % COUNT_OF(texts)]));
    const ApiTokenizeResponse *tokens =
        connection_ask(connection, METHOD_TOKENIZE, &request->base, arena, err);
    if (!tokens) return NULL;
    const size_t skipped = index / COUNT_OF(texts) % (tokens->n_token_ids / 2 + 1);
    const size_t room = plan.model->limits->context_tokens - plan.output_tokens;
    return api_id_prompt(arena, tokens->token_ids + skipped, MIN(tokens->n_token_ids - skipped, room));
}

/* Only the prompt's own tokens, less some words that they often spell. */
static void restrict_tokens(Lockstep__V1__Sampling *sampling, const ApiPrompt *prompt, struct arena *arena)
{
    static const char *const words[] = {"the fog", "that he", "in the", "red, green"};
    if (prompt->token_ids->n_ids <= 4 * COUNT_OF(words)) return; /* The words might leave none. */
    sampling->allowed_token_ids = prompt->token_ids->ids;
    sampling->n_allowed_token_ids = prompt->token_ids->n_ids;
    sampling->bad_words = ARENA_ARRAY(arena, ProtobufCBinaryData, COUNT_OF(words));
    for (size_t i = 0; i < COUNT_OF(words); i++)
        sampling->bad_words[sampling->n_bad_words++] = message_bytes(span_of(words[i]));
}

static void choose_sampling(Lockstep__V1__Sampling *sampling, uint32_t index)
{
    API_SET(sampling, temperature, index % 2 ? 0.8f : 0);
    if (index % 4 != 3) return;
    sampling->top_k = 50;
    API_SET(sampling, top_p, 0.95f);
    API_SET(sampling, repetition_penalty, 1.1f);
    sampling->frequency_penalty = 0.2f;
}

static ApiGenerateRequest *build_request(ApiPrompt *prompt, struct probe_plan plan, uint32_t index,
                                         struct arena *arena)
{
    ApiGenerateRequest *request = api_generate_request(arena, prompt);
    request->model = message_bytes(plan.name);
    request->fingerprint = plan.model->fingerprint;
    request->cache_salt = fresh_salt(arena);
    API_SET(request, seed, plan.seed + index);
    API_SET(request, max_draft_tokens, 0);
    choose_sampling(request->sampling, index);
    if (index % 4 == 1) restrict_tokens(request->sampling, prompt, arena);
    API_SET(request->stopping, max_tokens, plan.output_tokens);
    request->stopping->ignore_eos = true;
    request->logprobs = api_logprob_options(arena, TOP_LOGPROBS);
    request->logprobs->mode = LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_RAW_LOGPROBS + index % 4;
    request->logprobs->row = index == 0; /* The whole vocabulary is too much to ask of every probe. */
    request->return_routed_experts = plan.model->experts != NULL;
    /* Positions whose experts are wanted run again, so most probes leave their prompts to the cache. */
    if (plan.model->experts && index % 4 != 1)
        request->routed_experts_prompt_start = (uint32_t)prompt->token_ids->n_ids - 1;
    return request;
}

static void constrain(ApiGenerateRequest *request, struct probe_plan plan, bool by_schema,
                      struct arena *arena)
{
    Lockstep__V1__Constraint *constraint = request->constraint = API_NEW(arena, constraint);
    if (by_schema) {
        constraint->kind_case = LOCKSTEP__V1__CONSTRAINT__KIND_JSON_SCHEMA;
        constraint->json_schema = message_bytes(span_of(SCHEMA));
    } else {
        constraint->kind_case = LOCKSTEP__V1__CONSTRAINT__KIND_REGEX;
        constraint->regex = message_bytes(span_of(REGEX));
    }
    request->stopping->ignore_eos = false;
    if (plan.model->n_eos_token_ids == 0) { /* The output needs an id to end with, and takes id 0. */
        request->stopping->token_ids = ARENA_NEW(arena, uint32_t);
        request->stopping->n_token_ids = 1;
    }
    API_SET(request, parse_output, false);
}

/* It shares the prompt and the salt of one of the model's, so that keys cached for another would show. */
static ApiGenerateRequest *for_adapter(const ApiGenerateRequest *like, const ApiAdapter *adapter,
                                       struct arena *arena)
{
    ApiGenerateRequest *request = ARENA_NEW(arena, ApiGenerateRequest);
    *request = *like;
    request->model = adapter->name;
    request->fingerprint = adapter->fingerprint;
    return request;
}

struct probe *probes_create(struct connection *connection, struct probe_plan plan, struct arena *arena,
                            struct error *err)
{
    const uint32_t context_tokens = plan.model->limits ? plan.model->limits->context_tokens : 0;
    if (plan.output_tokens >= context_tokens) {
        error_set(err, ERROR_INVALID, "--tokens: must be below the server's context of %u", context_tokens);
        return NULL;
    }
    const uint32_t adapted = plan.adapters * PROBES_OF_ADAPTER;
    struct probe *probes = ARENA_ARRAY(arena, struct probe, plan.count + adapted + CONSTRAINED_PROBES);
    for (uint32_t i = 0; i < plan.count + CONSTRAINED_PROBES; i++) {
        /* Those with a constraint are like the third and the fourth, which remove no tokens of their own. */
        const uint32_t index = i < plan.count ? i : i - plan.count + 2;
        ApiPrompt *prompt = tokenize(connection, plan, index, arena, err);
        if (!prompt) return NULL;
        ApiGenerateRequest *request = build_request(prompt, plan, index, arena);
        if (i >= plan.count) constrain(request, plan, i > plan.count, arena);
        probes[i < plan.count ? i : i + adapted].request = request;
    }
    for (uint32_t i = 0; i < adapted; i++)
        probes[plan.count + i].request = for_adapter(probes[i % PROBES_OF_ADAPTER].request,
                                                     plan_adapter(plan, i / PROBES_OF_ADAPTER), arena);
    return probes;
}

static ApiContinuation *predict(struct reply *alone, enum drafting drafting, struct arena *arena)
{
    uint32_t *ids = reply_ids(alone);
    if (drafting == DRAFT_PARTLY_WRONG)
        for (size_t i = WRONG_DRAFT_PERIOD / 2; i < alone->token_count; i += WRONG_DRAFT_PERIOD)
            ids[i] = ids[i] ? ids[i] - 1 : 1;
    return api_id_continuation(arena, ids, alone->token_count);
}

static void start_scoring(struct probe *probe, const ApiGenerateRequest *like, struct connection *connection,
                          struct reply *reply)
{
    ApiScoreRequest *request =
        api_score_request(&reply->arena, like->prompt, predict(&probe->alone, DRAFT_RIGHT, &reply->arena));
    request->model = like->model;
    request->fingerprint = like->fingerprint;
    request->cache_salt = like->cache_salt;
    request->sampling = like->sampling;
    request->stopping = like->stopping;
    request->constraint = like->constraint;
    request->logprobs = like->logprobs;
    request->return_routed_experts = like->return_routed_experts;
    request->routed_experts_prompt_start = like->routed_experts_prompt_start;
    reply_start_score(reply, connection, request);
}

ApiGenerateRequest probe_request(struct probe *probe, const struct way *way, struct arena *arena)
{
    ApiGenerateRequest request = *probe->request;
    if (!way->cached) request.cache_salt = fresh_salt(arena);
    if (way->drafting != DRAFT_NOTHING)
        request.max_draft_tokens_presence_case =
            LOCKSTEP__V1__GENERATE_REQUEST__MAX_DRAFT_TOKENS_PRESENCE__NOT_SET;
    if (way->drafting == DRAFT_RIGHT || way->drafting == DRAFT_PARTLY_WRONG)
        request.prediction = predict(&probe->alone, way->drafting, arena);
    if (way->resumed) {
        request.resume_token_ids = reply_ids(&probe->alone);
        request.n_resume_token_ids = 1 + request.seed % (probe->alone.token_count - 1);
    }
    return request;
}

void probe_start(struct probe *probe, const struct way *way, struct connection *connection,
                 struct reply *reply, size_t *skipped_tokens)
{
    const ApiGenerateRequest request = probe_request(probe, way, &reply->arena);
    *skipped_tokens = request.n_resume_token_ids;
    if (way->scored)
        start_scoring(probe, &request, connection, reply);
    else
        reply_start_generate(reply, connection, &request);
}
