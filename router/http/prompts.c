#include "router/http/prompts.h"

#include <inttypes.h>

#include "common/cancel.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "router/http/constraint_fields.h"
#include "router/http/prompt_fields.h"
#include "router/request/reply.h"
#include "router/request/validate.h"

/* docs/api.md lists these. */
enum {
    MAX_BATCH_PROMPTS = 2048,
    MAX_BATCH_BYTES = 1 << 30, /* Of its requests and their unsent rows; well within what a server holds. */
};

struct reader {
    struct json_object *body, *given_prompt, *given_seed;
    const struct served_model *model;
    Lockstep__V1__GenerateRequest *message; /* Its prompt has only what all prompts share. */
    struct request *shared;
    bool is_chat, is_batch, bare;
};

/* ---- Seeds */

/* A negative seed stands for its 64 bits. */
static bool read_seed(const struct reader *reader, size_t index, Lockstep__V1__GenerateRequest *message,
                      struct error *err)
{
    const struct json_object *seed = reader->given_seed;
    if (!seed) return true;
    if (json_object_is_type(seed, json_type_array)) seed = json_object_array_get_idx(seed, index);
    if (!json_object_is_type(seed, json_type_int))
        return error_set(err, ERROR_INVALID, "seed: must be an integer, or a list with one for each prompt");
    const int64_t as_signed = json_object_get_int64(seed);
    SET_OPTIONAL(message, seed, as_signed < 0 ? (uint64_t)as_signed : json_object_get_uint64(seed));
    return true;
}

static int compare_prompts(const void *left, const void *right)
{
    const struct ids *a = left, *b = right;
    if (a->count != b->count) return a->count < b->count ? -1 : 1;
    return memcmp(a->ids, b->ids, a->count * sizeof *a->ids);
}

static bool repeats_a_prompt(const struct prompts *prompts)
{
    struct ids *sorted = NEW_ARRAY(struct ids, prompts->count);
    for (uint32_t i = 0; i < prompts->count; i++) sorted[i] = prompts->items[i].request->prompt;
    qsort(sorted, prompts->count, sizeof *sorted, compare_prompts);
    bool repeats = false;
    for (uint32_t i = 1; i < prompts->count; i++) repeats |= compare_prompts(&sorted[i - 1], &sorted[i]) == 0;
    free(sorted);
    return repeats;
}

/* Each request has picked a seed. One serves for all, unless that would give two prompts the same sample. */
static void write_picked_seeds(struct prompts *prompts)
{
    const struct request *first = prompts->items[0].request;
    if (first->sampling.top_k == 1 || !repeats_a_prompt(prompts)) {
        for (uint32_t i = 1; i < prompts->count; i++) prompts->items[i].request->seed = first->seed;
        buffer_printf(&prompts->replay_json, "%" PRIu64, first->seed);
        return;
    }
    for (uint32_t i = 0; i < prompts->count; i++)
        buffer_printf(&prompts->replay_json, "%c%" PRIu64, i ? ',' : '[', prompts->items[i].request->seed);
    buffer_append_byte(&prompts->replay_json, ']');
}

static void write_replay_members(struct prompts *prompts, const struct reader *reader)
{
    struct buffer *out = &prompts->replay_json;
    buffer_append_string(out, ",\"seed\":");
    if (reader->given_seed)
        buffer_append_string(out, json_object_to_json_string_ext(reader->given_seed, JSON_C_TO_STRING_PLAIN));
    else
        write_picked_seeds(prompts);
    if (reader->is_chat)
        buffer_printf(out, ",\"time_unix_seconds\":%" PRId64,
                      prompts->items[0].request->chat_time.unix_seconds);
}

/* ---- Prompts */

static bool adds_tokens_to_empty_text(const struct reader *reader)
{
    struct id_list added = {0};
    struct error ignored;
    tokenizer_encode(reader->model->tokenizer, span_of(""),
                     (struct encode_options){.add_special_tokens = !reader->bare}, &added, &ignored);
    const bool adds = added.count > 0;
    id_list_free(&added);
    return adds;
}

/* A document begins with what the tokenizer adds, or else with the token that separates documents. */
static void start_document(const struct reader *reader, Lockstep__V1__Prompt *prompt, struct arena *arena)
{
    const struct served_model *model = reader->model;
    if (adds_tokens_to_empty_text(reader) || !(model->has_bos || model->eos_ids.count > 0)) {
        prompt->kind_case = LOCKSTEP__V1__PROMPT__KIND_TEXT;
        return;
    }
    const struct message_place ids = message_reach(&prompt->base, "token_ids.ids", arena);
    *(const uint32_t **)ids.value = model->has_bos ? &model->bos_id : model->eos_ids.ids;
    *ids.count = 1;
}

static bool fill_prompt(const struct reader *reader, struct json_object *given, Lockstep__V1__Prompt *prompt,
                        struct arena *arena, struct error *err)
{
    if (reader->is_chat) return read_chat_prompt(reader->body, reader->model, prompt, arena, err);
    const bool is_null =
        !reader->is_batch && !given && json_object_object_get_ex(reader->body, "prompt", NULL);
    const bool is_empty = json_object_is_type(given, json_type_string) && json_span(given).size == 0;
    if (!is_null && !is_empty) return read_plain_prompt(given, prompt, arena, err);
    start_document(reader, prompt, arena);
    return true;
}

static bool read_prompt(const struct reader *reader, size_t index, struct prompt *out, struct error *err)
{
    struct json_object *given =
        reader->is_batch ? json_object_array_get_idx(reader->given_prompt, index) : reader->given_prompt;
    struct arena arena = {0};
    Lockstep__V1__Prompt prompt = *reader->message->prompt;
    Lockstep__V1__GenerateRequest message = *reader->message;
    message.prompt = &prompt;
    if (fill_prompt(reader, given, &prompt, &arena, err) && read_seed(reader, index, &message, err))
        out->request = validate_in_batch(reader->model, reader->shared, &message, reader->bare, err);
    arena_free(&arena);
    if (out->request && !out->request->prompt_was_cut && json_object_is_type(given, json_type_string))
        out->text = json_span(given);
    return out->request != NULL;
}

/* A list of strings, or of lists of ids. */
static bool is_batch(struct json_object *prompt)
{
    struct json_object *first =
        json_object_is_type(prompt, json_type_array) ? json_object_array_get_idx(prompt, 0) : NULL;
    return json_object_is_type(first, json_type_string) || json_object_is_type(first, json_type_array);
}

static bool count_prompts(const struct reader *reader, uint32_t *count, struct error *err)
{
    const size_t given = reader->is_batch ? json_object_array_length(reader->given_prompt) : 1;
    if (given > MAX_BATCH_PROMPTS)
        return error_set(err, ERROR_INVALID, "prompt: %zu prompts, but the limit is %d", given,
                         MAX_BATCH_PROMPTS);
    *count = (uint32_t)given;
    if (!json_object_is_type(reader->given_seed, json_type_array)) return true;
    const size_t seeds = json_object_array_length(reader->given_seed);
    return seeds == given || error_set(err, ERROR_INVALID, "seed: %zu seeds for %zu prompts", seeds, given);
}

static bool read_each(struct prompts *prompts, struct reader *reader, size_t most_bytes, struct error *err)
{
    uint32_t count = 0;
    if (!count_prompts(reader, &count, err)) return false;
    reader->shared = validate_batch(reader->model, reader->message, count, err);
    if (!reader->shared) return false;
    prompts->items = NEW_ARRAY(struct prompt, count);
    prompts->count = count;
    size_t bound_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (!check_not_cancelled(err)) return false;
        if (!read_prompt(reader, i, &prompts->items[i], err))
            return reader->is_batch && error_set(err, err->kind, "%s (in prompt %zu)", err->message, i);
        bound_bytes += reply_memory_bound(prompts->items[i].request);
        if (reader->is_batch && bound_bytes > most_bytes)
            return error_set(err, ERROR_INVALID, "prompt: the batch is too large; send fewer prompts");
    }
    write_replay_members(prompts, reader);
    return true;
}

bool prompts_read(struct prompts *prompts, struct json_object *body, const struct served_model *model,
                  const struct settings *settings, struct presentation *shown, struct error *err)
{
    struct arena arena = {0};
    struct reader reader = {
        .body = body,
        .given_prompt = json_member(body, "prompt"),
        .given_seed = json_member(body, "seed"),
        .model = model,
        .message = read_parameters(body, model, settings, shown, &arena, err),
        .is_chat = shown->is_chat,
    };
    reader.is_batch = is_batch(reader.given_prompt);
    const bool ok =
        reader.message && read_bare(body, reader.is_chat, &reader.bare, err) &&
        read_each(prompts, &reader, MIN(MAX_BATCH_BYTES, (size_t)settings->max_open_mib << 20), err);
    if (!ok && shown->has_structured_outputs) blame_structured_outputs(err);
    request_destroy(reader.shared);
    arena_free(&arena);
    return ok;
}

void prompts_free(struct prompts *prompts)
{
    for (uint32_t i = 0; i < prompts->count; i++) request_destroy(prompts->items[i].request);
    free(prompts->items);
    buffer_free(&prompts->replay_json);
    *prompts = (struct prompts){0};
}
