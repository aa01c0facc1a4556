#include "router/text/tokenizer_config.h"

#include "common/numbers.h"
#include "router/text/loading.h"

struct json_object *token_content(struct json_object *token)
{
    struct json_object *content = json_member(token, "content") ? json_member(token, "content") : token;
    return json_span(content).size > 0 ? content : NULL;
}

bool key_names_token(const char *key)
{
    const size_t size = strlen(key), suffix_size = strlen("_token");
    return size > suffix_size && strcmp(key + size - suffix_size, "_token") == 0;
}

static bool read_optional(const char *folder, const char *name, struct json_object **out, struct error *err)
{
    *out = json_read_object(folder, name, err);
    return *out || err->kind == ERROR_NOT_FOUND;
}

/* The map is the older file, and counts only beside a configuration of its own age. */
static struct json_object *current_map(const struct tokenizer_config *config)
{
    return json_member(config->settings, "added_tokens_decoder") ? NULL : config->token_map;
}

/* A null counts too: it takes a token away. */
static void copy_named(struct json_object *to, struct json_object *from, bool takes_any_key)
{
    if (!json_object_is_type(from, json_type_object)) return;
    json_object_object_foreach(from, key, token) {
        if (takes_any_key || key_names_token(key)) set_member(to, key, json_object_get(token));
    }
}

static void add_default(struct tokenizer_config *config, struct json_object *given, const char *name,
                        const char *spelling)
{
    if (!spelling || json_object_object_get_ex(given, name, NULL)) return;
    set_member(given, name, json_object_new_string(spelling));
    set_member(config->defaults, name, json_object_new_string(spelling));
}

static void keep_named(struct tokenizer_config *config, const char *name, struct json_object *token)
{
    if (token_content(token)) set_member(config->named_tokens, name, json_object_get(token));
}

static void name_tokens(struct tokenizer_config *config)
{
    static const char *const first[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    struct json_object *given = new_object();
    copy_named(given, config->settings, false);
    copy_named(given, json_member(config->settings, "model_specific_special_tokens"), true);
    copy_named(given, json_member(config->settings, "extra_special_tokens"), true);
    copy_named(given, current_map(config), false);
    copy_named(given, json_member(current_map(config), "extra_special_tokens"), true);
    if (config->class) {
        add_default(config, given, "bos_token", config->class->bos_token);
        add_default(config, given, "eos_token", config->class->eos_token);
        add_default(config, given, "unk_token", config->class->unk_token);
        add_default(config, given, "pad_token", config->class->pad_token);
        add_default(config, given, "mask_token", config->class->mask_token);
    }
    for (size_t i = 0; i < COUNT_OF(first); i++) keep_named(config, first[i], json_member(given, first[i]));
    json_object_object_foreach(given, name, token) {
        keep_named(config, name, token);
    }
    json_object_put(given);
}

static bool append_list(struct json_object *to, struct json_object *list)
{
    if (!json_object_is_type(list, json_type_array)) return false;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        struct json_object *token = json_object_array_get_idx(list, i);
        if (token_content(token)) append_item(to, json_object_get(token));
    }
    return true;
}

/* Version 5 renamed additional_special_tokens, and reads the old name only where the new one is absent. */
static void list_extra_tokens(struct tokenizer_config *config)
{
    struct json_object *list = config->extra_tokens, *map = current_map(config), *configured;
    if (!json_object_object_get_ex(config->settings, "extra_special_tokens", &configured))
        configured = json_member(config->settings, "additional_special_tokens");
    bool has_list = append_list(list, configured);
    has_list |= append_list(list, json_member(map, "extra_special_tokens"));
    config->extras_are_legacy = !has_list;
    if (!has_list) append_list(list, json_member(map, "additional_special_tokens"));
}

static void choose_class(struct tokenizer_config *config)
{
    config->named_class = json_span(json_member(config->settings, "tokenizer_class"));
    if (config->named_class.size == 0)
        config->named_class = json_span(json_member(config->model, "tokenizer_class"));
    config->chosen_class =
        tokenizer_class_choose(json_span(json_member(config->model, "model_type")), config->named_class);
    config->class = tokenizer_class_find(config->chosen_class);
}

bool tokenizer_config_read(struct tokenizer_config *config, const char *folder, struct error *err)
{
    *config = (struct tokenizer_config){
        .named_tokens = new_object(), .defaults = new_object(), .extra_tokens = new_array()};
    if (!read_optional(folder, "tokenizer_config.json", &config->settings, err) ||
        !read_optional(folder, "special_tokens_map.json", &config->token_map, err))
        return false;
    struct error for_the_workers_to_report;
    config->model = json_read_object(folder, "config.json", &for_the_workers_to_report);
    choose_class(config);
    name_tokens(config);
    list_extra_tokens(config);
    return true;
}

void tokenizer_config_adopt_class(struct tokenizer_config *config, const struct tokenizer_class *class)
{
    config->class = class;
    json_object_put(config->named_tokens);
    config->named_tokens = new_object();
    name_tokens(config);
}

void tokenizer_config_free(struct tokenizer_config *config)
{
    json_object_put(config->settings);
    json_object_put(config->token_map);
    json_object_put(config->model);
    json_object_put(config->named_tokens);
    json_object_put(config->defaults);
    json_object_put(config->extra_tokens);
    json_object_put(config->markers);
}
