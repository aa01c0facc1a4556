#include "worker/model/stored_check.h"

#include <inttypes.h>

#include "common/buffer.h"

static const char *shape_advice(const struct stored_tensor *stored, struct tensor_shape shape, bool by_token)
{
    if (stored->bytes == 0 || (stored->dimensions == 1 && shape.columns))
        return "gather the weights of FSDP or ZeRO before saving them";
    if (by_token && stored->dimensions == 2 && stored->shape[1] == shape.columns)
        return "if the embedding was resized, set vocab_size to its rows";
    return "both files must be of one model";
}

bool stored_check_shape(const struct stored_tensor *stored, struct tensor_shape shape, bool by_token,
                        struct error *err)
{
    const uint64_t wanted[] = {shape.rows, shape.columns};
    const uint32_t dimensions = shape.columns ? 2 : 1;
    if (stored->dimensions == dimensions && memcmp(stored->shape, wanted, dimensions * sizeof *wanted) == 0)
        return true;
    struct buffer message = {0};
    buffer_append_string(&message, "its shape is [");
    for (uint32_t i = 0; i < stored->dimensions; i++)
        buffer_printf(&message, "%s%" PRIu64, i ? ", " : "", stored->shape[i]);
    buffer_append_string(&message, "], but config.json makes it [");
    for (uint32_t i = 0; i < dimensions; i++) buffer_printf(&message, "%s%" PRIu64, i ? ", " : "", wanted[i]);
    error_set(err, ERROR_INVALID, "%s]; %s", message.data, shape_advice(stored, shape, by_token));
    buffer_free(&message);
    return false;
}

bool stored_check_weights(const struct stored_tensor *stored, struct tensor_shape shape, bool by_token,
                          struct error *err)
{
    if (stored->usable) return stored_check_shape(stored, shape, by_token, err);
    return error_set(err, ERROR_UNSUPPORTED, "dtype: %.40s is not supported, only BF16, F16, F32 and F64",
                     stored->type_name);
}
