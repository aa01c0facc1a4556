/* Changes the type of weights as torch's Tensor.to does: to the nearest number, with ties to even.
 * NaN and infinity stay what they are. */
#pragma once

#include "worker/model/safetensors.h"

struct cast_args {
    const void *from; /* Numbers of `stored`, which is usable. */
    const struct stored_tensor *stored;
    void *to; /* May be `from` if the type stays. */
    enum number_type type;
    size_t count;
    uint64_t *rounded; /* Unless NULL, it grows by the number of values that changed. */
    bool then_bf16;    /* Those count too that a further rounding to bf16 will change. */
};

/* Refuses a finite number that would become infinite. The caller names the tensor. */
bool cast_numbers(const struct cast_args *args, struct error *err);
