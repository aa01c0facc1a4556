/* The weights of an EAGLE or EAGLE-3 head: one Llama layer that guesses from the target's hidden states.
 * Every rank holds all of it. */
#pragma once

#include "worker/model/model.h"

enum eagle_kind { EAGLE_1, EAGLE_3 }; /* EAGLE-2 has the weights of EAGLE-1. */

enum { EAGLE_3_TAPS = 3, EAGLE_3_LEAST_LAYERS = 7 };

struct eagle_spec {
    enum eagle_kind kind;
    struct model_spec model; /* With the target's vocabulary. */
    bool fc_bias;
    uint32_t draft_vocabulary; /* Of EAGLE-3's own lm_head. */
    const uint32_t *draft_ids; /* The target's id for each of those; NULL if they are the same. */
};

struct eagle_head {
    enum eagle_kind kind;
    enum precision precision;
    const struct model *model; /* The layer, and the embedding and final norm if the head has them. */
    struct linear fc;
    struct linear lm_head; /* Without weights if the target's serves. */
    struct norm hidden_norm;
    uint32_t draft_vocabulary;
    const uint32_t *draft_ids; /* Device memory. May be NULL. */
};

struct eagle_target {
    const struct model *model;
    struct tensor_source *source; /* A low-bit EAGLE-1 head makes its own copy of the target's lm_head. */
};

/* The device owns the result. Neither the sources nor `spec` are used afterwards. */
const struct eagle_head *eagle_head_load(struct device *device, const struct eagle_spec *spec,
                                         struct tensor_source *source, struct eagle_target target,
                                         enum precision precision, struct error *err);
