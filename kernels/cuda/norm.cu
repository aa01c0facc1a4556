/* Norms, with a block for each row. The width alone fixes the number of threads, and so the order of sums:
 * each thread adds its elements in ascending order, a warp adds its lanes in a tree, and so are the warps. */
#include "kernels/cuda/kernel.cuh"

namespace
{

/* A thread keeps this many elements in registers. Those of a wider row than that covers are read again. */
constexpr uint32_t HELD = 8, MOST_THREADS = 1024;

struct warp_sums {
    float of_numbers[WARP_LANES], of_squares[WARP_LANES];
};

struct element {
    float number, weight, bias;
};

/* Only one thread touches an element, so a norm may be made in place. */
struct row_part {
    const float *in;
    element held[HELD];
};

DEVICE_INLINE element load_element(const norm_args &args, const float *in, uint32_t index)
{
    return {in[index], args.kind == NORM_NONE ? 1.0F : args.weight[index],
            args.kind == NORM_LAYER && args.bias ? args.bias[index] : 0.0F};
}

/* Calls visit(index, element) for each of this thread's elements. */
template <class Visit>
DEVICE_INLINE void each_element(const norm_args &args, const row_part &part, Visit visit)
{
    uint32_t index = threadIdx.x;
#pragma unroll
    for (uint32_t i = 0; i < HELD; i++, index += blockDim.x)
        if (index < args.width) visit(index, part.held[i]);
#pragma unroll 1
    for (; index < args.width; index += blockDim.x) visit(index, load_element(args, part.in, index));
}

/* From here on, the thread's part is of the sum. */
DEVICE_INLINE void add_to_residual(const norm_args &args, row_part &part)
{
    float *residual = args.residual + size_t{blockIdx.x} * args.width;
    float before[HELD];
#pragma unroll
    for (uint32_t i = 0, index = threadIdx.x; i < HELD; i++, index += blockDim.x)
        before[i] = index < args.width ? residual[index] : 0.0F;
    uint32_t index = threadIdx.x;
#pragma unroll
    for (uint32_t i = 0; i < HELD; i++, index += blockDim.x) {
        part.held[i].number = before[i] + part.held[i].number * args.in_factor;
        if (index < args.width) residual[index] = part.held[i].number;
    }
#pragma unroll 1
    for (; index < args.width; index += blockDim.x) residual[index] += part.in[index] * args.in_factor;
    part.in = residual;
}

__global__ void __launch_bounds__(MOST_THREADS) norm_kernel(norm_args args)
{
    take_turn();
    row_part part = {args.in + size_t{args.in_rows ? args.in_rows[blockIdx.x] : blockIdx.x} * args.in_stride,
                     {}};
    /* All loads start before the first sum, so a decode step waits for memory once. */
#pragma unroll
    for (uint32_t i = 0; i < HELD; i++) {
        const uint32_t index = i * blockDim.x + threadIdx.x;
        if (index < args.width) part.held[i] = load_element(args, part.in, index);
    }
    if (args.residual) add_to_residual(args, part);

    warp_sums &sums = static_shared<warp_sums>();
    const auto width = static_cast<float>(args.width);
    float mean = 0.0F, scale = 1.0F;
    if (args.kind == NORM_LAYER) {
        each_element(args, part, [&](uint32_t, element own) { mean += own.number; });
        mean = block_sum(mean, sums.of_numbers) / width;
    }
    if (args.kind != NORM_NONE) {
        float squares = 0.0F;
        each_element(args, part, [&](uint32_t, element own) {
            squares = fmaf(own.number - mean, own.number - mean, squares);
        });
        scale = 1.0F / sqrtf(block_sum(squares, sums.of_squares) / width + args.epsilon);
    }

    const size_t row = size_t{blockIdx.x} * args.out_stride;
    each_element(args, part, [&](uint32_t index, element own) {
        const float result =
            args.kind == NORM_NONE ? own.number : fmaf((own.number - mean) * scale, own.weight, own.bias);
        if (args.float_out)
            static_cast<float *>(args.out)[row + index] = result;
        else
            static_cast<uint16_t *>(args.out)[row + index] = to_operand(result);
    });
}

} // namespace

void cuda_norm(backend *backend, const norm_args *args)
{
    const uint32_t threads = MIN(DIVIDE_UP(args->width, HELD * WARP_LANES) * WARP_LANES, MOST_THREADS);
    device_launch(device_of(backend), "norm", norm_kernel, {dim3(args->rows), threads}, *args);
}
