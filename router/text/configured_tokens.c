#include "router/text/configured_tokens.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "router/text/loading.h"

struct token_list {
    const struct tokenizer_config *config;
    const struct json_object *vocabulary;
    struct json_object *tokens; /* Entries of added_tokens, in order, under key_of their content. */
    int64_t next_id;
    bool has_normalizer;
};

/* A key cannot hold NUL, but this spelling of one escapes it. */
static const char *key_of(struct json_object *token)
{
    return json_object_to_json_string(token_content(token));
}

static struct json_object *find(const struct token_list *list, struct json_object *token)
{
    return json_member(list->tokens, key_of(token));
}

static bool flag(const struct json_object *token, const char *name)
{
    if (json_member(token, name)) return json_object_get_boolean(json_member(token, name));
    return strcmp(name, "normalized") == 0 && !flag(token, "special");
}

static struct json_object *id_in_vocabulary(const struct token_list *list, struct json_object *token)
{
    const struct span content = json_span(token_content(token));
    return memchr(content.data, 0, content.size) ? NULL : json_member(list->vocabulary, content.data);
}

/* Takes the entry. One with the same content gives way, and leaves it its id and place. */
static void put(struct token_list *list, struct json_object *entry)
{
    const struct json_object *known = json_member(find(list, entry), "id");
    if (!known) known = id_in_vocabulary(list, entry);
    set_member(entry, "id", json_object_new_int64(known ? json_object_get_int64(known) : list->next_id++));
    set_member(list->tokens, key_of(entry), entry);
}

static void add(struct token_list *list, struct json_object *token, bool is_special)
{
    static const char *const flags[] = {"single_word", "lstrip", "rstrip"};
    const struct json_object *old = find(list, token);
    /* The library never forgets that a token was special. A class starts afresh, without the file's. */
    const bool was_special = old && !list->config->class && flag(old, "special");
    struct json_object *entry = new_object();
    set_member(entry, "content", json_object_get(token_content(token)));
    set_member(entry, "special", json_object_new_boolean(is_special || was_special));
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        set_member(entry, flags[i], json_object_new_boolean(flag(token, flags[i])));
    bool normalized = json_member(token, "normalized") ? flag(token, "normalized") : !is_special;
    /* Without a normalizer, the two files' quarrel over this flag is not worth another fingerprint. */
    if (old && !list->has_normalizer) normalized = flag(old, "normalized");
    set_member(entry, "normalized", json_object_new_boolean(normalized));
    put(list, entry);
}

static bool is_named(const struct token_list *list, struct json_object *token)
{
    json_object_object_foreach(list->config->named_tokens, name, named) {
        if (name && json_object_equal(token_content(named), token_content(token))) return true;
    }
    return false;
}

static int compare_ids(const void *first, const void *second)
{
    const int64_t a = json_object_get_int64(json_member(*(struct json_object *const *)first, "id"));
    const int64_t b = json_object_get_int64(json_member(*(struct json_object *const *)second, "id"));
    return (a > b) - (a < b);
}

/* `by_id` is laid out as added_tokens_decoder. Its ids decide only the order, and a name makes a token
 * special. */
static void add_all_listed(struct token_list *list, struct json_object *by_id)
{
    struct json_object *tokens = new_array();
    json_object_object_foreach(by_id, id, token) {
        if (!token_content(json_member(token, "content"))) continue;
        set_member(token, "id", json_object_new_int64(strtoll(id, NULL, 10)));
        append_item(tokens, json_object_get(token));
    }
    json_object_array_sort(tokens, compare_ids);
    for (size_t i = 0; i < json_object_array_length(tokens); i++) {
        struct json_object *next = json_object_array_get_idx(tokens, i);
        add(list, next, flag(next, "special") || is_named(list, next));
    }
    json_object_put(tokens);
}

static void file_under_id(struct json_object *by_id, struct json_object *id, struct json_object *token)
{
    set_member(by_id, json_object_to_json_string(id), token);
}

/* Before added_tokens_decoder there was added_tokens.json, which gives way to tokenizer.json. */
static void add_legacy(struct token_list *list, struct json_object *legacy_ids)
{
    struct json_object *by_id = new_object(), *extras = new_object();
    const struct tokenizer_config *config = list->config;
    for (size_t i = 0; !config->extras_are_legacy && i < json_object_array_length(config->extra_tokens); i++)
        set_member(extras, key_of(json_object_array_get_idx(config->extra_tokens, i)), NULL);
    json_object_object_foreach(legacy_ids, content, id) {
        struct json_object *token = new_object();
        set_member(token, "content", json_object_new_string(content));
        const bool is_extra = json_object_object_get_ex(extras, key_of(token), NULL);
        set_member(token, "special", json_object_new_boolean(is_extra || is_named(list, token)));
        file_under_id(by_id, id, token);
    }
    json_object_object_foreach(list->tokens, key, entry) {
        if (key) file_under_id(by_id, json_member(entry, "id"), json_object_get(entry));
    }
    add_all_listed(list, by_id);
    json_object_put(by_id);
    json_object_put(extras);
}

/* A class's default that the model has no row for could only make a text fail. One of a class that the file
 * overrules would give ids that neither of them gives. */
static bool is_idle_default(const struct token_list *list, const char *name, struct json_object *token)
{
    const struct json_object *model = list->config->model, *text_part = json_member(model, "text_config");
    const struct json_object *rows = json_member(text_part ? text_part : model, "vocab_size");
    if (!json_member(list->config->defaults, name)) return false;
    if (list->config->class_is_overruled) return true;
    return !find(list, token) && !id_in_vocabulary(list, token) && rows &&
           list->next_id >= json_object_get_int64(rows);
}

static void add_special(struct token_list *list, struct json_object *token)
{
    if (list->config->class && list->config->class->resets_special_tokens)
        add(list, token_content(token), true);
    else if (!find(list, token))
        add(list, token, true);
}

static void add_markers(struct token_list *list)
{
    for (size_t i = 0; i < json_object_array_length(list->config->markers); i++) {
        struct json_object *marker = json_object_array_get_idx(list->config->markers, i);
        if (!find(list, marker)) add(list, marker, flag(marker, "special"));
    }
}

static void add_all_special(struct token_list *list)
{
    json_object_object_foreach(list->config->named_tokens, name, token) {
        if (!is_idle_default(list, name, token)) add_special(list, token);
    }
    if (list->config->markers && list->config->extras_are_legacy) {
        add_markers(list);
        return;
    }
    for (size_t i = 0; i < json_object_array_length(list->config->extra_tokens); i++)
        add_special(list, json_object_array_get_idx(list->config->extra_tokens, i));
}

static bool is_well_formed(const struct json_object *entries)
{
    if (!json_object_is_type(entries, json_type_array)) return !entries;
    for (size_t i = 0; i < json_object_array_length(entries); i++)
        if (!json_object_is_type(json_member(json_object_array_get_idx(entries, i), "content"),
                                 json_type_string))
            return false;
    return true;
}

/* How many of the tokens are in `by_id`, or special for another reason that transformers sees. */
static size_t count_configured(const struct token_list *list, struct json_object *by_id)
{
    struct token_list alone = *list;
    alone.tokens = new_object();
    add_all_listed(&alone, by_id);
    add_all_special(&alone);
    const size_t count = (size_t)json_object_object_length(alone.tokens);
    json_object_put(alone.tokens);
    return count;
}

static size_t write_list(const struct token_list *list, struct json_object *file)
{
    struct json_object *entries = new_array();
    json_object_object_foreach(list->tokens, key, entry) {
        if (key) append_item(entries, json_object_get(entry));
    }
    set_member(file, "added_tokens", entries);
    return json_object_array_length(entries);
}

bool configured_tokens_add(struct json_object *file, const struct tokenizer_config *config,
                           struct json_object *legacy_ids)
{
    const struct json_object *entries = json_member(file, "added_tokens");
    const struct json_object *vocabulary = json_member(json_member(file, "model"), "vocab");
    if (!json_object_is_type(vocabulary, json_type_object) || !is_well_formed(entries)) return true;
    struct token_list list = {config, vocabulary, new_object(), json_object_object_length(vocabulary),
                              json_member(file, "normalizer") != NULL};
    for (size_t i = 0; entries && i < json_object_array_length(entries); i++)
        if (token_content(json_object_array_get_idx(entries, i)))
            put(&list, json_object_get(json_object_array_get_idx(entries, i)));

    struct json_object *by_id = json_member(config->settings, "added_tokens_decoder"), *none = new_object();
    const bool is_listed = json_object_is_type(by_id, json_type_object);
    if (is_listed)
        add_all_listed(&list, by_id);
    else
        add_legacy(&list, legacy_ids ? legacy_ids : none);
    add_all_special(&list);
    const size_t count = write_list(&list, file);
    const bool agrees = !is_listed || !config->class || count_configured(&list, by_id) >= count;
    json_object_put(list.tokens);
    json_object_put(none);
    return agrees;
}

int64_t configured_token_id(const struct json_object *file, const struct tokenizer_config *config,
                            const char *name)
{
    struct json_object *content = token_content(json_member(config->named_tokens, name));
    const struct json_object *entries = json_member(file, "added_tokens");
    if (!content || !json_object_is_type(entries, json_type_array)) return -1;
    for (size_t i = 0; i < json_object_array_length(entries); i++) {
        const struct json_object *entry = json_object_array_get_idx(entries, i);
        if (json_object_equal(json_member(entry, "content"), content))
            return json_object_get_int64(json_member(entry, "id"));
    }
    return -1;
}
