/* Pairs the tensors of an adapter's file, and checks each pair against the configuration and the model. */
#pragma once

#include "worker/model/shards.h"
#include "worker/peft/config.h"
#include "worker/peft/modules.h"

/* For E experts, `a` is [E, rank, inputs] and `b` is [outputs, rank, E], each stored with two dimensions. */
struct factor_pair {
    const struct stored_tensor *a, *b;
    struct found_module module;
    uint32_t rank;
    float scale;
    bool is_scaled_otherwise_if_fused;
    uint64_t rounded_values; /* Known once it has been read. */
};

struct factor_pairs {
    struct factor_pair *items;
    size_t count;
};

/* Accounts for every tensor of the file. The result lives in the index's arena. Errors begin with a path. */
bool pairs_find(const struct shard *file, struct peft_config *config, const struct module_index *index,
                struct factor_pairs *pairs, struct error *err);
