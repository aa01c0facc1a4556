#include "worker/eagle/folder.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "worker/model/config/config.h"

/* Settings of variants. Each is refused unless it is absent, null or false. */
static const char *const refused_keys[] = {
    "transformer_layer_config",
    "eagle_aux_hidden_state_layer_ids",
    "norm_before_residual",
    "fc_norm",
    "norm_output",
};

/* Tensors of variants whose config.json need not say so. */
static const char *const refused_tensors[] = {
    "layers.1.self_attn.q_proj.weight",
    "layers.1.post_attention_layernorm.weight",
    "layers.0.self_attn.q_norm.weight",
    "fc_norm.weight",
    "fc_norm.0.weight",
};

static bool is_set(const struct json_object *object, const char *key)
{
    const struct json_object *value = json_member(object, key);
    return value && (!json_object_is_type(value, json_type_boolean) || json_object_get_boolean(value));
}

static bool refuse_variant(const char *name, struct error *err)
{
    return error_set(err, ERROR_UNSUPPORTED,
                     "%s: this variant of EAGLE is not supported; use a head in its authors' own layout",
                     name);
}

static bool check_keys(const struct json_object *json, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(refused_keys); i++)
        if (is_set(json, refused_keys[i]) || is_set(json_member(json, "eagle_config"), refused_keys[i]))
            return refuse_variant(refused_keys[i], err);
    return true;
}

static bool check_tensors(const struct checkpoint *checkpoint, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(refused_tensors); i++)
        if (checkpoint_has(checkpoint, refused_tensors[i])) return refuse_variant(refused_tensors[i], err);
    return true;
}

static bool check_size(const char *key, uint32_t size, uint32_t target_size, struct error *err)
{
    return size == target_size ||
           error_set(err, ERROR_INVALID,
                     "%s: %u, but the model's is %u; use a head that was made for this model", key, size,
                     target_size);
}

static bool check_fit(const struct json_object *json, const struct eagle_spec *spec,
                      const struct model_spec *target, struct error *err)
{
    if (spec->model.layer_count != 1)
        return error_set(err, ERROR_UNSUPPORTED,
                         "num_hidden_layers: a head of %u layers is not supported, only 1",
                         spec->model.layer_count);
    if (target->names.positions)
        return error_set(err, ERROR_UNSUPPORTED, "EAGLE heads are not supported for GPT-2; use --draft self");
    if (spec->kind == EAGLE_3 && target->layer_count < EAGLE_3_LEAST_LAYERS)
        return error_set(err, ERROR_INVALID, "an EAGLE-3 head needs a model of at least %d layers, not %u",
                         EAGLE_3_LEAST_LAYERS, target->layer_count);
    uint32_t target_hidden = target->hidden;
    return check_size("hidden_size", spec->model.hidden, target->hidden, err) &&
           check_size("vocab_size", spec->model.vocabulary, target->vocabulary, err) &&
           json_get_u32(json, "target_hidden_size", &target_hidden, err) &&
           check_size("target_hidden_size", target_hidden, target->hidden, err);
}

/* Heads name many classes and families, but the layer is always Llama's. */
static bool parse_layer(struct json_object *json, struct model_spec *spec, struct error *err)
{
    struct model_config config;
    json_object_object_del(json, "architectures");
    json_object_object_add(json, "model_type", json_object_new_string("llama"));
    const bool ok = config_parse(json, LONGROPE_SHORT, &config, err);
    *spec = config.spec;
    return ok;
}

static bool parse_config(struct json_object *json, struct eagle_spec *spec, const struct model_spec *target,
                         struct error *err)
{
    if (!check_keys(json, err) || !parse_layer(json, &spec->model, err) ||
        !check_fit(json, spec, target, err))
        return false;
    spec->fc_bias = true;
    spec->draft_vocabulary = target->vocabulary;
    if (spec->kind == EAGLE_1) return json_get_bool(json, "bias", &spec->fc_bias, err);
    if (!json_get_u32(json, "draft_vocab_size", &spec->draft_vocabulary, err)) return false;
    return (spec->draft_vocabulary >= 1 && spec->draft_vocabulary <= target->vocabulary) ||
           error_set(err, ERROR_INVALID, "draft_vocab_size: must be from 1 to %u", target->vocabulary);
}

static bool read_config(const char *path, struct eagle_spec *spec, const struct model_spec *target,
                        struct error *err)
{
    struct json_object *json = json_read_object(path, "config.json", err);
    if (!json) return false;
    const bool ok = parse_config(json, spec, target, err);
    json_object_put(json);
    return ok || error_prefix(err, "%s/config.json", path);
}

/* Takes from Llama's layout what a head lacks. */
static void adapt_layer(struct eagle_folder *folder)
{
    struct model_spec *model = &folder->spec.model;
    struct tensor_names *names = &model->names;
    names->prefix = "";
    names->head = NULL;
    if (!checkpoint_has_matrix(folder->checkpoint, "embed_tokens")) names->embedding = NULL;
    if (folder->spec.kind == EAGLE_1) names->before_mixer = names->final_norm = NULL;
    model->first_key = 1;
    model->joined_attention_input = folder->spec.kind == EAGLE_3;
    model->layers[0].attention.qkv_bias |=
        checkpoint_has(folder->checkpoint, "layers.0.self_attn.q_proj.bias");
}

/* Draft index j stands for the id j + d2t[j]. */
static bool list_draft_ids(const int64_t *offsets, const struct eagle_spec *spec, struct id_list *ids,
                           struct error *err)
{
    const int64_t vocabulary = spec->model.vocabulary;
    bool *taken = NEW_ARRAY(bool, (size_t)vocabulary);
    for (int64_t index = 0; index < spec->draft_vocabulary; index++) {
        const int64_t offset = offsets[index];
        if (offset < -index || offset >= vocabulary - index || taken[index + offset]) break;
        taken[index + offset] = true;
        id_list_push(ids, (uint32_t)(index + offset));
    }
    free(taken);
    return ids->count == spec->draft_vocabulary ||
           error_set(err, ERROR_INVALID, "d2t: entry %zu repeats an id, or leads outside the vocabulary",
                     ids->count);
}

static bool read_draft_ids(struct eagle_folder *folder, const char *path, struct error *err)
{
    struct eagle_spec *spec = &folder->spec;
    if (spec->draft_vocabulary == spec->model.vocabulary && !checkpoint_has(folder->checkpoint, "d2t"))
        return true;
    int64_t *offsets = NEW_ARRAY(int64_t, spec->draft_vocabulary);
    const bool ok =
        checkpoint_read_integers(folder->checkpoint, "d2t", spec->draft_vocabulary, offsets, err) &&
        (list_draft_ids(offsets, spec, &folder->draft_ids, err) || error_prefix(err, "%s", path));
    free(offsets);
    spec->draft_ids = folder->draft_ids.ids;
    return ok;
}

bool eagle_folder_open(struct eagle_folder *folder, const char *path, const struct model_spec *target,
                       struct error *err)
{
    *folder = (struct eagle_folder){.checkpoint = checkpoint_open_head(path, err)};
    if (!folder->checkpoint)
        return err->kind == ERROR_NOT_FOUND; /* Opening it as a model says what it lacks. */
    if (!checkpoint_has_matrix(folder->checkpoint, "fc")) {
        eagle_folder_close(folder);
        return true;
    }
    folder->spec.kind = checkpoint_has(folder->checkpoint, "layers.0.hidden_norm.weight") ? EAGLE_3 : EAGLE_1;
    if (!read_config(path, &folder->spec, target, err)) return false;
    if (!check_tensors(folder->checkpoint, err)) return error_prefix(err, "%s", path);
    checkpoint_set_quantization(folder->checkpoint, &folder->spec.model.quantization);
    adapt_layer(folder);
    return folder->spec.kind == EAGLE_1 || read_draft_ids(folder, path, err);
}

void eagle_folder_close(struct eagle_folder *folder)
{
    checkpoint_close(folder->checkpoint);
    id_list_free(&folder->draft_ids);
    *folder = (struct eagle_folder){0};
}
