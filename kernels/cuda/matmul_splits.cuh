/* Split-K in the kernels for many rows.
 *
 * A warp walks all the inputs itself, and folds its sums into a total wherever a split ends. Where that would
 * give the card too few blocks, each split gets blocks of its own, and a second kernel folds their sums.
 * Experts make blocks enough without that. */
#pragma once

#include "kernels/cuda/matmul.cuh"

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

struct chunk_range {
    uint32_t first, count;
};

/* All of them, or those of the block's split. */
DEVICE_INLINE chunk_range block_chunks(const matrix &weights)
{
    const uint32_t first = blockIdx.z * weights.split_chunks, left = weights.chunks - first;
    return {first, gridDim.z > 1 ? MIN(weights.split_chunks, left) : left};
}

/* Calls visit(a's element, b's element) for all the elements. */
template <uint32_t Tiles, uint32_t Groups, class Visit>
DEVICE_INLINE void each_sum(float (&a)[Tiles][Groups][4], float (&b)[Tiles][Groups][4], Visit visit)
{
#pragma unroll
    for (uint32_t i = 0; i < Tiles * Groups * 4; i++)
        visit(a[i / 4 / Groups][i / 4 % Groups][i % 4], b[i / 4 / Groups][i / 4 % Groups][i % 4]);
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

/* ---- Launching. A spread is the number of blocks along the inputs: 1, or one for each split. */

/* The greater, if the splits' sums have room. */
uint32_t widest_spread(const cuda_device *device, const product &job);

static inline uint32_t widest_spread(const cuda_device *, const grouped_product &)
{
    return 1;
}

template <class Product>
partial_sums place_partials(const cuda_device *device, const Product &job, uint32_t spread)
{
    return {spread > 1 ? static_cast<fragment *>(spare_scratch(device, job)) : nullptr,
            DIVIDE_UP(job.args.rows, GROUP_ROWS)};
}

/* Does nothing unless the splits were spread. */
void fold_partials(cuda_device *device, const product &job, const partial_sums &partials);

/* Whether the blocks would be more than half full, and enough for most of the multiprocessors. */
template <class Tiling, class Product>
bool suits(const cuda_device *device, const Product &job, uint32_t spread)
{
    const size_t blocks = size_t{block_count(job, Tiling::tiles, Tiling::rows)} * spread;
    return (Tiling::folds || spread == job.weights.split_k) && 2 * expected_rows(job) > Tiling::rows &&
           4 * blocks >= size_t{3} * device->multiprocessors;
}
