#include "router/request/validate.h"

#include <float.h>
#include <sodium.h>

#include "common/bounds.h"
#include "common/cancel.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/draft/lookup.h"
#include "router/request/choice_text.h"
#include "router/request/fields.h"
#include "router/request/reply.h"

bool validate_model_name(const struct served_model *model, struct span name, struct error *err)
{
    return served_model_find(model, name, &(struct fingerprint){0}, err);
}

bool read_target(const struct served_model *model, struct target_fields fields, struct request *request,
                 struct error *err)
{
    /* Read first: a switch sets the new fingerprint before it clears this. */
    const bool may_come = model->weights_may_change && fields.fingerprint.size < FINGERPRINT_BYTES;
    struct fingerprint present;
    if (!served_model_find(model, fields.model, &present, err) ||
        !(may_come || fingerprint_check(present, fields.fingerprint, err)))
        return false;
    if (fields.cache_salt.size > MAX_CACHE_SALT_BYTES)
        return error_set(err, ERROR_INVALID, "cache_salt: %zu bytes, but the limit is %d",
                         fields.cache_salt.size, MAX_CACHE_SALT_BYTES);
    request->model_name =
        arena_copy(&request->arena, fields.model.size ? fields.model : span_of(model->name));
    request->fingerprint = arena_copy(&request->arena, fields.fingerprint);
    request->cache_salt = arena_copy(&request->arena, fields.cache_salt);
    request->priority = fields.priority;
    return true;
}

bool read_fitting_prompt(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                         struct prompt_options options, struct request *request, struct error *err)
{
    struct tokenized tokens = {0};
    options.must_fit = true;
    options.tools_json = request->tools_json;
    bool ok = read_prompt(model, prompt, options, &tokens, err);
    if (ok && tokens.ids.count == 0) ok = error_set(err, ERROR_INVALID, "prompt: needs at least one token");
    /* A tokenizer can have ids that the model lacks. */
    ok = ok && read_ids(model, tokens.ids.ids, tokens.ids.count, tokens.ids.count, "prompt", &request->arena,
                        &request->prompt, err);
    request->chat_time = tokens.chat_time;
    request->prompt_was_cut = tokens.was_cut;
    request->prompt_is_agentic = tokens.is_agentic;
    request->generation_prompt_tokens = tokens.generation_prompt_tokens;
    id_list_free(&tokens.ids);
    return ok;
}

/* The fields that Generate and Score have in common, but for the prompt. */
struct shared_fields {
    struct target_fields target;
    const Lockstep__V1__Sampling *sampling;
    const Lockstep__V1__Stopping *stopping;
    const Lockstep__V1__LogprobOptions *logprobs;
    bool return_routed_experts;
    uint32_t routed_experts_prompt_start;
    const Lockstep__V1__Tools *tools;
    const Lockstep__V1__Constraint *constraint;
};

#define SHARED_FIELDS(message)                                                                \
    ((struct shared_fields){TARGET_FIELDS(message), (message)->sampling, (message)->stopping, \
                            (message)->logprobs, (message)->return_routed_experts,            \
                            (message)->routed_experts_prompt_start, (message)->tools,         \
                            (message)->constraint})

static bool read_shared(const struct served_model *model, struct shared_fields fields,
                        struct request *request, struct error *err)
{
    if (model->classifier.labels)
        return error_set(
            err, ERROR_PRECONDITION,
            "model: it is a classifier, which predicts no tokens; call Classify or POST /classify");
    return read_target(model, fields.target, request, err) &&
           read_sampling(model, fields.sampling, request, err) &&
           read_stopping(model, fields.stopping, request, err) &&
           read_logprobs(model, fields.logprobs, request, err) &&
           read_routed_experts(model, fields.return_routed_experts, fields.routed_experts_prompt_start,
                               request, err) &&
           read_removed_tokens(model, fields.sampling, request, err) &&
           read_tools(fields.tools, &request->tools, &request->tools_json, &request->arena, err) &&
           read_constraint(fields.constraint, request, err);
}

static bool check_best_of(struct request *request, struct error *err)
{
    struct logprob_options *options = &request->logprobs;
    if (options->shape.whole) return error_set(err, ERROR_INVALID, "best_of: not with logprobs.row");
    if (reply_bytes_bound(request) > MAX_BEST_OF_BYTES)
        return error_set(err, ERROR_INVALID,
                         "best_of: the choices could take more than %d MiB until all have ended; "
                         "ask for fewer choices, tokens or logprobs",
                         MAX_BEST_OF_BYTES >> 20);
    if (!options->wanted) options->mode = REPORT_RAW_LOGPROBS;
    return true;
}

static bool read_choices(const Lockstep__V1__GenerateRequest *message, struct ids resumed,
                         struct request *request, struct error *err)
{
    const uint32_t returned = MAX(message->n, 1), count = message->best_of ? message->best_of : returned;
    if (returned > MAX_CHOICES)
        return error_set(err, ERROR_INVALID, "n: %u, but the limit is %d", returned, MAX_CHOICES);
    if (count < returned || count > MAX_CHOICES)
        return error_set(err, ERROR_INVALID, "best_of: %u, but it must be from n (%u) to %d", count, returned,
                         MAX_CHOICES);
    if (message->first_index > UINT32_MAX - (count - 1))
        return error_set(err, ERROR_INVALID, "first_index: the last choice's index would pass %u",
                         UINT32_MAX);
    if (resumed.count > 0 && count > 1)
        return error_set(err, ERROR_INVALID,
                         "resume_token_ids: resumes one choice, so n and best_of must be at most 1");

    struct branch *branches = ARENA_ARRAY(&request->arena, struct branch, count);
    for (uint32_t i = 0; i < count; i++)
        branches[i] = (struct branch){.index = message->first_index + i, .known = resumed};
    request->branches = branches;
    request->branch_count = count;
    request->returned_count = returned;
    return count == returned || check_best_of(request, err);
}

static bool read_resumed(const struct served_model *model, const Lockstep__V1__GenerateRequest *message,
                         struct request *request, struct ids *resumed, struct error *err)
{
    if (!read_ids(model, message->resume_token_ids, message->n_resume_token_ids, request->stop.max_tokens,
                  "resume_token_ids", &request->arena, resumed, err))
        return false;
    if (resumed->count == 0) return true;
    if (!message->seed_presence_case && request->sampling.top_k != 1)
        return error_set(err, ERROR_INVALID, "resume_token_ids: needs the seed of the original stream");
    /* The prompt's rows came before the tokens received. */
    request->logprobs.prompt_from = request->logprobs.numbers_from = request->prompt.count;

    struct choice_text choice = {0};
    choice_text_resume(&choice, &request->stop, *resumed, model->token_texts);
    const uint32_t taken = choice.token_count;
    choice_text_free(&choice);
    return taken == resumed->count ||
           error_set(err, ERROR_INVALID, "resume_token_ids: the output ends after %u of these %u tokens",
                     taken, resumed->count);
}

static bool read_all_but_prompt(const struct served_model *model,
                                const Lockstep__V1__GenerateRequest *message, struct request *request,
                                struct error *err)
{
    if (!read_shared(model, SHARED_FIELDS(message), request, err)) return false;
    request->max_draft_tokens = MIN(
        message->max_draft_tokens_presence_case ? message->max_draft_tokens : UINT32_MAX, MAX_DRAFT_TOKENS);
    if (!message->prediction) return true;
    if (!read_continuation(model, message->prediction, MAX_PREDICTION_TOKENS, "prediction", &request->arena,
                           &request->prediction, err))
        return false;
    request->prediction_index = text_index_of(request->prediction, &request->arena);
    return true;
}

/* A double holds it exactly, so it survives JavaScript and every other reader of JSON. */
static uint64_t pick_seed(void)
{
    uint64_t bits;
    randombytes_buf(&bits, sizeof bits);
    return bits >> (64 - DBL_MANT_DIG);
}

/* The last release left reasoning in the text, so a request that it took gets that still, on a model that it
 * ran. */
static bool parses_output(const struct served_model *model, const Lockstep__V1__GenerateRequest *message,
                          const struct request *request)
{
    if (!output_format_template(model->output_format)) return false;
    if (message->parse_output_presence_case) return message->parse_output;
    return request->constraint.kind || request->tools.count > 0 || request->prompt_is_agentic ||
           (request->chat_time.is_chat && model->splits_reasoning);
}

static bool read_prompt_and_choices(const struct served_model *model,
                                    const Lockstep__V1__GenerateRequest *message, bool bare,
                                    struct request *request, struct error *err)
{
    const bool has_length = message->stopping && message->stopping->max_tokens_presence_case;
    const struct prompt_options options = {bare, .output_tokens = has_length ? request->stop.max_tokens : 1};
    struct ids resumed;
    request->seed = message->seed_presence_case ? message->seed : pick_seed();
    if (!read_fitting_prompt(model, message->prompt, options, request, err)) return false;
    request->stop.breaks_at_skipped = request->parses_output = parses_output(model, message, request);
    return fit_options_to_prompt(model, message->logprobs, request, err) &&
           read_resumed(model, message, request, &resumed, err) &&
           read_choices(message, resumed, request, err) && compile_grammar(model, request, err) &&
           check_grammar_allows(request, resumed, "resume_token_ids", err);
}

static bool read_item(const struct served_model *model, const Lockstep__V1__ScoreItem *item,
                      struct request *request, struct branch *branch, struct error *err)
{
    const uint32_t room = model->context_tokens - 1;
    if (!read_continuation(model, item->continuation, room, "continuation", &request->arena, &branch->known,
                           err))
        return false;
    if (item->n_selected_ids == 0) return true;
    if (item->n_selected_ids != branch->known.count)
        return error_set(err, ERROR_INVALID, "selected_ids: %zu lists for %u tokens", item->n_selected_ids,
                         branch->known.count);
    struct ids *lists = ARENA_ARRAY(&request->arena, struct ids, item->n_selected_ids);
    branch->selected_ids = lists;
    for (size_t i = 0; i < item->n_selected_ids; i++) {
        const Lockstep__V1__TokenIds *list = item->selected_ids[i];
        if (!read_ids(model, list->ids, list->n_ids, MAX_SELECTED_IDS, "ids", &request->arena, &lists[i],
                      err))
            return error_within(err, "selected_ids[%zu]", i);
    }
    return true;
}

static bool read_scored_prompt(const struct served_model *model, const Lockstep__V1__ScoreRequest *message,
                               struct request *request, struct error *err)
{
    struct prompt_options options = {0};
    for (uint32_t i = 0; i < request->branch_count; i++)
        options.output_tokens = MAX(options.output_tokens, request->branches[i].known.count);
    if (!read_fitting_prompt(model, message->prompt, options, request, err)) return false;
    const uint32_t room = model->context_tokens - request->prompt.count;
    for (uint32_t i = 0; i < request->branch_count; i++)
        if (request->branches[i].known.count > room)
            return error_set(err, ERROR_INVALID,
                             "items[%u].continuation: %u tokens, but there is room for %u", i,
                             request->branches[i].known.count, room);
    return fit_options_to_prompt(model, message->logprobs, request, err) &&
           compile_grammar(model, request, err);
}

static bool read_score(const struct served_model *model, const Lockstep__V1__ScoreRequest *message,
                       struct request *request, struct error *err)
{
    request->scoring = true;
    if (!read_shared(model, SHARED_FIELDS(message), request, err)) return false;
    if (message->n_items > MAX_SCORE_ITEMS)
        return error_set(err, ERROR_INVALID, "items: %zu items, but the limit is %d", message->n_items,
                         MAX_SCORE_ITEMS);
    const bool reports_prompt =
        message->return_routed_experts || (message->logprobs && message->logprobs->prompt_from_presence_case);
    if (message->n_items == 0 && !reports_prompt)
        return error_set(err, ERROR_INVALID,
                         "items: may be empty only if logprobs.prompt_from is set, or return_routed_experts");

    struct branch *branches = ARENA_ARRAY(&request->arena, struct branch, message->n_items);
    request->branches = branches;
    request->branch_count = request->returned_count = (uint32_t)message->n_items;
    for (uint32_t i = 0; i < request->branch_count; i++) {
        branches[i].index = i;
        if (!check_not_cancelled(err)) return false;
        if (!read_item(model, message->items[i], request, &branches[i], err))
            return error_within(err, "items[%u]", i);
    }
    return read_scored_prompt(model, message, request, err);
}

static struct request *keep_if(bool ok, struct request *request)
{
    if (ok) return request;
    request_destroy(request);
    return NULL;
}

struct request *validate_generate(const struct served_model *model,
                                  const Lockstep__V1__GenerateRequest *message, struct error *err)
{
    struct request *request = NEW(struct request);
    return keep_if(read_all_but_prompt(model, message, request, err) &&
                       read_prompt_and_choices(model, message, false, request, err),
                   request);
}

struct request *validate_batch(const struct served_model *model, const Lockstep__V1__GenerateRequest *message,
                               uint32_t count, struct error *err)
{
    struct request *shared = NEW(struct request);
    const bool ok = read_all_but_prompt(model, message, shared, err);
    shared->shared_bytes = DIVIDE_UP(shared->arena.used_bytes, count);
    return keep_if(ok, shared);
}

struct request *validate_in_batch(const struct served_model *model, struct request *shared,
                                  const Lockstep__V1__GenerateRequest *message, bool bare, struct error *err)
{
    struct request *request = request_borrow(shared);
    return keep_if(read_prompt_and_choices(model, message, bare, request, err), request);
}

struct request *validate_score(const struct served_model *model, const Lockstep__V1__ScoreRequest *message,
                               struct error *err)
{
    struct request *request = NEW(struct request);
    return keep_if(read_score(model, message, request, err), request);
}

bool answer_tokenize(const struct served_model *model, const Lockstep__V1__TokenizeRequest *message,
                     struct tokenized *out, struct error *err)
{
    struct arena arena = {0};
    struct tools tools = {0};
    struct prompt_options options = {.bare = message->bare};
    const bool ok = validate_model_name(model, message_span(message->model), err) &&
                    read_tools(message->tools, &tools, &options.tools_json, &arena, err) &&
                    read_prompt(model, message->prompt, options, out, err);
    arena_free(&arena);
    return ok;
}

bool answer_detokenize(const struct served_model *model, const Lockstep__V1__DetokenizeRequest *message,
                       struct buffer *out, struct error *err)
{
    if (!validate_model_name(model, message_span(message->model), err) ||
        !check_ids(model, message->token_ids, message->n_token_ids, "token_ids", err))
        return false;
    size_t text_bytes = 0;
    for (size_t i = 0; i < message->n_token_ids; i++)
        text_bytes += tokenizer_piece(model->tokenizer, message->token_ids[i]).size;
    if (text_bytes > MAX_REQUEST_BYTES)
        return error_set(err, ERROR_INVALID, "token_ids: their text has %zu bytes, but the limit is %d",
                         text_bytes, MAX_REQUEST_BYTES);
    tokenizer_decode(model->tokenizer, message->token_ids, message->n_token_ids, message->skip_special_tokens,
                     out);
    return true;
}
