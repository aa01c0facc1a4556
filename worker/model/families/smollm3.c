/* SmolLM3: Llama with some layers that have no RoPE, and that may have a sliding window instead. */
#include "worker/model/config/family.h"

static const struct usual_defaults defaults = {
    .vocabulary = 128256,
    .hidden = 2048,
    .intermediate = 11008,
    .layers = 36,
    .positions = 32768,
    .heads = {.queries = 16, .keys = 4},
    .epsilon = 1e-6,
    .tied_head = true,
};

/* Despite its name, no_rope_layers has a 1 for a layer with RoPE. The interval counts only without that list.
 */
static void read_layers_without_rope(struct config_reader *reader)
{
    struct layer_spec *layers = reader->spec->layers;
    uint32_t count = reader->spec->layer_count;
    if (read_list(reader, "no_rope_layers", count)) {
        for (uint32_t i = 0; i < count; i++)
            layers[i].attention.skips_rope = read_entry(reader, "no_rope_layers", i) == 0;
        return;
    }
    uint32_t interval = read_size(reader, "no_rope_layer_interval", 4);
    for (uint32_t i = 0; i < count; i++) layers[i].attention.skips_rope = (i + 1) % interval == 0;
}

/* use_sliding_window only chooses the default of layer_types: transformers masks a listed layer without it
 * too. */
static void read_windows(struct config_reader *reader)
{
    uint32_t window = read_window(reader, 0);
    if (read_switch(reader, "use_sliding_window", false)) {
        for (uint32_t i = 0; i < reader->spec->layer_count; i++) {
            struct layer_spec *layer = &reader->spec->layers[i];
            layer->attention.window = layer->attention.skips_rope ? window : 0;
        }
    }
    read_layer_types(reader, window);
}

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    read_attention_bias(reader, &layer, false);
    layer.feed_forward.dense.bias = read_switch(reader, "mlp_bias", false);
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 2e6});
    spec_repeat_layer(reader->spec, layer);
    read_layers_without_rope(reader);
    read_windows(reader);
}

const struct family smollm3_family = {
    .model_type = "smollm3",
    .classes = {"SmolLM3ForCausalLM", "SmolLM3Model"},
    .read_config = read_config,
    .has_pad_id = true,
    .pad_id = 128004,
};
