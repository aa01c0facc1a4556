/* Reads, row by row, a tensor that lies otherwise in its file: torch.save keeps a view as it is, such as a
 * transposed matrix. Such a tensor is gathered whole, and kept while its pieces are read. */
#pragma once

#include "worker/model/shards.h"

enum { STRIDED_KEPT_TENSORS = 3 }; /* As many as one matrix is assembled from. */

/* A zeroed one is empty. */
struct strided_reader {
    struct {
        const struct stored_tensor *tensor;
        char *numbers;
    } kept[STRIDED_KEPT_TENSORS];
    size_t gathered_count;
};

/* For a usable vector or matrix. */
bool strided_read(struct strided_reader *reader, const struct shard *shard,
                  const struct stored_tensor *tensor, uint64_t offset_bytes, size_t bytes, void *to,
                  struct error *err);
void strided_free(struct strided_reader *reader);
