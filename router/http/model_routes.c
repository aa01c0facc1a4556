/* The routes that run no model: health, metrics, the model's description, and its tokenizer as
 * lm-evaluation-harness and vLLM's clients read it. */
#include <inttypes.h>

#include "common/message.h"
#include "router/http/errors.h"
#include "router/http/prompt_fields.h"
#include "router/http/routes.h"
#include "router/request/validate.h"

static bool health(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    if (!engine_model(exchange->context->engine, err)) return false;
    buffer_append_string(&exchange->answer, "{\"status\":\"serving\"}");
    return true;
}

static bool metrics(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    (void)err;
    engine_write_metrics(exchange->context->engine, &exchange->answer);
    access_write_metrics(exchange->context->access, &exchange->answer);
    return true;
}

static void write_experts(const struct sparsity *sparsity, struct buffer *out)
{
    if (sparsity->layers == 0) return;
    buffer_printf(out, ",\"experts\":{\"count\":%u,\"top_k\":%u,\"all_layers\":%u,\"layers\":[",
                  sparsity->experts, sparsity->top_k, sparsity->all_layers);
    for (uint32_t layer = 0, written = 0; layer < sparsity->all_layers; layer++)
        if (sparsity_has_layer(sparsity, layer)) buffer_printf(out, "%s%u", written++ ? "," : "", layer);
    buffer_append_string(out, "]}");
}

static void write_name(const char *key, const char *name, struct buffer *out)
{
    if (!*name) return;
    buffer_printf(out, ",\"%s\":", key);
    json_write_string(out, span_of(name));
}

/* `name` is the model's own, or an adapter's. vLLM's `root` is a path on the server, which is not told. */
static void write_model(struct exchange *exchange, const char *name, struct fingerprint fingerprint)
{
    buffer_append_string(&exchange->answer, "{\"id\":");
    json_write_string(&exchange->answer, span_of(name));
    write_name("root", name, &exchange->answer);
    if (strcmp(name, exchange->model->name) == 0)
        buffer_append_string(&exchange->answer, ",\"parent\":null");
    else
        write_name("parent", exchange->model->name, &exchange->answer);
    buffer_printf(&exchange->answer,
                  ",\"object\":\"model\",\"created\":%" PRId64
                  ",\"owned_by\":\"lockstep\",\"max_model_len\":%u,\"system_fingerprint\":\"%s\"",
                  exchange->context->started_unix_seconds, exchange->model->context_tokens, fingerprint.text);
    write_name("quantize", exchange->model->quantize, &exchange->answer);
    write_name("activations", exchange->model->activations, &exchange->answer);
    write_name("stored_codes", exchange->model->stored_codes, &exchange->answer);
    write_experts(&exchange->model->sparsity, &exchange->answer);
    buffer_append_byte(&exchange->answer, '}');
}

static bool list_models(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    (void)err;
    buffer_append_string(&exchange->answer, "{\"object\":\"list\",\"data\":[");
    write_model(exchange, exchange->model->name, served_model_fingerprint(exchange->model));
    struct arena arena = {0};
    size_t count;
    const struct served_adapter *adapters = served_model_list_adapters(exchange->model, &arena, &count);
    for (size_t i = 0; i < count; i++) {
        buffer_append_byte(&exchange->answer, ',');
        write_model(exchange, adapters[i].name, adapters[i].fingerprint);
    }
    arena_free(&arena);
    buffer_append_string(&exchange->answer, "]}");
    return true;
}

static bool get_model(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(exchange->outlet.request));
    size_t size = 0;
    char *name = evhttp_uridecode(path + strlen(exchange->route->path), false, &size);
    struct fingerprint fingerprint;
    const bool served = served_model_find(exchange->model, (struct span){name, size}, &fingerprint, err);
    if (served) write_model(exchange, size > 0 ? name : exchange->model->name, fingerprint);
    free(name);
    return served;
}

static bool read_tokenize(struct json_object *body, const struct served_model *model,
                          Lockstep__V1__TokenizeRequest *message, struct arena *arena, struct error *err)
{
    const bool is_chat = json_member(body, "messages") != NULL;
    const char *members = is_chat ? CHAT_PROMPT_MEMBERS : PLAIN_PROMPT_MEMBERS;
    bool bare;
    message->prompt = message_create(&lockstep__v1__prompt__descriptor, arena);
    if (!read_fields(body, &message->base, is_chat, members, arena, err) ||
        !read_bare(body, is_chat, &bare, err) ||
        (is_chat && !read_tool_members(body, &message->tools, arena, err)))
        return false;
    message->bare = bare;
    return is_chat ? read_chat_prompt(body, model, message->prompt, arena, err)
                   : read_plain_prompt(json_member(body, "prompt"), message->prompt, arena, err);
}

static bool write_tokens(struct exchange *exchange, const struct tokenized *tokens, struct error *err)
{
    enum { IDS_AT_A_TIME = 1 << 15 };
    struct buffer *out = &exchange->answer;
    buffer_printf(out, "{\"count\":%zu,\"max_model_len\":%u,\"tokens\":[", tokens->ids.count,
                  exchange->model->context_tokens);
    for (size_t i = 0; i < tokens->ids.count; i++) {
        buffer_printf(out, "%s%u", i ? "," : "", tokens->ids.ids[i]);
        if ((i + 1) % IDS_AT_A_TIME == 0 && !exchange_flush_answer(exchange, err)) return false;
    }
    buffer_append_byte(out, ']');
    if (tokens->chat_time.is_chat)
        buffer_printf(out, ",\"time_unix_seconds\":%" PRId64, tokens->chat_time.unix_seconds);
    buffer_append_byte(out, '}');
    return true;
}

static bool tokenize(struct exchange *exchange, struct json_object *body, struct error *err)
{
    struct arena arena = {0};
    struct tokenized tokens = {0};
    Lockstep__V1__TokenizeRequest message = LOCKSTEP__V1__TOKENIZE_REQUEST__INIT;
    const bool ok = read_tokenize(body, exchange->model, &message, &arena, err) &&
                    answer_tokenize(exchange->model, &message, &tokens, err) &&
                    write_tokens(exchange, &tokens, err);
    id_list_free(&tokens.ids);
    arena_free(&arena);
    return ok;
}

static bool read_detokenize(struct json_object *body, Lockstep__V1__DetokenizeRequest *message,
                            struct arena *arena, struct error *err)
{
    struct span model = {0};
    bool skips = false;
    const bool ok = refuse_other_members(body, "model tokens skip_special_tokens ", err) &&
                    json_get_span(body, "model", &model, err) &&
                    json_get_bool(body, "skip_special_tokens", &skips, err) &&
                    read_id_list(json_member(body, "tokens"), "tokens", &message->token_ids,
                                 &message->n_token_ids, arena, err);
    message->model = message_bytes(model);
    message->skip_special_tokens = skips;
    return ok;
}

static bool detokenize(struct exchange *exchange, struct json_object *body, struct error *err)
{
    struct arena arena = {0};
    struct buffer text = {0};
    Lockstep__V1__DetokenizeRequest message = LOCKSTEP__V1__DETOKENIZE_REQUEST__INIT;
    const bool ok = read_detokenize(body, &message, &arena, err) &&
                    answer_detokenize(exchange->model, &message, &text, err);
    if (!ok) error_rename(err, (const struct renaming[]){{"token_ids:", "tokens:"}, {0}});
    buffer_append_string(&exchange->answer, "{\"prompt\":");
    json_write_string(&exchange->answer, buffer_span(&text));
    buffer_append_byte(&exchange->answer, '}');
    buffer_free(&text);
    arena_free(&arena);
    return ok;
}

static void write_text_or_null(struct buffer *out, const char *key, struct span text)
{
    buffer_printf(out, ",\"%s\":", key);
    if (text.size > 0)
        json_write_string(out, text);
    else
        buffer_append_string(out, "null");
}

/* A tokenizer's files need not name these tokens, as GPT-2's do not; the model's ids then do. */
static struct span special_token(const struct served_model *model, const char *name, const uint32_t *id)
{
    const struct span named = chat_template_special_token(model->chat, name);
    return named.size > 0 || !id ? named : tokenizer_piece(model->tokenizer, *id);
}

static bool tokenizer_info(struct exchange *exchange, struct json_object *body, struct error *err)
{
    (void)body;
    (void)err;
    const struct served_model *model = exchange->model;
    struct buffer *out = &exchange->answer;
    buffer_printf(out, "{\"model_max_length\":%u", model->context_tokens);
    write_text_or_null(out, "bos_token",
                       special_token(model, "bos_token", model->has_bos ? &model->bos_id : NULL));
    write_text_or_null(out, "eos_token",
                       special_token(model, "eos_token", model->eos_ids.count ? model->eos_ids.ids : NULL));
    write_text_or_null(out, "pad_token", special_token(model, "pad_token", NULL));
    write_text_or_null(out, "unk_token", special_token(model, "unk_token", NULL));
    write_text_or_null(out, "chat_template", chat_template_source(model->chat));
    buffer_append_byte(out, '}');
    return true;
}

const struct route health_route = {EVHTTP_REQ_GET, "/health", .prepare = health, .needs_no_key = true};
const struct route metrics_route = {
    EVHTTP_REQ_GET,         "/metrics",
    .prepare = metrics,     .content_type = "text/plain; version=0.0.4; charset=utf-8",
    .needs_no_model = true, .needs_no_key = true};
const struct route models_route = {EVHTTP_REQ_GET, "/v1/models", .prepare = list_models};
const struct route model_route = {EVHTTP_REQ_GET, "/v1/models/", .prepare = get_model};
const struct route tokenize_route = {EVHTTP_REQ_POST, "/tokenize", .prepare = tokenize};
const struct route detokenize_route = {EVHTTP_REQ_POST, "/detokenize", .prepare = detokenize};
const struct route tokenizer_info_route = {EVHTTP_REQ_GET, "/tokenizer_info", .prepare = tokenizer_info};
