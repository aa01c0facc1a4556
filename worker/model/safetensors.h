/* The header of a safetensors file: eight bytes of length, then JSON that places each tensor in the data
 * that follows. */
#pragma once

#include "common/arena.h"
#include "common/error.h"
#include "kernels/backend.h"

enum { SAFETENSORS_MAX_HEADER_BYTES = 16 << 20, SAFETENSORS_MAX_DIMENSIONS = 8 };

struct stored_tensor {
    const char *name;
    const char *type_name; /* As the file spells it. */
    bool usable;           /* Its type is one that `type` can name, or it holds `doubles`. */
    bool doubles;          /* F64, for which `type` is F32. */
    enum number_type type;
    uint32_t dimensions;
    uint64_t shape[SAFETENSORS_MAX_DIMENSIONS];
    uint64_t offset_bytes, bytes; /* Within the data. */
    /* Only in a pickle: it is not stored row by row, and `bytes` is the size that it would have then. */
    bool strided;
    uint64_t strides[SAFETENSORS_MAX_DIMENSIONS]; /* In elements. */
};

static inline size_t stored_number_bytes(const struct stored_tensor *tensor)
{
    return tensor->doubles ? sizeof(double) : number_bytes(tensor->type);
}

/* As a file spells it. */
const char *safetensors_type_name(enum number_type type);

/* Fills in what follows from the tensor's `type_name`. */
void safetensors_recognise_type(struct stored_tensor *tensor);

struct safetensors_header {
    struct stored_tensor *tensors;
    size_t count;
};

/* Reads the length from a file's first bytes, of which it wants STORED_FILE_START_BYTES if there are so many.
 */
bool safetensors_header_bytes(struct span start, uint64_t file_bytes, size_t *header_bytes,
                              struct error *err);

/* The tensors must cover the data exactly, without gap or overlap. The result lives in `arena`. */
bool safetensors_parse_header(struct span json, uint64_t data_bytes, struct arena *arena,
                              struct safetensors_header *header, struct error *err);
