/* Chooses a matmul kernel. The row count and the card may choose, since they change no bit. */
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr uint32_t REORDER_THREADS = 256;

struct reorder_args {
    uint16_t *out; /* A row for each row of the product. */
    const uint16_t *in;
    matrix weights;
    const uint32_t *experts; /* Of each pick, or NULL. */
    uint32_t picks_per_row;
};

__global__ void reorder_kernel(reorder_args args)
{
    take_turn();
    const uint32_t inputs = args.weights.shape.inputs, place = blockIdx.y * REORDER_THREADS + threadIdx.x;
    const uint32_t expert = args.experts ? args.experts[blockIdx.x] : 0;
    if (place >= inputs || expert == EXPERT_NONE) return;
    const uint32_t input = input_order(expert_of(args.weights, expert))[place];
    args.out[size_t{blockIdx.x} * inputs + place] =
        args.in[size_t{blockIdx.x / args.picks_per_row} * inputs + input];
}

/* Copies the rows, in the order of the codes, to the start of the scratch memory. */
template <class Product> void reorder_rows(cuda_device *device, Product &job)
{
    CHECK(reordered_bytes(job) <= device->scratch_bytes);
    reorder_args args = {static_cast<uint16_t *>(device->scratch), static_cast<const uint16_t *>(job.args.in),
                         job.weights, nullptr, 1};
    if constexpr (Product::grouped) {
        args.experts = job.picks.experts;
        args.picks_per_row = job.picks_per_row;
        job.picks_per_row = 1;
    }
    const dim3 grid(job.args.rows, DIVIDE_UP(job.weights.shape.inputs, REORDER_THREADS));
    device_launch(device, "reordering a matmul's inputs", reorder_kernel, {grid, REORDER_THREADS}, args);
    job.args.in = args.out;
}

template <class Product> void multiply(cuda_device *device, Product job)
{
    CHECK(is_aligned(job.args.in, sizeof(uint4)) && Product::grouped == (job.weights.shape.experts > 0));
    if (job.args.rows == 0 || job.weights.tiles == 0) return;
    if (job.weights.coding.reordered) reorder_rows(device, job);
    if (!try_matmul_streamed(device, job) && !try_matmul_wgmma(device, job)) matmul_tiled(device, job);
}

} // namespace

size_t cuda_matmul_scratch_bytes(const cuda_device *device)
{
    const backend_demand &demand = device->demand;
    const size_t row_bytes = scratch_for_operands(size_t{demand.rows} * demand.matmul_inputs),
                 pick_bytes = scratch_for_operands(size_t{demand.picks} * demand.expert_inputs);
    return (device->reordered_matrices ? MAX(row_bytes, pick_bytes) : 0) +
           MAX(partials_scratch_bytes(demand), device->has_wgmma ? pick_bytes : 0);
}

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
