/* SmolLM3: Llama with some layers that have no RoPE. Those are also the ones that can have a sliding window.
 */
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

static bool skips_rope(struct config_reader *reader, uint32_t layer)
{
    /* Despite its name, the list has a 1 for each layer that has RoPE. */
    if (read_list(reader, "no_rope_layers", reader->spec->layer_count))
        return read_entry(reader, "no_rope_layers", layer) == 0;
    return (layer + 1) % read_size(reader, "no_rope_layer_interval", 4) == 0;
}

/* The masks of transformers follow layer_types, so use_sliding_window only matters without that list. */
static void read_windows(struct config_reader *reader)
{
    struct model_spec *spec = reader->spec;
    const bool slides = read_switch(reader, "use_sliding_window", false);
    const uint32_t window = read_window(reader, 0);
    for (uint32_t i = 0; i < spec->layer_count; i++)
        if (slides && spec->layers[i].attention.skips_rope) spec->layers[i].attention.window = window;
    read_layer_types(reader, window);
}

static void read_config(struct config_reader *reader)
{
    struct layer_spec layer = read_usual(reader, defaults);
    read_attention_bias(reader, &layer, false);
    layer.feed_forward.dense.bias = read_switch(reader, "mlp_bias", false);
    read_rope(reader, layer.attention.heads.size, (struct rope_defaults){.theta = 2e6});
    spec_repeat_layer(reader->spec, layer);

    for (uint32_t i = 0; i < reader->spec->layer_count; i++)
        reader->spec->layers[i].attention.skips_rope = skips_rope(reader, i);
    read_windows(reader);
}

const struct family smollm3_family = {
    .model_type = "smollm3",
    .classes = {"SmolLM3ForCausalLM", "SmolLM3Model"},
    .read_config = read_config,
};
