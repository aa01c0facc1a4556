/* From the tensors of a quantised module to the records of kernels/math/codes.h. It reads rectangles, never
 * single elements, and refuses every value that no weight can have. */
#pragma once

#include "worker/model/quantized/module.h"

/* All but its first two members begin zeroed. */
struct unpacker {
    bool (*read)(void *context, const struct catalog_item *, uint64_t offset_bytes, size_t bytes, void *to,
                 struct error *);
    void *context;
    struct buffer stored, order, codes;
};

/* Fills in all but the handle, from the module's small tensors. */
bool unpack_coding(struct unpacker *unpacker, const struct quantized_module *module,
                   struct coded_weights *weights, struct error *err);

/* As tensor_source.read_order and read_records. */
bool unpack_order(struct unpacker *unpacker, const struct quantized_module *module, uint32_t *order,
                  struct error *err);
bool unpack_records(struct unpacker *unpacker, const struct quantized_module *module,
                    const struct records_args *args, struct error *err);

void unpacker_free(struct unpacker *unpacker);
