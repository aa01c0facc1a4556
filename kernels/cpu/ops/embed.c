/* Reads a table's rows back out of its panels, so that a tied output head needs no second copy. */
#include "kernels/cpu/ops/low_bit.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/panel.h"

static float low_bit_number(const struct low_bit_block *blocks, uint32_t input, uint32_t lane)
{
    const struct low_bit_block *block = &blocks[input / LOW_BIT_INPUTS];
    const uint32_t word = block->words[input % LOW_BIT_INPUTS / NIBBLES_PER_WORD][lane];
    const int level = (int)(word >> nibble_shift(input) & NIBBLE_MAX) - NIBBLE_ZERO;
    return (float)level * f16_to_float(block->scales[lane]);
}

INLINE float table_number(const struct matrix *table, uint32_t entry, uint32_t input)
{
    if (entry >= table->shape.outputs) return 0;
    const void *panel = matrix_panel(table, entry);
    if (table->shape.format == MATRIX_DRAFT) return low_bit_number(panel, input, entry % LANES);
    return panel_number(panel, table->shape.type, input, entry % LANES);
}

static void embed_row(const void *job, uint32_t index, uint32_t thread)
{
    (void)thread;
    const struct embed_args *args = job;
    const struct batch_row row = args->batch.rows[index];
    if (row.slot == SLOT_NONE) return;
    const struct sequence_tables *tables = &args->batch.tables;
    const uint32_t token = tables->tokens[(size_t)row.slot * tables->token_stride + row.position];
    float *out = args->out + (size_t)index * args->out_stride;
    for (uint32_t i = 0; i < args->table->shape.inputs; i++) {
        out[i] = table_number(args->table, token, i);
        if (args->positions) out[i] += table_number(args->positions, row.position, i);
    }
}

void ISA(cpu_embed)(const struct cpu_context *cpu, const struct embed_args *args)
{
    pool_run(cpu->pool, args->batch.row_count, embed_row, args);
}
