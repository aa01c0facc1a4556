/* Chooses a model's format. */
#include "common/file.h"
#include "common/log.h"
#include "common/memory.h"
#include "router/output/format_parts.h"
#include "router/text/loading.h"

enum { MAX_TEMPLATE_FILE_BYTES = 1 << 20 };

struct model_text {
    const struct tokenizer *tokenizer;
    const struct chat_template *chat;
};

static void add_token(struct output_format *format, struct span text, uint32_t id)
{
    for (size_t i = 0; i < format->token_count; i++)
        if (format->tokens[i].id == id) return;
    RESERVE(format->tokens, format->token_capacity, format->token_count + 1);
    format->tokens[format->token_count++] = (struct schema_token){text, id};
}

static void add_tokens_of_text(struct output_format *format, const struct tokenizer *tokenizer,
                               struct span text)
{
    const struct encode_options options = {.parse_special_tokens = true};
    struct id_list ids = {0};
    struct error ignored;
    const bool ok = tokenizer_encode(tokenizer, text, options, &ids, &ignored);
    for (size_t i = 0; ok && i < ids.count; i++) {
        const struct span piece = tokenizer_piece(tokenizer, ids.ids[i]);
        if (piece.size > 0 && response_template_is_control(format->template, ids.ids[i]))
            add_token(format, piece, ids.ids[i]);
    }
    id_list_free(&ids);
}

/* Finds the control tokens in all strings of a part of the definition. */
static void add_tokens(struct output_format *format, const struct tokenizer *tokenizer,
                       struct json_object *part)
{
    if (json_object_is_type(part, json_type_string)) {
        add_tokens_of_text(format, tokenizer, json_span(part));
    } else if (json_object_is_type(part, json_type_array)) {
        for (size_t i = 0; i < json_object_array_length(part); i++)
            add_tokens(format, tokenizer, json_object_array_get_idx(part, i));
    } else if (json_object_is_type(part, json_type_object)) {
        json_object_object_foreach(part, key, member) {
            if (strcmp(key, "ebnf") != 0) add_tokens(format, tokenizer, member);
        }
    }
}

static bool shows_reasoning(const struct json_object *definition, const struct chat_template *chat)
{
    const struct json_object *reasoning = json_member(definition, "reasoning");
    struct span open = json_span(json_member(reasoning, "open"));
    /* A template's source may spell a newline with an escape. */
    while (open.size > 0 && open.data[open.size - 1] == '\n') open.size--;
    return open.size > 0 && chat_template_spells(chat, open);
}

static void find_spellings(struct output_format *format, const struct tokenizer *tokenizer)
{
    if (response_template_has_reasoning(format->template))
        format->reasoning = json_member(format->definition, "reasoning");
    if (response_template_has_calls(format->template))
        format->calls = json_member(format->definition, "calls");
    format->answer_open = json_member(format->definition, "answer_open");
    format->opens_reasoning = format->opens_reasoning && format->reasoning;
    add_tokens(format, tokenizer, format->reasoning);
    add_tokens(format, tokenizer, format->calls);
    add_tokens(format, tokenizer, format->answer_open);
}

static bool use_builtin(struct output_format *format, struct model_text model, struct error *err)
{
    struct json_object *spec = json_member(format->definition, "response_template");
    format_add_anchor(format->definition, model.tokenizer, model.chat);
    /* Models with and without reasoning share a way to call tools. */
    format->opens_reasoning =
        !json_member(format->definition, "calls") || shows_reasoning(format->definition, model.chat);
    if (!format->opens_reasoning) json_object_object_del(json_member(spec, "fields"), "reasoning_content");
    format->template = response_template_create(spec, model.tokenizer, model.chat, err);
    return format->template || error_prefix(err, "the output format %s", format->name);
}

/* Reads by `spec`, and takes the grammar from the format that the chat template calls for. */
static bool use_template(struct output_format *format, struct json_object *spec, struct model_text model,
                         struct error *err)
{
    format->template = response_template_create(spec, model.tokenizer, model.chat, err);
    if (!format->template) return false;
    format->is_foreign = true;
    format->name = "custom";
    format->definition = builtin_format_of(model.chat, &format->name);
    if (!format->definition) format->definition = new_object();
    format_add_literals(format->definition, spec);
    format->opens_reasoning = shows_reasoning(format->definition, model.chat);
    return true;
}

static bool use_file(struct output_format *format, const char *path, struct model_text model,
                     struct error *err)
{
    if (!file_exists(path))
        return error_set(err, ERROR_INVALID, "%.100s is neither a file nor one of auto, none, %s", path,
                         output_format_names());
    struct buffer text = {0};
    bool ok = file_read_text(path, MAX_TEMPLATE_FILE_BYTES, &text, err);
    struct json_object *spec = ok ? json_parse_object(buffer_span(&text), err) : NULL;
    ok = ok && ((spec && use_template(format, spec, model, err)) || error_prefix(err, "%s", path));
    if (ok) json_write_source(&format->identity, buffer_span(&text));
    json_object_put(spec);
    buffer_free(&text);
    return ok;
}

/* Few folders have one, and their settings can be a megabyte, so a search comes before the parser. */
static struct json_object *read_settings_with_template(const char *folder)
{
    static const char key[] = "\"response_template\"";
    char *path = string_format("%s/tokenizer_config.json", folder);
    struct buffer text = {0};
    struct error ignored; /* The tokenizer has read this file, or done without. */
    const bool has_key = read_model_text(path, &text, &ignored) &&
                         memmem(buffer_span(&text).data, text.size, key, strlen(key));
    buffer_free(&text);
    free(path);
    return has_key ? json_read_object(folder, "tokenizer_config.json", &ignored) : NULL;
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* transformers sorts the keys when it saves a folder. */
static void write_sorted(struct json_object *value, struct buffer *out)
{
    if (!json_object_is_type(value, json_type_object)) {
        buffer_append_string(out, json_object_to_json_string_ext(value, JSON_C_TO_STRING_PLAIN));
        return;
    }
    const char **keys = NEW_ARRAY(const char *, (size_t)json_object_object_length(value));
    size_t count = 0;
    json_object_object_foreach(value, key, member) {
        if (member) keys[count++] = key;
    }
    qsort(keys, count, sizeof *keys, compare_keys);
    buffer_append_byte(out, '{');
    for (size_t i = 0; i < count; i++) {
        json_write_string(out, span_of(keys[i]));
        write_sorted(json_member(value, keys[i]), out);
    }
    buffer_append_byte(out, '}');
    free(keys);
}

static bool use_folder(struct output_format *format, const char *folder, struct model_text model,
                       struct error *err)
{
    struct json_object *settings = read_settings_with_template(folder);
    struct json_object *spec = json_member(settings, "response_template");
    struct error why_not;
    if (spec && !use_template(format, spec, model, &why_not))
        log_warning("%s/tokenizer_config.json: its response_template is not used: %s", folder,
                    why_not.message);
    if (format->template) write_sorted(spec, &format->folder_template);
    json_object_put(settings);
    if (format->template) return true;
    format->definition = builtin_format_of(model.chat, &format->name);
    return !format->definition || use_builtin(format, model, err);
}

static bool use_chosen(struct output_format *format, const char *chosen, struct model_text model,
                       struct error *err)
{
    format->definition = builtin_format_named(chosen, &format->name);
    if (!format->definition && strcmp(chosen, "none") != 0) return use_file(format, chosen, model, err);
    buffer_append_string(&format->identity, chosen);
    return !format->definition || use_builtin(format, model, err);
}

struct output_format *output_format_load(const char *chosen, const char *folder,
                                         const struct tokenizer *tokenizer, const struct chat_template *chat,
                                         struct error *err)
{
    const struct model_text model = {tokenizer, chat};
    struct output_format *format = NEW(struct output_format);
    format->name = "none";
    format->turns = turn_cache_create();
    const bool ok = strcmp(chosen, "auto") == 0
                        ? use_folder(format, folder, model, err)
                        : use_chosen(format, chosen, model, err) || error_prefix(err, "--output-format");
    if (!ok) {
        output_format_destroy(format);
        return NULL;
    }
    if (format->template) find_spellings(format, tokenizer);
    return format;
}

void output_format_destroy(struct output_format *format)
{
    if (!format) return;
    response_template_destroy(format->template);
    json_object_put(format->definition);
    buffer_free(&format->identity);
    buffer_free(&format->folder_template);
    turn_cache_destroy(format->turns);
    free(format->tokens);
    free(format);
}

const char *output_format_name(const struct output_format *format)
{
    return format->name;
}

const struct response_template *output_format_template(const struct output_format *format)
{
    return format->template;
}

struct span output_format_identity(const struct output_format *format)
{
    return buffer_span(&format->identity);
}

struct span output_format_folder_template(const struct output_format *format)
{
    return buffer_span(&format->folder_template);
}

bool output_format_tells_calls_from_json(const struct output_format *format)
{
    return !format->is_foreign && !json_member(format->calls, "opens_turn");
}

bool output_format_reasoning_token(const struct output_format *format, uint32_t *id)
{
    const struct span open = json_span(json_member(format->reasoning, "open"));
    for (size_t i = 0; i < format->token_count; i++) {
        *id = format->tokens[i].id;
        if (span_starts_with(open, format->tokens[i].text)) return true;
    }
    return false;
}
