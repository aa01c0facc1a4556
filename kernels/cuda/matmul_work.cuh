/* Which block of a matmul multiplies what. Each kernel is a template over the two kinds of product here, and
 * sees either as a block_work.
 *
 * The host never learns how many picks an expert has. A grouped launch has enough blocks for any routing, and
 * those that this one leaves over end at once. */
#pragma once

#include "kernels/cuda/matrix.cuh"

/* matmul_args, with the matrix where a kernel can read it. */
struct product {
    static constexpr bool grouped = false;
    matmul_args args;
    matrix weights;
};

struct grouped_product {
    static constexpr bool grouped = true;
    matmul_args args; /* Its rows are the picks. */
    matrix weights;
    struct picks picks;
    uint32_t picks_per_row; /* Of args.in. */
};

/* ---- On the host */

/* The rows that one matrix should expect, which choose the kernel. An expert that gets more has more blocks.
 */
static inline uint32_t expected_rows(const product &job)
{
    return job.args.rows;
}

static inline uint32_t expected_rows(const grouped_product &job)
{
    return MIN(job.picks.rows, DIVIDE_UP(2 * job.args.rows, job.weights.shape.experts));
}

/* The most blocks of `rows` rows that the product can need for one output. */
static inline uint32_t row_blocks(const product &job, uint32_t rows)
{
    return DIVIDE_UP(job.args.rows, rows);
}

static inline uint32_t row_blocks(const grouped_product &job, uint32_t rows)
{
    const uint32_t picked_experts = MIN(job.weights.shape.experts, job.args.rows);
    return picked_experts + (job.args.rows - picked_experts) / rows;
}

template <class Product> uint32_t block_count(const Product &job, uint32_t tiles, uint32_t rows)
{
    const size_t blocks = size_t{row_blocks(job, rows)} * DIVIDE_UP(job.weights.tiles, tiles);
    CHECK(blocks <= INT32_MAX);
    return static_cast<uint32_t>(blocks);
}

static inline size_t scratch_for_operands(size_t count)
{
    return ROUND_UP(count * sizeof(uint16_t), sizeof(fragment));
}

/* What the product's own rows take of the scratch memory. */
template <class Product> size_t reordered_bytes(const Product &job)
{
    return job.weights.coding.reordered
               ? scratch_for_operands(size_t{job.args.rows} * job.weights.shape.inputs)
               : 0;
}

/* The scratch memory after those rows. */
template <class Product> void *spare_scratch(const cuda_device *device, const Product &job)
{
    return static_cast<char *>(device->scratch) + reordered_bytes(job);
}

template <class Product> size_t spare_scratch_bytes(const cuda_device *device, const Product &job)
{
    return device->scratch_bytes - reordered_bytes(job);
}

/* ---- In a block */

/* One matrix, with its own bias, and where the block begins in it and in its rows. */
struct block_work {
    matmul_args args;
    matrix weights;
    uint32_t first_tile, first_row;
    uint32_t end_row;          /* Of the matrix's rows, which may go on beyond the block's. */
    const uint32_t *by_expert; /* NULL, or what an expert's rows are places in. */
    uint32_t picks_per_row;
};

DEVICE_INLINE uint32_t out_row(const block_work &work, uint32_t row)
{
    return work.by_expert ? work.by_expert[row] : row;
}

DEVICE_INLINE uint32_t in_row(const block_work &work, uint32_t row)
{
    return out_row(work, row) / work.picks_per_row;
}

/* For a block of `tiles` by `rows`. Neighbours differ in their rows, and so find their weights in L2. */
DEVICE_INLINE block_work find_work(const product &job, uint32_t tiles, uint32_t rows)
{
    const uint32_t blocks = DIVIDE_UP(job.args.rows, rows);
    return {job.args,
            job.weights,
            blockIdx.x / blocks * tiles,
            blockIdx.x % blocks * rows,
            job.args.rows,
            nullptr,
            1};
}

struct expert_rows {
    uint32_t expert, first, end;
};

/* Cuts each expert's picks into blocks of `rows`, and finds the one numbered `wanted`, or else gives zeros.
 * Each lane counts for a few experts, and every warp comes to the same result by itself. */
DEVICE_INLINE expert_rows find_expert_rows(const uint32_t *starts, uint32_t experts, uint32_t rows,
                                           uint32_t wanted)
{
    const uint32_t lane_experts = DIVIDE_UP(experts, WARP_LANES), first = this_lane() * lane_experts;
    const uint32_t end = MIN(first + lane_experts, experts);
    const auto blocks_of = [&](uint32_t expert) {
        return DIVIDE_UP(starts[expert + 1] - starts[expert], rows);
    };
    uint32_t blocks = 0;
#pragma unroll 1
    for (uint32_t expert = first; expert < end; expert++) blocks += blocks_of(expert);

    expert_rows found = {};
    uint32_t before = sum_up_to_lane(blocks) - blocks;
#pragma unroll 1
    for (uint32_t expert = first; expert < end && before <= wanted; before += blocks_of(expert++))
        if (wanted - before < blocks_of(expert))
            found = {expert, starts[expert] + (wanted - before) * rows, starts[expert + 1]};
    return {__reduce_add_sync(ALL_LANES, found.expert), __reduce_add_sync(ALL_LANES, found.first),
            __reduce_add_sync(ALL_LANES, found.end)};
}

/* Reads the picks, so it follows take_turn. Neighbours differ in their tiles: blocks that run together then
 * have few experts among them, and those left over come last. */
DEVICE_INLINE block_work find_work(const grouped_product &job, uint32_t tiles, uint32_t rows)
{
    const matrix_shape &shape = job.weights.shape;
    const uint32_t blocks = DIVIDE_UP(job.weights.tiles, tiles);
    const expert_rows found = find_expert_rows(job.picks.starts, shape.experts, rows, blockIdx.x / blocks);
    block_work work = {job.args,
                       expert_of(job.weights, found.expert),
                       blockIdx.x % blocks * tiles,
                       found.first,
                       found.end,
                       job.picks.by_expert,
                       job.picks_per_row};
    if (work.args.bias) work.args.bias += size_t{found.expert} * shape.outputs;
    return work;
}

/* Sets `work`, calls begin(), which may fetch weights and nothing else, and takes the kernel's turn. One
 * matrix is known before the turn, and an expert only after it. Returns false for a block that is left over.
 */
template <class Product, class Begin>
DEVICE_INLINE bool begin_work(block_work &work, const Product &job, uint32_t tiles, uint32_t rows,
                              Begin begin)
{
    if (Product::grouped) take_turn();
    work = find_work(job, tiles, rows);
    if (Product::grouped && work.first_row == work.end_row) return false;
    begin();
    if (!Product::grouped) take_turn();
    return true;
}
