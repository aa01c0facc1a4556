#include "worker/model/window_config.h"

static bool read_layer_types(const struct json_object *types, struct model_spec *spec, struct error *err)
{
    if (!json_object_is_type(types, json_type_array) || json_object_array_length(types) != spec->layers)
        return error_set(err, ERROR_INVALID, "layer_types: must have one entry for each layer");
    for (uint32_t layer = 0; layer < spec->layers; layer++) {
        const struct span type = json_span(json_object_array_get_idx(types, layer));
        spec->full_layers[layer] = span_is(type, "full_attention");
        if (!spec->full_layers[layer] && !span_is(type, "sliding_attention"))
            return error_set(err, ERROR_UNSUPPORTED,
                             "layer_types: \"%.*s\" at layer %u is not supported, only full_attention and "
                             "sliding_attention",
                             SPAN_EXCERPT(type), layer);
    }
    return true;
}

bool window_config_parse(const struct json_object *config, enum window_style style, struct model_spec *spec,
                         struct error *err)
{
    bool used = style == WINDOW_EVERY_LAYER;
    if (style == WINDOW_LATER_LAYERS && !json_get_bool(config, "use_sliding_window", &used, err))
        return false;
    if (!used) return true;
    /* Here alone, null and absent differ. */
    spec->window = json_object_object_get_ex(config, "sliding_window", NULL) ? 0 : 4096;
    if (!json_get_u32(config, "sliding_window", &spec->window, err)) return false;
    const struct json_object *types = json_member(config, "layer_types");
    if (types) return read_layer_types(types, spec, err);
    if (style == WINDOW_EVERY_LAYER) return true;
    uint32_t first_window_layer = 28;
    if (!json_get_u32(config, "max_window_layers", &first_window_layer, err)) return false;
    for (uint32_t layer = 0; layer < spec->layers; layer++)
        spec->full_layers[layer] = layer < first_window_layer;
    return true;
}
