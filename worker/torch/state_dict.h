/* A file that torch.save wrote from a state dict: a pickle, which describes the tensors, and the storages
 * that they lie in. Nothing in it is executed. */
#pragma once

#include "worker/model/safetensors.h"

enum { STATE_DICT_MAX_TENSORS = 4096, STATE_DICT_MAX_NAME_BYTES = 256 };

/* Lists the tensors as a safetensors header would, with offsets from the start of the file. The result lives
 * in `arena`. */
bool state_dict_read(int descriptor, uint64_t file_bytes, struct arena *arena,
                     struct safetensors_header *header, struct error *err);
