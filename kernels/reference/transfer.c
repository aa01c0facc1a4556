#include <string.h>

#include "kernels/reference/kernels.h"

void reference_update(struct backend *backend, const struct update_args *args)
{
    (void)backend;
    for (uint32_t i = 0; i < args->count; i++)
        if (args->updates[i].index != UINT32_MAX)
            args->words[args->updates[i].index] = args->updates[i].value;
}

void reference_copy(struct backend *backend, const struct copy_args *copies, uint32_t count)
{
    (void)backend;
    for (const struct copy_args *args = copies; args < copies + count; args++)
        for (size_t row = 0; row < args->rows; row++)
            memcpy((char *)args->to + row * args->to_stride_bytes,
                   (const char *)args->from + row * args->from_stride_bytes, args->row_bytes);
}

void reference_move(struct backend *backend, const struct move_args *args)
{
    (void)backend;
    for (uint32_t item = 0; item < args->count; item++) {
        const size_t to = args->to_index ? args->to_index[item] : item;
        const size_t from = args->from_index ? args->from_index[item] : item;
        if (to == UINT32_MAX || from == UINT32_MAX) continue;
        for (size_t i = 0; i < args->width; i++) {
            if (args->columns)
                args->to[i * args->to_stride + to] = args->from[i * args->from_stride + from];
            else
                args->to[to * args->to_stride + i] = args->from[from * args->from_stride + i];
        }
    }
}
