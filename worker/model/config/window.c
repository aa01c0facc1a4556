#include "worker/model/config/window.h"

uint32_t read_window(struct config_reader *reader, uint32_t fallback)
{
    return read_integer(reader, "sliding_window", is_null(reader, "sliding_window") ? 0 : fallback, 0,
                        UINT32_MAX);
}

static bool slides(struct config_reader *reader, const struct json_object *types, uint32_t layer)
{
    const struct span type = json_span(json_object_array_get_idx(types, layer));
    if (!span_is(type, "full_attention") && !span_is(type, "sliding_attention"))
        REFUSE(
            reader, ERROR_UNSUPPORTED,
            "layer_types: \"%.*s\" at layer %u is not supported, only full_attention and sliding_attention",
            SPAN_EXCERPT(type), layer);
    return span_is(type, "sliding_attention");
}

const struct json_object *read_layer_list(struct config_reader *reader)
{
    const struct json_object *types = json_member(reader->json, "layer_types");
    if (types && (!json_object_is_type(types, json_type_array) ||
                  json_object_array_length(types) != reader->spec->layer_count))
        REFUSE(reader, ERROR_INVALID, "layer_types: must have one entry for each layer");
    return types;
}

void read_layer_types(struct config_reader *reader, uint32_t window)
{
    struct model_spec *spec = reader->spec;
    const struct json_object *types = read_layer_list(reader);
    for (uint32_t layer = 0; layer < spec->layer_count && !reader_has_failed(reader); layer++) {
        uint32_t *own = &spec->layers[layer].attention.window;
        const bool is_sliding = types ? slides(reader, types, layer) : *own > 0;
        if (is_sliding && !window)
            REFUSE(reader, ERROR_INVALID, "sliding_window: must be 1 or more, since layer %u slides", layer);
        *own = is_sliding ? window : 0;
        buffer_printf(reader->settings, "layer_types[%u]: %s_attention\n", layer, *own ? "sliding" : "full");
    }
}

void read_periodic_windows(struct config_reader *reader, uint32_t fallback, uint32_t period)
{
    struct model_spec *spec = reader->spec;
    for (uint32_t layer = 0; layer < spec->layer_count; layer++)
        spec->layers[layer].attention.window = (layer + 1) % period != 0;
    read_layer_types(reader, read_window(reader, fallback));
}

void read_later_windows(struct config_reader *reader)
{
    if (!read_switch(reader, "use_sliding_window", false)) return;
    const uint32_t window = read_window(reader, 4096);
    const uint32_t first = json_member(reader->json, "layer_types")
                               ? 0
                               : read_integer(reader, "max_window_layers", 28, 0, UINT32_MAX);
    for (uint32_t layer = first; layer < reader->spec->layer_count; layer++)
        reader->spec->layers[layer].attention.window = window;
    read_layer_types(reader, window ? window : ENDLESS_WINDOW);
}
