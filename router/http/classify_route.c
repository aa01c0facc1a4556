/* POST /classify, as vLLM has it: lockstep.v1.InferenceService/Classify as JSON. */
#include <inttypes.h>
#include <time.h>

#include "common/memory.h"
#include "router/engine/classification.h"
#include "router/http/errors.h"
#include "router/http/prompt_fields.h"
#include "router/http/routes.h"

#define OWN_MEMBERS "system_fingerprint cache_salt priority use_activation user add_special_tokens "

struct classify_state {
    struct classification *classification;
    struct arena arena;
    struct span model_name;
    bool uses_activation;
    size_t written_count;
};

/* ---- The request */

/* A list of strings, or of lists of ids. */
static bool is_batch(struct json_object *input)
{
    return json_object_is_type(input, json_type_array) &&
           !json_object_is_type(json_object_array_get_idx(input, 0), json_type_int);
}

/* `shared` has the fields that all prompts have. */
static bool read_inputs(struct json_object *input, const Lockstep__V1__Prompt *shared,
                        Lockstep__V1__ClassifyRequest *message, struct arena *arena, struct error *err)
{
    message->n_prompts = is_batch(input) ? json_object_array_length(input) : 1;
    if (message->n_prompts > MAX_CLASSIFIED_PROMPTS) return true; /* Their number alone is refused. */
    message->prompts = ARENA_ARRAY(arena, Lockstep__V1__Prompt *, message->n_prompts);
    for (size_t i = 0; i < message->n_prompts; i++) {
        message->prompts[i] = ARENA_NEW(arena, Lockstep__V1__Prompt);
        *message->prompts[i] = *shared;
        if (!read_plain_prompt(is_batch(input) ? json_object_array_get_idx(input, i) : input,
                               message->prompts[i], arena, err))
            return false;
    }
    return true;
}

static bool read_chat(struct json_object *body, const struct served_model *model,
                      Lockstep__V1__Prompt *prompt, Lockstep__V1__ClassifyRequest *message,
                      struct arena *arena, struct error *err)
{
    if (!json_member(body, "add_generation_prompt")) message->bare = true;
    message->prompts = ARENA_NEW(arena, Lockstep__V1__Prompt *);
    message->prompts[message->n_prompts++] = prompt;
    return read_tool_members(body, &message->tools, arena, err) &&
           read_chat_prompt(body, model, prompt, arena, err);
}

static bool read_message(struct json_object *body, const struct served_model *model,
                         Lockstep__V1__ClassifyRequest *message, struct arena *arena, struct error *err)
{
    const bool is_chat = json_member(body, "messages") != NULL;
    /* It has the table's paths for the model and for one prompt. */
    Lockstep__V1__TokenizeRequest shared = LOCKSTEP__V1__TOKENIZE_REQUEST__INIT;
    shared.prompt = message_create(&lockstep__v1__prompt__descriptor, arena);
    struct span fingerprint = {0}, salt = {0};
    bool bare;
    if (!read_fields(body, &shared.base, is_chat,
                     is_chat ? OWN_MEMBERS CHAT_PROMPT_MEMBERS : OWN_MEMBERS "input ", arena, err) ||
        !read_bare(body, is_chat, &bare, err) ||
        !json_get_span(body, "system_fingerprint", &fingerprint, err) ||
        !json_get_span(body, "cache_salt", &salt, err) ||
        !read_integer(body, "priority", &message->priority, err))
        return false;
    message->model = shared.model;
    message->fingerprint = message_bytes(fingerprint);
    message->cache_salt = message_bytes(salt);
    SET_OPTIONAL(message, bare, bare);
    return is_chat ? read_chat(body, model, shared.prompt, message, arena, err)
                   : read_inputs(json_member(body, "input"), shared.prompt, message, arena, err);
}

static bool prepare(struct exchange *exchange, struct json_object *body, struct error *err)
{
    static const struct renaming renamings[] = {{"prompts:", "input:"},
                                                {"prompt:", "input:"},
                                                {"prompt.text:", "input:"},
                                                {"prompt.token_ids:", "input:"},
                                                {0}};
    const struct classification_caller caller = {exchange->context->engine,
                                                 exchange->model,
                                                 &exchange->origin,
                                                 {exchange_wake, exchange},
                                                 &exchange->share};
    struct classify_state *state = exchange->state = NEW(struct classify_state);
    struct arena arena = {0};
    Lockstep__V1__ClassifyRequest message = LOCKSTEP__V1__CLASSIFY_REQUEST__INIT;
    state->uses_activation = true;
    if (json_get_bool(body, "use_activation", &state->uses_activation, err) &&
        read_message(body, exchange->model, &message, &arena, err))
        state->classification = classification_start(caller, &message, err);
    const struct span name = message.model.len ? message_span(message.model) : span_of(exchange->model->name);
    if (state->classification) state->model_name = arena_copy(&state->arena, name);
    arena_free(&arena);
    if (!state->classification) error_rename(err, renamings);
    exchange->is_heavy = state->classification && classification_is_heavy(state->classification);
    return state->classification != NULL;
}

/* ---- The reply */

static void write_floats(const char *key, const float *values, size_t count, struct buffer *out)
{
    buffer_printf(out, ",\"%s\":[", key);
    for (size_t i = 0; i < count; i++) {
        if (i > 0) buffer_append_byte(out, ',');
        json_write_float(out, values[i]);
    }
    buffer_append_byte(out, ']');
}

static void write_result(struct exchange *exchange, const Lockstep__V1__Classification *result,
                         struct buffer *out)
{
    struct classify_state *state = exchange->state;
    uint32_t best = 0;
    for (uint32_t i = 0; i < result->n_logits; i++)
        if (result->logits[i] > result->logits[best]) best = i;
    buffer_printf(out, "%s{\"index\":%zu,\"num_classes\":%zu,\"label\":", state->written_count ? "," : "",
                  state->written_count, result->n_logits);
    json_write_string(out, label_name(exchange->model, best, &state->arena));
    write_floats("probs", state->uses_activation ? result->probabilities : result->logits, result->n_logits,
                 out);
    write_floats("logits", result->logits, result->n_logits, out);
    if (result->time_unix_seconds_presence_case)
        buffer_printf(out, ",\"time_unix_seconds\":%" PRId64, result->time_unix_seconds);
    buffer_append_byte(out, '}');
}

static void write_ending(struct exchange *exchange, const Lockstep__V1__ClassifyResponse *response,
                         struct buffer *out)
{
    const struct classify_state *state = exchange->state;
    const Lockstep__V1__Usage *usage = response->usage;
    buffer_printf(out,
                  "],\"usage\":{\"prompt_tokens\":%u,\"completion_tokens\":0,\"total_tokens\":%u,"
                  "\"prompt_tokens_details\":{\"cached_tokens\":%u}},\"created\":%" PRId64 ",\"model\":",
                  usage->prompt_tokens, usage->prompt_tokens, usage->cached_prompt_tokens,
                  (int64_t)time(NULL));
    json_write_string(out, state->model_name);
    buffer_append_string(out, ",\"system_fingerprint\":");
    json_write_string(out, message_span(response->fingerprint));
    char *id = string_format("classify-%s", exchange->origin.request_id);
    buffer_append_string(out, ",\"id\":");
    json_write_string(out, span_of(id));
    buffer_append_byte(out, '}');
    free(id);
}

static bool build(struct exchange *exchange, struct turn *turn, struct error *err)
{
    enum { RESULT_WORK = 4 }; /* Beside its numbers. */
    struct classify_state *state = exchange->state;
    const Lockstep__V1__ClassifyResponse *response = classification_take(state->classification, err);
    if (!response) return err->kind == ERROR_NONE;
    const size_t size_before = rope_size(&exchange->built);
    for (; state->written_count < response->n_results; state->written_count++) {
        const Lockstep__V1__Classification *result = response->results[state->written_count];
        if (!turn_afford(turn, RESULT_WORK + 2 * result->n_logits)) break;
        struct buffer *out = rope_tail(&exchange->built);
        if (state->written_count == 0) buffer_append_string(out, "{\"object\":\"list\",\"data\":[");
        write_result(exchange, result, out);
    }
    turn->ends_reply = state->written_count == response->n_results;
    if (turn->ends_reply) write_ending(exchange, response, rope_tail(&exchange->built));
    return reply_share_ask(&exchange->share,
                           exchange->share.bytes + rope_size(&exchange->built) - size_before, err);
}

static void release(struct exchange *exchange)
{
    struct classify_state *state = exchange->state;
    classification_destroy(state->classification);
    arena_free(&state->arena);
    free(state);
}

const struct route classify_route = {EVHTTP_REQ_POST, "/classify", .prepare = prepare, .build = build,
                                     .release = release};
