/* The matmul for many rows, whose speed is that of the tensor cores.
 *
 * A block's warps share a ring of stages, each with a chunk or two of the block's weights and rows. A
 * warp walks all the inputs itself, and folds its sums into a total wherever a split ends. Where that would
 * give the card too few blocks, each split gets blocks of its own, and a second kernel folds their sums.
 * Experts make blocks enough without that. Codes stay codes in the ring. */
#include "kernels/cuda/matmul.cuh"

namespace
{

/* A warp has Tiles x Groups fragments of sums, and a block TileWarps x GroupWarps warps. */
template <uint32_t Tiles, uint32_t Groups, uint32_t TileWarps, uint32_t GroupWarps, uint32_t StageChunks,
          uint32_t Stages, bool Folds, bool Coded = false>
struct tiling {
    static constexpr uint32_t warp_tiles = Tiles, warp_groups = Groups, tile_warps = TileWarps;
    static constexpr uint32_t tiles = Tiles * TileWarps, groups = Groups * GroupWarps,
                              rows = groups * GROUP_ROWS;
    static constexpr uint32_t warps = TileWarps * GroupWarps, threads = warps * WARP_LANES;
    static constexpr uint32_t stage_chunks = StageChunks, stages = Stages;
    static constexpr bool folds = Folds, coded = Coded;
    static_assert(PADDING_CHUNKS % StageChunks == 0, "splits must end between stages");
};

/* Outputs x rows. A block that does not fold takes one split: the widest has no registers left for a total.
 */
using tiling_256x128 = tiling<4, 8, 4, 2, 1, 4, false>;
using tiling_128x128 = tiling<4, 4, 2, 4, 2, 3, true>;
using tiling_128x64 = tiling<4, 4, 2, 2, 2, 4, false>;
using tiling_64x64 = tiling<2, 4, 2, 2, 2, 4, true>;
using tiling_32x64 = tiling<2, 2, 1, 4, 2, 8, true>;

/* Every warp dequantises the tiles that it multiplies, so these give it few tiles and many rows. */
using coded_256x128 = tiling<2, 16, 8, 1, 1, 4, false, true>;
using coded_128x64 = tiling<2, 8, 4, 1, 2, 4, true, true>;
using coded_64x64 = tiling<2, 4, 2, 2, 2, 4, true, true>;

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

/* A tiling's ring for one format, with no less than a unit in a stage, and no more stages than fit. */
template <class Tiling, class Format> struct ring : Tiling {
    using format = Format;
    static constexpr uint32_t stage_chunks = MAX(Tiling::stage_chunks, Format::unit_chunks);
    static constexpr uint32_t stage_units = stage_chunks / Format::unit_chunks;
    struct stage {
        typename Format::unit tiles[stage_units][Tiling::tiles];
        fragment groups[stage_chunks][Tiling::groups];
    };
    static constexpr uint32_t stages = MIN(Tiling::stages, MOST_SHARED_BYTES / sizeof(stage));
    static_assert(stages >= 3);
};

/* What one warp copies for the whole block: every `warps`-th part of a tile, and group of rows. */
template <class Ring> struct fetcher {
    static constexpr uint32_t parts = Ring::format::parts, part_count = Ring::tiles * parts / Ring::warps;
    static constexpr uint32_t group_count = Ring::groups / Ring::warps;
    typename Ring::format::source sources[part_count];
    lane_row groups[group_count];
    uint32_t first_unit;
};

template <class Ring> DEVICE_INLINE fetcher<Ring> make_fetcher(const block_work &work, uint32_t first_chunk)
{
    fetcher<Ring> from;
    from.first_unit = first_chunk / Ring::format::unit_chunks;
#pragma unroll
    for (uint32_t i = 0; i < from.part_count; i++) {
        const uint32_t part = i * Ring::warps + this_warp();
        from.sources[i] = find_source<typename Ring::format>(
            work.weights, work.first_tile + part / from.parts, part % from.parts);
    }
#pragma unroll
    for (uint32_t i = 0; i < from.group_count; i++) {
        const lane_row row =
            find_lane_row(work, work.first_row + (i * Ring::warps + this_warp()) * GROUP_ROWS);
        from.groups[i] = {row.start + first_chunk * QUAD_LANES, row.chunks - MIN(row.chunks, first_chunk)};
    }
    return from;
}

template <class Ring>
DEVICE_INLINE void fetch_stage(typename Ring::stage &to, const matrix &weights, const fetcher<Ring> &from,
                               uint32_t index)
{
#pragma unroll
    for (uint32_t i = 0; i < Ring::stage_units * from.part_count; i++) {
        const uint32_t unit = i / from.part_count, part = i % from.part_count * Ring::warps + this_warp();
        fetch_unit(typename Ring::format{}, to.tiles[unit][part / from.parts], weights,
                   from.sources[i % from.part_count], part % from.parts,
                   from.first_unit + index * Ring::stage_units + unit);
    }
#pragma unroll
    for (uint32_t i = 0; i < Ring::stage_chunks * from.group_count; i++) {
        const uint32_t chunk = i / from.group_count, group = i % from.group_count;
        fetch_rows(to.groups[chunk][group * Ring::warps + this_warp()], from.groups[group],
                   index * Ring::stage_chunks + chunk);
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

/* The warp's first, within the block. */
template <class Tiling> DEVICE_INLINE uint32_t warp_tile()
{
    return this_warp() % Tiling::tile_warps * Tiling::warp_tiles;
}

template <class Tiling> DEVICE_INLINE uint32_t warp_group()
{
    return this_warp() / Tiling::tile_warps * Tiling::warp_groups;
}

/* A warp's way through the ring. */
template <class Ring> struct pipeline {
    const matrix &weights;
    fetcher<Ring> from;
    uint32_t stage_count;
    /* The first half of its tiles and of its groups, for the next chunk that it will multiply. */
    chunk_operands<Ring::warp_tiles / 2, Ring::warp_groups / 2> low;
};

template <class Ring> DEVICE_INLINE void start_stage(const pipeline<Ring> &line, uint32_t index)
{
    if (index < line.stage_count)
        fetch_stage(dynamic_shared<typename Ring::stage>()[index % Ring::stages], line.weights, line.from,
                    index);
    cp_async_commit();
}

template <class Ring>
DEVICE_INLINE auto load_half(const pipeline<Ring> &line, uint32_t index, uint32_t chunk, uint32_t half)
{
    constexpr uint32_t tiles = Ring::warp_tiles / 2, groups = Ring::warp_groups / 2;
    constexpr uint32_t unit_chunks = Ring::format::unit_chunks;
    const auto &ready = dynamic_shared<typename Ring::stage>()[index % Ring::stages];
    return load_operands<tiles, groups, typename Ring::format>(
        line.weights.coding, &ready.tiles[chunk / unit_chunks][warp_tile<Ring>() + half * tiles],
        chunk % unit_chunks, &ready.groups[chunk][warp_group<Ring>() + half * groups]);
}

template <class Ring> DEVICE_INLINE pipeline<Ring> start_pipeline(const block_work &work)
{
    const uint32_t first_chunk = blockIdx.z * work.weights.split_chunks,
                   chunks_left = work.weights.chunks - first_chunk;
    const uint32_t chunks = gridDim.z > 1 ? MIN(work.weights.split_chunks, chunks_left) : chunks_left;
    pipeline<Ring> line = {
        work.weights, make_fetcher<Ring>(work, first_chunk), chunks / Ring::stage_chunks, {}};
#pragma unroll 1
    for (uint32_t index = 0; index < Ring::stages; index++) start_stage(line, index);
    cp_async_wait<Ring::stages - 1>();
    __syncthreads();
    line.low = load_half(line, 0, 0, 0);
    return line;
}

/* A chunk is multiplied in quarters. The last needs nothing of the low halves, so the next chunk's are
 * loaded into their registers meanwhile, and the tensor cores have work during the barrier and the loads.
 * After the last stage that load reads leftovers, which nothing uses. */
template <class Ring, class Sums>
DEVICE_INLINE void multiply_stage(Sums &sums, pipeline<Ring> &line, uint32_t index)
{
    constexpr uint32_t tiles = Ring::warp_tiles / 2, groups = Ring::warp_groups / 2;
#pragma unroll
    for (uint32_t chunk = 0; chunk < Ring::stage_chunks; chunk++) {
        const auto high = load_half(line, index, chunk, 1);
        multiply_chunk(sums, line.low.weights, line.low.rows, 0, 0);
        multiply_chunk(sums, high.weights, line.low.rows, tiles, 0);
        multiply_chunk(sums, line.low.weights, high.rows, 0, groups);
        if (chunk + 1 < Ring::stage_chunks) {
            line.low = load_half(line, index, chunk + 1, 0);
        } else {
            cp_async_wait<Ring::stages - 2>();
            __syncthreads(); /* The next stage has arrived, and every warp has read all of this one. */
            line.low = load_half(line, index + 1, 0, 0);
        }
        multiply_chunk(sums, high.weights, high.rows, tiles, groups);
    }
    start_stage(line, index + Ring::stages);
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

template <class Ring, class Sums> DEVICE_INLINE void multiply_splits(Sums &totals, const block_work &work)
{
    pipeline<Ring> line = start_pipeline<Ring>(work);
    Sums sums;
    each_sum(sums, totals, [](float &, float &total) { total = EMPTY_TOTAL; });

    uint32_t index = 0;
    do {
        each_sum(sums, totals, [](float &sum, float &) { sum = 0.0F; });
        const uint32_t split_end =
            MIN(index + work.weights.split_chunks / Ring::stage_chunks, line.stage_count);
#pragma unroll 1
        for (; index < split_end; index++) multiply_stage(sums, line, index);
        each_sum(sums, totals, [](float sum, float &total) { total = Ring::folds ? total + sum : sum; });
    } while (Ring::folds && index < line.stage_count);
}

/* The epilogue is long, so its loop is not unrolled. Registers have no index: each round finishes the first
 * few of them, and moves the others up. */
template <class Product, uint32_t Tiles, uint32_t Groups>
DEVICE_INLINE void finish_warp(const block_work &work, const partial_sums &partials,
                               float (&totals)[Tiles][Groups][4], uint32_t first_tile, uint32_t first_row)
{
    constexpr uint32_t round_groups = MIN(Groups, 4);
    const auto total = [&](uint32_t i) -> float & { return totals[i / 4 / Groups][i / 4 % Groups][i % 4]; };
#pragma unroll 1
    for (uint32_t done = 0; done < Tiles * Groups; done += round_groups) {
        float sums[round_groups][4];
#pragma unroll
        for (uint32_t i = 0; i < round_groups * 4; i++) sums[i / 4][i % 4] = total(i);
#pragma unroll
        for (uint32_t i = round_groups * 4; i < Tiles * Groups * 4; i++)
            total(i - round_groups * 4) = total(i);
        const uint32_t tile = first_tile + done / Groups, row = first_row + done % Groups * GROUP_ROWS;
        if (!Product::grouped && partials.fragments)
            store_partials(work, partials, sums, tile, row / GROUP_ROWS);
        else
            finish_tile(work, sums, tile, row);
    }
}

/* One kernel has the loops of all codings. */
template <class Tiling, class Product>
__global__ void __launch_bounds__(Tiling::threads, 1) tiled_kernel(Product job, partial_sums partials)
{
    block_work work;
    if (!begin_work(work, job, Tiling::tiles, Tiling::rows, [] {})) return;
    float totals[Tiling::warp_tiles][Tiling::warp_groups][4];
    const auto multiply = [&](auto format) { multiply_splits<ring<Tiling, decltype(format)>>(totals, work); };
    if constexpr (!Tiling::coded)
        multiply(plain_format{});
    else if (work.weights.bits == 8)
        with_format<8>(work.weights.coding, multiply);
    else
        with_format<4>(work.weights.coding, multiply);
    finish_warp<Product>(work, partials, totals, work.first_tile + warp_tile<Tiling>(),
                         work.first_row + warp_group<Tiling>() * GROUP_ROWS);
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

template <class Ring> constexpr size_t BYTES_OF = Ring::stages * sizeof(typename Ring::stage);

template <class Tiling> size_t ring_bytes(const matrix &weights)
{
    if constexpr (Tiling::coded)
        return weights.bits == 8 ? BYTES_OF<ring<Tiling, layout<8>>> : BYTES_OF<ring<Tiling, layout<4>>>;
    else
        return BYTES_OF<ring<Tiling, plain_format>>;
}

template <class Tiling, class Product>
void launch_tiled(cuda_device *device, const Product &job, uint32_t spread)
{
    fragment *unused = static_cast<fragment *>(device->scratch) + reordered_bytes(job) / sizeof(fragment);
    const partial_sums partials = {spread > 1 ? unused : nullptr, DIVIDE_UP(job.args.rows, GROUP_ROWS)};
    const dim3 grid(block_count(job, Tiling::tiles, Tiling::rows), 1, spread);
    device_launch(device, "matmul", tiled_kernel<Tiling, Product>,
                  {grid, Tiling::threads, ring_bytes<Tiling>(job.weights)}, job, partials);
    if constexpr (!Product::grouped) {
        if (spread == 1) return;
        const dim3 folding_grid(block_count(job, 1, FOLDING_WARPS * GROUP_ROWS));
        device_launch(device, "folding a matmul", fold_kernel, {folding_grid, FOLDING_WARPS * WARP_LANES},
                      job, partials);
    }
}

template <class Product> void launch_coded(cuda_device *device, const Product &job, uint32_t spread)
{
    if (suits<coded_256x128>(device, job, 1))
        launch_tiled<coded_256x128>(device, job, 1);
    else if (suits<coded_128x64>(device, job, 1))
        launch_tiled<coded_128x64>(device, job, 1);
    else if (suits<coded_128x64>(device, job, spread))
        launch_tiled<coded_128x64>(device, job, spread);
    else
        launch_tiled<coded_64x64>(device, job, spread);
}

} // namespace

size_t tiled_scratch_bytes(const backend_demand &demand)
{
    const uint32_t tiles = DIVIDE_UP(demand.matmul_outputs, TILE_OUTPUTS);
    return MIN(partial_bytes(MOST_SPLITS, tiles, demand.rows), MOST_PARTIAL_BYTES);
}

void matmul_tiled(cuda_device *device, const product &job)
{
    const size_t bytes = partial_bytes(job.weights.split_k, job.weights.tiles, job.args.rows);
    const size_t room = MIN(device->scratch_bytes - reordered_bytes(job), MOST_PARTIAL_BYTES);
    const uint32_t spread = bytes <= room ? job.weights.split_k : 1;
    if (job.weights.bits < 16)
        launch_coded(device, job, spread);
    else if (suits<tiling_256x128>(device, job, 1))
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
    if (job.weights.bits < 16)
        launch_coded(device, job, 1);
    else if (suits<tiling_256x128>(device, job, 1))
        launch_tiled<tiling_256x128>(device, job, 1);
    else if (suits<tiling_128x128>(device, job, 1))
        launch_tiled<tiling_128x128>(device, job, 1);
    else
        launch_tiled<tiling_64x64>(device, job, 1);
}
