/* The layout of weights: in the order that tensor cores take them, so that every load is 16 bytes a
 * lane and 512 consecutive bytes a warp, in global and in shared memory alike.
 *
 * Weights are the `a` of mma_m16n8k16 and activations its `b`, so a batch is padded to 8 rows, not 16.
 * Quad g holds outputs 2g and 2g + 1 of a tile, so a thread has both halves of a SwiGLU pair. A step has
 * 16 consecutive inputs, as wgmma takes them from plain rows. */
#pragma once

#include "kernels/cuda/kernel.cuh"
#include "kernels/math/codes.h"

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

/* A tile of codes has a fragment for each chunk, or with 4 bits for each two. After those, each group has the
 * scales of the tile's outputs, and then their zeros if the coding has any.
 *
 * A pair is the two codes that become one word of a step. They lie at `shift` in the two halves of a word. */
struct code_place {
    uint32_t word, shift;
};

DEVICE_INLINE code_place place_of_pair(uint32_t bits, uint32_t chunk, uint32_t step, uint32_t word)
{
    const uint32_t bit = ((chunk * CHUNK_STEPS + step) * 4 + word) * bits;
    return {bit / 16 % 4, bit % 16};
}

/* Inputs are padded with zeros to a whole number of these, and so is each split. */
constexpr uint32_t PADDING_CHUNKS = 2;
constexpr uint32_t MOST_SPLITS = 8;

/* Lives on the host; kernels get a copy.
 *
 * The order of every sum: the inputs are cut into `split_k` splits. A split's steps go through the tensor
 * core in ascending order, starting from zero, and then the splits are added in ascending order. The format
 * of the weights has no say in it. */
struct matrix {
    matrix_shape shape;
    uint32_t bits;        /* Of a weight: 16, or those of a code. */
    struct coding coding; /* Zeros for 16 bits. */
    void *weights;        /* The tiles, and then the order of the inputs if they are reordered. */
    size_t bytes;         /* Of those. A stack has them for one expert after another. */
    uint32_t tile_bytes;
    uint32_t groups_offset, group_bytes; /* Within a tile. */
    uint32_t group_reciprocal;           /* 2^31 over a group's chunks, rounded up. */
    uint32_t tiles, chunks;
    uint32_t split_k, split_chunks; /* The same for every rank's share. The last split may be short. */
};

MATH_INLINE matrix expert_of(matrix stack, uint32_t expert)
{
    stack.weights = static_cast<char *>(stack.weights) + expert * stack.bytes;
    return stack;
}

/* A tile past the last is the last, so that a block at the ragged edge needs no special case. */
DEVICE_INLINE char *tile_start(const matrix &weights, uint32_t tile)
{
    return static_cast<char *>(weights.weights) + size_t{MIN(tile, weights.tiles - 1)} * weights.tile_bytes;
}

/* Within a tile. The product is the exact quotient for up to 2^15 chunks. */
DEVICE_INLINE uint32_t group_offset(const matrix &weights, uint32_t chunk)
{
    const auto group = static_cast<uint32_t>(uint64_t{2 * chunk} * weights.group_reciprocal >> 32);
    return weights.groups_offset + group * weights.group_bytes;
}

MATH_INLINE uint32_t *input_order(const matrix &weights)
{
    return static_cast<uint32_t *>(weights.weights) +
           size_t{weights.tiles} * weights.tile_bytes / sizeof(uint32_t);
}

DEVICE_INLINE uint32_t word_of(const uint4 &words, uint32_t index)
{
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

DEVICE_INLINE float dequantise(const coding &coding, const char *group, uint32_t output, uint32_t code)
{
    const auto *stored = reinterpret_cast<const uint8_t *>(group);
    const uint32_t bytes = scale_bytes(coding.scale);
    uint32_t scale = 0;
    for (uint32_t i = 0; i < bytes; i++) scale |= uint32_t{stored[output * bytes + i]} << 8 * i;
    const uint32_t zero = coding.has_zeros ? stored[TILE_OUTPUTS * bytes + output] : usual_zero(coding.code);
    return (code_value(coding.code, code) - static_cast<float>(zero)) * scale_from_bits(coding.scale, scale);
}

/* As a matmul sees it, in bf16. 0 for an output past the last. */
DEVICE_INLINE float weight_at(const matrix &weights, uint32_t output, uint32_t input)
{
    if (output >= weights.shape.outputs) return 0.0F;
    const char *tile = tile_start(weights, output / TILE_OUTPUTS);
    const uint32_t chunk = input / CHUNK_INPUTS, step = input / 16 % CHUNK_STEPS;
    const uint32_t lane = output % TILE_OUTPUTS / 2 * QUAD_LANES + input / 2 % QUAD_LANES;
    const uint32_t word = output % 2 + input / 8 % 2 * 2, half = input % 2;
    const auto *fragments = reinterpret_cast<const fragment *>(tile);
    if (weights.bits == 16)
        return unpack_bf16(word_of(fragments[chunk * CHUNK_STEPS + step].lanes[lane], word), half);

    const code_place place = place_of_pair(weights.bits, chunk, step, word);
    const uint32_t codes = word_of(fragments[chunk * weights.bits / 8].lanes[lane], place.word);
    const uint32_t code = codes >> (16 * half + place.shift) & ((1U << weights.bits) - 1);
    return bf16_to_float(to_operand(
        dequantise(weights.coding, tile + group_offset(weights, chunk), output % TILE_OUTPUTS, code)));
}
