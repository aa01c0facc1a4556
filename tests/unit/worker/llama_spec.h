/* A model of Llama's kind, for tests and benchmarks that have no config.json. */
#pragma once

#include "worker/model/spec.h"

struct llama_sizes {
    uint32_t vocabulary, hidden, intermediate, layers, positions;
    struct head_shape heads;
};

static inline struct model_spec llama_spec(struct llama_sizes sizes)
{
    struct model_spec spec = {.names = llama_tensor_names,
                              .vocabulary = sizes.vocabulary,
                              .hidden = sizes.hidden,
                              .positions = sizes.positions,
                              .norm.epsilon = 1e-5F,
                              .ropes = {{ROPE_DEFAULT, sizes.heads.size, .theta = 10000}},
                              .layer_count = sizes.layers};
    spec_repeat_layer(
        &spec, (struct layer_spec){.attention.heads = sizes.heads,
                                   .feed_forward.dense = {sizes.intermediate, .activation = EPILOGUE_SWIGLU},
                                   .norms = {.before_mixer = true, .before_feed_forward = true}});
    return spec;
}
