/* The matmul for many rows, with wgmma. It must give the bits of mma.sync for the same steps, which the
 * self-test checks at every start.
 *
 * A stage has 64 inputs. The block's rows come through one ring, a box at a time, and the tensor cores read
 * them from there. Each warp has a ring of its own for its weights, which pass through its registers, so
 * codes are dequantised as in the other kernels. No barrier holds up the whole block. */
#include <type_traits>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/matmul_splits.cuh"
#include "kernels/cuda/tensor_map.h"

/* A warp has one tile, and all the rows. `Blocks` fit a multiprocessor. Within the namespace, nvcc would warn
 * of the members that the code for other cards leaves unused. */
template <uint32_t Warps, uint32_t Rows, uint32_t Stages, uint32_t Blocks, bool Folds, bool Coded>
struct wgmma_tiling {
    static constexpr uint32_t tiles = Warps, rows = Rows, groups = Rows / GROUP_ROWS;
    static constexpr uint32_t warps = Warps, threads = Warps * WARP_LANES, stages = Stages, blocks = Blocks;
    static constexpr bool folds = Folds, coded = Coded;
};

namespace
{

constexpr uint32_t STAGE_CHUNKS = PADDING_CHUNKS, STAGE_INPUTS = STAGE_CHUNKS * CHUNK_INPUTS;
static_assert(STAGE_INPUTS * sizeof(uint16_t) == sizeof(slab_row));

/* Outputs x rows. The widest has no registers left for a total, so it takes only one split. */
template <bool Coded> using tiling_128x256 = wgmma_tiling<8, 256, 4, 1, false, Coded>;
template <bool Coded> using tiling_128x128 = wgmma_tiling<8, 128, 6, 1, true, Coded>;
template <bool Coded> using tiling_64x64 = wgmma_tiling<4, 64, Coded ? 4 : 6, Coded ? 4 : 2, true, Coded>;
template <bool Coded> using tiling_64x32 = wgmma_tiling<4, 32, Coded ? 5 : 8, Coded ? 4 : 2, true, Coded>;

template <class Tiling> struct row_ring {
    slab_row stages[Tiling::stages][Tiling::rows];
    /* A phase of these ends when a stage's box has arrived, and when every warp is done with it. */
    uint64_t filled[Tiling::stages], left[Tiling::stages];
};

template <class Tiling, class Layout> struct rings {
    static constexpr uint32_t stage_units = STAGE_CHUNKS / Layout::unit_chunks;
    row_ring<Tiling> rows;
    alignas(128) typename Layout::unit weights[Tiling::warps][Tiling::stages][stage_units];
};

/* A stage's place in the rings, and the lowest bit of the times that they have been gone round. */
struct ring_cursor {
    uint32_t place, parity;
};

template <class Tiling> DEVICE_INLINE ring_cursor next(ring_cursor at)
{
    return at.place + 1 < Tiling::stages ? ring_cursor{at.place + 1, at.parity}
                                         : ring_cursor{0, at.parity ^ 1};
}

/* What a block fetches. */
struct feed {
    const CUtensorMap &map;
    const block_work &work;
    uint32_t first_stage, stage_count;
};

template <class Tiling, class Layout>
DEVICE_INLINE void fetch_weights(const feed &from, uint32_t index, uint32_t place)
{
    constexpr uint32_t units = rings<Tiling, Layout>::stage_units, parts = Layout::parts;
    auto &to = dynamic_shared<rings<Tiling, Layout>>()->weights[this_warp()][place];
    const matrix &weights = from.work.weights;
    const uint32_t tile = from.work.first_tile + this_warp();
    if (index < from.stage_count) {
#pragma unroll
        for (uint32_t i = 0; i < units * parts; i++) {
            const uint32_t unit = i / parts, part = i % parts;
            fetch_unit(Layout{}, to[unit], weights, find_source<Layout>(weights, tile, part), part,
                       size_t{from.first_stage + index} * units + unit);
        }
    }
    cp_async_commit();
}

/* By one thread. An expert's last box runs on into the next one's rows, whose sums are dropped. */
template <class Tiling> DEVICE_INLINE void fetch_box(const feed &from, uint32_t index, uint32_t place)
{
    auto &ring = *dynamic_shared<row_ring<Tiling>>();
    copy_box(ring.stages[place], sizeof ring.stages[place], from.map,
             (from.first_stage + index) * STAGE_INPUTS, from.work.first_row, ring.filled[place]);
}

template <class Tiling, class Format, class Sums>
DEVICE_INLINE void start_chunk(Sums &sums, const coding &coding, uint32_t place, uint32_t chunk)
{
    const auto &shared = *dynamic_shared<rings<Tiling, Format>>();
    uint4 weights[CHUNK_STEPS];
    load_weights(Format{}, weights, shared.weights[this_warp()][place][chunk / Format::unit_chunks], coding,
                 chunk % Format::unit_chunks);
    for (uint4 &step : weights) pin(step);
    wgmma_fence();
#pragma unroll
    for (uint32_t step = 0; step < CHUNK_STEPS; step++)
        wgmma_m64k16(sums[0], weights[step], shared.rows.stages[place], chunk * CHUNK_STEPS + step);
    wgmma_commit();
}

/* One chunk's products run while the next one's weights are loaded. So a warp leaves the stage `before` only
 * in the middle of this one. */
template <class Tiling, class Format, class Sums>
DEVICE_INLINE void multiply_stage(Sums &sums, const feed &from, uint32_t index, ring_cursor at,
                                  ring_cursor before)
{
    auto &ring = *dynamic_shared<row_ring<Tiling>>();
    const bool refills = index > 0 && index - 1 + Tiling::stages < from.stage_count;
    cp_async_wait<Tiling::stages - 1>();
    mbarrier_wait(ring.filled[at.place], at.parity);
    __syncwarp();
    start_chunk<Tiling, Format>(sums, from.work.weights.coding, at.place, 0);
    wgmma_wait<1>();
    __syncwarp();
    if (refills && this_lane() == 0) mbarrier_arrive(ring.left[before.place]);
    start_chunk<Tiling, Format>(sums, from.work.weights.coding, at.place, 1);
    __syncwarp();
    fetch_weights<Tiling, typename Format::own_layout>(from, index + Tiling::stages, at.place);
    if (refills && threadIdx.x == Tiling::threads - WARP_LANES) {
        mbarrier_wait(ring.left[before.place], before.parity);
        fetch_box<Tiling>(from, index - 1 + Tiling::stages, before.place);
    }
    __syncwarp();
    wgmma_wait<1>();
}

template <class Tiling, class Format, class Sums>
DEVICE_INLINE void multiply_splits(Sums &totals, const feed &from)
{
    Sums sums;
    each_sum(sums, totals, [](float &, float &total) { total = EMPTY_TOTAL; });
    ring_cursor at = {}, before = {};
    uint32_t index = 0;
    do {
        each_sum(sums, totals, [](float &sum, float &) { pin(sum = 0.0F); });
        const uint32_t split_end =
            MIN(index + from.work.weights.split_chunks / STAGE_CHUNKS, from.stage_count);
#pragma unroll 1
        for (; index < split_end; index++, before = at, at = next<Tiling>(at))
            multiply_stage<Tiling, Format>(sums, from, index, at, before);
        wgmma_wait<0>();
        each_sum(sums, totals, [](float &sum, float &total) {
            pin(sum);
            total = Tiling::folds ? total + sum : sum;
        });
    } while (Tiling::folds && index < from.stage_count);
}

template <class Tiling> DEVICE_INLINE void prepare_rings(const feed &from)
{
#pragma unroll 1
    for (uint32_t i = 0; i < Tiling::stages; i++) {
        if constexpr (!Tiling::coded)
            fetch_weights<Tiling, plain_format>(from, i, i);
        else if (from.work.weights.bits == 8)
            fetch_weights<Tiling, layout<8>>(from, i, i);
        else
            fetch_weights<Tiling, layout<4>>(from, i, i);
    }
    auto &ring = *dynamic_shared<row_ring<Tiling>>();
    if (threadIdx.x < Tiling::stages) {
        mbarrier_init(ring.filled[threadIdx.x], 1);
        mbarrier_init(ring.left[threadIdx.x], Tiling::warps);
    }
    __syncthreads();
}

/* The map has the rows, and for experts in the order of picks.by_expert. */
template <class Tiling, class Product>
__global__ void __launch_bounds__(Tiling::threads, Tiling::blocks)
    wgmma_kernel(const __grid_constant__ CUtensorMap map, Product job, partial_sums partials)
{
    if constexpr (HAS_WGMMA) {
        block_work work = {};
        const chunk_range chunks = block_chunks(job.weights);
        const feed from = {map, work, chunks.first / STAGE_CHUNKS, chunks.count / STAGE_CHUNKS};
        if (!begin_work(work, job, Tiling::tiles, Tiling::rows, [&] { prepare_rings<Tiling>(from); })) return;
        if (threadIdx.x == 0)
            for (uint32_t i = 0; i < MIN(Tiling::stages, from.stage_count); i++)
                fetch_box<Tiling>(from, i, i);
        __syncwarp();

        float totals[1][Tiling::groups][4];
        with_any_format<Tiling::coded>(
            work.weights, [&](auto format) { multiply_splits<Tiling, decltype(format)>(totals, from); });
        finish_warp<Product>(work, partials, totals, work.first_tile + this_warp(), work.first_row);
    } else {
        take_turn(); /* It is never launched on such a card. */
    }
}

/* ---- Launching */

constexpr uint32_t GATHER_THREADS = 128;

/* A block copies the row of one place in picks.by_expert. */
__global__ void gather_picks_kernel(uint4 *out, grouped_product job)
{
    take_turn();
    if (blockIdx.x >= job.picks.starts[job.weights.shape.experts]) return;
    const size_t pieces = job.weights.shape.inputs / LANE_INPUTS;
    const uint4 *row = static_cast<const uint4 *>(job.args.in) +
                       job.picks.by_expert[blockIdx.x] / job.picks_per_row * pieces;
    for (uint32_t i = threadIdx.x; i < pieces; i += GATHER_THREADS) out[blockIdx.x * pieces + i] = row[i];
}

const void *rows_in_order(cuda_device *, const product &job)
{
    return job.args.in;
}

const void *rows_in_order(cuda_device *device, const grouped_product &job)
{
    auto *rows = static_cast<uint4 *>(spare_scratch(device, job));
    device_launch(device, "gathering experts' rows", gather_picks_kernel,
                  {dim3(job.args.rows), GATHER_THREADS}, rows, job);
    return rows;
}

template <class Tiling> size_t ring_bytes(const matrix &weights)
{
    using widest = rings<Tiling, layout<Tiling::coded ? 8 : 16>>;
    static_assert(Tiling::blocks * sizeof(widest) <= HOPPER_SHARED_BYTES);
    return weights.bits == 4 ? sizeof(rings<Tiling, layout<4>>) : sizeof(widest);
}

template <class Tiling, class Product>
void launch_wgmma(cuda_device *device, const Product &job, uint32_t spread)
{
    CUtensorMap map;
    if (!map_rows(device, &map, rows_in_order(device, job), job.args.rows, job.weights.shape.inputs,
                  Tiling::rows))
        return;
    const partial_sums partials = place_partials(device, job, spread);
    const dim3 grid(block_count(job, Tiling::tiles, Tiling::rows), 1, spread);
    device_launch(device, "matmul", wgmma_kernel<Tiling, Product>,
                  {grid, Tiling::threads, ring_bytes<Tiling>(job.weights)}, map, job, partials);
    if constexpr (!Product::grouped) fold_partials(device, job, partials);
}

template <bool Coded, class Product> void choose_tiling(cuda_device *device, const Product &job)
{
    /* An expert's last tile costs as much as a full one. */
    using widest = std::conditional_t<Product::grouped, tiling_128x128<Coded>, tiling_128x256<Coded>>;
    const uint32_t spread = widest_spread(device, job);
    if (suits<widest>(device, job, 1))
        launch_wgmma<widest>(device, job, 1);
    else if (suits<tiling_128x128<Coded>>(device, job, 1))
        launch_wgmma<tiling_128x128<Coded>>(device, job, 1);
    else if (suits<tiling_64x64<Coded>>(device, job, 1))
        launch_wgmma<tiling_64x64<Coded>>(device, job, 1);
    else if (suits<tiling_64x64<Coded>>(device, job, spread))
        launch_wgmma<tiling_64x64<Coded>>(device, job, spread);
    else
        launch_wgmma<tiling_64x32<Coded>>(device, job, spread);
}

} // namespace

template <class Product> bool try_matmul_wgmma(cuda_device *device, const Product &job)
{
    if (!device->has_wgmma) return false;
    if (Product::grouped && scratch_for_operands(size_t{job.args.rows} * job.weights.shape.inputs) >
                                spare_scratch_bytes(device, job))
        return false;
    if (job.weights.bits < 16)
        choose_tiling<true>(device, job);
    else
        choose_tiling<false>(device, job);
    return true;
}

template bool try_matmul_wgmma(cuda_device *, const product &);
template bool try_matmul_wgmma(cuda_device *, const grouped_product &);
