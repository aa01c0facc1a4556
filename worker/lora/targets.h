/* The matrices of a model that adapters may change, and the modules that they are made of. The builder lists
 * them as it loads, so a block or a family needs no code for adapters. */
#pragma once

#include "worker/model/loader.h"
#include "worker/peft/peft.h"

/* A matrix or a stack, as this rank holds it. Only the shares differ between ranks. */
struct lora_matrix {
    struct lora_matrix *next;
    uint32_t index;
    uint32_t first_term; /* See lora_args. */
    uint32_t inputs;
    uint32_t height; /* Its experts, or 1. */
    uint32_t part_count;
    bool interleaved;
    struct lora_part {
        uint32_t target;
        struct share taken;
        const uint32_t *picked; /* See weight_mapping. */
    } parts[MAX_PARTS];
};

static inline uint32_t lora_outputs(const struct lora_matrix *matrix)
{
    uint32_t outputs = 0;
    for (uint32_t i = 0; i < matrix->part_count; i++) outputs += matrix->parts[i].taken.count;
    return outputs;
}

/* A zeroed one is empty. */
struct lora_targets {
    struct lora_target *modules;
    struct lora_matrix *matrices, *last_matrix;
    uint32_t module_count, module_capacity, matrix_count, term_count;
};

/* The arena owns all that it adds. */
const struct lora_matrix *lora_targets_add(struct lora_targets *targets, const struct weight_mapping *mapping,
                                           struct arena *arena);
