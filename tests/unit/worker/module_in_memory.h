/* Unpacks one quantised module from the parts of a folder in memory, as a checkpoint would from its files. */
#pragma once

#include "worker/group/split.h"
#include "worker/model/safetensors.h"
#include "worker/model/tensors.h"

struct folder_in_memory {
    struct span config; /* JSON with a quantization_config. */
    struct safetensors_header header;
    struct span data;
};

/* Writes the weights of some outputs, as [outputs.count, inputs]. Experts have the usual aliases. */
bool unpack_in_memory(const struct folder_in_memory *folder, const struct module_request *request,
                      struct share outputs, struct coding *coding, float *weights, struct error *err);
