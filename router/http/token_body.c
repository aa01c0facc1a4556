#include "router/http/token_body.h"

#include "router/http/errors.h"
#include "router/http/fields.h"

/* Each event of a stream repeats it. docs/api.md lists it. */
enum { MAX_REQUEST_ID_BYTES = 1024 };

/* Those that a completion has under the same name. A reply has the last two at its top, for a replay. */
#define OUTER_MEMBERS \
    "model stream stream_options cache_salt priority return_token_ids seed system_fingerprint "

/* Parameters of a completion that concern its text or its prompt. */
static const char TEXT_MEMBERS[] = "prompt echo add_special_tokens return_tokens_as_token_ids ";

/* With any value, these choose only how vLLM holds a result within itself. */
static const char INTERNAL_MEMBERS[] = "detokenize flat_logprobs output_kind skip_clone ";

static bool check_request_id(struct json_object *body, struct span *id, struct error *err)
{
    return json_get_span(body, "request_id", id, err) &&
           (id->size <= MAX_REQUEST_ID_BYTES ||
            error_set(err, ERROR_INVALID, "request_id: %zu bytes, but the limit is %d", id->size,
                      MAX_REQUEST_ID_BYTES));
}

static bool check_output_mode(struct json_object *body, struct error *err)
{
    struct span mode = span_of("tokens");
    return json_get_span(body, "output_mode", &mode, err) &&
           (span_is(mode, "tokens") ||
            error_set(err, ERROR_UNSUPPORTED, "output_mode: only tokens; /v1/completions gives text"));
}

/* A completion would take a list of texts or of lists as a batch. It checks the other items itself. */
static bool check_token_ids(struct json_object *ids, struct error *err)
{
    return (json_object_is_type(ids, json_type_array) &&
            json_object_is_type(json_object_array_get_idx(ids, 0), json_type_int)) ||
           error_set(err, ERROR_INVALID, "token_ids: must be a list of one or more token ids");
}

/* prime-rl offers a packed form of the logprobs, and reads the plain one too. */
static bool check_extra_args(struct json_object *arguments, struct error *err)
{
    return !arguments || (check_object(arguments, "extra_args", err) &&
                          (refuse_other_members(arguments, "prl_compact_logprobs ", err) ||
                           error_within(err, "extra_args")));
}

/* prime-rl sends cache_salt and return_token_ids among the sampling parameters, so both places are taken. */
static bool add_parameter(struct json_object *completion, const char *name, struct json_object *value,
                          struct error *err)
{
    if (!value || is_among(name, INTERNAL_MEMBERS)) return true;
    if (strcmp(name, "extra_args") == 0) return check_extra_args(value, err);
    if (is_among(name, TEXT_MEMBERS)) return error_set(err, ERROR_UNSUPPORTED, "%s: not supported", name);
    struct json_object *outer = json_member(completion, name);
    if (outer && !json_object_equal(outer, value))
        return error_set(err, ERROR_INVALID, "%s: differs from the body's own %s", name, name);
    json_object_object_add(completion, name, json_object_get(value));
    return true;
}

static void add_outer_members(struct json_object *completion, struct json_object *body)
{
    const struct json_object_iterator end = json_object_iter_end(body);
    for (struct json_object_iterator at = json_object_iter_begin(body); !json_object_iter_equal(&at, &end);
         json_object_iter_next(&at)) {
        const char *name = json_object_iter_peek_name(&at);
        if (is_among(name, OUTER_MEMBERS))
            json_object_object_add(completion, name, json_object_get(json_object_iter_peek_value(&at)));
    }
    json_object_object_add(completion, "prompt", json_object_get(json_member(body, "token_ids")));
}

static bool add_parameters(struct json_object *completion, struct json_object *parameters, struct error *err)
{
    const struct json_object_iterator end = json_object_iter_end(parameters);
    for (struct json_object_iterator at = json_object_iter_begin(parameters);
         !json_object_iter_equal(&at, &end); json_object_iter_next(&at))
        if (!add_parameter(completion, json_object_iter_peek_name(&at), json_object_iter_peek_value(&at),
                           err))
            return error_within(err, "sampling_params");
    return true;
}

struct json_object *completion_body_of(struct json_object *body, struct span *request_id, struct error *err)
{
    struct json_object *parameters = json_member(body, "sampling_params");
    if (!refuse_other_members(body, OUTER_MEMBERS "token_ids sampling_params request_id output_mode ", err) ||
        !check_token_ids(json_member(body, "token_ids"), err) ||
        !check_object(parameters, "sampling_params", err) || !check_request_id(body, request_id, err) ||
        !check_output_mode(body, err))
        return NULL;
    struct json_object *completion = json_object_new_object();
    add_outer_members(completion, body);
    if (add_parameters(completion, parameters, err)) return completion;
    json_object_put(completion);
    return NULL;
}

void name_for_tokens(struct json_object *body, struct error *err)
{
    error_name_for_http(err);
    if (error_rename(err, (const struct renaming[]){{"prompt:", "token_ids:"}, {0}})) return;
    struct buffer name = {0};
    buffer_append(&name, (struct span){err->message, strcspn(err->message, ":.[")});
    if (name.size > 0 && json_member(json_member(body, "sampling_params"), name.data))
        error_within(err, "sampling_params");
    buffer_free(&name);
}
