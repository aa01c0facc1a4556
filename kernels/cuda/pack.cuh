#pragma once

#include "kernels/cuda/matrix.cuh"

/* `count` outputs from `first` on, in device memory, as backend_ops.matrix_fill takes them. */
struct fill_piece {
    matrix weights;
    const void *stored;
    uint32_t first, count;
};

void pack_piece(cuda_device *device, const fill_piece &piece);
