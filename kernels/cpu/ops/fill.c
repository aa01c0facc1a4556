/* Turns rows of numbers, or records of codes, into panels. */
#include "common/check.h"
#include "kernels/cpu/ops/code_block.h"
#include "kernels/cpu/ops/ops.h"

/* Up to a panel's outputs. */
struct source {
    const char *rows; /* Not always aligned, as they may lie in a mapped file. */
    size_t stride_bytes;
    uint32_t outputs;
};

/* Takes `inputs` numbers of each row: few enough to stay in the first-level cache. */
INLINE void transpose(char *panel, enum number_type type, struct source from, size_t inputs)
{
    const size_t bytes = number_bytes(type);
    for (uint32_t lane = 0; lane < from.outputs; lane++) {
        const char *row = from.rows + lane * from.stride_bytes;
        for (size_t input = 0; input < inputs; input++)
            memcpy(panel + panel_place(type, input, lane) * bytes, row + input * bytes, bytes);
    }
}

INLINE void round_block(const struct matrix *matrix, char *panel, uint32_t first, enum number_type type,
                        struct source from)
{
    const uint32_t inputs = MIN(matrix->shape.inputs - first, CODE_BLOCK_INPUTS);
    union {
        float floats[CODE_BLOCK_INPUTS * LANES];
        uint16_t halves[CODE_BLOCK_INPUTS * LANES];
    } turned = {0};
    transpose((char *)&turned, type, from, inputs);
    struct floats weights[CODE_BLOCK_INPUTS];
    for (size_t i = 0; i < CODE_BLOCK_INPUTS; i++) weights[i] = panel_vector(&turned, type, i);
    if (matrix->shape.format != MATRIX_PLAIN)
        ISA(cpu_quantize_block)(matrix, panel, first / CODE_BLOCK_INPUTS, weights);
    else
        for (size_t i = 0; i < inputs; i += 2)
            panel_store_two(panel, NUMBER_BF16, first + i, weights[i], weights[i + 1]);
}

INLINE void fill_with_numbers(const struct matrix *matrix, char *panel, enum number_type type,
                              struct source from)
{
    const uint32_t inputs = matrix->shape.inputs;
    const bool exact = matrix->shape.format == MATRIX_PLAIN && matrix->activations == ACTIVATIONS_F32;
    for (uint32_t first = 0; first < inputs; first += CODE_BLOCK_INPUTS) {
        if (exact)
            transpose(panel + (size_t)first * LANES * number_bytes(type), type, from,
                      MIN(inputs - first, CODE_BLOCK_INPUTS));
        else
            round_block(matrix, panel, first, type, from);
        from.rows += CODE_BLOCK_INPUTS * number_bytes(type);
    }
}

static void store_scale(char *panel, enum scale_type type, size_t place, float scale)
{
    const uint32_t bits = scale_to_bits(type, scale);
    if (type == SCALE_F32)
        ((uint32_t *)panel)[place] = bits;
    else if (type == SCALE_E8M0)
        ((uint8_t *)panel)[place] = (uint8_t)bits;
    else
        ((uint16_t *)panel)[place] = (uint16_t)bits;
}

/* From a record's order of nibbles, 0 to 7, to a block's: 0, 4, 1, 5, 2, 6, 3, 7. */
INLINE uint32_t shuffle_nibbles(uint32_t word)
{
    word = (word & 0xff0000ff) | (word >> 8 & 0x0000ff00) | (word << 8 & 0x00ff0000);
    return (word & 0xf00ff00f) | (word >> 4 & 0x00f000f0) | (word << 4 & 0x0f000f00);
}

static void fill_lane(const struct matrix *matrix, char *panel, uint32_t lane, const uint8_t *record)
{
    const struct coding coding = matrix->coding;
    const struct record_layout layout = record_layout_for(&coding, matrix->shape.inputs);
    for (size_t group = 0; group < layout.groups; group++) {
        store_scale(panel, coding.scale, group * LANES + lane, record_scale(record, (uint32_t)group));
        if (coding.has_zeros)
            ((uint8_t *)panel)[matrix->zeros_offset + group * LANES + lane] =
                record[layout.zeros_offset + group];
    }
    uint32_t *words = (uint32_t *)(panel + matrix->blocks_offset) + lane;
    for (size_t at = layout.codes_offset; at < layout.bytes; at += WORD_BYTES, words += LANES) {
        uint32_t word;
        memcpy(&word, record + at, sizeof word);
        *words = code_bits(coding.code) == 4 ? shuffle_nibbles(word) : word ^ code_flips(coding.code);
    }
}

struct fill_job {
    const struct matrix *matrix;
    uint32_t first, count;
    const char *rows;
};

static void fill_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct fill_job *job = argument;
    const struct matrix *matrix = job->matrix;
    const uint32_t output = task * LANES;
    const size_t stride_bytes = matrix_output_bytes(&matrix->shape);
    const struct source from = {job->rows + output * stride_bytes, stride_bytes,
                                MIN(job->count - output, LANES)};
    char *panel = matrix_panel(matrix, job->first + output);
    if (matrix->shape.format == MATRIX_CODED) {
        for (uint32_t lane = 0; lane < from.outputs; lane++)
            fill_lane(matrix, panel, lane, (const uint8_t *)from.rows + lane * stride_bytes);
        return;
    }
    switch (matrix->shape.type) {
    case NUMBER_F32: fill_with_numbers(matrix, panel, NUMBER_F32, from); break;
    case NUMBER_BF16: fill_with_numbers(matrix, panel, NUMBER_BF16, from); break;
    case NUMBER_F16: fill_with_numbers(matrix, panel, NUMBER_F16, from); break;
    }
}

void ISA(cpu_fill)(const struct cpu_context *cpu, struct matrix *matrix, uint32_t first, uint32_t count,
                   const void *numbers)
{
    CHECK(first % MATRIX_FILL_UNIT == 0 && (uint64_t)first + count <= matrix->shape.outputs);
    const struct fill_job job = {matrix, first, count, numbers};
    pool_run(cpu->pool, DIVIDE_UP(count, LANES), fill_task, &job);
}
