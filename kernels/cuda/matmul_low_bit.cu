/* The matmul for 4-bit weights, which streams them as matmul_streamed.cu does.
 *
 * A code put into the fraction of the bf16 number 128 reads as 128 + code, so unpacking two weights takes
 * a shift and a mask. One further product, shared by a warp's tiles, takes the offset away again, and
 * the scales are applied to each chunk's sums, not to its weights. */
#include "kernels/cuda/matmul.cuh"

namespace
{

constexpr uint32_t WARP_TILES = 2, STAGES = 4;
constexpr uint32_t CODE_MASKS = 0x000f000f;
constexpr uint32_t BF16_PAIR_OF_128 = 0x43004300;
constexpr uint32_t BF16_PAIR_OF_OFFSET = (0xc300 + LOW_BIT_ZERO) * 0x00010001; /* -(128 + LOW_BIT_ZERO) */

/* A low_bit_unit, with a copy of the scales for each lane, so that lanes share nothing. */
struct staged_unit {
    fragment codes[LOW_BIT_STEPS / 4], scales;
};

struct stage {
    staged_unit tiles[WARP_TILES];
};

DEVICE_INLINE void fetch_stage(stage &to, const block_work &work, uint32_t unit)
{
#pragma unroll
    for (uint32_t tile = 0; tile < WARP_TILES; tile++) {
        const low_bit_unit &from = low_bit_tile(work.weights, work.first_tile + tile)[unit];
        fetch_fragment(to.tiles[tile].codes[0], from.codes[0]);
        fetch_fragment(to.tiles[tile].codes[1], from.codes[1]);
        cp_async_16(&to.tiles[tile].scales.lanes[this_lane()], &from.scales[this_quad()]);
    }
}

/* Activations outweigh these weights, so they come through L1, which the block's neighbours share. */
template <uint32_t Groups>
DEVICE_INLINE void load_rows(uint4 (&to)[LOW_BIT_CHUNKS][Groups], const lane_row (&rows)[Groups],
                             uint32_t unit)
{
#pragma unroll
    for (uint32_t i = 0; i < LOW_BIT_CHUNKS * Groups; i++) {
        const uint32_t chunk = unit * LOW_BIT_CHUNKS + i / Groups;
        const lane_row &row = rows[i % Groups];
        to[i / Groups][i % Groups] = chunk < row.chunks ? row.start[chunk * QUAD_LANES] : uint4{};
    }
}

DEVICE_INLINE uint4 unpack_step(uint32_t codes, uint32_t masks)
{
    return {(codes & masks) | BF16_PAIR_OF_128, (codes >> 4 & masks) | BF16_PAIR_OF_128,
            (codes >> 8 & masks) | BF16_PAIR_OF_128, (codes >> 12 & masks) | BF16_PAIR_OF_128};
}

template <uint32_t Groups>
DEVICE_INLINE void multiply_codes(float (&sums)[WARP_TILES][Groups][4], const stage &ready,
                                  const uint4 (&rows)[Groups], uint32_t chunk, uint32_t masks)
{
    const uint4 offset = {BF16_PAIR_OF_OFFSET, BF16_PAIR_OF_OFFSET, BF16_PAIR_OF_OFFSET, BF16_PAIR_OF_OFFSET};
    float offsets[Groups][4] = {};
#pragma unroll
    for (uint32_t i = 0; i < CHUNK_STEPS * Groups; i++)
        multiply_step(offsets[i % Groups], offset, rows[i % Groups], i / Groups);

#pragma unroll
    for (uint32_t tile = 0; tile < WARP_TILES; tile++) {
        const uint4 codes = ready.tiles[tile].codes[chunk / 2].lanes[this_lane()];
        const uint4 scales = ready.tiles[tile].scales.lanes[this_lane()];
        const uint4 steps[CHUNK_STEPS] = {unpack_step(word_of(codes, chunk % 2 * CHUNK_STEPS), masks),
                                          unpack_step(word_of(codes, chunk % 2 * CHUNK_STEPS + 1), masks)};
#pragma unroll
        for (uint32_t group = 0; group < Groups; group++) {
            float unscaled[4] = {offsets[group][0], offsets[group][1], offsets[group][2], offsets[group][3]};
            multiply_step(unscaled, steps[0], rows[group], 0);
            multiply_step(unscaled, steps[1], rows[group], 1);
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                sums[tile][group][i] =
                    fmaf(unscaled[i], unpack_bf16(word_of(scales, chunk), i / 2), sums[tile][group][i]);
        }
    }
}

/* `masks` is CODE_MASKS: masking and merging are one instruction only if no more than one of their operands
 * is a literal. */
template <uint32_t Groups, class Product>
__global__ void __launch_bounds__(MOST_THREADS, 1) low_bit_kernel(Product job, uint32_t masks)
{
    stage *ring = dynamic_shared<stage>() + this_warp() * STAGES;
    const uint32_t split_units = job.weights.split_chunks / LOW_BIT_CHUNKS, first = this_warp() * split_units;
    const uint32_t count = MIN(split_units, job.weights.chunks / LOW_BIT_CHUNKS - first);
    block_work work;
    const auto start_stage = [&](uint32_t index) {
        if (index < count) fetch_stage(ring[index % STAGES], work, first + index);
        cp_async_commit();
    };
    const auto fill_ring = [&] {
        for (uint32_t i = 0; i < STAGES; i++) start_stage(i);
    };
    if (!begin_work(work, job, WARP_TILES, Groups * GROUP_ROWS, fill_ring)) return;

    lane_row places[Groups];
#pragma unroll
    for (uint32_t group = 0; group < Groups; group++)
        places[group] = find_lane_row(work, work.first_row + group * GROUP_ROWS);

    float sums[WARP_TILES][Groups][4] = {};
#pragma unroll 1
    for (uint32_t i = 0; i < count; i++) {
        uint4 rows[LOW_BIT_CHUNKS][Groups];
        load_rows(rows, places, first + i);
        cp_async_wait<STAGES - 1>();
#pragma unroll
        for (uint32_t chunk = 0; chunk < LOW_BIT_CHUNKS; chunk++)
            multiply_codes(sums, ring[i % STAGES], rows[chunk], chunk, masks);
        start_stage(i + STAGES);
    }
    finish_splits(work, sums, STAGES * sizeof(stage) / sizeof(fragment));
}

template <uint32_t Groups, class Product> void launch_low_bit(cuda_device *device, const Product &job)
{
    constexpr size_t ring_bytes = STAGES * sizeof(stage);
    static_assert(MOST_SPLITS * ring_bytes <= MOST_SHARED_BYTES);
    static_assert(ring_bytes >= WARP_TILES * Groups * sizeof(fragment),
                  "the ring ends up holding the warp's sums");
    const dim3 grid(block_count(job, WARP_TILES, Groups * GROUP_ROWS));
    const uint32_t splits = job.weights.split_k;
    device_launch(device, "low-bit matmul", low_bit_kernel<Groups, Product>,
                  {grid, splits * WARP_LANES, splits * ring_bytes}, job, CODE_MASKS);
}

} // namespace

template <class Product> void matmul_low_bit(cuda_device *device, const Product &job)
{
    /* Four groups leave no register for an expert's addresses. */
    constexpr uint32_t most_groups = Product::grouped ? 2 : 4;
    if (expected_rows(job) <= GROUP_ROWS)
        launch_low_bit<1>(device, job);
    else if (expected_rows(job) <= 2 * GROUP_ROWS)
        launch_low_bit<2>(device, job);
    else
        launch_low_bit<most_groups>(device, job);
}

template void matmul_low_bit(cuda_device *, const product &);
template void matmul_low_bit(cuda_device *, const grouped_product &);
