/* Cuts a matmul into products of a block of rows and a group of outputs, and finishes each. */
#include <stdalign.h>

#include "kernels/cpu/ops/low_bit.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/product.h"
#include "kernels/cpu/ops/tile.h"
#include "kernels/cpu/vector_math.h"

enum { TASKS_PER_THREAD = 32 };

struct matmul_job {
    const struct matmul_args *args;
    char *prepared; /* The rows, packed or quantised. */
    size_t prepared_row_bytes;
    uint32_t block_rows, task_outputs, tasks_per_block;
};

static void store_swiglu(float *out, const float *sums, uint32_t count)
{
    float gates[GROUP_OUTPUTS / 2], ups[GROUP_OUTPUTS / 2];
    for (size_t i = 0; i < GROUP_OUTPUTS / 2; i++) {
        gates[i] = sums[2 * i];
        ups[i] = sums[2 * i + 1];
    }
    for (uint32_t i = 0; i < count; i += LANES) {
        const struct floats x = floats_load(gates + i);
        floats_store_first(out + i, count - i, floats_multiply(floats_silu(x), floats_load(ups + i)));
    }
}

static void finish_row(const struct matmul_args *args, size_t row, const struct product *product, float *sums)
{
    const uint32_t first_output = product->first_output;
    const uint32_t count = MIN(args->weights->shape.outputs - first_output, product->outputs);
    float *out = (float *)args->out + row * args->out_stride;
    if (args->bias)
        for (uint32_t i = 0; i < count; i++) sums[i] += args->bias[first_output + i];
    if (args->epilogue == EPILOGUE_SWIGLU) {
        store_swiglu(out + first_output / 2, sums, count / 2);
        return;
    }
    for (uint32_t i = 0; i < count; i += LANES) {
        float *to = out + first_output + i;
        struct floats y = floats_load(sums + i);
        if (args->epilogue == EPILOGUE_ADD) y = floats_add(floats_load_first(to, count - i, 0), y);
        if (args->epilogue == EPILOGUE_GELU) y = floats_gelu(y);
        floats_store_first(to, count - i, y);
    }
}

/* Neighbouring tasks have the same rows and neighbouring weights. */
static void multiply_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct matmul_job *job = argument;
    const struct matmul_args *args = job->args;
    const uint32_t first_row = task / job->tasks_per_block * job->block_rows;
    alignas(CACHE_LINE_BYTES) float sums[PRODUCT_MAX_ROWS][GROUP_OUTPUTS];
    struct product product = {.sums = sums,
                              .in = job->prepared + first_row * job->prepared_row_bytes,
                              .weights = args->weights,
                              .first_output = task % job->tasks_per_block * job->task_outputs,
                              .outputs = job->task_outputs,
                              .rows = MIN(args->rows - first_row, job->block_rows)};
    memset(sums, 0, product.rows * sizeof *sums);
    if (args->weights->shape.format == MATRIX_LOW_BIT)
        ISA(cpu_low_bit_product)(&product);
    else
        ISA(cpu_dense_product)(&product);
    for (uint32_t r = 0; r < product.rows; r++) finish_row(args, first_row + r, &product, sums[r]);
}

static void prepare_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct matmul_job *job = argument;
    const struct matrix_shape *shape = &job->args->weights->shape;
    const uint32_t first_row = task * job->block_rows,
                   rows = MIN(job->args->rows - first_row, job->block_rows);
    const float *in = (const float *)job->args->in + (size_t)first_row * shape->inputs;
    void *out = job->prepared + first_row * job->prepared_row_bytes;
    if (shape->format == MATRIX_LOW_BIT)
        ISA(cpu_quantize_rows)(out, in, rows, shape->inputs);
    else
        ISA(cpu_pack_rows)(out, in, rows, shape->inputs);
}

static size_t prepared_row_bytes(size_t inputs, bool low_bit)
{
    if (low_bit) return sizeof(struct low_bit_inputs) * DIVIDE_UP(inputs, LOW_BIT_INPUTS);
    return sizeof(float) * ROUND_UP(inputs, 2);
}

/* Blocks of even size, in whole tiles. */
static uint32_t block_rows_for(uint32_t rows)
{
    const uint32_t blocks = DIVIDE_UP(rows, PRODUCT_MAX_ROWS);
    return ROUND_UP(DIVIDE_UP(rows, blocks), TILE_ROWS);
}

/* Threads that have few tasks each finish far apart, unless the tasks are halved. */
static uint32_t task_outputs_for(const struct matmul_args *args, uint32_t block_rows, uint32_t threads)
{
    const struct matrix_shape *shape = &args->weights->shape;
    const uint32_t blocks = DIVIDE_UP(args->rows, block_rows),
                   last_rows = args->rows - (blocks - 1) * block_rows;
    const bool may_halve = shape->format == MATRIX_PLAIN && ISA(cpu_dense_product_may_halve)(last_rows);
    const bool few = blocks * DIVIDE_UP(shape->outputs, GROUP_OUTPUTS) < TASKS_PER_THREAD * threads;
    return may_halve && few ? GROUP_OUTPUTS / 2 : GROUP_OUTPUTS;
}

size_t ISA(cpu_matmul_scratch_bytes)(const struct backend_demand *demand)
{
    const size_t inputs = demand->matmul_inputs;
    return MAX(demand->rows, demand->sample_rows) *
           MAX(prepared_row_bytes(inputs, false), prepared_row_bytes(inputs, true));
}

void ISA(cpu_matmul)(const struct cpu_context *cpu, const struct matmul_args *args)
{
    if (args->rows == 0) return;
    const struct matrix_shape *shape = &args->weights->shape;
    const uint32_t block_rows = block_rows_for(args->rows), blocks = DIVIDE_UP(args->rows, block_rows);
    const uint32_t task_outputs = task_outputs_for(args, block_rows, pool_threads(cpu->pool));
    const struct matmul_job job = {.args = args,
                                   .prepared = cpu->scratch,
                                   .prepared_row_bytes =
                                       prepared_row_bytes(shape->inputs, shape->format == MATRIX_LOW_BIT),
                                   .block_rows = block_rows,
                                   .task_outputs = task_outputs,
                                   .tasks_per_block = DIVIDE_UP(shape->outputs, task_outputs)};
    CHECK(args->rows * job.prepared_row_bytes <= ISA(cpu_matmul_scratch_bytes)(&cpu->demand));
    pool_run(cpu->pool, blocks, prepare_task, &job);
    pool_run(cpu->pool, blocks * job.tasks_per_block, multiply_task, &job);
}
