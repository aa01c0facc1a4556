/* Chooses a matmul kernel. The row count and the card may choose, since they change no bit. */
#include "kernels/cuda/matmul.cuh"

namespace
{

template <class Product> void multiply(cuda_device *device, const Product &job)
{
    CHECK(is_aligned(job.args.in, sizeof(uint4)) && Product::grouped == (job.weights.shape.experts > 0));
    if (job.args.rows == 0 || job.weights.tiles == 0) return;
    if (job.weights.shape.format == MATRIX_DRAFT)
        matmul_low_bit(device, job);
    else if (!try_matmul_streamed(device, job))
        matmul_tiled(device, job);
}

} // namespace

void cuda_matmul(backend *backend, const matmul_args *args)
{
    multiply(device_of(backend), product{*args, *args->weights});
}

void cuda_grouped_matmul(backend *backend, const grouped_matmul_args *args)
{
    const uint32_t top_k = args->picks.top_k;
    const matmul_args by_pick = {args->out,  args->out_stride,         args->in,      args->weights,
                                 args->bias, args->picks.rows * top_k, args->epilogue};
    multiply(device_of(backend),
             grouped_product{by_pick, *args->weights, args->picks, args->in_by_pick ? 1 : top_k});
}
