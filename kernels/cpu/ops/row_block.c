#include "kernels/cpu/ops/row_block.h"

#include <stdalign.h>

#include "kernels/cpu/ops/low_bit.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/math/epilogue.h"

size_t ISA(cpu_prepared_row_bytes)(size_t inputs, enum matrix_format format)
{
    if (format == MATRIX_DRAFT) return sizeof(struct low_bit_inputs) * DIVIDE_UP(inputs, LOW_BIT_INPUTS);
    return sizeof(float) * ROUND_UP(inputs, 2);
}

void ISA(cpu_block_prepare)(const struct row_block *block, const float *const *in)
{
    const struct matrix_shape *shape = &block->weights->shape;
    if (shape->format == MATRIX_DRAFT)
        ISA(cpu_quantize_rows)(block->prepared, in, block->rows, shape->inputs);
    else
        ISA(cpu_pack_rows)(block->prepared, in, block->rows, shape->inputs);
}

INLINE struct floats gated(enum epilogue epilogue, struct floats gate, struct floats up)
{
    if (epilogue == EPILOGUE_CLAMPED_SWIGLU) return floats_clamped_swiglu(gate, up);
    return floats_multiply(epilogue == EPILOGUE_GEGLU ? floats_gelu(gate) : floats_silu(gate), up);
}

static void store_gated(enum epilogue epilogue, float *out, const float *sums, uint32_t count)
{
    float gates[GROUP_OUTPUTS / 2], ups[GROUP_OUTPUTS / 2];
    for (size_t i = 0; i < GROUP_OUTPUTS / 2; i++) {
        gates[i] = sums[2 * i];
        ups[i] = sums[2 * i + 1];
    }
    for (uint32_t i = 0; i < count; i += LANES)
        floats_store_first(out + i, count - i, gated(epilogue, floats_load(gates + i), floats_load(ups + i)));
}

static void finish_row(const struct row_block *block, size_t row, const struct product *product)
{
    const uint32_t first_output = product->first_output;
    const uint32_t count = MIN(block->weights->shape.outputs - first_output, product->outputs);
    float *out = block->out + (block->out_rows ? block->out_rows[row] : row) * block->out_stride;
    float *sums = product->sums[row];
    if (block->bias)
        for (uint32_t i = 0; i < count; i++) sums[i] += block->bias[first_output + i];
    if (epilogue_is_gated(block->epilogue)) {
        store_gated(block->epilogue, out + first_output / 2, sums, count / 2);
        return;
    }
    for (uint32_t i = 0; i < count; i += LANES) {
        const struct floats y = floats_load(sums + i);
        floats_store_first(out + first_output + i, count - i,
                           block->epilogue == EPILOGUE_GELU ? floats_gelu(y) : y);
    }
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
    if (block->weights->shape.format == MATRIX_DRAFT)
        ISA(cpu_low_bit_product)(&product);
    else
        ISA(cpu_dense_product)(&product);
    for (uint32_t row = 0; row < block->rows; row++) finish_row(block, row, &product);
}
