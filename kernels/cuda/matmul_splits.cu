#include "kernels/cuda/matmul_splits.cuh"

namespace
{

/* The splits' sums pass through L2, which more than this would crowd. */
constexpr size_t MOST_PARTIAL_BYTES = 16 << 20;

constexpr uint32_t FOLDING_WARPS = 4;

/* A warp has one tile of one group of rows. */
__global__ void __launch_bounds__(FOLDING_WARPS *WARP_LANES) fold_kernel(product job, partial_sums partials)
{
    take_turn();
    const block_work work = find_work(job, 1, FOLDING_WARPS * GROUP_ROWS);
    const uint32_t group = work.first_row / GROUP_ROWS + this_warp();
    if (group >= partials.groups) return;
    fold_splits(work, work.first_tile, group * GROUP_ROWS,
                [&](uint32_t split) { return lane_partial(work, partials, split, work.first_tile, group); });
}

size_t partial_bytes(uint32_t splits, uint32_t tiles, uint32_t rows)
{
    return size_t{splits} * tiles * DIVIDE_UP(rows, GROUP_ROWS) * sizeof(fragment);
}

} // namespace

size_t partials_scratch_bytes(const backend_demand &demand)
{
    const uint32_t tiles = DIVIDE_UP(demand.matmul_outputs, TILE_OUTPUTS);
    return MIN(partial_bytes(MOST_SPLITS, tiles, demand.rows), MOST_PARTIAL_BYTES);
}

uint32_t widest_spread(const cuda_device *device, const product &job)
{
    const size_t bytes = partial_bytes(job.weights.split_k, job.weights.tiles, job.args.rows);
    return bytes <= MIN(spare_scratch_bytes(device, job), MOST_PARTIAL_BYTES) ? job.weights.split_k : 1;
}

void fold_partials(cuda_device *device, const product &job, const partial_sums &partials)
{
    if (!partials.fragments) return;
    const dim3 grid(block_count(job, 1, FOLDING_WARPS * GROUP_ROWS));
    device_launch(device, "folding a matmul", fold_kernel, {grid, FOLDING_WARPS * WARP_LANES}, job, partials);
}
