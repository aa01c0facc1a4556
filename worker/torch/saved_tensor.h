/* A tensor as a pickle describes it: a view of a storage that lies elsewhere in the file. */
#pragma once

#include "worker/model/safetensors.h"
#include "worker/torch/pickle.h"

struct saved_tensor {
    struct span storage_key;
    uint64_t element_bytes;
    uint64_t first,
        reach; /* In elements: where the view starts in its storage, and how far it goes from there. */
};

/* Fills all of `tensor` but its name and offset. */
bool saved_tensor_parse(const struct pickled *value, struct saved_tensor *saved, struct stored_tensor *tensor,
                        struct error *err);
