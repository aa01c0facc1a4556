/* The matmul for a few rows, whose speed is that of reading the weights.
 *
 * A warp streams one split of a tile or two through a ring of its own. So no warp waits for another,
 * and the bytes in flight cost no registers. The fewer warps a matrix has, as one rank's share does, the
 * longer their rings are. */
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr uint32_t MOST_ROWS = 32;

/* Bandwidth times latency is about 2 MB on an H100. This asks for twice that. */
constexpr size_t WANTED_BYTES_PER_MULTIPROCESSOR = 32 << 10;

/* A place in a ring. */
template <uint32_t Tiles, uint32_t Groups, class Layout> struct ring_unit {
    typename Layout::unit tiles[Tiles];
    fragment groups[Layout::unit_chunks][Groups];
};

/* A ring has as many as `Stages` stages, of `stage_units` each. The copies of a stage are waited for
 * together. */
template <uint32_t Tiles, uint32_t Groups, uint32_t Stages, uint32_t Bits> struct streaming {
    using weights = layout<Bits>;
    using place = ring_unit<Tiles, Groups, weights>;
    static constexpr uint32_t tiles = Tiles, groups = Groups, bits = Bits;
    static constexpr uint32_t stages = MIN(Stages, MOST_SHARED_BYTES / MOST_SPLITS / sizeof(place));
    static_assert(stages >= 2 && stages * sizeof(place) >= Tiles * Groups * sizeof(fragment),
                  "the ring ends up holding the warp's sums");
};

/* A warp's way through its split, which has `count` units from `first` on. */
template <class Streaming> struct stream {
    typename Streaming::place *ring;
    uint32_t stage_units, first, count;
    lane_row rows[Streaming::groups];
};

template <class Streaming>
DEVICE_INLINE void fetch_weights(typename Streaming::place &to, const block_work &work, uint32_t unit)
{
    using weights = typename Streaming::weights;
#pragma unroll
    for (uint32_t i = 0; i < Streaming::tiles * weights::parts; i++) {
        const uint32_t tile = i / weights::parts, part = i % weights::parts;
        fetch_unit(weights{}, to.tiles[tile], work.weights,
                   find_source<weights>(work.weights, work.first_tile + tile, part), part, unit);
    }
}

template <uint32_t Chunks, uint32_t Groups>
DEVICE_INLINE void fetch_groups(fragment (&to)[Chunks][Groups], const lane_row (&rows)[Groups], uint32_t unit)
{
#pragma unroll
    for (uint32_t i = 0; i < Chunks * Groups; i++)
        fetch_rows(to[i / Groups][i % Groups], rows[i % Groups], unit * Chunks + i / Groups);
}

template <class Format, class Streaming, class Sums>
DEVICE_INLINE void multiply_split(Sums &sums, const block_work &work, const stream<Streaming> &from)
{
    const uint32_t ring_units = Streaming::stages * from.stage_units;
    for (uint32_t stage = 0, i = 0; i < from.count; stage++) {
        cp_async_wait<Streaming::stages - 1>();
        __syncwarp();
        auto *oldest = from.ring + stage % Streaming::stages * from.stage_units;
#pragma unroll 1
        for (const uint32_t end = MIN(i + from.stage_units, from.count); i < end; i++, oldest++) {
#pragma unroll
            for (uint32_t chunk = 0; chunk < Format::unit_chunks; chunk++) {
                const auto operands = load_operands<Streaming::tiles, Streaming::groups, Format>(
                    work.weights.coding, oldest->tiles, chunk, oldest->groups[chunk]);
                multiply_chunk(sums, operands.weights, operands.rows);
            }
            __syncwarp();
            if (i + ring_units >= from.count) continue;
            fetch_weights<Streaming>(*oldest, work, from.first + i + ring_units);
            fetch_groups(oldest->groups, from.rows, from.first + i + ring_units);
        }
        cp_async_commit();
    }
}

template <class Streaming, class Product>
__global__ void __launch_bounds__(MOST_THREADS, 1) streamed_kernel(Product job, uint32_t stage_units)
{
    constexpr uint32_t unit_chunks = Streaming::weights::unit_chunks;
    const uint32_t ring_units = Streaming::stages * stage_units;
    const uint32_t split_units = job.weights.split_chunks / unit_chunks, first = this_warp() * split_units;
    const uint32_t count = MIN(split_units, job.weights.chunks / unit_chunks - first);
    auto *ring = dynamic_shared<typename Streaming::place>() + this_warp() * ring_units;
    block_work work;
    const auto fill_ring = [&] {
#pragma unroll 2
        for (uint32_t i = 0; i < MIN(ring_units, count); i++)
            fetch_weights<Streaming>(ring[i], work, first + i);
    };
    if (!begin_work(work, job, Streaming::tiles, Streaming::groups * GROUP_ROWS, fill_ring)) return;

    stream<Streaming> from = {ring, stage_units, first, count, {}};
#pragma unroll
    for (uint32_t group = 0; group < Streaming::groups; group++)
        from.rows[group] = find_lane_row(work, work.first_row + group * GROUP_ROWS);
#pragma unroll 1
    for (uint32_t stage = 0, i = 0; stage < Streaming::stages; stage++) {
        for (; i < MIN((stage + 1) * stage_units, count); i++)
            fetch_groups(ring[i].groups, from.rows, first + i);
        cp_async_commit();
    }

    float sums[Streaming::tiles][Streaming::groups][4] = {};
    with_format<Streaming::bits>(work.weights.coding,
                                 [&](auto format) { multiply_split<decltype(format)>(sums, work, from); });
    finish_splits(work, sums, ring_units * sizeof *ring);
}

template <class Streaming, class Product> bool try_streamed(cuda_device *device, const Product &job)
{
    constexpr uint32_t rows = Streaming::groups * GROUP_ROWS;
    const matrix &weights = job.weights;
    const uint32_t blocks = block_count(job, Streaming::tiles, rows);
    const size_t least_in_flight = size_t{blocks} * weights.split_k * Streaming::stages * Streaming::tiles *
                                   Streaming::weights::weight_bytes;
    const size_t wanted =
        MIN(device->multiprocessors * WANTED_BYTES_PER_MULTIPROCESSOR, row_blocks(job, rows) * weights.bytes);
    const size_t block_bytes = weights.split_k * Streaming::stages * sizeof(typename Streaming::place);
    const size_t stage_units = MIN(DIVIDE_UP(wanted, least_in_flight), MOST_SHARED_BYTES / block_bytes);

    /* The rings of all splits share a block's memory. The tiled kernel can give each split of a plain product
     * a block. */
    if (!Product::grouped && weights.split_k > 1 && 3 * stage_units * least_in_flight < wanted) return false;
    device_launch(device, "matmul", streamed_kernel<Streaming, Product>,
                  {dim3(blocks), weights.split_k * WARP_LANES, stage_units * block_bytes}, job,
                  static_cast<uint32_t>(stage_units));
    return true;
}

/* Every block reads all the activations, from L2. With more rows a block takes two tiles, so that those
 * reads outweigh its weights later. */
template <uint32_t Bits, class Product> bool try_by_rows(cuda_device *device, const Product &job)
{
    const uint32_t rows = expected_rows(job);
    if (rows <= MIN(GROUP_ROWS, Bits)) return try_streamed<streaming<1, 1, 4, Bits>>(device, job);
    if (rows <= 2 * GROUP_ROWS) return try_streamed<streaming<2, 2, 4, Bits>>(device, job);
    return rows <= MOST_ROWS && try_streamed<streaming<2, MOST_ROWS / GROUP_ROWS, 3, Bits>>(device, job);
}

} // namespace

template <class Product> bool try_matmul_streamed(cuda_device *device, const Product &job)
{
    if (job.weights.bits == 16) return try_by_rows<16>(device, job);
    return job.weights.bits == 8 ? try_by_rows<8>(device, job) : try_by_rows<4>(device, job);
}

template bool try_matmul_streamed(cuda_device *, const product &);
template bool try_matmul_streamed(cuda_device *, const grouped_product &);
