/* The fields that become tokens: ids and text. */
#include "common/message.h"
#include "common/numbers.h"
#include "common/utf8.h"
#include "router/request/fields.h"
#include "router/request/truncation.h"

bool check_utf8(struct span text, const char *path, struct error *err)
{
    return utf8_valid(text) || error_set(err, ERROR_INVALID, "%s: not valid UTF-8", path);
}

bool check_ids(const struct served_model *model, const uint32_t *ids, size_t count, const char *path,
               struct error *err)
{
    for (size_t i = 0; i < count; i++)
        if (ids[i] >= model->vocabulary_size)
            return error_set(err, ERROR_INVALID, "%s: id %u at index %zu is outside the vocabulary of %u",
                             path, ids[i], i, model->vocabulary_size);
    return true;
}

bool read_ids(const struct served_model *model, const uint32_t *ids, size_t count, size_t most,
              const char *path, struct arena *arena, struct ids *out, struct error *err)
{
    if (count > most)
        return error_set(err, ERROR_INVALID, "%s: %zu tokens, but the limit is %zu", path, count, most);
    if (!check_ids(model, ids, count, path, err)) return false;
    *out = ids_copy(ids, count, arena);
    return true;
}

static bool encode_text(const struct served_model *model, struct span text, struct encode_options options,
                        const char *path, struct id_list *out, struct error *err)
{
    if (!check_utf8(text, "text", err)) return error_within(err, "%s", path);
    return tokenizer_encode(model->tokenizer, text, options, out, err) || error_prefix(err, "%s", path);
}

static bool encode_prompt(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                          struct encode_options options, struct span tools_json, struct tokenized *out,
                          struct error *err)
{
    options.parse_special_tokens = prompt->parse_special_tokens_presence_case
                                       ? prompt->parse_special_tokens
                                       : prompt->kind_case == LOCKSTEP__V1__PROMPT__KIND_TEXT;
    switch (prompt->kind_case) {
    case LOCKSTEP__V1__PROMPT__KIND_TEXT:
        return encode_text(model, message_span(prompt->text), options, "prompt", &out->ids, err);
    case LOCKSTEP__V1__PROMPT__KIND_TOKEN_IDS:
        if (!check_ids(model, prompt->token_ids->ids, prompt->token_ids->n_ids, "prompt.token_ids", err))
            return false;
        id_list_append(&out->ids, prompt->token_ids->ids, prompt->token_ids->n_ids);
        return true;
    case LOCKSTEP__V1__PROMPT__KIND_CHAT:
        return read_chat(model, prompt->chat, options, tools_json, out, err);
    default: return true;
    }
}

static bool refuse_long_prompt(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                               const char *how_many, size_t count, struct error *err)
{
    const char *path = prompt->kind_case == LOCKSTEP__V1__PROMPT__KIND_CHAT ? "prompt.chat" : "prompt";
    return error_set(err, ERROR_INVALID,
                     "%s: " CONTEXT_EXCEEDED " %u tokens, but the prompt has %s%zu tokens", path,
                     model->context_tokens, how_many, count);
}

bool read_prompt(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                 struct prompt_options options, struct tokenized *out, struct error *err)
{
    struct truncation truncation;
    if (!prompt) return true;
    if (!read_truncation(model, prompt, options.output_tokens, &truncation, err)) return false;
    bool passed_limit = false;
    const struct encode_options encoding = {
        .add_special_tokens = !options.bare,
        .token_limit =
            options.must_fit && truncation.kept_tokens > model->context_tokens ? model->context_tokens : 0,
        .passed_limit = &passed_limit,
    };
    if (!encode_prompt(model, prompt, encoding, options.tools_json, out, err))
        return passed_limit && refuse_long_prompt(model, prompt, "more than ", model->context_tokens, err);
    const bool has_added_tokens = prompt->kind_case == LOCKSTEP__V1__PROMPT__KIND_TEXT && !options.bare;
    out->was_cut = truncate_prompt(&out->ids, truncation, has_added_tokens ? model->tokenizer : NULL);
    return !options.must_fit || out->ids.count <= model->context_tokens ||
           refuse_long_prompt(model, prompt, "", out->ids.count, err);
}

static bool append_continuation(const struct served_model *model,
                                const Lockstep__V1__Continuation *continuation, uint32_t most,
                                const char *path, struct id_list *out, struct error *err)
{
    if (!continuation) return true;
    if (continuation->kind_case == LOCKSTEP__V1__CONTINUATION__KIND_TOKEN_IDS) {
        const Lockstep__V1__TokenIds *list = continuation->token_ids;
        if (!check_ids(model, list->ids, list->n_ids, "token_ids", err)) return error_within(err, "%s", path);
        id_list_append(out, list->ids, list->n_ids);
    } else if (continuation->kind_case == LOCKSTEP__V1__CONTINUATION__KIND_TEXT) {
        const struct span text = message_span(continuation->text);
        const struct encode_options options = {.parse_special_tokens = true, .token_limit = MAX(most, 1)};
        return encode_text(model, text, options, path, out, err);
    }
    return true;
}

bool read_continuation(const struct served_model *model, const Lockstep__V1__Continuation *continuation,
                       uint32_t most, const char *path, struct arena *arena, struct ids *out,
                       struct error *err)
{
    struct id_list tokens = {0};
    bool ok = append_continuation(model, continuation, most, path, &tokens, err);
    if (ok && tokens.count == 0) ok = error_set(err, ERROR_INVALID, "%s: needs at least one token", path);
    if (ok && tokens.count > most)
        ok = error_set(err, ERROR_INVALID, "%s: %zu tokens, but there is room for %u", path, tokens.count,
                       most);
    ok = ok && read_ids(model, tokens.ids, tokens.count, most, path, arena, out, err);
    id_list_free(&tokens);
    return ok;
}
