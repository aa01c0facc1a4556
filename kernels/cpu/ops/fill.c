/* Turns rows of weights into panels. */
#include "common/check.h"
#include "kernels/cpu/ops/low_bit.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/panel.h"

/* Inputs turned at a time: few enough to stay in the first-level cache. */
enum { STRETCH_INPUTS = LOW_BIT_INPUTS };

struct fill_job {
    struct matrix *matrix;
    uint32_t first, count;
    const char *numbers; /* Not always aligned, as they may lie in a mapped file. */
};

/* Up to a panel's outputs and a stretch's inputs. */
struct patch {
    const char *numbers;
    size_t stride_bytes;
    uint32_t outputs, inputs;
};

INLINE void transpose(char *panel, enum number_type type, struct patch patch)
{
    const size_t bytes = number_bytes(type);
    for (uint32_t lane = 0; lane < patch.outputs; lane++) {
        const char *row = patch.numbers + lane * patch.stride_bytes;
        for (size_t input = 0; input < patch.inputs; input++)
            memcpy(panel + panel_place(type, input, lane) * bytes, row + input * bytes, bytes);
    }
}

INLINE void quantize_patch(struct low_bit_block *block, enum number_type type, struct patch patch)
{
    union {
        float floats[STRETCH_INPUTS * LANES];
        uint16_t halves[STRETCH_INPUTS * LANES];
    } panel = {0};
    transpose((char *)&panel, type, patch);
    struct floats weights[STRETCH_INPUTS];
    for (size_t input = 0; input < STRETCH_INPUTS; input++)
        weights[input] = panel_vector(&panel, type, input);
    ISA(cpu_quantize_weights)(block, weights);
}

INLINE void fill_panel(const struct fill_job *job, enum number_type type, uint32_t output)
{
    const struct matrix_shape *shape = &job->matrix->shape;
    char *panel = matrix_panel(job->matrix, job->first + output);
    struct patch patch = {.stride_bytes = shape->inputs * number_bytes(type),
                          .outputs = MIN(job->count - output, LANES)};
    for (uint32_t input = 0; input < shape->inputs; input += STRETCH_INPUTS) {
        patch.numbers = job->numbers + output * patch.stride_bytes + input * number_bytes(type);
        patch.inputs = MIN(shape->inputs - input, STRETCH_INPUTS);
        if (shape->format == MATRIX_DRAFT)
            quantize_patch((struct low_bit_block *)panel + input / STRETCH_INPUTS, type, patch);
        else
            transpose(panel + panel_place(type, input, 0) * number_bytes(type), type, patch);
    }
}

static void fill_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct fill_job *job = argument;
    switch (job->matrix->shape.type) {
    case NUMBER_F32: fill_panel(job, NUMBER_F32, task * LANES); break;
    case NUMBER_BF16: fill_panel(job, NUMBER_BF16, task * LANES); break;
    case NUMBER_F16: fill_panel(job, NUMBER_F16, task * LANES); break;
    }
}

void ISA(cpu_fill)(const struct cpu_context *cpu, struct matrix *matrix, uint32_t first, uint32_t count,
                   const void *numbers)
{
    CHECK(first % MATRIX_FILL_UNIT == 0 && (uint64_t)first + count <= matrix->shape.outputs);
    const struct fill_job job = {matrix, first, count, numbers};
    pool_run(cpu->pool, DIVIDE_UP(count, LANES), fill_task, &job);
}
