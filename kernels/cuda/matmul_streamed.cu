/* The matmul for a few rows, whose speed is that of reading the weights.
 *
 * A warp streams one split of a tile or two through a ring of its own. Each lane reads back just the
 * bytes that it copied, so the loop needs no barrier, and the bytes in flight cost no registers. The
 * fewer warps a matrix has, as one rank's share does, the longer their rings are. */
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr uint32_t MOST_ROWS = 32;

/* Bandwidth times latency is about 2 MB on an H100. This asks for twice that. */
constexpr size_t WANTED_BYTES_PER_MULTIPROCESSOR = 32 << 10;

/* A place in a ring. */
template <uint32_t Tiles, uint32_t Groups> struct ring_chunk {
    dense_chunk tiles[Tiles];
    fragment groups[Groups];
};

template <uint32_t Tiles>
DEVICE_INLINE void fetch_weights(dense_chunk (&to)[Tiles], const block_work &work, uint32_t chunk)
{
#pragma unroll
    for (uint32_t tile = 0; tile < Tiles; tile++) {
        const dense_chunk &from = dense_tile(work.weights, work.first_tile + tile)[chunk];
#pragma unroll
        for (uint32_t step = 0; step < CHUNK_STEPS; step++)
            fetch_fragment(to[tile].steps[step], from.steps[step]);
    }
}

template <uint32_t Groups>
DEVICE_INLINE void fetch_groups(fragment (&to)[Groups], const lane_row (&rows)[Groups], uint32_t chunk)
{
#pragma unroll
    for (uint32_t group = 0; group < Groups; group++) fetch_rows(to[group], rows[group], chunk);
}

/* A ring has Stages stages of `stage_chunks` each. The copies of a stage are waited for together. */
template <uint32_t Tiles, uint32_t Groups, uint32_t Stages, class Product>
__global__ void __launch_bounds__(MOST_THREADS) streamed_kernel(Product job, uint32_t stage_chunks)
{
    const uint32_t ring_chunks = Stages * stage_chunks;
    auto *ring = dynamic_shared<ring_chunk<Tiles, Groups>>() + this_warp() * ring_chunks;
    const uint32_t first = this_warp() * job.weights.split_chunks;
    const uint32_t count = MIN(job.weights.split_chunks, job.weights.chunks - first);
    block_work work;
    const auto fill_ring = [&] {
        for (uint32_t i = 0; i < MIN(ring_chunks, count); i++) fetch_weights(ring[i].tiles, work, first + i);
    };
    if (!begin_work(work, job, Tiles, Groups * GROUP_ROWS, fill_ring)) return;

    lane_row rows[Groups];
#pragma unroll
    for (uint32_t group = 0; group < Groups; group++)
        rows[group] = find_lane_row(work, work.first_row + group * GROUP_ROWS);
    for (uint32_t stage = 0, i = 0; stage < Stages; stage++) {
        for (; i < MIN((stage + 1) * stage_chunks, count); i++) fetch_groups(ring[i].groups, rows, first + i);
        cp_async_commit();
    }

    float sums[Tiles][Groups][4] = {};
    for (uint32_t stage = 0, i = 0; i < count; stage++) {
        cp_async_wait<Stages - 1>();
        auto *oldest = ring + stage % Stages * stage_chunks;
#pragma unroll 1
        for (const uint32_t end = MIN(i + stage_chunks, count); i < end; i++, oldest++) {
            const auto operands = load_operands<Tiles, Groups>(oldest->tiles, oldest->groups);
            multiply_chunk(sums, operands.weights, operands.rows);
            if (i + ring_chunks >= count) continue;
            fetch_weights(oldest->tiles, work, first + i + ring_chunks);
            fetch_groups(oldest->groups, rows, first + i + ring_chunks);
        }
        cp_async_commit();
    }
    finish_splits(work, sums, ring_chunks * (sizeof *ring / sizeof(fragment)));
}

template <uint32_t Tiles, uint32_t Groups, uint32_t Stages, class Product>
bool try_streamed(cuda_device *device, const Product &job)
{
    constexpr size_t shortest_ring_bytes = Stages * sizeof(ring_chunk<Tiles, Groups>);
    static_assert(MOST_SPLITS * shortest_ring_bytes <= MOST_SHARED_BYTES);
    static_assert(shortest_ring_bytes >= Tiles * Groups * sizeof(fragment),
                  "the ring ends up holding the warp's sums");
    const matrix &weights = job.weights;
    const uint32_t blocks = block_count(job, Tiles, Groups * GROUP_ROWS);
    const size_t least_in_flight = size_t{blocks} * weights.split_k * Stages * Tiles * sizeof(dense_chunk);
    const size_t wanted = MIN(device->multiprocessors * WANTED_BYTES_PER_MULTIPROCESSOR,
                              row_blocks(job, Groups * GROUP_ROWS) * weights.bytes);
    const size_t block_bytes = weights.split_k * shortest_ring_bytes;
    const size_t stage_chunks = MIN(DIVIDE_UP(wanted, least_in_flight), MOST_SHARED_BYTES / block_bytes);

    /* The rings of all splits share a block's memory. The tiled kernel can give each split of a plain product
     * a block. */
    if (!Product::grouped && weights.split_k > 1 && 3 * stage_chunks * least_in_flight < wanted) return false;
    device_launch(device, "matmul", streamed_kernel<Tiles, Groups, Stages, Product>,
                  {dim3(blocks), weights.split_k * WARP_LANES, stage_chunks * block_bytes}, job,
                  static_cast<uint32_t>(stage_chunks));
    return true;
}

} // namespace

/* Every block reads all the activations, from L2. With more rows a block takes two tiles, so that those
 * reads never outweigh its weights. */
template <class Product> bool try_matmul_streamed(cuda_device *device, const Product &job)
{
    const uint32_t rows = expected_rows(job);
    if (rows <= GROUP_ROWS) return try_streamed<1, 1, 4>(device, job);
    if (rows <= 2 * GROUP_ROWS) return try_streamed<2, 2, 4>(device, job);
    return rows <= MOST_ROWS && try_streamed<2, MOST_ROWS / GROUP_ROWS, 3>(device, job);
}

template bool try_matmul_streamed(cuda_device *, const product &);
template bool try_matmul_streamed(cuda_device *, const grouped_product &);
