/* What the loader trusts of a header, whichever format it came from. */
#pragma once

#include "tests/fuzz/fuzz.h"
#include "worker/model/safetensors.h"

static inline void check_stored_tensors(const struct safetensors_header *header, uint64_t data_bytes)
{
    for (const struct stored_tensor *tensor = header->tensors; tensor < header->tensors + header->count;
         tensor++) {
        CHECK(tensor->name && strlen(tensor->type_name) > 0);
        CHECK(tensor->dimensions <= SAFETENSORS_MAX_DIMENSIONS);
        CHECK(tensor->offset_bytes <= data_bytes);
        CHECK(tensor->strided || tensor->bytes <= data_bytes - tensor->offset_bytes);
        if (!tensor->usable) continue;
        long double bytes = (long double)stored_number_bytes(tensor); /* Which cannot wrap around. */
        for (uint32_t i = 0; i < tensor->dimensions; i++) bytes *= (long double)tensor->shape[i];
        CHECK(bytes == (long double)tensor->bytes);
        if (!tensor->strided) continue;
        long double last = 0;
        for (uint32_t i = 0; i < tensor->dimensions; i++)
            last += (long double)(tensor->shape[i] - 1) * (long double)tensor->strides[i];
        CHECK((last + 1) * (long double)stored_number_bytes(tensor) <=
              (long double)(data_bytes - tensor->offset_bytes));
    }
}
