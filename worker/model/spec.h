/* What a model computes, in plain numbers. What differs between layers is this data, and what differs between
 * families is how it is filled in. Zero is the usual case of each field but the sizes.
 *
 * A new field must join spec_text.c, so that it enters the fingerprint. */
#pragma once

#include "common/buffer.h"
#include "common/classifier.h"
#include "common/sparsity.h"
#include "kernels/operations.h"
#include "worker/model/quantization.h"
#include "worker/model/tensor_names.h"

enum {
    MAX_LAYERS = 1024,
    MAX_WIDTH = 1 << 18,
    MAX_HEAD_SIZE = 1024,
    MAX_POSITIONS = 1 << 24,
    MAX_ROPES = 2,
};

enum rope_kind { ROPE_NONE, ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_LONG, ROPE_PROPORTIONAL };

/* Fields that the kind does not use are zero. */
struct rope_spec {
    enum rope_kind kind;
    uint32_t size; /* The leading elements of a head that are rotated. */
    double theta, factor;
    double low_frequency_factor, high_frequency_factor; /* YaRN calls them beta_slow and beta_fast. */
    uint32_t original_positions;
    bool rounds_ramp;       /* YaRN's `truncate`. */
    uint32_t turning_pairs; /* ROPE_PROPORTIONAL: the later ones stand still. */
    float amplitude;        /* Multiplies the sines and cosines, unless it is 0. */
    bool is_long;           /* ROPE_LONG: which of its two sets these are. */
    float pair_factors[MAX_HEAD_SIZE / 2];
};

/* An RMS norm of queries and of keys, before they are rotated. */
enum qk_norm { QK_NORM_NONE, QK_NORM_EACH_HEAD, QK_NORM_ALL_HEADS };

struct attention_spec {
    struct head_shape heads; /* Of the whole model. */
    uint32_t window;         /* 0 is none. See spec_window. */
    float scale;             /* Of the scores. 0 stands for 1 / sqrt(heads.size). */
    bool scale_shrinks;      /* It is divided by the layer's number, counted from 1. */
    uint32_t rope;           /* Which of the model's. */
    bool skips_rope;
    bool qkv_bias, output_bias;
    enum qk_norm qk_norm;
    bool norms_values;    /* An RMS norm without a weight, on each head. */
    bool values_are_keys; /* Before the norms and RoPE. */
    bool sinks;
    bool gated; /* Each head of the query's module has as many outputs again, whose sigmoids scale its result.
                 */
    uint32_t kv_layers_back; /* If not 0, it attends to the keys and values of the layer so far before it. */
};

/* A gated delta net. With no value heads, there is none. */
struct delta_net_spec {
    struct delta_shape shape; /* Of the whole model. */
    uint32_t taps;            /* Of its convolution. */
};

/* down(activation(up(x))). A width of 0 is none. */
struct mlp_spec {
    uint32_t width;
    enum epilogue activation;
    bool bias;
};

/* With 0 experts, there are none. */
struct experts_spec {
    struct mlp_spec each;
    struct routing routing;
    bool router_bias, choice_bias, expert_scales; /* The last two as in route_args. */
};

/* Dense, experts, or the sum of both, where the dense one is a shared expert. */
struct feed_forward_spec {
    struct mlp_spec dense;
    struct experts_spec experts;
    /* Of both: the router and the experts each norm the residual stream for themselves, and either branch is
     * normed before the sum. */
    bool separate_norms;
    bool gates_shared; /* The sigmoid of one more projection scales the shared expert. */
};

struct layer_spec {
    /* One of these two is the mixer, and the other is all zero. */
    struct attention_spec attention;
    struct delta_net_spec delta_net;
    struct feed_forward_spec feed_forward;
    struct {
        bool before_mixer, after_mixer, before_feed_forward, after_feed_forward;
    } norms;
    bool scalar; /* A stored number multiplies the residual stream at its end. */
};

/* All of a model's norms are of one kind. */
struct norm_spec {
    enum norm_kind kind;
    float epsilon;
    bool plus_one; /* The stored weight is 1 less than the one that multiplies. */
};

/* A second embedding, of which each layer gets a part of its own. A width of 0 is none. */
struct layer_inputs_spec {
    uint32_t width, vocabulary;
    enum pointwise_kind gate;
};

struct model_spec {
    struct tensor_names names;
    uint32_t vocabulary, hidden, positions;
    uint32_t stretched_positions; /* The context, if scaled RoPE takes it past `positions`. */
    struct norm_spec norm;
    struct rope_spec ropes[MAX_ROPES]; /* A model without any has a table of positions. */
    struct layer_inputs_spec layer_inputs;
    /* Unless it is 0, each multiplies: the embedding, a block's output, and the logits. */
    float embedding_factor, residual_factor, logit_factor;
    float logit_cap; /* Unless it is 0, logits = tanh(logits / cap) * cap. */
    bool tied_head;
    struct classifier classifier;

    bool tolerates_unused_tensors;    /* In the files, with a warning. */
    struct quantization quantization; /* It enters the fingerprint with the tensors that it describes. */

    /* For an EAGLE head; see worker/eagle/forward.h. */
    uint32_t first_key;          /* The first position that has a row. */
    bool joined_attention_input; /* Queries, keys and values come from two hidden vectors. */

    uint32_t layer_count;
    struct layer_spec layers[MAX_LAYERS];
};

/* Makes all layers like this one. */
void spec_repeat_layer(struct model_spec *spec, struct layer_spec layer);

/* The outputs of the head. */
static inline uint32_t spec_logits(const struct model_spec *spec)
{
    return spec->classifier.labels ? spec->classifier.labels : spec->vocabulary;
}

static inline bool layer_is_recurrent(const struct layer_spec *layer)
{
    return layer->delta_net.shape.value_heads > 0;
}

static inline bool mlp_is_gated(const struct mlp_spec *mlp)
{
    return mlp->activation != EPILOGUE_GELU;
}

/* The most positions that a row of this layer sees; 0 for all, as when no context reaches its window. */
uint32_t spec_window(const struct model_spec *spec, uint32_t layer);

/* What the products of queries and keys are multiplied by. */
float spec_attention_scale(const struct model_spec *spec, uint32_t layer);

/* `positions`, or more if linear RoPE or YaRN is scaled for more. */
uint32_t spec_longest_context(const struct model_spec *spec);

/* Prepares for a context of at most that length. */
void spec_set_context(struct model_spec *spec, uint32_t context_tokens);

/* The weights that one token is multiplied by: those of the layers, with its own experts, and the head. */
uint64_t spec_multiplied_weights(const struct model_spec *spec);

/* The same with every expert. */
uint64_t spec_matrix_weights(const struct model_spec *spec);

/* Those of the embeddings. */
uint64_t spec_table_weights(const struct model_spec *spec);

struct sparsity spec_sparsity(const struct model_spec *spec);

/* Appends all that can change a bit, in a canonical spelling. */
void spec_describe(const struct model_spec *spec, struct buffer *out);
