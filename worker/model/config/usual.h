/* The settings that most families share, under the names that Llama gives them. */
#pragma once

#include "worker/model/config/reader.h"

/* A family's defaults, as its configuration class in transformers has them. */
struct usual_defaults {
    uint32_t vocabulary, hidden, intermediate, layers, positions;
    struct head_shape heads; /* 0 key heads: as many as queries. A size of 0: hidden / queries. */
    double epsilon;
    bool tied_head;
    bool is_gemma; /* Its activation is named by hidden_activation, and is GELU unless that says otherwise. */
    enum epilogue activation; /* If not 0, the family has this one whatever the file says. */
};

/* Fills in the model's sizes, norms and head. Returns a layer like Llama's, with the norms that have names,
 * for the family to adapt and pass to spec_repeat_layer. */
struct layer_spec read_usual(struct config_reader *reader, struct usual_defaults defaults);

/* num_key_value_heads and head_dim, over `heads`. */
struct head_shape read_heads(struct config_reader *reader, struct head_shape heads);

/* attention_bias, for all four of attention's matrices. */
void read_attention_bias(struct config_reader *reader, struct layer_spec *layer, bool fallback);

/* `count` experts like `each`, of which `top_k` are picked by a softmax that is then normalised. */
struct experts_spec read_experts(struct config_reader *reader, struct mlp_spec each, const char *count_key,
                                 uint32_t count, const char *top_k_key, uint32_t top_k);

/* Qwen's: gives `sparse` to the last of every decoder_sparse_step layers, but for the mlp_only_layers. */
void read_sparse_layers(struct config_reader *reader, struct feed_forward_spec sparse);

/* Whether transformers means the tanh form of GELU by that name. */
bool is_tanh_gelu(struct span name);
