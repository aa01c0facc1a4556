/* What a model computes, in plain numbers. One decoder runs every family. */
#pragma once

#include "common/buffer.h"
#include "kernels/operations.h"

enum { MAX_LAYERS = 1024, MAX_WIDTH = 1 << 18, MAX_HEAD_SIZE = 1024, MAX_POSITIONS = 1 << 24 };

/* The names of a family's modules, to which ".weight" or ".bias" is added. NULL for one that it lacks. */
struct tensor_names {
    const char *prefix; /* Of all but `head`. A folder saved from the bare decoder leaves it out. */
    const char *embedding, *positions, *final_norm, *head;
    const char *layers; /* Followed by a layer's number, and then by one of the names below. */
    const char *attention_norm, *query_norm, *key_norm, *mlp_norm;
    const char *query, *key, *value; /* Without `key`, `query` holds all three, one after another. */
    const char *output, *gate, *up, *down;
    bool transposed; /* A layer's matrices are stored as [inputs, outputs]. */
};

extern const struct tensor_names llama_tensor_names, gpt2_tensor_names;

enum rope_kind { ROPE_NONE, ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3 };

/* Fields that the kind does not use are zero. */
struct rope_spec {
    enum rope_kind kind; /* A model without rope_cache has a table of positions. */
    double theta, factor;
    double low_frequency_factor, high_frequency_factor;
    uint32_t original_positions;
};

struct model_spec {
    const struct tensor_names *names; /* With a `gate` the MLP is SwiGLU, and without one GELU. */
    uint32_t vocabulary, hidden, intermediate, layers, positions;
    struct head_shape heads; /* Of the whole model. */
    enum norm_kind norm;
    float epsilon;
    struct rope_spec rope;
    uint32_t stretched_positions;                 /* The context, if linear RoPE takes it past `positions`. */
    uint32_t window;                              /* 0 is none. See spec_window. */
    bool full_layers[MAX_LAYERS];                 /* Those without the window. */
    bool unscaled_scores, scores_shrink_by_layer; /* See spec_attention_scale. */
    bool qkv_bias, output_bias, mlp_bias;
    bool head_norms; /* An RMS norm on each query and key head. */
    bool tied_head;

    /* For an EAGLE head; see worker/eagle/forward.h. */
    uint32_t first_key;          /* The first position that has a row. */
    bool joined_attention_input; /* Queries, keys and values come from two hidden vectors. */
};

/* The most positions that a row of this layer sees; 0 for all. */
uint32_t spec_window(const struct model_spec *spec, uint32_t layer);
bool spec_has_window(const struct model_spec *spec);

/* What the products of queries and keys are multiplied by. */
float spec_attention_scale(const struct model_spec *spec, uint32_t layer);

/* `positions`, times the factor of linear RoPE. */
uint32_t spec_longest_context(const struct model_spec *spec);

/* Prepares for a context of at most that length. */
void spec_set_context(struct model_spec *spec, uint32_t context_tokens);

/* The weights that a token is multiplied by: those of the layers and the head. */
uint64_t spec_multiplied_weights(const struct model_spec *spec);

/* Appends all that can change a bit, in a canonical spelling. */
void spec_describe(const struct model_spec *spec, struct buffer *out);
