#include "worker/model/unused.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/memory.h"
#include "worker/model/quantized/module.h"

static const char *const harmless[] = {
    /* Buffers that older versions of transformers saved, and that follow from config.json. */
    "*rotary_emb.*", "*.attn.bias", "*.attn.masked_bias",
    /* The rest of a multimodal model. */
    "*vision_tower.*", "*audio_tower.*", "*multi_modal_projector.*", "*embed_vision.*", "*embed_audio.*",
    "visual.*", "*.visual.*",
    /* Qwen's head for multi-token prediction. */
    "mtp.*", "model.mtp.*",
    /* TRL's value head. */
    "v_head.*", NULL};

static const char *const scales[] = {"*.weight_scale*",
                                     "*.scale_weight",
                                     "*.weight.scale",
                                     "*.weight_global_scale",
                                     "*_scale_inv",
                                     "*proj.scale",
                                     "*scales",
                                     "*.input_scale",
                                     "*.scale_input",
                                     "*.activation_scale",
                                     "*.[qkv]_scale",
                                     "*.kv_scale",
                                     "*.SCB",
                                     "*absmax",
                                     "*.qweight",
                                     "*.qzeros",
                                     "*g_idx",
                                     "*.weight_packed",
                                     "*.weight_blocks",
                                     "*.weight_zero_point",
                                     NULL};

static const char *const activation_scales[] = {"*.input_scale",      "*.act_scale",    "*.input_scale_ub",
                                                "*.input_zero_point", "*.output_scale", "*.output_zero_point",
                                                "*activation_scale",  "*.[qkv]_scale",  "*.[qkv]_zero_point",
                                                "*.kv_scale",         "*.prob_scale",   NULL};

static bool matches(const char *name, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, name, 0) != 0) patterns++;
    return *patterns != NULL;
}

static bool begins_with_module(const char *name, const char *module)
{
    return module && span_starts_with(span_of(name), span_of(module)) && name[strlen(module)] == '.';
}

static bool predicts_more_tokens(const struct catalog *catalog, const struct model_spec *spec,
                                 unsigned long layer)
{
    const struct tensor_names *names = &spec->names;
    if (!names->prediction_marker) return false;
    char *marker =
        string_format("%s%s.%lu.%s", names->prefix, names->layers, layer, names->prediction_marker);
    const struct module_search search = {catalog, names->prefix, &spec->quantization};
    const bool is_marked = module_exists(&search, marker);
    free(marker);
    return is_marked;
}

/* Whether the spec says that a layer's tensor may be stored without being used. */
static bool is_spare(const struct catalog *catalog, const char *name, const struct model_spec *spec)
{
    const struct tensor_names *names = &spec->names;
    while (span_starts_with(span_of(name), span_of(names->prefix))) name += strlen(names->prefix);
    if (!begins_with_module(name, names->layers)) return false;
    char *rest;
    const unsigned long layer = strtoul(name + strlen(names->layers) + 1, &rest, 10);
    if (*rest++ != '.') return false;
    if (layer >= spec->layer_count) return predicts_more_tokens(catalog, spec, layer);
    return spec->layers[layer].attention.kv_layers_back &&
           (begins_with_module(rest, names->attention.key) ||
            begins_with_module(rest, names->attention.value) ||
            begins_with_module(rest, names->attention.key_norm));
}

bool unused_is_harmless(const struct catalog *catalog, const char *name, const struct model_spec *spec)
{
    return matches(name, harmless) || is_spare(catalog, name, spec);
}

static enum unused_verdict verdict_on(const struct catalog *catalog, const struct catalog_item *item,
                                      const struct model_spec *spec)
{
    if (unused_is_harmless(catalog, item->name, spec)) return UNUSED_HARMLESS;
    /* As of a shared expert of width 0. */
    if (item->stored->bytes == 0 && strstr(item->name, "shared_expert")) return UNUSED_HARMLESS;
    if (spec->quantization.method && matches(item->name, activation_scales)) return UNUSED_ACTIVATION_SCALE;
    if (spec->quantization.method && strstr(item->name, "scale")) return UNUSED_SCALE;
    if (matches(item->name, scales)) return UNUSED_SCALE;
    return item->shard->origin == SHARD_SAVED ? UNUSED_UNEXPECTED : UNUSED_UPLOADED;
}

void unused_count(struct unused_tally *tally, const struct catalog *catalog, const struct catalog_item *item,
                  const struct model_spec *spec)
{
    const enum unused_verdict verdict = verdict_on(catalog, item, spec);
    if (tally->counts[verdict]++ == 0) tally->first[verdict] = item;
}

bool unused_judge(const struct unused_tally *tally, const char *listing, const struct model_spec *spec,
                  bool logs, struct error *err)
{
    const struct catalog_item *scale = tally->first[UNUSED_SCALE], *other = tally->first[UNUSED_UNEXPECTED];
    if (scale)
        return error_set(err, ERROR_UNSUPPORTED, "%s: %.200s: part of a quantisation, but %s",
                         scale->shard->path, scale->stored->name,
                         spec->quantization.method ? "config.json's quantization_config has no use for it"
                                                   : "config.json has no quantization_config");
    const struct catalog_item *uploaded = tally->first[UNUSED_UPLOADED];
    if (uploaded)
        return error_set(err, ERROR_INVALID, "%s: %.200s: the served model has no such tensor",
                         uploaded->shard->path, uploaded->stored->name);
    if (logs && tally->first[UNUSED_ACTIVATION_SCALE])
        log_info("%s: %zu scales of activations and of the KV cache, such as %.200s, are not applied",
                 listing, tally->counts[UNUSED_ACTIVATION_SCALE],
                 tally->first[UNUSED_ACTIVATION_SCALE]->stored->name);
    if (!other) return true;
    struct error unexpected;
    error_set(&unexpected, ERROR_INVALID,
              "%s: the model of config.json has no use for %zu of its tensors, such as %.200s", listing,
              tally->counts[UNUSED_UNEXPECTED], other->stored->name);
    if (!spec->tolerates_unused_tensors)
        *err = unexpected;
    else if (logs)
        log_warning("%s", unexpected.message);
    return spec->tolerates_unused_tensors;
}
