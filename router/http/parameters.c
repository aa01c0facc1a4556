#include "router/http/parameters.h"

#include "common/bounds.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/request_fields.h"
#include "router/http/constraint_fields.h"
#include "router/http/prompt_fields.h"
#include "router/request/validate.h"

/* Those that are not in the table of fields. The last four only label a request for whoever sent it. */
#define SHARED_MEMBERS                                                                                 \
    "stream stream_options echo logprobs prompt_logprobs return_token_ids return_tokens_as_token_ids " \
    "user metadata safety_identifier prompt_cache_key "

static const char COMPLETION_MEMBERS[] = SHARED_MEMBERS CONSTRAINT_MEMBERS PLAIN_PROMPT_MEMBERS;
static const char CHAT_MEMBERS[] =
    SHARED_MEMBERS CONSTRAINT_MEMBERS CHAT_PROMPT_MEMBERS "top_logprobs include_reasoning ";

enum { DEFAULT_COMPLETION_TOKENS = 16 };

static bool read_bias(struct json_object *map, Lockstep__V1__Sampling *sampling, struct arena *arena,
                      struct error *err)
{
    if (!map) return true;
    if (!json_object_is_type(map, json_type_object))
        return error_set(err, ERROR_INVALID, "logit_bias: must be an object");
    sampling->logit_bias =
        ARENA_ARRAY(arena, Lockstep__V1__Sampling__LogitBiasEntry *, (size_t)json_object_object_length(map));
    const struct json_object_iterator end = json_object_iter_end(map);
    for (struct json_object_iterator at = json_object_iter_begin(map); !json_object_iter_equal(&at, &end);
         json_object_iter_next(&at)) {
        const char *key = json_object_iter_peek_name(&at);
        const size_t digits = strspn(key, "0123456789");
        if (digits == 0 || digits > 9 || key[digits])
            return error_set(err, ERROR_INVALID, "logit_bias: \"%.*s\" is not a token id",
                             SPAN_EXCERPT(span_of(key)));
        Lockstep__V1__Sampling__LogitBiasEntry *entry =
            message_create(&lockstep__v1__sampling__logit_bias_entry__descriptor, arena);
        entry->key = (uint32_t)strtoul(key, NULL, 10);
        if (!read_number(map, key, "logit_bias", &entry->value, err))
            return !request_field_at(span_of(err->message)) && error_prefix(err, "logit_bias");
        sampling->logit_bias[sampling->n_logit_bias++] = entry;
    }
    return true;
}

/* Zero is a count like any other: it asks for each token's own logprob. */
static bool read_alternatives(struct json_object *body, const char *key, uint32_t most,
                              struct alternatives *out, struct error *err)
{
    const struct json_object *given = json_member(body, key);
    if (json_object_is_type(given, json_type_boolean) && !json_object_get_boolean(given)) return true;
    out->wanted = given != NULL;
    return json_get_u32(body, key, &out->count, err) &&
           (out->count <= most ||
            error_set(err, ERROR_INVALID, "%s: %u, but the limit is %u", key, out->count, most));
}

static bool read_chat_logprobs(struct json_object *body, uint32_t most, struct alternatives *out,
                               struct error *err)
{
    bool wanted = false;
    if (!json_get_bool(body, "logprobs", &wanted, err) ||
        !read_alternatives(body, "top_logprobs", most, out, err))
        return false;
    out->wanted = wanted;
    return wanted || out->count == 0 ||
           error_set(err, ERROR_INVALID, "top_logprobs: needs logprobs to be true");
}

static bool read_stream_options(struct json_object *options, struct presentation *shown, struct error *err)
{
    if (!options) return true;
    if (!json_object_is_type(options, json_type_object))
        return error_set(err, ERROR_INVALID, "stream_options: must be an object");
    return (refuse_other_members(options, "include_usage continuous_usage_stats ", err) &&
            json_get_bool(options, "include_usage", &shown->stream_usage, err) &&
            json_get_bool(options, "continuous_usage_stats", &shown->running_usage, err)) ||
           error_within(err, "stream_options");
}

static bool read_presentation(struct json_object *body, uint32_t most_top, struct presentation *shown,
                              struct error *err)
{
    return json_get_bool(body, "stream", &shown->stream, err) &&
           read_stream_options(json_member(body, "stream_options"), shown, err) &&
           json_get_bool(body, "echo", &shown->echo, err) &&
           (!(shown->echo && shown->is_chat) ||
            error_set(err, ERROR_UNSUPPORTED, "echo: only for /v1/completions")) &&
           json_get_bool(body, "return_token_ids", &shown->token_ids, err) &&
           json_get_bool(body, "return_tokens_as_token_ids", &shown->names_by_id, err) &&
           read_alternatives(body, "prompt_logprobs", most_top, &shown->prompt_logprobs, err) &&
           (shown->is_chat ? read_chat_logprobs(body, most_top, &shown->logprobs, err)
                           : read_alternatives(body, "logprobs", most_top, &shown->logprobs, err));
}

static const struct {
    const char *name;
    Lockstep__V1__LogprobMode mode;
} modes[] = {
    [REPORT_RAW_LOGPROBS] = {"raw_logprobs", LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_RAW_LOGPROBS},
    [REPORT_PROCESSED_LOGPROBS] = {"processed_logprobs",
                                   LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_PROCESSED_LOGPROBS},
    [REPORT_RAW_LOGITS] = {"raw_logits", LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_RAW_LOGITS},
    [REPORT_PROCESSED_LOGITS] = {"processed_logits",
                                 LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_PROCESSED_LOGITS},
};

const char *logprobs_mode_name(enum report_mode mode)
{
    return modes[mode].name;
}

static bool read_mode(struct json_object *body, enum report_mode default_mode,
                      Lockstep__V1__LogprobMode *mode, struct error *err)
{
    struct span name = span_of(modes[default_mode].name);
    if (!json_get_span(body, "logprobs_mode", &name, err)) return false;
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        *mode = modes[i].mode;
        if (span_is(name, modes[i].name)) return true;
    }
    return error_set(
        err, ERROR_INVALID,
        "logprobs_mode: must be raw_logprobs, processed_logprobs, raw_logits or processed_logits");
}

/* As in vLLM, they take the place of the most likely tokens. Each is listed once. */
static bool read_selected_ids(Lockstep__V1__LogprobOptions *options, struct presentation *shown,
                              struct error *err)
{
    if (options->n_selected_ids == 0) return true;
    if (!shown->logprobs.wanted) return error_set(err, ERROR_INVALID, "logprob_token_ids: needs logprobs");
    if (options->n_selected_ids > MAX_SELECTED_IDS) return true; /* Validation refuses them. */
    uint32_t count = 0;
    for (size_t i = 0; i < options->n_selected_ids; i++)
        if (!ids_contain((struct ids){options->selected_ids, count}, options->selected_ids[i]))
            options->selected_ids[count++] = options->selected_ids[i];
    options->n_selected_ids = count;
    shown->logprobs = (struct alternatives){.wanted = true, .are_selected = true};
    return true;
}

static bool read_logprobs(struct json_object *body, struct presentation *shown, enum report_mode default_mode,
                          Lockstep__V1__GenerateRequest *message, struct error *err)
{
    Lockstep__V1__LogprobOptions *options = message->logprobs;
    if (!read_selected_ids(options, shown, err)) return false;
    options->top = MAX(shown->logprobs.count, shown->prompt_logprobs.count);
    if (shown->prompt_logprobs.wanted || (shown->echo && shown->logprobs.wanted))
        SET_OPTIONAL(options, prompt_from, 0);
    if (!shown->logprobs.wanted && !shown->prompt_logprobs.wanted) message->logprobs = NULL;
    return read_mode(body, default_mode, &options->mode, err);
}

static bool read_prediction(struct json_object *prediction, Lockstep__V1__GenerateRequest *message,
                            struct arena *arena, struct error *err)
{
    if (!prediction) return true;
    if (!span_is(json_span(json_member(prediction, "type")), "content"))
        return error_set(err, ERROR_INVALID,
                         "prediction: must be {\"type\": \"content\", \"content\": \"...\"}");
    struct span text;
    if (!read_content(json_member(prediction, "content"), "", &text, arena, err))
        return error_within(err, "prediction");
    if (text.size == 0) return true; /* An empty file being edited predicts nothing. */
    message->prediction = message_create(&lockstep__v1__continuation__descriptor, arena);
    message->prediction->kind_case = LOCKSTEP__V1__CONTINUATION__KIND_TEXT;
    message->prediction->text = message_bytes(text);
    return true;
}

/* A completion has nowhere to put the parts. A chat can only hide reasoning that has been split off. */
static bool read_parsing(struct json_object *body, struct presentation *shown,
                         Lockstep__V1__GenerateRequest *message, struct error *err)
{
    if (!shown->is_chat) {
        if (message->parse_output)
            return error_set(err, ERROR_UNSUPPORTED, "parse_output: only for /v1/chat/completions");
        SET_OPTIONAL(message, parse_output, false);
        return true;
    }
    bool includes = true;
    if (given_member(body, "include_reasoning") && !json_get_bool(body, "include_reasoning", &includes, err))
        return false;
    if (includes) return true;
    if (message->parse_output_presence_case && !message->parse_output)
        return error_set(err, ERROR_INVALID, "include_reasoning: cannot be false while parse_output is");
    SET_OPTIONAL(message, parse_output, true);
    shown->hides_reasoning = true;
    return true;
}

Lockstep__V1__GenerateRequest *read_parameters(struct json_object *body, const struct served_model *model,
                                               const struct settings *settings, struct presentation *shown,
                                               struct arena *arena, struct error *err)
{
    Lockstep__V1__GenerateRequest *message =
        message_create(&lockstep__v1__generate_request__descriptor, arena);
    message->prompt = message_create(&lockstep__v1__prompt__descriptor, arena);
    message->sampling = message_create(&lockstep__v1__sampling__descriptor, arena);
    message->stopping = message_create(&lockstep__v1__stopping__descriptor, arena);
    message->logprobs = message_create(&lockstep__v1__logprob_options__descriptor, arena);
    message->n = 1;
    message->return_routed_experts = settings->enable_return_routed_experts && model->sparsity.layers > 0;
    if (!shown->is_chat && !shown->is_tokens)
        SET_OPTIONAL(message->stopping, max_tokens, DEFAULT_COMPLETION_TOKENS);
    const char *members = shown->is_chat ? CHAT_MEMBERS : COMPLETION_MEMBERS;
    const bool ok =
        refuse_guided_members(body, err) &&
        read_fields(body, &message->base, shown->is_chat, members, arena, err) &&
        (message->n > 0 || error_set(err, ERROR_INVALID, "n: must be at least 1")) &&
        read_bias(json_member(body, "logit_bias"), message->sampling, arena, err) &&
        read_presentation(body, most_top_logprobs(model), shown, err) &&
        read_logprobs(body, shown, settings->logprobs_mode, message, err) &&
        read_prediction(json_member(body, "prediction"), message, arena, err) &&
        read_constraint_members(body, &message->constraint, &shown->has_structured_outputs, arena, err) &&
        (!shown->is_chat || read_tool_members(body, &message->tools, arena, err)) &&
        read_parsing(body, shown, message, err);
    shown->routed_experts = message->return_routed_experts;
    return ok ? message : NULL;
}
