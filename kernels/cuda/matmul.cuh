/* What the matmul kernels share: fetching fragments, multiplying them, and the epilogues. */
#pragma once

#include "kernels/cuda/formats.cuh"
#include "kernels/cuda/matmul_work.cuh"
#include "kernels/math/elementary.h"

constexpr uint32_t MOST_THREADS = MOST_SPLITS * WARP_LANES; /* Of a block with a warp for each split. */

/* Bound by memory: reads each weight once. Returns false, and does nothing, for a product with too many rows
 * or too few blocks for that. */
template <class Product> bool try_matmul_streamed(cuda_device *device, const Product &job);
/* Returns false, and does nothing, on a card without wgmma, or if the scratch memory has no room for experts'
 * rows. */
template <class Product> bool try_matmul_wgmma(cuda_device *device, const Product &job);
/* Takes any product, and gives the bits that the streamed kernel gives. */
void matmul_tiled(cuda_device *device, const product &job);
void matmul_tiled(cuda_device *device, const grouped_product &job);
size_t partials_scratch_bytes(const backend_demand &demand);

/* ---- Fetching and multiplying */

/* Where a lane finds its activations, for the group of rows that begins at `first_row`. */
struct lane_row {
    const uint4 *start;
    uint32_t chunks; /* Those from this one on lie past the inputs or the batch, and count as zeros. */
};

DEVICE_INLINE lane_row find_lane_row(const block_work &work, uint32_t first_row)
{
    const uint32_t row = first_row + this_quad(), pieces = work.weights.shape.inputs / LANE_INPUTS;
    const auto *in = static_cast<const uint4 *>(work.args.in);
    if (row >= work.end_row) return {in, 0};
    return {in + size_t{in_row(work, row)} * pieces + place_in_quad(),
            (pieces + QUAD_LANES - 1 - place_in_quad()) / QUAD_LANES};
}

/* A group's fragment has the four pieces of each of its rows, swizzled so that ldmatrix meets no bank
 * conflict.
 */
DEVICE_INLINE uint32_t place_in_group(uint32_t row, uint32_t piece)
{
    return QUAD_LANES * row + (piece ^ row / 2);
}

DEVICE_INLINE void fetch_rows(fragment &to, const lane_row &row, uint32_t chunk)
{
    cp_async_16(&to.lanes[place_in_group(this_quad(), place_in_quad())], row.start + chunk * QUAD_LANES,
                chunk < row.chunks);
}

DEVICE_INLINE uint4 load_rows(const fragment &from)
{
    uint32_t words[4];
    ldmatrix_x4(words, &from.lanes[place_in_group(this_lane() % GROUP_ROWS, this_lane() / GROUP_ROWS)]);
    return {words[0], words[1], words[2], words[3]};
}

/* `rows` is a lane's activations for a whole chunk, of which `step` takes half. */
DEVICE_INLINE void multiply_step(float (&sums)[4], const uint4 &weights, const uint4 &rows, uint32_t step)
{
    const uint32_t a[4] = {weights.x, weights.y, weights.z, weights.w};
    mma_m16n8k16(sums, a, word_of(rows, 2 * step), word_of(rows, 2 * step + 1));
}

/* This lane's share of one chunk, in registers, for `Tiles` tiles and `Groups` groups of rows. */
template <uint32_t Tiles, uint32_t Groups> struct chunk_operands {
    uint4 weights[Tiles][CHUNK_STEPS], rows[Groups];
};

/* The arrays are in shared memory. `chunk` counts within the tiles' units. */
template <uint32_t Tiles, uint32_t Groups, class Format>
DEVICE_INLINE chunk_operands<Tiles, Groups> load_operands(const coding &coding,
                                                          const typename Format::unit *tiles, uint32_t chunk,
                                                          const fragment *groups)
{
    chunk_operands<Tiles, Groups> loaded;
#pragma unroll
    for (uint32_t tile = 0; tile < Tiles; tile++)
        load_weights(Format{}, loaded.weights[tile], tiles[tile], coding, chunk);
#pragma unroll
    for (uint32_t group = 0; group < Groups; group++) loaded.rows[group] = load_rows(groups[group]);
    return loaded;
}

/* Adds one chunk to the part of a warp's sums that begins at `first_tile` and `first_group`. */
template <class Sums, uint32_t Tiles, uint32_t Groups>
DEVICE_INLINE void multiply_chunk(Sums &sums, const uint4 (&weights)[Tiles][CHUNK_STEPS],
                                  const uint4 (&rows)[Groups], uint32_t first_tile = 0,
                                  uint32_t first_group = 0)
{
#pragma unroll
    for (uint32_t step = 0; step < CHUNK_STEPS; step++) {
#pragma unroll
        for (uint32_t i = 0; i < Tiles * Groups; i++)
            multiply_step(sums[first_tile + i / Groups][first_group + i % Groups], weights[i / Groups][step],
                          rows[i % Groups], step);
    }
}

/* Adding anything to this gives that thing's bits, even if it is -0. */
constexpr float EMPTY_TOTAL = -0.0F;

/* ---- Epilogues */

constexpr uint32_t NO_ROW = UINT32_MAX;

/* Calls visit(the row's offset in `out`, even sum, odd sum) for each of this lane's rows in the batch. */
template <uint32_t Groups, class Visit>
DEVICE_INLINE void each_row(const block_work &work, const float (&sums)[Groups][4], uint32_t first_row,
                            Visit visit)
{
    /* An expert's rows are looked up before the first store, which their loads could not pass. */
    uint32_t rows[2 * Groups];
#pragma unroll
    for (uint32_t i = 0; i < 2 * Groups; i++) {
        const uint32_t row = first_row + i / 2 * GROUP_ROWS + 2 * place_in_quad() + i % 2;
        rows[i] = row < work.end_row ? out_row(work, row) : NO_ROW;
    }
#pragma unroll
    for (uint32_t i = 0; i < 2 * Groups; i++)
        if (rows[i] != NO_ROW)
            visit(size_t{rows[i]} * work.args.out_stride, sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]);
}

/* Writes a warp's finished sums for one tile. */
template <uint32_t Groups>
DEVICE_INLINE void finish_tile(const block_work &work, float (&sums)[Groups][4], uint32_t tile,
                               uint32_t first_row)
{
    const matmul_args &args = work.args;
    const uint32_t output = tile * TILE_OUTPUTS + 2 * this_quad();
    if (output >= work.weights.shape.outputs) return;
    const bool has_odd = output + 1 < work.weights.shape.outputs;
    auto *floats = static_cast<float *>(args.out);
    auto *operands = static_cast<uint16_t *>(args.out);

    if (args.bias) {
        const float even_bias = args.bias[output], odd_bias = has_odd ? args.bias[output + 1] : 0.0F;
#pragma unroll
        for (uint32_t i = 0; i < 4 * Groups; i++) sums[i / 4][i % 4] += i % 4 < 2 ? even_bias : odd_bias;
    }

    const auto store_gated = [&](auto gated) {
        each_row(work, sums, first_row, [&](size_t row, float gate, float up) {
            operands[row + output / 2] = to_operand(gated(gate, up));
        });
    };
    if (args.epilogue == EPILOGUE_SWIGLU)
        store_gated([](float gate, float up) { return math_silu(gate) * up; });
    else if (args.epilogue == EPILOGUE_GEGLU)
        store_gated([](float gate, float up) { return math_gelu(gate) * up; });
    else if (args.epilogue == EPILOGUE_CLAMPED_SWIGLU)
        store_gated([](float gate, float up) { return math_clamped_swiglu(gate, up); });
    else if (args.epilogue == EPILOGUE_GELU)
        each_row(work, sums, first_row, [&](size_t row, float even, float odd) {
            operands[row + output] = to_operand(math_gelu(even));
            if (has_odd) operands[row + output + 1] = to_operand(math_gelu(odd));
        });
    else if (has_odd && args.out_stride % 2 == 0 && is_aligned(floats, sizeof(float2)))
        each_row(work, sums, first_row, [&](size_t row, float even, float odd) {
            *reinterpret_cast<float2 *>(floats + row + output) = {even, odd};
        });
    else
        each_row(work, sums, first_row, [&](size_t row, float even, float odd) {
            floats[row + output] = even;
            if (has_odd) floats[row + output + 1] = odd;
        });
}

DEVICE_INLINE uint4 bits_of(const float (&sums)[4])
{
    return {float_to_bits(sums[0]), float_to_bits(sums[1]), float_to_bits(sums[2]), float_to_bits(sums[3])};
}

/* Adds the splits of one tile and group in order, and writes them. partial_of(split) gives this lane's. */
template <class PartialOf>
DEVICE_INLINE void fold_splits(const block_work &work, uint32_t tile, uint32_t first_row,
                               PartialOf partial_of)
{
    /* All loads start before the first sum. */
    uint4 partials[MOST_SPLITS];
#pragma unroll
    for (uint32_t split = 0; split < MOST_SPLITS; split++)
        partials[split] = partial_of(MIN(split, work.weights.split_k - 1));
    float total[1][4] = {{EMPTY_TOTAL, EMPTY_TOTAL, EMPTY_TOTAL, EMPTY_TOTAL}};
#pragma unroll
    for (uint32_t i = 0; i < MOST_SPLITS * 4; i++)
        if (i / 4 < work.weights.split_k) total[0][i % 4] += float_from_bits(word_of(partials[i / 4], i % 4));
    finish_tile(work, total, tile, first_row);
}

/* For a block with a warp for each split: adds the warps' sums in order, and writes them. Each warp owns
 * `warp_bytes` of the block's shared memory, and has no copy into them under way. */
template <uint32_t Tiles, uint32_t Groups>
DEVICE_INLINE void finish_splits(const block_work &work, const float (&sums)[Tiles][Groups][4],
                                 uint32_t warp_bytes)
{
    const auto partial = [&](uint32_t warp, uint32_t i) -> uint4 & {
        return reinterpret_cast<fragment *>(dynamic_shared<char>() + warp * warp_bytes)[i].lanes[this_lane()];
    };
#pragma unroll
    for (uint32_t i = 0; i < Tiles * Groups; i++)
        partial(this_warp(), i) = bits_of(sums[i / Groups][i % Groups]);
    __syncthreads();

#pragma unroll 1
    for (uint32_t i = this_warp(); i < Tiles * Groups; i += work.weights.split_k)
        fold_splits(work, work.first_tile + i / Groups, work.first_row + i % Groups * GROUP_ROWS,
                    [&](uint32_t split) { return partial(split, i); });
}
