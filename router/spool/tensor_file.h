/* The layout of a safetensors file whose tensors are known before their bytes. */
#pragma once

#include "common/arena.h"
#include "common/buffer.h"
#include "common/error.h"
#include "lockstep/v1/inference.pb-c.h"

/* docs/weights.md lists these. The workers can read a file that keeps to them. */
enum {
    MAX_UPLOAD_TENSORS = 100000,
    MAX_TENSOR_NAME_BYTES = 512,
    MAX_TENSOR_DIMENSIONS = 8,
    MAX_TENSOR_LIST_BYTES = 16 << 20,
};

struct listed_tensor {
    const char *name;
    const char *type_and_shape;   /* As members of a JSON object. */
    uint64_t offset_bytes, bytes; /* Within the data. */
};

/* A zeroed one is empty. */
struct tensor_file {
    struct listed_tensor *tensors; /* In the order of their bytes. */
    const char **sorted_names;     /* Only after tensor_file_read. */
    size_t count, capacity;
    uint64_t header_bytes, data_bytes;
    struct arena arena;
};

/* Checks a client's list. Free the file even after an error. */
bool tensor_file_read(struct tensor_file *file, const Lockstep__V1__UploadHeader *header, struct error *err);
void tensor_file_free(struct tensor_file *file);

/* Only after tensor_file_read. */
bool tensor_file_has(const struct tensor_file *file, const char *name);

/* Appends a tensor of another file. */
void tensor_file_add(struct tensor_file *file, const struct listed_tensor *tensor);

/* Gives what precedes the data, and sets header_bytes. */
bool tensor_file_spell_header(struct tensor_file *file, struct buffer *out, struct error *err);
