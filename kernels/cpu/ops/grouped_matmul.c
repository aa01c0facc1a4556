/* Cuts each expert's picks into blocks, and multiplies all of them in one job.
 *
 * A thread gathers a block's rows into its own scratch memory when it comes to one of the block's tasks. It
 * takes neighbouring tasks, so that is about once for each block, and leaves the rows in its cache. */
#include <stdalign.h>

#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/row_block.h"

/* Neighbours in picks.by_expert. */
struct pick_block {
    uint32_t expert, first, count;
};

struct thread_scratch {
    const struct pick_block *prepared_for;
    alignas(2 * CACHE_LINE_BYTES) char prepared[];
};

struct grouped_job {
    const struct grouped_matmul_args *args;
    char *scratch; /* Each thread's, then the blocks. */
    size_t thread_bytes;
    const struct pick_block *blocks;
    uint32_t tasks_per_block;
};

static struct thread_scratch *scratch_of(const struct grouped_job *job, uint32_t thread)
{
    return (void *)(job->scratch + thread * job->thread_bytes);
}

static void gather(const struct grouped_matmul_args *args, const struct row_block *block)
{
    const float *in[PRODUCT_MAX_ROWS];
    for (uint32_t i = 0; i < block->rows; i++) {
        const size_t row = args->in_by_pick ? block->out_rows[i] : block->out_rows[i] / args->picks.top_k;
        in[i] = (const float *)args->in + row * args->weights->shape.inputs;
    }
    ISA(cpu_prepare_rows)(block->prepared, block->weights, in, block->rows);
}

static void multiply_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct grouped_job *job = argument;
    const struct grouped_matmul_args *args = job->args;
    const struct pick_block *picks = &job->blocks[task / job->tasks_per_block];
    const struct matrix expert = matrix_expert(args->weights, picks->expert);
    struct thread_scratch *scratch = scratch_of(job, thread);
    const struct row_block block = {
        .weights = &expert,
        .bias = args->bias ? args->bias + (size_t)picks->expert * expert.shape.outputs : NULL,
        .epilogue = args->epilogue,
        .prepared = scratch->prepared,
        .rows = picks->count,
        .out = args->out,
        .out_stride = args->out_stride,
        .out_rows = args->picks.by_expert + picks->first};
    if (scratch->prepared_for != picks) gather(args, &block);
    scratch->prepared_for = picks;
    ISA(cpu_block_multiply)(&block, task % job->tasks_per_block * GROUP_OUTPUTS, GROUP_OUTPUTS);
}

static uint32_t cut_into_blocks(struct pick_block *blocks, const uint32_t *starts, uint32_t experts)
{
    uint32_t count = 0;
    for (uint32_t expert = 0; expert < experts; expert++)
        for (uint32_t first = starts[expert]; first < starts[expert + 1]; first += blocks[count++].count) {
            const uint32_t left = starts[expert + 1] - first;
            blocks[count] = (struct pick_block){expert, first, MIN(left, block_rows_for(left))};
        }
    return count;
}

static size_t thread_bytes_for(const struct backend_demand *demand)
{
    const size_t rows_bytes = PRODUCT_MAX_ROWS * most_prepared_row_bytes(demand->expert_inputs);
    return sizeof(struct thread_scratch) + ROUND_UP(rows_bytes, alignof(struct thread_scratch));
}

size_t ISA(cpu_grouped_matmul_scratch_bytes)(const struct backend_demand *demand, uint32_t threads)
{
    const size_t most_blocks = (size_t)demand->experts + demand->picks / PRODUCT_MAX_ROWS;
    return threads * thread_bytes_for(demand) + most_blocks * sizeof(struct pick_block);
}

void ISA(cpu_grouped_matmul)(const struct cpu_context *cpu, const struct grouped_matmul_args *args)
{
    const struct matrix_shape *shape = &args->weights->shape;
    CHECK(shape->experts > 0 && shape->experts <= cpu->demand.experts);
    CHECK(shape->inputs <= cpu->demand.expert_inputs &&
          args->picks.rows * args->picks.top_k <= cpu->demand.picks);
    if (args->picks.rows == 0) return;
    const uint32_t threads = pool_threads(cpu->pool);
    const size_t thread_bytes = thread_bytes_for(&cpu->demand);
    struct pick_block *blocks = (void *)((char *)cpu->scratch + threads * thread_bytes);
    const struct grouped_job job = {args, cpu->scratch, thread_bytes, blocks,
                                    DIVIDE_UP(shape->outputs, GROUP_OUTPUTS)};
    for (uint32_t thread = 0; thread < threads; thread++) scratch_of(&job, thread)->prepared_for = NULL;
    const uint32_t block_count = cut_into_blocks(blocks, args->picks.starts, shape->experts);
    pool_run(cpu->pool, block_count * job.tasks_per_block, multiply_task, &job);
}
