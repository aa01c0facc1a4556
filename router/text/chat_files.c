#include "router/text/chat_files.h"

#include "common/file.h"
#include "common/memory.h"
#include "common/utf8.h"
#include "router/text/loading.h"
#include "router/text/tokenizer_config.h"

static const char config_name[] = "tokenizer_config.json";

static void add_spellings(struct json_object *spellings, struct json_object *tokens, bool overrides)
{
    if (!json_object_is_type(tokens, json_type_object)) return;
    json_object_object_foreach(tokens, key, token) {
        if (key_names_token(key) && token_content(token) && (overrides || !json_member(spellings, key)))
            set_member(spellings, key, json_object_get(token_content(token)));
    }
}

static void list_tokens(struct chat_files *files, const struct tokenizer_config *config)
{
    json_object_object_foreach(config->named_tokens, name, token) {
        set_member(files->special_tokens, name, json_object_get(token_content(token)));
    }
    add_spellings(files->written_tokens, config->settings, true);
    add_spellings(files->written_tokens, json_member(config->settings, "extra_special_tokens"), true);
    add_spellings(files->written_tokens, config->token_map,
                  !json_member(config->settings, "added_tokens_decoder"));
}

static bool set_source(struct chat_files *files, enum chat_purpose purpose, struct json_object *source,
                       struct error *err)
{
    if (!json_object_is_type(source, json_type_string) || !utf8_valid(json_span(source)))
        return error_set(err, ERROR_INVALID, "must be a string, or a list of names and templates");
    buffer_truncate(&files->sources[purpose], 0);
    buffer_append(&files->sources[purpose], json_span(source));
    files->file_names[purpose] = config_name;
    return true;
}

static bool set_named_source(struct chat_files *files, struct span name, struct json_object *source,
                             struct error *err)
{
    if (span_is(name, "default")) return set_source(files, CHAT_DEFAULT, source, err);
    return !span_is(name, "tool_use") || set_source(files, CHAT_TOOL_USE, source, err);
}

static bool read_configured(struct chat_files *files, struct json_object *configured, struct error *err)
{
    if (json_object_is_type(configured, json_type_object)) {
        json_object_object_foreach(configured, name, source) {
            if (!set_named_source(files, span_of(name), source, err)) return false;
        }
        return true;
    }
    if (!json_object_is_type(configured, json_type_array))
        return set_source(files, CHAT_DEFAULT, configured, err);
    for (size_t i = 0; i < json_object_array_length(configured); i++) {
        const struct json_object *entry = json_object_array_get_idx(configured, i);
        if (!set_named_source(files, json_span(json_member(entry, "name")), json_member(entry, "template"),
                              err))
            return false;
    }
    return true;
}

static bool read_template_file(struct chat_files *files, enum chat_purpose purpose, const char *folder,
                               const char *name, struct error *err)
{
    char *path = string_format("%s/%s", folder, name);
    const bool exists = !files->file_names[purpose] && file_exists(path);
    if (exists) files->file_names[purpose] = name;
    const bool ok = !exists || read_model_text(path, &files->sources[purpose], err);
    free(path);
    return ok;
}

static bool read_templates(struct chat_files *files, const char *folder, const struct json_object *config,
                           struct error *err)
{
    if (!read_template_file(files, CHAT_DEFAULT, folder, "additional_chat_templates/default.jinja", err) ||
        !read_template_file(files, CHAT_DEFAULT, folder, "chat_template.jinja", err) ||
        !read_template_file(files, CHAT_TOOL_USE, folder, "additional_chat_templates/tool_use.jinja", err))
        return false;
    struct json_object *configured = json_member(config, "chat_template");
    if (!configured || files->file_names[CHAT_DEFAULT] || files->file_names[CHAT_TOOL_USE]) return true;
    return read_configured(files, configured, err) ||
           error_prefix(err, "%s/%s: chat_template", folder, config_name);
}

bool chat_files_read(struct chat_files *files, const char *folder, struct error *err)
{
    struct tokenizer_config config;
    const bool ok =
        tokenizer_config_read(&config, folder, err) && read_templates(files, folder, config.settings, err);
    files->special_tokens = new_object();
    files->written_tokens = new_object();
    list_tokens(files, &config);
    struct json_object *listed = json_member(config.settings, "chat_control_tokens");
    if (json_object_is_type(listed, json_type_array)) files->control_tokens = json_object_get(listed);
    tokenizer_config_free(&config);
    return ok;
}

void chat_files_free(struct chat_files *files)
{
    for (size_t i = 0; i < CHAT_PURPOSES; i++) buffer_free(&files->sources[i]);
    json_object_put(files->special_tokens);
    json_object_put(files->written_tokens);
    json_object_put(files->control_tokens);
}
