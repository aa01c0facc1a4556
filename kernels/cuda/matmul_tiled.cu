/* The matmul for many rows, with mma.sync.
 *
 * A block's warps share a ring of stages, each with a chunk or two of the block's weights and rows. Codes
 * stay codes in the ring. */
#include "kernels/cuda/matmul_splits.cuh"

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
using coded_128x64 = tiling<2, 8, 4, 1, 2, 4, true, true>;
using coded_64x64 = tiling<2, 4, 2, 2, 2, 4, true, true>;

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
    const chunk_range chunks = block_chunks(work.weights);
    pipeline<Ring> line = {
        work.weights, make_fetcher<Ring>(work, chunks.first), chunks.count / Ring::stage_chunks, {}};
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

/* One kernel has the loops of all codings. */
template <class Tiling, class Product>
__global__ void __launch_bounds__(Tiling::threads, 1) tiled_kernel(Product job, partial_sums partials)
{
    block_work work;
    if (!begin_work(work, job, Tiling::tiles, Tiling::rows, [] {})) return;
    float totals[Tiling::warp_tiles][Tiling::warp_groups][4];
    with_any_format<Tiling::coded>(
        work.weights, [&](auto format) { multiply_splits<ring<Tiling, decltype(format)>>(totals, work); });
    finish_warp<Product>(work, partials, totals, work.first_tile + warp_tile<Tiling>(),
                         work.first_row + warp_group<Tiling>() * GROUP_ROWS);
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
    const partial_sums partials = place_partials(device, job, spread);
    const dim3 grid(block_count(job, Tiling::tiles, Tiling::rows), 1, spread);
    device_launch(device, "matmul", tiled_kernel<Tiling, Product>,
                  {grid, Tiling::threads, ring_bytes<Tiling>(job.weights)}, job, partials);
    if constexpr (!Product::grouped) fold_partials(device, job, partials);
}

template <class Product> void launch_coded(cuda_device *device, const Product &job, uint32_t spread)
{
    if (suits<coded_128x64>(device, job, 1))
        launch_tiled<coded_128x64>(device, job, 1);
    else if (suits<coded_128x64>(device, job, spread))
        launch_tiled<coded_128x64>(device, job, spread);
    else
        launch_tiled<coded_64x64>(device, job, spread);
}

} // namespace

void matmul_tiled(cuda_device *device, const product &job)
{
    const uint32_t spread = widest_spread(device, job);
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
