#include "router/engine/model_description.h"

#include <sodium.h>

#include "common/bounds.h"
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"

/* A drafter that has no tokenizer of its own, as an EAGLE head has none, uses the model's. */
static bool check_draft_tokenizer(const struct tokenizer *tokenizer, const char *folder, struct error *err)
{
    if (!folder_has_file(folder, "tokenizer.json")) return true;
    struct tokenizer *other = tokenizer_load(folder, err);
    if (!other) return false;
    const bool agrees = tokenizer_agrees_with(tokenizer, other, err) ||
                        error_prefix(err, "--draft: %s/tokenizer.json", folder);
    tokenizer_destroy(other);
    return agrees;
}

static void log_warnings(const struct served_model *model)
{
    for (size_t i = 0; tokenizer_warning(model->tokenizer, i); i++)
        log_warning("tokenizer: %s", tokenizer_warning(model->tokenizer, i));
    struct error why_not;
    if (chat_template_source(model->chat).size > 0 && !chat_template_usable(model->chat, &why_not))
        log_warning("chat requests will be refused: %s", why_not.message);
    else if (!chat_template_is_complete(model->chat, &why_not))
        log_warning("a chat that reaches this will be refused: %s", why_not.message);
    const struct response_template *output = output_format_template(model->output_format);
    if (output && response_template_has_calls(output) && chat_template_usable(model->chat, &why_not) &&
        !chat_template_reads_tools(model->chat))
        log_warning(
            "the chat template does not show tools, so a chat that has them must describe them in a message");
}

/* Clients of these families have the reasoning within the text, and fingerprints without write_markup. */
static bool is_early_family(const struct json_object *config)
{
    static const char *const types[] = {"gpt2", "llama", "mistral", "qwen2", "qwen3"};
    bool is_early = false;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        is_early |= span_is(json_span(json_member(config, "model_type")), types[i]);
    return is_early;
}

static void read_config(struct served_model *model, const char *folder)
{
    struct error ignored; /* The workers report a bad file. */
    struct json_object *config = json_read_object(folder, "config.json", &ignored);
    model->is_early_family = is_early_family(config);
    model->label_names = json_object_get(json_member(config, "id2label"));
    json_object_put(config);
}

/* A trainer saves the tokenizer with an adapter, and may have given it a template or another eos_token. */
static bool load_text_files(struct served_model *model, const struct settings *settings, struct error *err)
{
    const char *adapter = settings->adapter;
    const char *folder = adapter && tokenizer_exists(adapter) ? adapter : settings->model;
    if (adapter && folder != adapter && folder_has_file(adapter, "chat_template.jinja"))
        log_warning("%s/chat_template.jinja is not used, since the folder has no tokenizer", adapter);
    model->tokenizer = tokenizer_load(folder, err);
    if (model->tokenizer) model->chat = chat_template_load(folder, model->tokenizer, err);
    if (model->chat && folder == adapter && chat_template_source(model->chat).size == 0) {
        chat_template_destroy((struct chat_template *)model->chat);
        folder = settings->model;
        model->chat = chat_template_load(folder, model->tokenizer, err);
    }
    if (model->chat)
        model->output_format =
            output_format_load(settings->output_format, folder, model->tokenizer, model->chat, err);
    return model->output_format != NULL;
}

struct served_model *served_model_load(const struct settings *settings, struct error *err)
{
    struct served_model *model = NEW(struct served_model);
    model->name = settings->model_name ? settings->model_name : settings->model;
    model->draft = settings->draft_name ? settings->draft_name : settings->draft;
    model->ranks = settings->tensor_parallel;
    model->rounded_values = -1;
    if (!load_text_files(model, settings, err) ||
        (settings_draft_is_model(settings) &&
         !check_draft_tokenizer(model->tokenizer, settings->draft, err))) {
        served_model_destroy(model);
        return NULL;
    }
    read_config(model, settings->model);
    model->splits_reasoning = output_format_template(model->output_format) &&
                              (settings->split_reasoning || !model->is_early_family);
    log_warnings(model);
    return model;
}

void served_model_destroy(struct served_model *model)
{
    if (!model) return;
    if (model->grammars) grammars_destroy(model->grammars);
    output_format_destroy((struct output_format *)model->output_format);
    if (model->chat) chat_template_destroy((struct chat_template *)model->chat);
    if (model->tokenizer) tokenizer_destroy((struct tokenizer *)model->tokenizer);
    free((struct token_text *)model->token_texts);
    json_object_put(model->label_names);
    free(model->adapters);
    id_list_free(&model->eos_ids);
    free(model);
}

/* Whether the tokenizer's eos_token is one that the model can put out, and `ids` lack. */
static bool adds_eos_id(const struct tokenizer *tokenizer, uint32_t vocabulary_size,
                        const struct id_list *ids, uint32_t *id)
{
    if (!tokenizer_eos_id(tokenizer, id) || *id >= vocabulary_size) return false;
    for (size_t i = 0; i < ids->count; i++)
        if (ids->ids[i] == *id) return false;
    return ids->count < MAX_EOS_IDS;
}

/* Fine-tuning for chat often changes the tokenizer's eos_token, and leaves config.json as it was. */
static void list_eos_ids(const struct served_model *model, const Lockstep__Worker__V1__Hello *hello,
                         struct id_list *out)
{
    uint32_t id;
    id_list_append(out, hello->eos_ids, hello->n_eos_ids);
    if (adds_eos_id(model->tokenizer, hello->vocabulary_size, out, &id)) id_list_push(out, id);
}

/* What a folder says of markers besides its chat template. It shapes grammars, and prompts with tools. */
static void write_markup(const struct chat_template *chat, const struct output_format *format,
                         struct buffer *out)
{
    chat_template_write_listed_controls(chat, out);
    buffer_append(out, output_format_folder_template(format));
}

/* Each part is preceded by its size, so that no two lists of parts read alike. */
static void hash_part(crypto_generichash_state *state, const void *data, uint64_t bytes)
{
    crypto_generichash_update(state, (const uint8_t *)&bytes, sizeof bytes);
    if (bytes > 0) crypto_generichash_update(state, data, bytes);
}

struct fingerprint served_model_fingerprint_with(const struct served_model *model,
                                                 const Lockstep__Worker__V1__Hello *hello,
                                                 struct weights_sum weights)
{
    uint8_t hash[FINGERPRINT_HASH_BYTES];
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, sizeof hash);
    hash_part(&state, hello->arithmetic.data, hello->arithmetic.len);
    hash_part(&state, hello->architecture.data, hello->architecture.len);
    hash_part(&state, (const uint64_t[]){weights.low, weights.high}, 2 * sizeof(uint64_t));
    struct id_list eos_ids = {0};
    /* Later workers have checked that their folder has the same ids, but it may list them in another order.
     */
    if (model->eos_ids.count)
        id_list_append(&eos_ids, model->eos_ids.ids, model->eos_ids.count);
    else
        list_eos_ids(model, hello, &eos_ids);
    hash_part(&state, eos_ids.ids, eos_ids.count * sizeof *eos_ids.ids);
    id_list_free(&eos_ids);
    hash_part(&state, tokenizer_digest(model->tokenizer), TOKENIZER_DIGEST_BYTES);
    const struct span chat = chat_template_identity(model->chat);
    hash_part(&state, chat.data, chat.size);
    const struct span format = output_format_identity(model->output_format);
    if (format.size > 0) hash_part(&state, format.data, format.size);
    struct buffer markup = {0};
    if (!model->is_early_family) write_markup(model->chat, model->output_format, &markup);
    if (markup.size > 0) hash_part(&state, markup.data, markup.size);
    buffer_free(&markup);
    crypto_generichash_final(&state, hash, sizeof hash);
    return fingerprint_of_hash(hash);
}

static bool differs(const char *folder, const char *what, struct error *err)
{
    const struct error how = *err;
    return error_set(err, ERROR_INVALID,
                     "%s: its %s differs from the served model's (%s); only the weights may change", folder,
                     what, how.message);
}

static bool check_eos_token(const struct served_model *model, const struct tokenizer *tokenizer,
                            const struct chat_template *chat, struct error *err)
{
    uint32_t id;
    const struct span token = chat_template_special_token(chat, "eos_token");
    /* Saving writes out a class's default, which is no change. */
    return span_equal(token, chat_template_special_token(model->chat, "eos_token")) ||
           !adds_eos_id(tokenizer, model->vocabulary_size, &model->eos_ids, &id) ||
           error_set(err, ERROR_INVALID, "\"%.*s\" ends no output now", SPAN_EXCERPT(token));
}

static bool check_markup(const struct served_model *model, const char *folder,
                         const struct tokenizer *tokenizer, const struct chat_template *chat,
                         struct error *err)
{
    static const char differ[] =
        "its response_template or chat_control_tokens differ from the served model's";
    const bool is_chosen = output_format_identity(model->output_format).size > 0;
    struct output_format *format =
        output_format_load(is_chosen ? "none" : "auto", folder, tokenizer, chat, err);
    if (!format) return false;
    struct buffer served = {0}, theirs = {0};
    write_markup(model->chat, model->output_format, &served);
    write_markup(chat, format, &theirs);
    const bool agrees = span_equal(buffer_span(&served), buffer_span(&theirs));
    buffer_free(&served);
    buffer_free(&theirs);
    output_format_destroy(format);
    if (!agrees && model->is_early_family) log_warning("%s: %s, which stay in use", folder, differ);
    return agrees || model->is_early_family ||
           error_set(err, ERROR_INVALID, "%s: %s; only the weights may change", folder, differ);
}

static bool check_template(const struct served_model *model, const char *folder,
                           const struct tokenizer *tokenizer, const struct chat_template *chat,
                           struct error *err)
{
    return (chat_template_means_the_same(chat, model->chat, err) || differs(folder, "chat template", err)) &&
           check_markup(model, folder, tokenizer, chat, err);
}

bool served_model_check_folder(const struct served_model *model, const char *folder, bool is_adapter,
                               struct error *err)
{
    if (!tokenizer_exists(folder)) return true;
    struct tokenizer *tokenizer = tokenizer_load(folder, err);
    if (!tokenizer) return false;
    struct chat_template *chat = chat_template_load(folder, tokenizer, err);
    const bool agrees =
        chat &&
        (tokenizer_means_the_same(tokenizer, model->tokenizer, err) || differs(folder, "tokenizer", err)) &&
        ((is_adapter && chat_template_source(chat).size == 0) ||
         check_template(model, folder, tokenizer, chat, err)) &&
        (check_eos_token(model, tokenizer, chat, err) || differs(folder, "eos_token", err));
    if (chat) chat_template_destroy(chat);
    tokenizer_destroy(tokenizer);
    return agrees;
}

static void list_token_texts(struct served_model *model)
{
    struct token_text *texts = NEW_ARRAY(struct token_text, model->vocabulary_size);
    for (uint32_t id = 0; id < model->vocabulary_size; id++) {
        const struct span piece = tokenizer_piece(model->tokenizer, id);
        texts[id] = (struct token_text){piece, tokenizer_is_special(model->tokenizer, id)};
        model->longest_piece_bytes = MAX(model->longest_piece_bytes, piece.size);
    }
    model->token_texts = texts;
}

static void copy_text(char *to, size_t bytes, struct span text)
{
    if (text.size) snprintf(to, bytes, "%.*s", (int)text.size, text.data);
}

void served_model_complete(struct served_model *model, const Lockstep__Worker__V1__Hello *hello,
                           struct weights_sum weights)
{
    served_model_set_fingerprint(model, served_model_fingerprint_with(model, hello, weights));
    copy_text(model->device, sizeof model->device, message_span(hello->device));
    copy_text(model->quantize, sizeof model->quantize, message_span(hello->quantize));
    copy_text(model->activations, sizeof model->activations, message_span(hello->activations));
    copy_text(model->stored_codes, sizeof model->stored_codes, message_span(hello->stored_codes));
    copy_text(model->dtype, sizeof model->dtype, message_span(hello->dtype));
    copy_text(model->kv_cache_type, sizeof model->kv_cache_type, message_span(hello->kv_cache_type));
    model->vocabulary_size = hello->vocabulary_size;
    model->context_tokens = hello->context_tokens;
    model->has_states = hello->states > 0;
    if (hello->sparsity.len == sizeof model->sparsity)
        memcpy(&model->sparsity, hello->sparsity.data, sizeof model->sparsity);
    if (hello->classifier.len == sizeof model->classifier)
        memcpy(&model->classifier, hello->classifier.data, sizeof model->classifier);
    model->has_bos = hello->bos_id_presence_case != 0;
    model->bos_id = hello->bos_id;
    list_eos_ids(model, hello, &model->eos_ids);
    list_token_texts(model);
    model->grammars = grammars_create(model->tokenizer, model->vocabulary_size);
    uint32_t id;
    if (output_format_reasoning_token(model->output_format, &id)) grammars_reserve_token(model->grammars, id);
}

bool served_model_matches(const struct served_model *model, struct fingerprint served,
                          const Lockstep__Worker__V1__Hello *hello, struct weights_sum weights,
                          struct error *err)
{
    const struct fingerprint theirs = served_model_fingerprint_with(model, hello, weights);
    if (strcmp(theirs.text, served.text) != 0)
        return error_set(
            err, ERROR_PRECONDITION,
            "the restarted workers have the fingerprint %s, not %s: the model's files or the device changed",
            theirs.text, served.text);
    if (hello->context_tokens < model->context_tokens)
        return error_set(err, ERROR_UNAVAILABLE,
                         "the restarted workers have room for a context of %u tokens, not %u",
                         hello->context_tokens, model->context_tokens);
    return true;
}
