/* The input's first byte chooses a route or an RPC, and the rest is its JSON or its message. The model is
 * that of model/. The linker puts this file in the engine's place, to check each request that gets that far.
 */
#include <math.h>

#include "common/bounds.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/utf8.h"
#include "router/engine/model_description.h"
#include "router/http/routes.h"
#include "router/http/token_names.h"
#include "router/request/validate.h"
#include "tests/fuzz/fuzz.h"

enum { VOCABULARY = 272, CONTEXT_TOKENS = 128, OPEN_MIB = 256 };

static struct settings settings = {.model = MODEL_FOLDER,
                                   .model_name = "m",
                                   .draft = "none",
                                   .output_format = "auto",
                                   .max_open_mib = OPEN_MIB};
static struct memory_budget budget = MEMORY_BUDGET(OPEN_MIB << 20);
static struct served_model *model;
static struct http_context context = {.settings = &settings};

/* ---- What the scheduler and the workers trust */

static void check_ids(struct ids ids, uint32_t most)
{
    CHECK(ids.count <= most);
    for (uint32_t i = 0; i < ids.count; i++) CHECK(ids.ids[i] < VOCABULARY);
}

static void check_sampling(const struct request *request)
{
    const struct sampling sampling = request->sampling;
    CHECK(isfinite(sampling.repetition_penalty) && sampling.repetition_penalty > 0);
    CHECK(isfinite(sampling.presence_penalty) && isfinite(sampling.frequency_penalty));
    CHECK(isfinite(sampling.temperature) && sampling.temperature >= 1e-5F);
    CHECK(sampling.top_p >= 0 && sampling.top_p <= 1 && sampling.min_p >= 0 && sampling.min_p <= 1);
    CHECK(request->allowed_mask.count <= DIVIDE_UP(VOCABULARY, MASK_WORD_IDS));
    CHECK(request->bad_words.count <= MAX_BAD_WORD_TOKENS);
    check_ids(request->bias_ids, MAX_BIASED_IDS);
    for (uint32_t i = 0; i < request->bias_ids.count; i++) {
        CHECK(isfinite(request->bias_values[i]));
        CHECK(!ids_contain((struct ids){request->bias_ids.ids, i}, request->bias_ids.ids[i]));
    }
}

static void check_branch(const struct request *request, const struct branch *branch)
{
    check_ids(branch->known, CONTEXT_TOKENS - request->prompt.count);
    CHECK(!request->scoring || branch->known.count > 0);
    for (uint32_t i = 0; branch->selected_ids && i < branch->known.count; i++)
        check_ids(branch->selected_ids[i], MAX_SELECTED_IDS);
}

static void check_request(const struct request *request)
{
    check_ids(request->prompt, CONTEXT_TOKENS);
    check_ids(request->prediction, MAX_PREDICTION_TOKENS);
    check_ids(request->ending_ids, MAX_STOP_IDS + MAX_EOS_IDS);
    check_ids((struct ids){request->logprobs.selected_ids, request->logprobs.shape.selected},
              MAX_SELECTED_IDS);
    check_sampling(request);
    CHECK(request->prompt.count > 0 && request->stop.max_tokens <= CONTEXT_TOKENS - request->prompt.count);
    const struct logprob_options *options = &request->logprobs;
    CHECK(options->prompt_from <= options->numbers_from && options->numbers_from <= request->prompt.count);
    CHECK(options->shape.routed || options->prompt_from == options->numbers_from);
    CHECK(options->routed_start <= request->prompt.count && options->shape.top <= VOCABULARY);
    CHECK(request->returned_count <= request->branch_count && request->max_draft_tokens <= MAX_DRAFT_TOKENS);
    for (uint32_t i = 0; i < request->branch_count; i++) check_branch(request, &request->branches[i]);
    for (uint32_t i = 0; i < request->stop.string_count; i++)
        CHECK(request->stop.strings[i].text.size > 0 && utf8_valid(request->stop.strings[i].text));
}

static bool take_request(struct request *request)
{
    if (!request) return false;
    check_request(request);
    request_destroy(request);
    return true;
}

__typeof__(engine_submit) refuse_submission;

struct stream *refuse_submission(struct engine *engine, struct request *request, const struct origin *origin,
                                 struct stream_waker waker, struct error *err)
{
    (void)engine, (void)origin, (void)waker;
    take_request(request);
    error_set(err, ERROR_UNAVAILABLE, "there is no engine");
    return NULL;
}

__typeof__(engine_begin_batch) ignore_batch;

void ignore_batch(struct engine *engine)
{
    (void)engine;
}

/* ---- The front ends. Each returns whether it took the request. */

static void check_answer(struct exchange *exchange)
{
    struct error err;
    CHECK(exchange_flush_answer(exchange, &err));
    struct evbuffer *whole = evbuffer_new();
    rope_hand_over(whole, &exchange->built);
    const struct span text = {(const char *)evbuffer_pullup(whole, -1), evbuffer_get_length(whole)};
    CHECK(json_object_put(json_parse_object(text, &err)));
    evbuffer_free(whole);
}

static bool post(const struct route *route, struct span text, struct error *err)
{
    struct json_object *body = json_parse_object(text, err);
    if (!body) return false;
    struct exchange exchange = {
        .context = &context, .route = route, .model = model, .origin.caller.weight = 1};
    exchange.share = (struct reply_share){&budget, .caller = &exchange.origin.caller};
    const bool ok = route->prepare(&exchange, body, err);
    json_object_put(body);
    if (ok) check_answer(&exchange);
    if (exchange.state) route->release(&exchange);
    buffer_free(&exchange.answer);
    rope_free(&exchange.built);
    reply_share_set(&exchange.share, 0);
    return ok;
}

static bool generate(const void *message, struct error *err)
{
    return take_request(validate_generate(model, message, err));
}

static bool score(const void *message, struct error *err)
{
    return take_request(validate_score(model, message, err));
}

static bool tokenize(const void *message, struct error *err)
{
    struct tokenized tokens = {0};
    const bool ok = answer_tokenize(model, message, &tokens, err);
    id_list_free(&tokens.ids);
    return ok;
}

static bool detokenize(const void *message, struct error *err)
{
    struct buffer text = {0};
    const bool ok = answer_detokenize(model, message, &text, err);
    CHECK(utf8_valid(buffer_span(&text)));
    buffer_free(&text);
    return ok;
}

/* The digit 0 chooses the first. */
static const struct entrance {
    const struct route *route;
    const ProtobufCMessageDescriptor *type;
    bool (*handle)(const void *message, struct error *);
} entrances[] = {
    {.route = &completions_route},
    {.route = &chat_completions_route},
    {.route = &tokenize_route},
    {.route = &detokenize_route},
    {NULL, &lockstep__v1__generate_request__descriptor, generate},
    {NULL, &lockstep__v1__score_request__descriptor, score},
    {NULL, &lockstep__v1__tokenize_request__descriptor, tokenize},
    {NULL, &lockstep__v1__detokenize_request__descriptor, detokenize},
    {.route = &responses_route},
    {.route = &tokens_route},
};

static bool call(const struct entrance *entrance, struct span bytes, struct error *err)
{
    struct arena arena = {0};
    const void *message = message_unpack(entrance->type, bytes, &arena, err);
    const bool ok = message && entrance->handle(message, err);
    arena_free(&arena);
    return ok;
}

static void load_model(void)
{
    struct error err;
    model = served_model_load(&settings, &err);
    CHECK(model != NULL);
    Lockstep__Worker__V1__Hello hello = LOCKSTEP__WORKER__V1__HELLO__INIT;
    hello.vocabulary_size = VOCABULARY;
    hello.context_tokens = CONTEXT_TOKENS;
    hello.eos_ids = (uint32_t[]){tokenizer_size(model->tokenizer) - 2};
    hello.n_eos_ids = 1;
    served_model_complete(model, &hello, (struct weights_sum){0});
    model->sparsity = (struct sparsity){.experts = 8, .top_k = 3, .all_layers = 2};
    sparsity_add_layer(&model->sparsity, 1);
    context.token_names = token_names_create();
}

void fuzz_one(struct span input)
{
    if (!model) load_model();
    if (input.size == 0) return;
    const struct entrance *entrance = &entrances[(uint8_t)(input.data[0] - '0') % COUNT_OF(entrances)];
    const struct span body = span_from(input, 1);
    struct error err = {0};
    if (!(entrance->route ? post(entrance->route, body, &err) : call(entrance, body, &err)))
        fuzz_check_refusal(&err);
}
