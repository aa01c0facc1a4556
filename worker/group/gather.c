#include "worker/group/gather.h"

static bool is_shared(const struct split *split)
{
    return split->own.count < split->total;
}

size_t gather_scratch_bytes(const struct device *device, const struct split *split, uint32_t rows,
                            size_t element_bytes)
{
    return is_shared(split) ? element_bytes * rows * split->most * device->ranks : 0;
}

/* The copy of a rank's columns from the matrix to its part. */
static struct copy_args packing(const struct gather_args *args, uint32_t rank)
{
    const struct share share = args->split->shares[rank];
    const size_t part_stride_bytes = args->split->most * args->element_bytes;
    return (struct copy_args){
        .to = (char *)args->parts + part_stride_bytes * args->rows * rank,
        .from = (char *)args->matrix + share.first * args->element_bytes,
        .to_stride_bytes = part_stride_bytes,
        .from_stride_bytes = args->split->total * args->element_bytes,
        .row_bytes = share.count * args->element_bytes,
        .rows = args->rows,
    };
}

struct copy_args copy_reversed(struct copy_args copy)
{
    return (struct copy_args){
        .to = (void *)copy.from,
        .from = copy.to,
        .to_stride_bytes = copy.from_stride_bytes,
        .from_stride_bytes = copy.to_stride_bytes,
        .row_bytes = copy.row_bytes,
        .rows = copy.rows,
    };
}

void gather_columns(struct device *device, const struct gather_args *args)
{
    const struct split *split = args->split;
    if (!is_shared(split)) return;
    struct collective *collective = device->collective;
    const size_t part_bytes = args->element_bytes * args->rows * split->most;
    if (args->rows == 1 && split->most * device->ranks == split->total) {
        /* One row of equal shares is already laid out as the parts. */
        collective->all_gather(collective, args->matrix, part_bytes);
        return;
    }
    const struct copy_args own = packing(args, device->rank);
    device->ops->copy(device->backend, &own, 1);
    collective->all_gather(collective, args->parts, part_bytes);

    _Static_assert(MAX_RANKS - 1 <= MAX_COPIES, "One copy unpacks the parts of all other ranks.");
    struct copy_args others[MAX_COPIES];
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < device->ranks; rank++)
        if (rank != device->rank) others[count++] = copy_reversed(packing(args, rank));
    device->ops->copy(device->backend, others, count);
}
