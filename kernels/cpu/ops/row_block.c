#include "kernels/cpu/ops/row_block.h"

#include <stdalign.h>

#include "kernels/cpu/ops/epilogue.h"

static void finish_row(const struct row_block *block, size_t row, const struct product *product)
{
    const uint32_t first_output = product->first_output;
    const uint32_t count = MIN(block->weights->shape.outputs - first_output, product->outputs);
    float *out = block->out + (block->out_rows ? block->out_rows[row] : row) * block->out_stride;
    float *sums = product->sums[row];
    if (block->bias)
        for (uint32_t i = 0; i < count; i++) sums[i] += block->bias[first_output + i];
    store_results(block->epilogue, out, first_output, sums, count);
}

void ISA(cpu_block_multiply)(const struct row_block *block, uint32_t first_output, uint32_t outputs)
{
    alignas(CACHE_LINE_BYTES) float sums[PRODUCT_MAX_ROWS][GROUP_OUTPUTS];
    const struct product product = {.sums = sums,
                                    .in = block->prepared,
                                    .weights = block->weights,
                                    .first_output = first_output,
                                    .outputs = outputs,
                                    .rows = block->rows};
    memset(sums, 0, block->rows * sizeof *sums);
    if (block->weights->activations == ACTIVATIONS_INT8)
        ISA(cpu_integer_product)(&product);
    else if (block->weights->shape.format == MATRIX_PLAIN)
        ISA(cpu_dense_product)(&product);
    else
        ISA(cpu_coded_product)(&product);
    for (uint32_t row = 0; row < block->rows; row++) finish_row(block, row, &product);
}
