/* Reads a table's rows back out of its panels, so that a tied output head needs no second copy. */
#include "common/check.h"
#include "kernels/cpu/ops/code_block.h"
#include "kernels/cpu/ops/ops.h"

INLINE float lane_of(struct floats v, uint32_t lane)
{
    float lanes[LANES];
    floats_store(lanes, v);
    return lanes[lane];
}

static void read_codes(float *out, const struct matrix *table, const char *panel, uint32_t lane,
                       uint32_t first, uint32_t count)
{
    const enum code_type type = table->coding.code;
    const uint32_t group = first / table->coding.group_inputs;
    const float scale = lane_of(group_scales(table, panel, group), lane);
    const float zero = lane_of(floats_from_integers(group_zeros(table, panel, group)), lane);
    const uint32_t *words = (const uint32_t *)(panel + table->blocks_offset) + lane;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t word = words[(size_t)code_vector(type, first + i) * LANES] ^ code_flips(type);
        out[i] =
            (code_value(type, word >> code_shift(type, i) & ((1U << code_bits(type)) - 1)) - zero) * scale;
    }
}

/* Reads within one block of an entry. */
static void read_entry(float *out, const struct matrix *table, uint32_t entry, uint32_t first, uint32_t count)
{
    if (entry >= table->shape.outputs) {
        memset(out, 0, count * sizeof *out);
        return;
    }
    const char *panel = matrix_panel(table, entry);
    if (table->shape.format != MATRIX_PLAIN)
        read_codes(out, table, panel, entry % LANES, first, count);
    else
        for (uint32_t i = 0; i < count; i++)
            out[i] = panel_number(panel, table->type, first + i, entry % LANES);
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
    for (uint32_t first = 0; first < args->table->shape.inputs; first += CODE_BLOCK_INPUTS) {
        const uint32_t count = MIN(args->table->shape.inputs - first, CODE_BLOCK_INPUTS);
        read_entry(out + first, args->table, token, first, count);
        if (!args->positions) continue;
        float added[CODE_BLOCK_INPUTS];
        read_entry(added, args->positions, row.position, first, count);
        for (uint32_t i = 0; i < count; i++) out[first + i] += added[i];
    }
}

void ISA(cpu_embed)(const struct cpu_context *cpu, const struct embed_args *args)
{
    CHECK(!args->table->order);
    pool_run(cpu->pool, args->batch.row_count, embed_row, args);
}
