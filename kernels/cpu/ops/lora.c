/* Sorts the items into blocks that share their terms, so that a block reads its factors once. One job then
 * shrinks every block's inputs, and another expands them into the sums and applies the epilogue. */
#include "kernels/math/lora.h"

#include "common/check.h"
#include "common/numbers.h"
#include "kernels/cpu/ops/epilogue.h"
#include "kernels/cpu/ops/lora_product.h"
#include "kernels/cpu/ops/ops.h"

enum { TASK_RANKS = 2 * LORA_TILE_RANKS, TASK_OUTPUTS = 1024 };

/* Neighbours among the sorted items. */
struct item_block {
    const struct lora_term *terms; /* Or NULL. */
    uint32_t first, count;
};

struct lora_job {
    const struct lora_args *args;
    struct item_block *blocks;
    uint32_t *items;
    float *shrunk; /* [items, parts, rank] */
    uint32_t block_count, rank /* The highest. */, tasks_per_block;
};

/* ---- Planning */

/* By place, and within one by expert. Returns their number, which leaves out padding's picks. */
static uint32_t sort_items(const struct lora_args *args, uint32_t *items)
{
    const uint32_t repeats = MAX(args->picks.top_k, 1);
    uint32_t starts[MAX_LORA_PLACES + 2], highest = 0;
    for (uint32_t row = 0; row < args->rows; row++) highest = MAX(highest, args->places[row]);
    CHECK(highest <= MAX_LORA_PLACES);
    memset(starts, 0, (highest + 2) * sizeof *starts);
    for (uint32_t row = 0; row < args->rows; row++)
        if (lora_expert(args, row * repeats) != EXPERT_NONE) starts[args->places[row] + 1] += repeats;
    for (uint32_t place = 0; place <= highest; place++) starts[place + 1] += starts[place];
    const uint32_t count = starts[highest + 1];
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t item = args->picks.top_k ? args->picks.by_expert[i] : i;
        items[starts[args->places[lora_row(args, item)]]++] = item;
    }
    return count;
}

static uint32_t highest_rank(const struct lora_args *args, const struct lora_term *terms)
{
    uint32_t rank = 0;
    for (uint32_t part = 0; terms && part < args->part_count; part++) rank = MAX(rank, terms[part].rank);
    return rank;
}

static void cut_into_blocks(struct lora_job *job, uint32_t count)
{
    const struct lora_args *args = job->args;
    for (uint32_t first = 0, end; first < count; first = end) {
        const struct lora_term *terms = lora_terms(args, job->items[first]);
        const uint32_t limit = MIN(first + LORA_BLOCK_ROWS, count), rank = highest_rank(args, terms);
        for (end = first + 1; end < limit && lora_terms(args, job->items[end]) == terms;) end++;
        if (rank == 0 && args->epilogue == EPILOGUE_STORE) continue;
        job->blocks[job->block_count++] = (struct item_block){rank ? terms : NULL, first, end - first};
        job->rank = MAX(job->rank, rank);
    }
}

/* ---- The tasks */

static struct lora_product product_of(const struct lora_job *job, const struct item_block *block,
                                      uint32_t part)
{
    const size_t stride = (size_t)job->args->part_count * job->rank;
    return (struct lora_product){block->terms[part], block->count,
                                 job->shrunk + block->first * stride + (size_t)part * job->rank, stride};
}

static void shrink_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct lora_job *job = argument;
    const struct lora_args *args = job->args;
    const struct item_block *block = &job->blocks[task / job->tasks_per_block];
    if (!block->terms) return;
    const uint32_t tasks_per_part = job->tasks_per_block / args->part_count;
    const struct lora_product product = product_of(job, block, task % job->tasks_per_block / tasks_per_part);
    const uint32_t first = task % tasks_per_part * TASK_RANKS;
    const float *in[LORA_BLOCK_ROWS];
    for (uint32_t i = 0; i < block->count; i++)
        in[i] =
            (const float *)args->in + (size_t)lora_in_row(args, job->items[block->first + i]) * args->inputs;
    ISA(cpu_lora_shrink)(&product, in, args->inputs, first, MIN(first + TASK_RANKS, product.term.rank));
}

/* How many of a part's outputs lie before this column, which is even unless it is past them all. */
static uint32_t outputs_before(const struct lora_args *args, uint32_t part, uint32_t column)
{
    const uint32_t first = lora_column(args, part, 0);
    return MIN(args->interleaved ? column / 2 : MAX(column, first) - first, args->part_outputs[part]);
}

static void expand_part(const struct lora_job *job, const struct item_block *block, uint32_t part,
                        uint32_t first_column)
{
    const struct lora_args *args = job->args;
    const struct lora_product product = product_of(job, block, part);
    float *sums[LORA_BLOCK_ROWS];
    const struct lora_columns columns = {.sums = sums,
                                         .step = args->interleaved ? 2 : 1,
                                         .member = part,
                                         .outputs = args->part_outputs[part],
                                         .first = outputs_before(args, part, first_column),
                                         .end = outputs_before(args, part, first_column + TASK_OUTPUTS)};
    if (product.term.rank == 0 || columns.first == columns.end) return;
    for (uint32_t i = 0; i < block->count; i++)
        sums[i] = args->sums + (size_t)job->items[block->first + i] * args->sums_stride +
                  lora_column(args, part, 0);
    ISA(cpu_lora_expand)(&product, &columns);
}

static void finish_item(const struct lora_args *args, size_t item, uint32_t first)
{
    const uint32_t count = MIN(lora_outputs(args) - first, TASK_OUTPUTS), whole = count - count % (2 * LANES);
    const float *sums = args->sums + item * args->sums_stride + first;
    float *out = (float *)args->out + item * args->out_stride;
    store_results(args->epilogue, out, first, sums, whole);
    if (whole == count) return;
    float rest[2 * LANES] = {0};
    memcpy(rest, sums + whole, (count - whole) * sizeof *rest);
    store_results(args->epilogue, out, first + whole, rest, count - whole);
}

static void expand_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct lora_job *job = argument;
    const struct lora_args *args = job->args;
    const struct item_block *block = &job->blocks[task / job->tasks_per_block];
    const uint32_t first = task % job->tasks_per_block * TASK_OUTPUTS;
    for (uint32_t part = 0; block->terms && part < args->part_count; part++)
        expand_part(job, block, part, first);
    if (args->epilogue == EPILOGUE_STORE) return;
    for (uint32_t i = 0; i < block->count; i++) finish_item(args, job->items[block->first + i], first);
}

size_t ISA(cpu_lora_scratch_bytes)(const struct backend_demand *demand)
{
    return demand->lora_rows * (sizeof(struct item_block) + sizeof(uint32_t) +
                                sizeof(float) * MAX_LORA_PARTS * demand->lora_rank);
}

void ISA(cpu_lora)(const struct cpu_context *cpu, const struct lora_args *args)
{
    const uint32_t items = lora_items(args);
    CHECK(items <= cpu->demand.lora_rows);
    if (items == 0) return;
    struct lora_job job = {.args = args, .blocks = cpu->scratch};
    job.items = (uint32_t *)(job.blocks + items);
    job.shrunk = (float *)(job.items + items);
    cut_into_blocks(&job, sort_items(args, job.items));
    CHECK(job.rank <= cpu->demand.lora_rank);
    job.tasks_per_block = args->part_count * DIVIDE_UP(job.rank, TASK_RANKS);
    pool_run(cpu->pool, job.block_count * job.tasks_per_block, shrink_task, &job);
    job.tasks_per_block = DIVIDE_UP(lora_outputs(args), TASK_OUTPUTS);
    pool_run(cpu->pool, job.block_count * job.tasks_per_block, expand_task, &job);
}
