/* The messages Sampling, Stopping and LogprobOptions, and the fields that ask for routed experts. */
#include <stdlib.h>

#include "common/bounds.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/request_fields.h"
#include "router/request/choice_text.h"
#include "router/request/fields.h"

/* With its header and candidates, a whole row must fit a message of 4 MiB. */
enum { MAX_WHOLE_ROW_IDS = 1 << 19 };

static bool read_bias(const struct served_model *model, const Lockstep__V1__Sampling *message,
                      struct request *request, struct error *err)
{
    if (message->n_logit_bias > MAX_BIASED_IDS)
        return error_set(err, ERROR_INVALID, "sampling.logit_bias: %zu ids, but the limit is %d",
                         message->n_logit_bias, MAX_BIASED_IDS);
    uint32_t *ids = ARENA_ARRAY(&request->arena, uint32_t, message->n_logit_bias);
    float *values = ARENA_ARRAY(&request->arena, float, message->n_logit_bias);
    const struct request_field *field = request_field_named("logit_bias");
    uint32_t count = 0;
    for (size_t i = message->n_logit_bias;
         i-- > 0;) { /* In a protobuf map, the last entry for a key counts. */
        const Lockstep__V1__Sampling__LogitBiasEntry *entry = message->logit_bias[i];
        if (ids_contain((struct ids){ids, count}, entry->key)) continue;
        if (entry->key >= model->vocabulary_size)
            return error_set(err, ERROR_INVALID, "sampling.logit_bias: id %u is outside the vocabulary of %u",
                             entry->key, model->vocabulary_size);
        if (!request_field_check(field, entry->value, NULL, err)) return false;
        ids[count] = entry->key;
        values[count++] = entry->value;
    }
    request->bias_ids = (struct ids){ids, count};
    request->bias_values = values;
    return true;
}

static struct sampling given_numbers(const Lockstep__V1__Sampling *message)
{
    _Static_assert(sizeof(float) == sizeof(uint32_t), "Every member is one word.");
    struct sampling sampling = NEUTRAL_SAMPLING;
    for (const struct request_field *field = request_fields; field->name; field++) {
        const void *value = field->is_sampling ? message_find(&message->base, field->name) : NULL;
        if (value) memcpy((char *)&sampling + field->sampling_offset, value, sizeof(uint32_t));
    }
    return sampling;
}

bool read_sampling(const struct served_model *model, const Lockstep__V1__Sampling *message,
                   struct request *request, struct error *err)
{
    static const Lockstep__V1__Sampling defaults = LOCKSTEP__V1__SAMPLING__INIT;
    if (!message) message = &defaults;
    struct sampling *sampling = &request->sampling;
    *sampling = given_numbers(message);
    if (!read_bias(model, message, request, err) || !sampling_check(sampling, err)) return false;
    if (sampling->top_k >= model->vocabulary_size) sampling->top_k = 0;
    if (sampling->temperature < LEAST_TEMPERATURE) {
        sampling->temperature = 1;
        sampling->top_k = 1;
    }
    return true;
}

static bool read_stop_strings(const Lockstep__V1__Stopping *message, struct request *request,
                              struct error *err)
{
    if (message->n_strings > MAX_STOP_STRINGS)
        return error_set(err, ERROR_INVALID, "stopping.strings: %zu strings, but the limit is %d",
                         message->n_strings, MAX_STOP_STRINGS);
    struct stop_string *strings = ARENA_ARRAY(&request->arena, struct stop_string, message->n_strings);
    for (size_t i = 0; i < message->n_strings; i++) {
        const struct span text = message_span(message->strings[i]);
        if (text.size == 0 || text.size > MAX_STOP_STRING_BYTES)
            return error_set(err, ERROR_INVALID,
                             "stopping.strings: string %zu has %zu bytes, but must have 1 to %d", i,
                             text.size, MAX_STOP_STRING_BYTES);
        if (!check_utf8(text, "stopping.strings", err)) return false;
        strings[i] = stop_string_create(text, &request->arena);
    }
    request->stop.strings = strings;
    request->stop.string_count = (uint32_t)message->n_strings;
    return true;
}

static struct ids join_distinct(struct ids first, struct ids second, struct arena *arena)
{
    uint32_t *ids = ARENA_ARRAY(arena, uint32_t, first.count + second.count);
    uint32_t count = 0;
    for (uint32_t i = 0; i < first.count + second.count; i++) {
        const uint32_t id = i < first.count ? first.ids[i] : second.ids[i - first.count];
        if (!ids_contain((struct ids){ids, count}, id)) ids[count++] = id;
    }
    return (struct ids){ids, count};
}

static bool read_ending_ids(const struct served_model *model, const Lockstep__V1__Stopping *message,
                            struct request *request, struct error *err)
{
    struct stop_rules *stop = &request->stop;
    const size_t eos_count = message->ignore_eos ? 0 : model->eos_ids.count;
    if (!read_ids(model, model->eos_ids.ids, eos_count, MAX_EOS_IDS, "model", &request->arena, &stop->eos_ids,
                  err) ||
        !read_ids(model, message->token_ids, message->n_token_ids, MAX_STOP_IDS, "stopping.token_ids",
                  &request->arena, &stop->token_ids, err))
        return false;
    request->ending_ids = join_distinct(stop->eos_ids, stop->token_ids, &request->arena);
    return true;
}

bool read_stopping(const struct served_model *model, const Lockstep__V1__Stopping *message,
                   struct request *request, struct error *err)
{
    static const Lockstep__V1__Stopping defaults = LOCKSTEP__V1__STOPPING__INIT;
    if (!message) message = &defaults;
    request->stop = (struct stop_rules){
        .max_tokens = message->max_tokens_presence_case ? message->max_tokens : UINT32_MAX,
        .min_tokens = request->sampling.min_tokens,
        .include_match = message->include_match,
        .shows_special_tokens = message->skip_special_tokens_presence_case && !message->skip_special_tokens,
    };
    return read_stop_strings(message, request, err) && read_ending_ids(model, message, request, err);
}

static bool read_mode(Lockstep__V1__LogprobMode given, enum report_mode *mode, struct error *err)
{
    switch (given) {
    case LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_UNSPECIFIED:
    case LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_RAW_LOGPROBS: *mode = REPORT_RAW_LOGPROBS; return true;
    case LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_PROCESSED_LOGPROBS:
        *mode = REPORT_PROCESSED_LOGPROBS;
        return true;
    case LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_RAW_LOGITS: *mode = REPORT_RAW_LOGITS; return true;
    case LOCKSTEP__V1__LOGPROB_MODE__LOGPROB_MODE_PROCESSED_LOGITS:
        *mode = REPORT_PROCESSED_LOGITS;
        return true;
    default: return error_set(err, ERROR_INVALID, "logprobs.mode: %d is not a mode", (int)given);
    }
}

uint32_t most_top_logprobs(const struct served_model *model)
{
    return MIN(MAX_TOP_LOGPROBS, model->vocabulary_size);
}

bool read_logprobs(const struct served_model *model, const Lockstep__V1__LogprobOptions *message,
                   struct request *request, struct error *err)
{
    struct logprob_options *options = &request->logprobs;
    *options = (struct logprob_options){
        .wanted = message || request->scoring,
        .mode = request->scoring ? REPORT_RAW_LOGPROBS : REPORT_TOKEN_ONLY,
    };
    if (!message) return true;
    if (message->top > most_top_logprobs(model))
        return error_set(err, ERROR_INVALID, "logprobs.top: %u, but the limit is %u", message->top,
                         most_top_logprobs(model));
    if (message->row && model->vocabulary_size > MAX_WHOLE_ROW_IDS)
        return error_set(err, ERROR_INVALID,
                         "logprobs.row: a row of this model's %u ids would not fit a message",
                         model->vocabulary_size);
    struct ids selected;
    if (!read_ids(model, message->selected_ids, message->n_selected_ids, MAX_SELECTED_IDS,
                  "logprobs.selected_ids", &request->arena, &selected, err))
        return false;
    options->selected_ids = selected.ids;
    options->shape = (struct report_shape){message->top, selected.count,
                                           message->row ? model->vocabulary_size : 0, .routed = 0};
    options->pieces = message->pieces;
    return read_mode(message->mode, &options->mode, err);
}

bool read_routed_experts(const struct served_model *model, bool wanted, uint32_t prompt_start,
                         struct request *request, struct error *err)
{
    if (!wanted) return true;
    if (model->sparsity.layers == 0)
        return error_set(err, ERROR_INVALID, "return_routed_experts: this model has no experts");
    request->logprobs.shape.routed = sparsity_report_words(model->sparsity);
    request->logprobs.routed_start = prompt_start;
    return true;
}

static bool fit_prompt_rows(const Lockstep__V1__LogprobOptions *message, uint32_t prompt_tokens,
                            struct logprob_options *options, struct error *err)
{
    const uint32_t from =
        message && message->prompt_from_presence_case ? message->prompt_from : prompt_tokens;
    if (from > prompt_tokens)
        return error_set(err, ERROR_INVALID, "logprobs.prompt_from: %u, but the prompt has %u tokens", from,
                         prompt_tokens);
    if (options->routed_start > prompt_tokens)
        return error_set(err, ERROR_INVALID, "routed_experts_prompt_start: %u, but the prompt has %u tokens",
                         options->routed_start, prompt_tokens);
    options->numbers_from = from;
    options->prompt_from = options->shape.routed ? MIN(from, options->routed_start + 1) : from;
    return true;
}

bool fit_options_to_prompt(const struct served_model *model, const Lockstep__V1__LogprobOptions *logprobs,
                           struct request *request, struct error *err)
{
    struct stop_rules *stop = &request->stop;
    const uint32_t prompt_tokens = request->prompt.count, room = model->context_tokens - prompt_tokens;
    const uint32_t wanted = stop->max_tokens == UINT32_MAX ? room : stop->max_tokens;
    if (stop->min_tokens > wanted)
        return error_set(err, ERROR_INVALID, "sampling.min_tokens: %u, but the output has at most %u tokens",
                         stop->min_tokens, wanted);
    stop->max_tokens = MIN(wanted, room);
    return fit_prompt_rows(logprobs, prompt_tokens, &request->logprobs, err);
}
