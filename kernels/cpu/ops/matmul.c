/* Cuts a matmul into products of a block of rows and a group of outputs. */
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/row_block.h"

enum { TASKS_PER_THREAD = 32 };

struct matmul_job {
    const struct matmul_args *args;
    char *prepared;
    size_t prepared_row_bytes;
    uint32_t block_rows, task_outputs, tasks_per_block;
};

static struct row_block block_from(const struct matmul_job *job, uint32_t first_row)
{
    const struct matmul_args *args = job->args;
    return (struct row_block){.weights = args->weights,
                              .bias = args->bias,
                              .epilogue = args->epilogue,
                              .prepared = job->prepared + first_row * job->prepared_row_bytes,
                              .rows = MIN(args->rows - first_row, job->block_rows),
                              .out = (float *)args->out + (size_t)first_row * args->out_stride,
                              .out_stride = args->out_stride};
}

/* Neighbouring tasks have the same rows and neighbouring weights. */
static void multiply_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct matmul_job *job = argument;
    const struct row_block block = block_from(job, task / job->tasks_per_block * job->block_rows);
    ISA(cpu_block_multiply)(&block, task % job->tasks_per_block * job->task_outputs, job->task_outputs);
}

static void prepare_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct matmul_job *job = argument;
    const uint32_t first_row = task * job->block_rows;
    const struct row_block block = block_from(job, first_row);
    const float *in[PRODUCT_MAX_ROWS];
    for (size_t i = 0; i < block.rows; i++)
        in[i] = (const float *)job->args->in + (first_row + i) * block.weights->shape.inputs;
    ISA(cpu_prepare_rows)(block.prepared, block.weights, in, block.rows);
}

/* Threads that have few tasks each finish far apart, unless the tasks are halved. */
static uint32_t task_outputs_for(const struct matmul_args *args, uint32_t block_rows, uint32_t threads)
{
    const struct matrix_shape *shape = &args->weights->shape;
    const uint32_t blocks = DIVIDE_UP(args->rows, block_rows),
                   last_rows = args->rows - (blocks - 1) * block_rows;
    const bool may_halve = ISA(cpu_product_may_halve)(args->weights, last_rows);
    const bool few = blocks * DIVIDE_UP(shape->outputs, GROUP_OUTPUTS) < TASKS_PER_THREAD * threads;
    return may_halve && few ? GROUP_OUTPUTS / 2 : GROUP_OUTPUTS;
}

size_t ISA(cpu_matmul_scratch_bytes)(const struct backend_demand *demand)
{
    return MAX(demand->rows, demand->sample_rows) * most_prepared_row_bytes(demand->matmul_inputs);
}

void ISA(cpu_matmul)(const struct cpu_context *cpu, const struct matmul_args *args)
{
    if (args->rows == 0) return;
    const struct matrix_shape *shape = &args->weights->shape;
    CHECK(shape->experts == 0);
    const uint32_t block_rows = block_rows_for(args->rows), blocks = DIVIDE_UP(args->rows, block_rows);
    const uint32_t task_outputs = task_outputs_for(args, block_rows, pool_threads(cpu->pool));
    const struct matmul_job job = {.args = args,
                                   .prepared = cpu->scratch,
                                   .prepared_row_bytes = prepared_row_bytes(args->weights),
                                   .block_rows = block_rows,
                                   .task_outputs = task_outputs,
                                   .tasks_per_block = DIVIDE_UP(shape->outputs, task_outputs)};
    CHECK(args->rows * job.prepared_row_bytes <= ISA(cpu_matmul_scratch_bytes)(&cpu->demand));
    pool_run(cpu->pool, blocks, prepare_task, &job);
    pool_run(cpu->pool, blocks * job.tasks_per_block, multiply_task, &job);
}
