/* The layout of weights: in the order that tensor cores take them, so that every load is 16 bytes a
 * lane and 512 consecutive bytes a warp, in global and in shared memory alike.
 *
 * Weights are the `a` of mma_m16n8k16 and activations its `b`, so a batch is padded to 8 rows, not 16.
 * Two relabellings, which a product cannot see, make the other accesses wide:
 *   - Quad g holds outputs 2g and 2g + 1 of a tile, so a thread has both halves of a SwiGLU pair.
 *   - Lane t of a quad holds inputs 8t to 8t + 7 of a chunk, four for each of its two steps, so it
 *     takes its activations as 16 consecutive bytes of a plain row. */
#pragma once

#include "kernels/cuda/kernel.cuh"

constexpr uint32_t TILE_OUTPUTS = 16, GROUP_ROWS = 8;
constexpr uint32_t CHUNK_INPUTS = 32, CHUNK_STEPS = 2, LANE_INPUTS = CHUNK_INPUTS / QUAD_LANES;

/* What a warp moves at once. */
struct fragment {
    uint4 lanes[WARP_LANES];
};

/* A tile's weights for one chunk, in bf16. */
struct dense_chunk {
    fragment steps[CHUNK_STEPS];
};

/* A tile's weights for four chunks, in 4.5 bits each: weight = (code - LOW_BIT_ZERO) * scale, with a
 * scale for each output and chunk. */
constexpr uint32_t LOW_BIT_CHUNKS = 4, LOW_BIT_STEPS = LOW_BIT_CHUNKS * CHUNK_STEPS;
constexpr uint32_t LOW_BIT_ZERO = 8, LOW_BIT_HIGHEST = 15;

struct low_bit_unit {
    /* A lane has a word for each step, with half h of register r at bit 16h + 4r. */
    fragment codes[LOW_BIT_STEPS / 4];
    /* A quad has a word for each chunk, with the bf16 scales of its two outputs. */
    uint4 scales[WARP_QUADS];
};

/* Inputs are padded with zeros to a whole number of these, and so is each split. */
constexpr uint32_t DENSE_PADDING_CHUNKS = 2;
constexpr uint32_t MOST_SPLITS = 8;

/* Lives on the host; kernels get a copy.
 *
 * The order of every sum: the inputs are cut into `split_k` splits. A split's steps go through the tensor
 * core in ascending order, starting from zero, and then the splits are added in ascending order. */
struct matrix {
    matrix_shape shape;
    void *weights; /* dense_chunk[tiles][chunks], or low_bit_unit[tiles][chunks / LOW_BIT_CHUNKS] */
    size_t bytes;  /* Of that array. A stack has one after another, for each expert. */
    uint32_t tiles, chunks;
    uint32_t split_k, split_chunks; /* The same for every rank's share. The last split may be short. */
};

MATH_INLINE matrix expert_of(matrix stack, uint32_t expert)
{
    stack.weights = static_cast<char *>(stack.weights) + expert * stack.bytes;
    return stack;
}

/* A tile past the last is the last, so that a block at the ragged edge needs no special case. */
DEVICE_INLINE dense_chunk *dense_tile(const matrix &weights, uint32_t tile)
{
    return static_cast<dense_chunk *>(weights.weights) +
           size_t{MIN(tile, weights.tiles - 1)} * weights.chunks;
}

DEVICE_INLINE low_bit_unit *low_bit_tile(const matrix &weights, uint32_t tile)
{
    return static_cast<low_bit_unit *>(weights.weights) +
           size_t{MIN(tile, weights.tiles - 1)} * (weights.chunks / LOW_BIT_CHUNKS);
}

DEVICE_INLINE uint32_t word_of(const uint4 &words, uint32_t index)
{
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/* 0 for an output past the last. */
DEVICE_INLINE float weight_at(const matrix &weights, uint32_t output, uint32_t input)
{
    if (output >= weights.shape.outputs) return 0.0F;
    const uint32_t tile = output / TILE_OUTPUTS, quad = output % TILE_OUTPUTS / 2;
    const uint32_t chunk = input / CHUNK_INPUTS, step = input % LANE_INPUTS / 4;
    const uint32_t lane = quad * QUAD_LANES + input % CHUNK_INPUTS / LANE_INPUTS;
    const uint32_t word = output % 2 + (input & 2), half = input % 2;
    if (weights.shape.format == MATRIX_PLAIN)
        return unpack_bf16(word_of(dense_tile(weights, tile)[chunk].steps[step].lanes[lane], word), half);

    const low_bit_unit &unit = low_bit_tile(weights, tile)[chunk / LOW_BIT_CHUNKS];
    const uint32_t unit_step = chunk % LOW_BIT_CHUNKS * CHUNK_STEPS + step;
    const uint32_t codes = word_of(unit.codes[unit_step / 4].lanes[lane], unit_step % 4);
    const uint32_t code = codes >> (16 * half + 4 * word) & LOW_BIT_HIGHEST;
    const float scale = unpack_bf16(word_of(unit.scales[quad], chunk % LOW_BIT_CHUNKS), output % 2);
    return (static_cast<float>(code) - LOW_BIT_ZERO) * scale;
}
