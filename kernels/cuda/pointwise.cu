/* The operations in which an element has a thread to itself: `pointwise` and `combine`. blockIdx.x is the
 * row. */
#include "kernels/cuda/kernel.cuh"
#include "kernels/math/elementary.h"

namespace
{

constexpr uint32_t THREADS = 128;

DEVICE_INLINE uint32_t this_column()
{
    return blockIdx.y * THREADS + threadIdx.x;
}

__global__ void pointwise_kernel(pointwise_args args)
{
    take_turn();
    const size_t row = blockIdx.x, column = this_column(), place = row * args.out_stride + column;
    if (column >= args.width) return;
    auto *floats = static_cast<float *>(args.out);
    auto *operands = static_cast<uint16_t *>(args.out);
    const float a = args.a[row * args.a_stride + column];
    const auto b = [&] { return args.b[row * args.b_stride + column]; };
    switch (args.kind) {
    case POINTWISE_SCALE: floats[place] = a * args.factor; break;
    case POINTWISE_SCALE_BY: floats[place] = a * args.b[0]; break;
    case POINTWISE_ADD: floats[place] = a + b() * args.factor; break;
    case POINTWISE_SOFTCAP: floats[place] = math_softcap(a, args.factor); break;
    case POINTWISE_SWIGLU: operands[place] = to_operand(math_silu(a) * b()); break;
    case POINTWISE_GEGLU: operands[place] = to_operand(math_gelu(a) * b()); break;
    case POINTWISE_GATE:
        operands[place] = to_operand(bf16_to_float(operands[place]) * math_sigmoid(a));
        break;
    case POINTWISE_GATE_ROW: floats[place] = a * math_sigmoid(args.b[row * args.b_stride]); break;
    }
}

__global__ void combine_kernel(combine_args args)
{
    take_turn();
    const size_t row = blockIdx.x, column = this_column(), first = row * args.picks.top_k;
    if (column >= args.width || args.picks.experts[first] == EXPERT_NONE) return;
    const float *in = args.in + first * args.width + column, *weights = args.picks.weights + first;
    float sum = 0.0F;
#pragma unroll 4
    for (uint32_t rank = 0; rank < args.picks.top_k; rank++)
        sum = fmaf(in[size_t{rank} * args.width], weights[rank], sum);
    args.out[row * args.out_stride + column] = sum;
}

kernel_shape shape_for(uint32_t rows, uint32_t width)
{
    return {dim3(rows, DIVIDE_UP(width, THREADS)), THREADS};
}

} // namespace

void cuda_pointwise(backend *backend, const pointwise_args *args)
{
    device_launch(device_of(backend), "pointwise", pointwise_kernel, shape_for(args->rows, args->width),
                  *args);
}

void cuda_combine(backend *backend, const combine_args *args)
{
    device_launch(device_of(backend), "combine", combine_kernel, shape_for(args->picks.rows, args->width),
                  *args);
}
