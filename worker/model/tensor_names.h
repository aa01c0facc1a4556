/* What a family's files call its weights. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* In the names of an expert's modules, "*" stands for its number. */
struct mlp_names {
    const char *gate, *up, *down; /* Without `gate`, `up` holds it too: in its first half, unless... */
    bool gate_alternates;         /* ...the two take turns. */
    bool transposed;              /* Stored as [inputs, outputs]. */
};

/* Another way to store a tensor whose name ends in `names[0]`. If that has a "*", the stored one is a stack
 * with an entry for each expert, and with two names each entry has one half for each. */
struct tensor_alias {
    const char *stored;
    const char *names[2];
};

/* Names of modules, to which ".weight" or ".bias" is added, unless they are marked as those of tensors. */
struct tensor_names {
    const char *prefix; /* Of all but `head`. A folder saved from the bare decoder leaves it out. */
    const char *embedding, *positions, *final_norm, *head; /* NULL for one that the model lacks. */
    const char *layers; /* Followed by a layer's number, and then by one of the names below. */

    /* A layer has each of these norms that has a name. */
    const char *before_mixer, *after_mixer, *before_feed_forward, *after_feed_forward;

    struct {
        const char *query, *key, *value; /* Without `key`, `query` holds all three, one after another. */
        const char *output, *query_norm, *key_norm;
        const char *sinks; /* A tensor. */
        bool transposed;
    } attention;

    struct {
        /* Without `z`, `qkv` holds it too, and without `a`, `b` does. Their outputs are then ordered by key
         * head. */
        const char *qkv, *z, *b, *a;
        const char *convolution, *norm, *output;
        const char *log_rates, *rate_biases; /* Tensors. */
    } delta_net;

    struct mlp_names mlp, shared_expert, expert;
    const char *shared_expert_gate;
    struct {
        const char *scores;
        const char *choice_bias, *expert_scales; /* Tensors. */
    } router;
    /* For feed_forward_spec.separate_norms. */
    struct {
        const char *after_dense, *before_experts, *after_experts;
        const char *before_router; /* A tensor. */
    } branch_norms;

    /* For model_spec.layer_inputs. The first three belong to no layer. */
    struct {
        const char *table, *projection, *norm;
        const char *gate, *output, *after;
    } layer_inputs;
    const char *layer_scalar; /* A tensor. */
    /* A matrix that only a layer for multi-token prediction has. Such layers, after the last, are left
     * unloaded. */
    const char *prediction_marker;

    const struct tensor_alias *aliases; /* Ended by a zeroed one. May be NULL. */
};

/* What every family starts from. It includes the usual names of a mixture of experts. */
extern const struct tensor_names llama_tensor_names;

/* `name` with the expert's number for its "*", if it has one, and then `suffix`. The caller frees it. */
char *expert_tensor_name(const char *name, uint32_t expert, const char *suffix);
