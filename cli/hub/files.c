#include "cli/hub/files.h"

#include <fnmatch.h>

#include "common/json.h"
#include "common/numbers.h"

enum { MAX_CONFIG_VERSIONS = 16 };

const char *const model_weight_files[] = {"model.safetensors", "model.safetensors.index.json",
                                          "pytorch_model.bin", "pytorch_model.bin.index.json", NULL};
const char *const adapter_weight_files[] = {"adapter_model.safetensors", "adapter_model.bin", NULL};

static bool require(struct snapshot *snapshot, const char *name, struct error *err)
{
    return snapshot_fetch(snapshot, name, err) &&
           (snapshot_has(snapshot, name) || snapshot_lacks(snapshot, name, err));
}

/* `what` is the place in the model's files that gave the name. */
static bool require_named(struct snapshot *snapshot, struct json_object *name, const char *what,
                          struct error *err)
{
    if (is_plain_path(json_span(name))) return require(snapshot, json_object_get_string(name), err);
    return error_set(err, ERROR_UNSUPPORTED, "%s: %.*s is not a plain file name", what,
                     SPAN_EXCERPT(json_span(name)));
}

/* NULL if the file is absent or unreadable. The loader reports the second, in its own words. */
static struct json_object *peek(const struct snapshot *snapshot, const char *name)
{
    struct error ignored;
    return snapshot_read_json(snapshot, name, &ignored);
}

/* The loader may read one of the files that config.json lists in its place. */
static bool fetch_other_configs(struct snapshot *snapshot, struct error *err)
{
    struct json_object *config = peek(snapshot, "config.json");
    const struct json_object *names = json_member(config, "configuration_files");
    const size_t count = json_object_is_type(names, json_type_array) ? json_object_array_length(names) : 0;
    bool ok = true;
    for (size_t i = 0; ok && i < MIN(count, MAX_CONFIG_VERSIONS); i++) {
        const struct span name = json_span(json_object_array_get_idx(names, i));
        if (is_plain_path(name) && fnmatch("config.*.json", name.data, FNM_PATHNAME) == 0)
            ok = snapshot_fetch(snapshot, name.data, err);
    }
    json_object_put(config);
    return ok;
}

static bool fetch_vocabulary(struct snapshot *snapshot, bool draft, struct error *err)
{
    if (!snapshot_fetch(snapshot, "tokenizer.json", err)) return false;
    if (snapshot_has(snapshot, "tokenizer.json") || draft) return true;
    if (!snapshot_fetch(snapshot, "vocab.json", err)) return false;
    if (snapshot_has(snapshot, "vocab.json")) return require(snapshot, "merges.txt", err);
    return snapshot_fetch(snapshot, "tokenizer.model", err);
}

static bool fetch_tokenizer(struct snapshot *snapshot, bool draft, struct error *err)
{
    if (!fetch_vocabulary(snapshot, draft, err) || !snapshot_fetch(snapshot, "tokenizer_config.json", err) ||
        !snapshot_fetch(snapshot, "special_tokens_map.json", err))
        return false;
    struct json_object *settings = peek(snapshot, "tokenizer_config.json");
    const bool ok = (json_member(settings, "added_tokens_decoder") ||
                     snapshot_fetch(snapshot, "added_tokens.json", err)) &&
                    snapshot_fetch(snapshot, "chat_template.jinja", err) &&
                    snapshot_fetch_folder(snapshot, "additional_chat_templates", ".jinja", err);
    json_object_put(settings);
    return ok;
}

static bool fetch_listed_shards(struct snapshot *snapshot, const char *index_name,
                                struct json_object *weight_map, struct error *err)
{
    if (!json_object_is_type(weight_map, json_type_object))
        return error_set(err, ERROR_UNSUPPORTED, "%s: has no weight_map", index_name);
    json_object_object_foreach(weight_map, tensor, shard) {
        (void)tensor;
        if (!require_named(snapshot, shard, index_name, err)) return false;
    }
    return true;
}

static bool fetch_any_shards(struct snapshot *snapshot, const char *name, struct error *err)
{
    if (fnmatch("*.json", name, 0) != 0) return true;
    struct json_object *index = snapshot_read_json(snapshot, name, err);
    const bool ok = index && fetch_listed_shards(snapshot, name, json_member(index, "weight_map"), err);
    json_object_put(index);
    return ok;
}

/* Fetches the first of those files that there is. */
static bool fetch_first(struct snapshot *snapshot, const char *const *names, struct error *err)
{
    for (; *names; names++) {
        if (!snapshot_fetch(snapshot, *names, err)) return false;
        if (snapshot_has(snapshot, *names)) return fetch_any_shards(snapshot, *names, err);
    }
    return true;
}

static bool require_any(const struct snapshot *snapshot, const char *const *names, const char *what,
                        struct error *err)
{
    while (*names && !snapshot_has(snapshot, *names)) names++;
    return *names || snapshot_lacks(snapshot, what, err);
}

static bool fetch_weights(struct snapshot *snapshot, bool required, struct error *err)
{
    struct json_object *config = peek(snapshot, "config.json"),
                       *named = json_member(config, "transformers_weights");
    const bool ok = named
                        ? require_named(snapshot, named, "config.json: transformers_weights", err) &&
                              fetch_any_shards(snapshot, json_object_get_string(named), err)
                        : fetch_first(snapshot, model_weight_files, err) &&
                              (!required || require_any(snapshot, model_weight_files,
                                                        "weights as safetensors or pytorch_model.bin", err));
    json_object_put(config);
    return ok;
}

static bool require_adapter_weights(const struct snapshot *snapshot, struct error *err)
{
    return require_any(snapshot, adapter_weight_files, "adapter_model.safetensors or adapter_model.bin", err);
}

/* An adapter may come with any of a model's files. With a model's weights, its own may have been merged. */
static bool fetch_adapter_as_model(struct snapshot *snapshot, struct error *err)
{
    struct error ignored;
    const bool may_have_model = snapshot_has(snapshot, "config.json");
    return (!may_have_model || fetch_weights(snapshot, false, err)) &&
           fetch_first(snapshot, adapter_weight_files, err) &&
           (require_adapter_weights(snapshot, err) ||
            (may_have_model && fetch_weights(snapshot, true, &ignored)));
}

static bool fetch_model(struct snapshot *snapshot, struct error *err)
{
    static const char *const configs[] = {"config.json", "adapter_config.json", NULL};
    static const char *const vocabularies[] = {"tokenizer.json", "vocab.json", "tokenizer.model", NULL};
    if (!snapshot_fetch(snapshot, configs[0], err) ||
        (!snapshot_has(snapshot, configs[0]) && !snapshot_fetch(snapshot, configs[1], err)) ||
        !require_any(snapshot, configs, configs[0], err) || !fetch_other_configs(snapshot, err) ||
        !fetch_tokenizer(snapshot, false, err) || !snapshot_fetch(snapshot, "generation_config.json", err) ||
        !snapshot_fetch(snapshot, "adapter_config.json", err))
        return false;
    if (snapshot_has(snapshot, "adapter_config.json")) return fetch_adapter_as_model(snapshot, err);
    return require_any(snapshot, vocabularies, "tokenizer.json, vocab.json or tokenizer.model", err) &&
           fetch_weights(snapshot, true, err);
}

bool files_fetch(struct snapshot *snapshot, enum hub_kind kind, struct error *err)
{
    if (kind == HUB_MODEL) return fetch_model(snapshot, err);
    if (kind == HUB_ADAPTER)
        return require(snapshot, "adapter_config.json", err) &&
               fetch_first(snapshot, adapter_weight_files, err) && require_adapter_weights(snapshot, err);
    return require(snapshot, "config.json", err) && fetch_other_configs(snapshot, err) &&
           fetch_tokenizer(snapshot, true, err) && snapshot_fetch(snapshot, "generation_config.json", err) &&
           fetch_weights(snapshot, true, err);
}
