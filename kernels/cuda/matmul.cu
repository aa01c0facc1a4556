/* Chooses a matmul kernel. The row count and the card may choose, since they change no bit. */
#include "kernels/cuda/matmul.cuh"

void cuda_matmul(backend *backend, const matmul_args *args)
{
    const product job = {*args, *args->weights};
    CHECK(is_aligned(args->in, sizeof(uint4)));
    if (args->rows == 0) return;
    if (job.weights.shape.format == MATRIX_LOW_BIT)
        matmul_low_bit(device_of(backend), job);
    else if (!try_matmul_streamed(device_of(backend), job))
        matmul_tiled(device_of(backend), job);
}
