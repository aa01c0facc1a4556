/* Up to PRODUCT_MAX_ROWS rows on their way through one matrix: prepared once, then multiplied by a group of
 * outputs at a time. Both kinds of matmul are made of these, and so have the same bits. */
#pragma once

#include "kernels/cpu/ops/prepare.h"
#include "kernels/cpu/ops/product.h"

struct row_block {
    const struct matrix *weights;
    const float *bias; /* Or NULL. */
    enum epilogue epilogue;
    char *prepared; /* The rows, from cpu_prepare_rows. */
    uint32_t rows;
    float *out;
    size_t out_stride;
    const uint32_t *out_rows; /* [rows]: where each goes in `out`. NULL: in order. */
};

/* The rows of a block, for blocks of even size in whole tiles. */
INLINE uint32_t block_rows_for(uint32_t rows)
{
    const uint32_t blocks = DIVIDE_UP(rows, PRODUCT_MAX_ROWS);
    return ROUND_UP(DIVIDE_UP(rows, blocks), TILE_ROWS);
}

/* Computes and stores a group of outputs, or half of one. */
void ISA(cpu_block_multiply)(const struct row_block *block, uint32_t first_output, uint32_t outputs);
