/* Reads a stored matrix of any float type as floats. */
#pragma once

#include "common/buffer.h"
#include "worker/model/strided.h"

/* A zeroed one is empty. */
struct float_reader {
    struct strided_reader strided;
    struct buffer stored;
    uint64_t rounded_values;
};

struct stored_matrix {
    const struct shard *shard;
    const struct stored_tensor *tensor; /* Usable, and with two dimensions. */
};

/* Reads `count` of its numbers, row by row, and refuses NaN and infinity. Errors begin with the file's path.
 */
bool floats_read(struct float_reader *reader, struct stored_matrix matrix, size_t first, size_t count,
                 float *to, struct error *err);
void float_reader_free(struct float_reader *reader);
