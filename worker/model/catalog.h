/* The tensors of a folder's files, under the names that the model gives them. A trainer's wrappers, such as
 * torch.compile, DDP and FSDP, leave their own names within those, which are taken out here.
 * Fused experts are listed one by one, so that nothing later can tell how they were stored. */
#pragma once

#include "worker/model/shards.h"
#include "worker/model/tensor_names.h"

struct catalog_item {
    const char *name; /* Without wrappers or aliases. */
    const struct stored_tensor *stored;
    const struct shard *shard;
    const struct stored_tensor
        *aliased; /* What the file holds, if that has an alias: perhaps a whole stack. */
    bool of_both_halves, is_second_half; /* For the scales of an expert whose gate and up are fused. */
};

/* A zeroed one is empty. */
struct catalog {
    struct catalog_item *items; /* Sorted by name. */
    size_t count;
    const char *adapter_tensor; /* The name of one of LoRA's, or NULL. */
};

/* The result lives as long as `shards`. `aliases` may be NULL. It leaves a partial upload to overlay.h. */
bool catalog_list(struct catalog *catalog, struct shards *shards, const struct tensor_alias *aliases,
                  struct error *err);

/* The items of some shards in the order of their files, twins included. catalog_find cannot search them. */
bool catalog_list_in_order(struct catalog *catalog, struct shards *shards, size_t first, size_t end,
                           const struct tensor_alias *aliases, struct error *err);

/* As in transformers, a stored name may lack the decoder's `prefix`, or have one too many. NULL if absent. */
const struct catalog_item *catalog_find(const struct catalog *catalog, const char *prefix, const char *name);

/* For an expert's tensor that is absent: the stack that the first expert's lies in, or NULL. */
const struct stored_tensor *catalog_find_stack(const struct catalog *catalog, const char *prefix,
                                               const char *name);

/* The tensor that `expert` has where another expert has `name`, or NULL. */
const struct catalog_item *catalog_find_for_expert(const struct catalog *catalog, const char *prefix,
                                                   const char *name, uint32_t expert);
