/* A matmul's rows as its tiles read them: in the weights' order of inputs, rounded as the matrix asks, and
 * cut into chunks of CHUNK_INPUTS, the last padded with zeros. A tile's rows lie together as [chunks, rows],
 * and so are read as one stream. */
#pragma once

#include "kernels/cpu/context.h"
#include "kernels/cpu/ops/tile.h"

enum {
    CHUNK_INPUTS = CODE_BLOCK_INPUTS,
    /* Their tiles hold dot products as well as sums. */
    INTEGER_TILE_ROWS = PARTS == 1   ? TILE_ROWS
                        : PARTS == 2 ? 4
                                     : 3,
};

/* A chunk for ACTIVATIONS_INT8. An input is its byte * scale. */
struct byte_chunk {
    int8_t bytes[CHUNK_INPUTS];
    float scale;
    int32_t sum;    /* Of the bytes. */
    int32_t offset; /* Takes the usual zero out of a dot product with codes as a block keeps them. */
};

/* Whether a chunk is words for part_dot_pairs. Otherwise it is floats, or a byte_chunk. */
INLINE bool takes_pairs(const struct matrix *weights)
{
    return HAS_BF16_DOT && weights->activations == ACTIVATIONS_BF16;
}

INLINE size_t chunk_bytes(const struct matrix *weights)
{
    if (weights->activations == ACTIVATIONS_INT8) return sizeof(struct byte_chunk);
    return CHUNK_INPUTS * (takes_pairs(weights) ? sizeof(uint16_t) : sizeof(float));
}

INLINE size_t prepared_row_bytes(const struct matrix *weights)
{
    return DIVIDE_UP(weights->shape.inputs, CHUNK_INPUTS) * chunk_bytes(weights);
}

INLINE size_t most_prepared_row_bytes(size_t inputs)
{
    return ROUND_UP(inputs, CHUNK_INPUTS) * sizeof(float);
}

INLINE uint32_t most_tile_rows(const struct matrix *weights)
{
    return weights->activations == ACTIVATIONS_INT8 ? INTEGER_TILE_ROWS : TILE_ROWS;
}

/* The rows of the next tile, when those that are left make as few and as even tiles as can be. */
INLINE uint32_t prepared_tile_rows(const struct matrix *weights, uint32_t rows_left)
{
    return rows_left / DIVIDE_UP(rows_left, most_tile_rows(weights));
}

/* `in` points to each of `count` rows. */
void ISA(cpu_prepare_rows)(char *out, const struct matrix *weights, const float *const *in, uint32_t count);
