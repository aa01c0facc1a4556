#include "worker/model/stored_check.h"

#include <inttypes.h>

static const char *shape_advice(const struct stored_tensor *stored, struct tensor_shape shape, bool by_token)
{
    if (stored->bytes == 0 || (stored->dimensions == 1 && shape.columns))
        return "gather the weights of FSDP or ZeRO before saving them";
    if (by_token && stored->dimensions == 2 && stored->shape[1] == shape.columns)
        return "if the embedding was resized, set vocab_size to its rows";
    return "both files must be of one model";
}

bool stored_has_shape(const struct stored_tensor *stored, const uint64_t *shape, uint32_t dimensions)
{
    return stored->dimensions == dimensions && memcmp(stored->shape, shape, dimensions * sizeof *shape) == 0;
}

void stored_contrast_shape(const struct stored_tensor *stored, const uint64_t *shape, uint32_t dimensions,
                           struct buffer *out)
{
    buffer_append_string(out, "its shape is [");
    for (uint32_t i = 0; i < stored->dimensions; i++)
        buffer_printf(out, "%s%" PRIu64, i ? ", " : "", stored->shape[i]);
    buffer_append_string(out, "], but config.json makes it [");
    for (uint32_t i = 0; i < dimensions; i++) buffer_printf(out, "%s%" PRIu64, i ? ", " : "", shape[i]);
    buffer_append_byte(out, ']');
}

static bool check_shape(const struct stored_tensor *stored, struct tensor_shape shape, uint32_t taps,
                        bool by_token, struct error *err)
{
    const uint64_t wanted[] = {taps ? shape.rows / taps : shape.rows, taps ? 1 : shape.columns, taps};
    const uint32_t dimensions = taps ? 3 : shape.columns ? 2 : 1;
    if (stored_has_shape(stored, wanted, dimensions)) return true;
    struct buffer message = {0};
    stored_contrast_shape(stored, wanted, dimensions, &message);
    error_set(err, ERROR_INVALID, "%s; %s", message.data, shape_advice(stored, shape, by_token));
    buffer_free(&message);
    return false;
}

bool stored_check_shape(const struct stored_tensor *stored, struct tensor_shape shape, bool by_token,
                        struct error *err)
{
    return check_shape(stored, shape, 0, by_token, err);
}

bool stored_check_weights(const struct stored_tensor *stored, const struct tensor *wanted, bool by_token,
                          struct error *err)
{
    if (stored->usable) return check_shape(stored, wanted->shape, wanted->taps, by_token, err);
    return error_set(err, ERROR_UNSUPPORTED,
                     "dtype: %.40s is not supported, only BF16, F16, F32 and F64, "
                     "or a matrix's codes as quantization_config describes them",
                     stored->type_name);
}
