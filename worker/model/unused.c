#include "worker/model/unused.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "common/memory.h"

static const char *const harmless[] = {
    /* Buffers that older versions of transformers saved, and that follow from config.json. */
    "*rotary_emb.*", "*.attn.bias", "*.attn.masked_bias",
    /* The rest of a multimodal model. */
    "*vision_tower.*", "*audio_tower.*", "*multi_modal_projector.*", "*embed_vision.*", "*embed_audio.*",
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
                                     NULL};

static bool matches(const char *name, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, name, 0) != 0) patterns++;
    return *patterns != NULL;
}

static bool begins_with_module(const char *name, const char *module)
{
    return module && span_starts_with(span_of(name), span_of(module)) && name[strlen(module)] == '.';
}

static bool predicts_more_tokens(const struct catalog *catalog, const struct tensor_names *names,
                                 unsigned long layer)
{
    if (!names->prediction_marker) return false;
    char *marker =
        string_format("%s%s.%lu.%s", names->prefix, names->layers, layer, names->prediction_marker);
    const bool is_marked = catalog_find(catalog, names->prefix, marker) != NULL;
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
    if (layer >= spec->layer_count) return predicts_more_tokens(catalog, names, layer);
    return spec->layers[layer].attention.kv_layers_back &&
           (begins_with_module(rest, names->attention.key) ||
            begins_with_module(rest, names->attention.value) ||
            begins_with_module(rest, names->attention.key_norm));
}

enum unused_verdict unused_judge(const struct catalog *catalog, const struct catalog_item *item,
                                 const struct model_spec *spec)
{
    if (matches(item->name, harmless) || is_spare(catalog, item->name, spec)) return UNUSED_HARMLESS;
    /* As of a shared expert of width 0. */
    if (item->stored->bytes == 0 && strstr(item->name, "shared_expert")) return UNUSED_HARMLESS;
    return matches(item->name, scales) ? UNUSED_SCALE : UNUSED_UNEXPECTED;
}
