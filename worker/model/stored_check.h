/* Whether a stored tensor is what the model needs, and if not the likely cause. The caller names the tensor.
 */
#pragma once

#include "common/buffer.h"
#include "worker/model/safetensors.h"
#include "worker/model/tensors.h"

bool stored_has_shape(const struct stored_tensor *stored, const uint64_t *shape, uint32_t dimensions);
/* Appends how its shape differs from that. */
void stored_contrast_shape(const struct stored_tensor *stored, const uint64_t *shape, uint32_t dimensions,
                           struct buffer *out);

/* `by_token` says that it has a row for each token. */
bool stored_check_shape(const struct stored_tensor *stored, struct tensor_shape shape, bool by_token,
                        struct error *err);

/* The same, and that its numbers are of a type that weights can have. */
bool stored_check_weights(const struct stored_tensor *stored, const struct tensor *wanted, bool by_token,
                          struct error *err);
