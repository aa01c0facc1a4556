/* The matmul for many rows, whose speed is that of the tensor cores.
 *
 * A block's warps share a ring of stages, each with a chunk or two of the block's weights and rows. A
 * warp walks all the inputs itself, and folds its sums into a total wherever a split ends. Where that would
 * give the card too few blocks, each split gets blocks of its own, and a second kernel folds their sums.
 * Experts make blocks enough without that. */
#include "kernels/cuda/matmul.cuh"

namespace
{

/* A warp has Tiles x Groups fragments of sums, and a block TileWarps x GroupWarps warps. */
template <uint32_t Tiles, uint32_t Groups, uint32_t TileWarps, uint32_t GroupWarps, uint32_t StageChunks,
          uint32_t Stages, bool Folds>
struct tiling {
    static constexpr uint32_t warp_tiles = Tiles, warp_groups = Groups, tile_warps = TileWarps;
    static constexpr uint32_t tiles = Tiles * TileWarps, groups = Groups * GroupWarps,
                              rows = groups * GROUP_ROWS;
    static constexpr uint32_t warps = TileWarps * GroupWarps, threads = warps * WARP_LANES;
    static constexpr uint32_t stage_chunks = StageChunks, stages = Stages;
    static constexpr bool folds = Folds;
    static_assert(DENSE_PADDING_CHUNKS % StageChunks == 0, "splits must end between stages");
};

/* Outputs x rows. A block that does not fold takes one split: the widest has no registers left for a total.
 */
using tiling_256x128 = tiling<4, 8, 4, 2, 1, 4, false>;
using tiling_128x128 = tiling<4, 4, 2, 4, 2, 3, true>;
using tiling_128x64 = tiling<4, 4, 2, 2, 2, 4, false>;
using tiling_64x64 = tiling<2, 4, 2, 2, 2, 4, true>;
using tiling_32x64 = tiling<2, 2, 1, 4, 2, 8, true>;

/* The splits' sums pass through L2, which more than this would crowd. */
constexpr size_t MOST_PARTIAL_BYTES = 16 << 20;

/* A fragment of sums for each split, tile and group of rows. */
struct partial_sums {
    fragment *fragments; /* NULL unless the splits are spread over blockIdx.z. */
    uint32_t groups;
};

DEVICE_INLINE uint4 &lane_partial(const block_work &work, const partial_sums &partials, uint32_t split,
                                  uint32_t tile, uint32_t group)
{
    return partials.fragments[(split * work.weights.tiles + tile) * partials.groups + group]
        .lanes[this_lane()];
}

template <class Tiling> struct stage {
    dense_chunk tiles[Tiling::stage_chunks][Tiling::tiles];
    fragment groups[Tiling::stage_chunks][Tiling::groups];
};

/* The fragments that one warp copies for the whole block: every `warps`-th of each kind. */
template <class Tiling> struct fetcher {
    static constexpr uint32_t step_count = Tiling::tiles * CHUNK_STEPS / Tiling::warps;
    static constexpr uint32_t group_count = Tiling::groups / Tiling::warps;
    const fragment *steps[step_count];
    lane_row groups[group_count];
};

template <class Tiling>
DEVICE_INLINE fetcher<Tiling> make_fetcher(const block_work &work, uint32_t first_chunk)
{
    fetcher<Tiling> from;
#pragma unroll
    for (uint32_t i = 0; i < from.step_count; i++) {
        const uint32_t step = i * Tiling::warps + this_warp();
        from.steps[i] = &dense_tile(work.weights, work.first_tile + step / CHUNK_STEPS)[first_chunk]
                             .steps[step % CHUNK_STEPS];
    }
#pragma unroll
    for (uint32_t i = 0; i < from.group_count; i++) {
        const lane_row row =
            find_lane_row(work, work.first_row + (i * Tiling::warps + this_warp()) * GROUP_ROWS);
        from.groups[i] = {row.start + first_chunk * QUAD_LANES, row.chunks - MIN(row.chunks, first_chunk)};
    }
    return from;
}

template <class Tiling>
DEVICE_INLINE void fetch_stage(stage<Tiling> &to, const fetcher<Tiling> &from, uint32_t first_chunk)
{
#pragma unroll
    for (uint32_t chunk = 0; chunk < Tiling::stage_chunks; chunk++) {
#pragma unroll
        for (uint32_t i = 0; i < from.step_count; i++) {
            const uint32_t step = i * Tiling::warps + this_warp();
            fetch_fragment(to.tiles[chunk][step / CHUNK_STEPS].steps[step % CHUNK_STEPS],
                           from.steps[i][(first_chunk + chunk) * CHUNK_STEPS]);
        }
#pragma unroll
        for (uint32_t i = 0; i < from.group_count; i++)
            fetch_rows(to.groups[chunk][i * Tiling::warps + this_warp()], from.groups[i],
                       first_chunk + chunk);
    }
}

/* Calls visit(a's element, b's element) for all the elements. */
template <uint32_t Tiles, uint32_t Groups, class Visit>
DEVICE_INLINE void each_sum(float (&a)[Tiles][Groups][4], float (&b)[Tiles][Groups][4], Visit visit)
{
#pragma unroll
    for (uint32_t i = 0; i < Tiles * Groups * 4; i++)
        visit(a[i / 4 / Groups][i / 4 % Groups][i % 4], b[i / 4 / Groups][i / 4 % Groups][i % 4]);
}

/* A warp's way through the ring. */
template <class Tiling> struct pipeline {
    fetcher<Tiling> from;
    uint32_t stage_count;
    uint32_t tile, group; /* The warp's first, within the block. */
    /* The first half of its tiles and of its groups, for the next chunk that it will multiply. */
    chunk_operands<Tiling::warp_tiles / 2, Tiling::warp_groups / 2> low;
};

template <class Tiling> DEVICE_INLINE void start_stage(const pipeline<Tiling> &line, uint32_t index)
{
    if (index < line.stage_count)
        fetch_stage(dynamic_shared<stage<Tiling>>()[index % Tiling::stages], line.from,
                    index * Tiling::stage_chunks);
    cp_async_commit();
}

template <class Tiling>
DEVICE_INLINE auto load_half(const pipeline<Tiling> &line, uint32_t index, uint32_t chunk, uint32_t half)
{
    constexpr uint32_t tiles = Tiling::warp_tiles / 2, groups = Tiling::warp_groups / 2;
    const stage<Tiling> &ready = dynamic_shared<stage<Tiling>>()[index % Tiling::stages];
    return load_operands<tiles, groups>(&ready.tiles[chunk][line.tile + half * tiles],
                                        &ready.groups[chunk][line.group + half * groups]);
}

template <class Tiling> DEVICE_INLINE pipeline<Tiling> start_pipeline(const block_work &work)
{
    const uint32_t first_chunk = blockIdx.z * work.weights.split_chunks,
                   chunks_left = work.weights.chunks - first_chunk;
    const uint32_t chunks = gridDim.z > 1 ? MIN(work.weights.split_chunks, chunks_left) : chunks_left;
    pipeline<Tiling> line = {make_fetcher<Tiling>(work, first_chunk),
                             chunks / Tiling::stage_chunks,
                             this_warp() % Tiling::tile_warps * Tiling::warp_tiles,
                             this_warp() / Tiling::tile_warps * Tiling::warp_groups,
                             {}};
#pragma unroll 1
    for (uint32_t index = 0; index < Tiling::stages; index++) start_stage(line, index);
    cp_async_wait<Tiling::stages - 1>();
    __syncthreads();
    line.low = load_half(line, 0, 0, 0);
    return line;
}

/* A chunk is multiplied in quarters. The last needs nothing of the low halves, so the next chunk's are
 * loaded into their registers meanwhile, and the tensor cores have work during the barrier and the loads.
 * After the last stage that load reads leftovers, which nothing uses. */
template <class Tiling, class Sums>
DEVICE_INLINE void multiply_stage(Sums &sums, pipeline<Tiling> &line, uint32_t index)
{
    constexpr uint32_t tiles = Tiling::warp_tiles / 2, groups = Tiling::warp_groups / 2;
#pragma unroll
    for (uint32_t chunk = 0; chunk < Tiling::stage_chunks; chunk++) {
        const auto high = load_half(line, index, chunk, 1);
        multiply_chunk(sums, line.low.weights, line.low.rows, 0, 0);
        multiply_chunk(sums, high.weights, line.low.rows, tiles, 0);
        multiply_chunk(sums, line.low.weights, high.rows, 0, groups);
        if (chunk + 1 < Tiling::stage_chunks) {
            line.low = load_half(line, index, chunk + 1, 0);
        } else {
            cp_async_wait<Tiling::stages - 2>();
            __syncthreads(); /* The next stage has arrived, and every warp has read all of this one. */
            line.low = load_half(line, index + 1, 0, 0);
        }
        multiply_chunk(sums, high.weights, high.rows, tiles, groups);
    }
    start_stage(line, index + Tiling::stages);
}

template <uint32_t Groups>
DEVICE_INLINE void store_partials(const block_work &work, const partial_sums &partials,
                                  const float (&sums)[Groups][4], uint32_t tile, uint32_t first_group)
{
#pragma unroll
    for (uint32_t i = 0; i < Groups; i++)
        if (tile < work.weights.tiles && first_group + i < partials.groups)
            lane_partial(work, partials, blockIdx.z, tile, first_group + i) = bits_of(sums[i]);
}

template <class Tiling, class Product>
__global__ void __launch_bounds__(Tiling::threads, 1) tiled_kernel(Product job, partial_sums partials)
{
    block_work work;
    if (!begin_work(work, job, Tiling::tiles, Tiling::rows, [] {})) return;
    pipeline<Tiling> line = start_pipeline<Tiling>(work);
    float sums[Tiling::warp_tiles][Tiling::warp_groups][4],
        totals[Tiling::warp_tiles][Tiling::warp_groups][4];
    each_sum(sums, totals, [](float &, float &total) { total = EMPTY_TOTAL; });

    uint32_t index = 0;
    do {
        each_sum(sums, totals, [](float &sum, float &) { sum = 0.0F; });
        const uint32_t split_end =
            MIN(index + job.weights.split_chunks / Tiling::stage_chunks, line.stage_count);
#pragma unroll 1
        for (; index < split_end; index++) multiply_stage(sums, line, index);
        each_sum(sums, totals, [](float sum, float &total) { total = Tiling::folds ? total + sum : sum; });
    } while (Tiling::folds && index < line.stage_count);

    const uint32_t tile = work.first_tile + line.tile, row = work.first_row + line.group * GROUP_ROWS;
#pragma unroll
    for (uint32_t i = 0; i < Tiling::warp_tiles; i++) {
        if (!Product::grouped && partials.fragments)
            store_partials(work, partials, totals[i], tile + i, row / GROUP_ROWS);
        else
            finish_tile(work, totals[i], tile + i, row);
    }
}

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

/* Whether the blocks would be more than half full, and enough for most of the multiprocessors. `spread` is
 * the number of blocks along the inputs: 1, or one for each split. */
template <class Tiling, class Product>
bool suits(const cuda_device *device, const Product &job, uint32_t spread)
{
    const size_t blocks = size_t{block_count(job, Tiling::tiles, Tiling::rows)} * spread;
    return (Tiling::folds || spread == job.weights.split_k) && 2 * expected_rows(job) > Tiling::rows &&
           4 * blocks >= size_t{3} * device->multiprocessors;
}

template <class Tiling, class Product>
void launch_tiled(cuda_device *device, const Product &job, uint32_t spread)
{
    constexpr size_t ring_bytes = Tiling::stages * sizeof(stage<Tiling>);
    static_assert(ring_bytes <= MOST_SHARED_BYTES);
    const partial_sums partials = {spread > 1 ? static_cast<fragment *>(device->scratch) : nullptr,
                                   DIVIDE_UP(job.args.rows, GROUP_ROWS)};
    const dim3 grid(block_count(job, Tiling::tiles, Tiling::rows), 1, spread);
    device_launch(device, "matmul", tiled_kernel<Tiling, Product>, {grid, Tiling::threads, ring_bytes}, job,
                  partials);
    if constexpr (!Product::grouped) {
        if (spread == 1) return;
        const dim3 folding_grid(block_count(job, 1, FOLDING_WARPS * GROUP_ROWS));
        device_launch(device, "folding a matmul", fold_kernel, {folding_grid, FOLDING_WARPS * WARP_LANES},
                      job, partials);
    }
}

} // namespace

size_t cuda_matmul_scratch_bytes(const backend_demand *demand)
{
    const uint32_t tiles = DIVIDE_UP(demand->matmul_outputs, TILE_OUTPUTS);
    return MIN(partial_bytes(MOST_SPLITS, tiles, demand->rows), MOST_PARTIAL_BYTES);
}

void matmul_tiled(cuda_device *device, const product &job)
{
    const size_t bytes = partial_bytes(job.weights.split_k, job.weights.tiles, job.args.rows);
    const uint32_t spread = bytes <= MIN(device->scratch_bytes, MOST_PARTIAL_BYTES) ? job.weights.split_k : 1;
    if (suits<tiling_256x128>(device, job, 1))
        launch_tiled<tiling_256x128>(device, job, 1);
    else if (suits<tiling_128x128>(device, job, 1))
        launch_tiled<tiling_128x128>(device, job, 1);
    else if (suits<tiling_128x64>(device, job, spread))
        launch_tiled<tiling_128x64>(device, job, spread);
    else if (suits<tiling_64x64>(device, job, spread))
        launch_tiled<tiling_64x64>(device, job, spread);
    else
        launch_tiled<tiling_32x64>(device, job, spread);
}

void matmul_tiled(cuda_device *device, const grouped_product &job)
{
    if (suits<tiling_256x128>(device, job, 1))
        launch_tiled<tiling_256x128>(device, job, 1);
    else if (suits<tiling_128x128>(device, job, 1))
        launch_tiled<tiling_128x128>(device, job, 1);
    else
        launch_tiled<tiling_64x64>(device, job, 1);
}
