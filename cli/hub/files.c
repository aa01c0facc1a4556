#include "cli/hub/files.h"

#include <fnmatch.h>

#include "common/json.h"
#include "common/numbers.h"

enum { MAX_CONFIG_VERSIONS = 16 };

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
static bool fetch_config(struct snapshot *snapshot, struct error *err)
{
    if (!require(snapshot, "config.json", err)) return false;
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
    return snapshot_fetch(snapshot, "tokenizer.model", err) &&
           (snapshot_has(snapshot, "tokenizer.model") ||
            snapshot_lacks(snapshot, "tokenizer.json, vocab.json or tokenizer.model", err));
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
    const char *ending = strrchr(name, '.');
    if (!ending || strcmp(ending, ".json") != 0) return true;
    struct json_object *index = snapshot_read_json(snapshot, name, err);
    const bool ok = index && fetch_listed_shards(snapshot, name, json_member(index, "weight_map"), err);
    json_object_put(index);
    return ok;
}

static bool fetch_usual_weights(struct snapshot *snapshot, struct error *err)
{
    static const char *const forms[] = {"model.safetensors", "model.safetensors.index.json",
                                        "pytorch_model.bin", "pytorch_model.bin.index.json"};
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        if (!snapshot_fetch(snapshot, forms[i], err)) return false;
        if (snapshot_has(snapshot, forms[i])) return fetch_any_shards(snapshot, forms[i], err);
    }
    return snapshot_lacks(snapshot, "weights as safetensors or pytorch_model.bin", err);
}

static bool fetch_weights(struct snapshot *snapshot, struct error *err)
{
    struct json_object *config = peek(snapshot, "config.json"),
                       *named = json_member(config, "transformers_weights");
    const bool ok = named ? require_named(snapshot, named, "config.json: transformers_weights", err) &&
                                fetch_any_shards(snapshot, json_object_get_string(named), err)
                          : fetch_usual_weights(snapshot, err);
    json_object_put(config);
    return ok;
}

/* The loader refuses an adapter, where it would otherwise serve the base model in its place. */
static bool fetch_adapter(struct snapshot *snapshot, struct error *err)
{
    if (!snapshot_fetch(snapshot, "adapter_config.json", err)) return false;
    return !snapshot_has(snapshot, "adapter_config.json") ||
           (snapshot_fetch(snapshot, "adapter_model.safetensors", err) &&
            (snapshot_has(snapshot, "adapter_model.safetensors") ||
             snapshot_fetch(snapshot, "adapter_model.bin", err)));
}

bool files_fetch(struct snapshot *snapshot, bool draft, struct error *err)
{
    return fetch_config(snapshot, err) && fetch_tokenizer(snapshot, draft, err) &&
           snapshot_fetch(snapshot, "generation_config.json", err) &&
           (draft || fetch_adapter(snapshot, err)) && fetch_weights(snapshot, err);
}
