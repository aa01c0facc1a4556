/* Causal attention over the paged cache.
 *
 * Each segment of keys gives each query a partial result, and these are merged in ascending order.
 * A large batch gives a thread all the segments of a bundle of queries. A small one would leave
 * threads idle that way, so its segments are tasks of their own, merged afterwards: the same
 * operations, and so the same bits. A sink belongs to no segment: it joins the merged total. */
#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/segment.h"
#include "kernels/math/elementary.h"

enum {
    BUNDLE_QUERIES = 16 * TILE_ROWS,
    SPLIT_BYTES = 8 << 20,  /* For the partial results of a split batch. */
    BUNDLES_PER_THREAD = 8, /* With this many, threads finish close together without a split. */
};

/* Queries of one run that share a key head, and so are served by one reading of the cache. They are
 * counted row by row, and within a row by head. */
struct bundle {
    struct batch_run run;
    uint32_t index, key_head, first_query, count;
};

/* A thread's scratch memory. */
struct workspace {
    struct key_range visible[BUNDLE_QUERIES];
    float queries[BUNDLE_QUERIES * MAX_HEAD_SIZE];
    char partials[2][BUNDLE_QUERIES * (sizeof(struct partial) + sizeof(float[MAX_HEAD_SIZE]))];
};

struct attention_job {
    const struct attention_args *args;
    enum number_type type;
    uint32_t group_heads;      /* Query heads for each key head. */
    uint32_t bundle_queries;   /* The most that a bundle of this batch has. */
    uint32_t bundles_per_head; /* For each run; a short run leaves some empty. */
    uint32_t bundles, segments;
    size_t head_bytes;
    struct workspace *workspaces; /* [threads] */
    struct partial *split;        /* [bundles, segments, bundle_queries] */
};

static struct bundle bundle_at(const struct attention_job *job, uint32_t index)
{
    /* Heads vary slowest, so that each thread gets early and late rows of a prompt alike. */
    const uint32_t runs = job->args->batch.run_count, pair = index / job->bundles_per_head;
    struct bundle bundle = {.run = job->args->batch.runs[pair % runs],
                            .index = index,
                            .key_head = pair / runs,
                            .first_query = index % job->bundles_per_head * BUNDLE_QUERIES};
    const uint32_t queries = bundle.run.row_count * job->group_heads;
    bundle.count = queries > bundle.first_query ? MIN(queries - bundle.first_query, BUNDLE_QUERIES) : 0;
    return bundle;
}

static size_t row_of(const struct attention_job *job, const struct bundle *bundle, uint32_t query)
{
    return bundle->run.first_row + (bundle->first_query + query) / job->group_heads;
}

static size_t head_of(const struct attention_job *job, const struct bundle *bundle, uint32_t query)
{
    return bundle->key_head * job->group_heads + (bundle->first_query + query) % job->group_heads;
}

/* Where the query's head begins in its row. */
static size_t column_of(const struct attention_job *job, const struct bundle *bundle, uint32_t query)
{
    return head_of(job, bundle, query) * job->args->heads.size;
}

static struct key_range visible_keys(const struct attention_job *job, const struct bundle *bundle,
                                     uint32_t query)
{
    const struct attention_args *args = job->args;
    const uint32_t end = args->batch.rows[row_of(job, bundle, query)].position + 1;
    const uint32_t window_first = args->window && end > args->window ? end - args->window : 0;
    return (struct key_range){MAX(window_first, args->first_key), end};
}

/* The segments that any of the bundle's queries sees. */
static struct key_range visible_segments(const struct attention_job *job, const struct bundle *bundle)
{
    if (bundle->count == 0) return (struct key_range){0, 0};
    const uint32_t end = visible_keys(job, bundle, bundle->count - 1).end;
    return (struct key_range){visible_keys(job, bundle, 0).first / SEGMENT_KEYS,
                              DIVIDE_UP(end, SEGMENT_KEYS)};
}

static void gather_queries(const struct attention_job *job, const struct bundle *bundle,
                           struct workspace *workspace)
{
    const struct attention_args *args = job->args;
    const size_t size = args->heads.size;
    const float scale = args->scale;
    for (uint32_t q = 0; q < bundle->count;) {
        const uint32_t rows = next_tile_rows(bundle->count - q);
        float *packed = workspace->queries + q * size;
        for (uint32_t row = 0; row < rows; row++, q++) {
            const float *query = (const float *)args->queries +
                                 row_of(job, bundle, q) * args->heads.queries * size +
                                 column_of(job, bundle, q);
            for (size_t i = 0; i < size; i += 2)
                FOR_UNROLLED(j, 2) packed[packed_place(rows, row, i) + j] = query[i + j] * scale;
            workspace->visible[q] = visible_keys(job, bundle, q);
        }
    }
}

/* Past the bundle's last key, its block is repeated. */
static struct segment_blocks blocks_of(const struct attention_job *job, const struct bundle *bundle,
                                       uint32_t segment)
{
    const struct attention_args *args = job->args;
    const uint32_t slot = args->batch.rows[bundle->run.first_row].slot;
    const struct kv_head head =
        kv_head_of(args->cache, &args->batch.tables, slot, bundle->key_head, job->head_bytes);
    const uint32_t last_key = visible_keys(job, bundle, bundle->count - 1).end - 1;
    struct segment_blocks blocks;
    for (uint32_t i = 0; i < SEGMENT_BLOCKS; i++)
        blocks.keys[i] = kv_keys(&head, MIN(segment * SEGMENT_KEYS + i * TOKENS_PER_BLOCK, last_key));
    return blocks;
}

/* What this thread will most likely read next, since it takes its tasks in order. */
static struct segment_blocks blocks_after(const struct attention_job *job, const struct bundle *bundle,
                                          uint32_t segment)
{
    if (segment + 1 < visible_segments(job, bundle).end) return blocks_of(job, bundle, segment + 1);
    for (uint32_t index = bundle->index + 1; index < job->bundles; index++) {
        const struct bundle next = bundle_at(job, index);
        if (next.count) return blocks_of(job, &next, visible_segments(job, &next).first);
    }
    return blocks_of(job, bundle, segment);
}

static void attend(const struct attention_job *job, const struct bundle *bundle,
                   const struct workspace *workspace, uint32_t segment, struct partial *out)
{
    const uint32_t size = job->args->heads.size;
    const struct segment_blocks blocks = blocks_of(job, bundle, segment),
                                later = blocks_after(job, bundle, segment);
    struct segment_args tile = {.first_key = segment * SEGMENT_KEYS,
                                .blocks = &blocks,
                                .head_bytes = job->head_bytes,
                                .head_size = size,
                                .type = job->type};
    for (uint32_t first = 0; first < bundle->count; first += tile.count) {
        tile.out = partial_at(out, first, size);
        tile.queries = workspace->queries + first * size;
        tile.count = next_tile_rows(bundle->count - first);
        tile.visible = workspace->visible + first;
        tile.ahead = first + tile.count == bundle->count ? &later : &blocks;
        ISA(cpu_attend_segment)(&tile);
    }
}

static void merge(struct partial *into, const struct partial *next, uint32_t head_size)
{
    if (next->total == 0) return;
    if (into->total == 0) {
        memcpy(into, next, partial_bytes(head_size));
        return;
    }
    const float highest = MAX(into->highest, next->highest);
    const float old_factor = math_exp(into->highest - highest),
                new_factor = math_exp(next->highest - highest);
    for (uint32_t i = 0; i < head_size; i += LANES) {
        const struct floats old = floats_scale(floats_load(into->sums + i), old_factor);
        floats_store(into->sums + i, floats_fma(floats_load(next->sums + i), floats_splat(new_factor), old));
    }
    into->total = fmaf(next->total, new_factor, into->total * old_factor);
    into->highest = highest;
}

static void merge_bundle(struct partial *into, struct partial *next, uint32_t count, uint32_t head_size)
{
    for (uint32_t q = 0; q < count; q++)
        merge(partial_at(into, q, head_size), partial_at(next, q, head_size), head_size);
}

static void write_results(const struct attention_job *job, const struct bundle *bundle,
                          struct partial *merged)
{
    const struct attention_args *args = job->args;
    for (uint32_t q = 0; q < bundle->count; q++) {
        const struct partial *partial = partial_at(merged, q, args->heads.size);
        float *out =
            (float *)args->out + row_of(job, bundle, q) * args->out_stride + column_of(job, bundle, q);
        /* A sink so high that its weight is infinite gives zeros, as it should. */
        const float sink_weight =
            args->sinks ? math_exp(args->sinks[head_of(job, bundle, q)] - partial->highest) : 0;
        const float factor = 1 / (partial->total + sink_weight);
        for (uint32_t i = 0; i < args->heads.size; i += LANES)
            floats_store_first(out + i, args->heads.size - i,
                               floats_scale(floats_load(partial->sums + i), factor));
    }
}

static void whole_bundle_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct attention_job *job = argument;
    const struct bundle bundle = bundle_at(job, task);
    struct workspace *workspace = &job->workspaces[thread];
    struct partial *merged = (struct partial *)workspace->partials[0],
                   *next = (struct partial *)workspace->partials[1];
    const struct key_range segments = visible_segments(job, &bundle);
    gather_queries(job, &bundle, workspace);
    for (uint32_t segment = segments.first; segment < segments.end; segment++) {
        attend(job, &bundle, workspace, segment, segment == segments.first ? merged : next);
        if (segment > segments.first) merge_bundle(merged, next, bundle.count, job->args->heads.size);
    }
    write_results(job, &bundle, merged);
}

static struct partial *split_partials(const struct attention_job *job, size_t bundle, uint32_t segment)
{
    return partial_at(job->split, (bundle * job->segments + segment) * job->bundle_queries,
                      job->args->heads.size);
}

static void segment_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct attention_job *job = argument;
    const uint32_t index = task / job->segments, segment = task % job->segments;
    const struct bundle bundle = bundle_at(job, index);
    const struct key_range segments = visible_segments(job, &bundle);
    if (segment < segments.first || segment >= segments.end) return;
    gather_queries(job, &bundle, &job->workspaces[thread]);
    attend(job, &bundle, &job->workspaces[thread], segment, split_partials(job, index, segment));
}

static void merge_task(const void *argument, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct attention_job *job = argument;
    const struct bundle bundle = bundle_at(job, task);
    const struct key_range segments = visible_segments(job, &bundle);
    struct partial *merged = split_partials(job, task, segments.first);
    for (uint32_t segment = segments.first + 1; segment < segments.end; segment++)
        merge_bundle(merged, split_partials(job, task, segment), bundle.count, job->args->heads.size);
    write_results(job, &bundle, merged);
}

static struct attention_job plan_job(const struct cpu_context *cpu, const struct attention_args *args)
{
    uint32_t longest_run = 0, last_position = 0;
    for (uint32_t i = 0; i < args->batch.run_count; i++) {
        const struct batch_run run = args->batch.runs[i];
        if (run.row_count == 0) continue;
        longest_run = MAX(longest_run, run.row_count);
        last_position = MAX(last_position, args->batch.rows[run.first_row + run.row_count - 1].position);
    }
    const uint32_t group_heads = args->heads.queries / args->heads.keys;
    const uint32_t bundles_per_head = DIVIDE_UP(longest_run * group_heads, BUNDLE_QUERIES);
    return (struct attention_job){.args = args,
                                  .type = cpu->kv_type,
                                  .group_heads = group_heads,
                                  .bundle_queries = MIN(longest_run * group_heads, BUNDLE_QUERIES),
                                  .bundles_per_head = bundles_per_head,
                                  .bundles = args->batch.run_count * args->heads.keys * bundles_per_head,
                                  .head_bytes = kv_head_bytes(args->heads.size, cpu->kv_type),
                                  .segments = last_position / SEGMENT_KEYS + 1,
                                  .workspaces = cpu->scratch,
                                  .split =
                                      (void *)((struct workspace *)cpu->scratch + pool_threads(cpu->pool))};
}

size_t ISA(cpu_attention_scratch_bytes)(uint32_t threads)
{
    return threads * sizeof(struct workspace) + SPLIT_BYTES;
}

void ISA(cpu_attention)(const struct cpu_context *cpu, const struct attention_args *args)
{
    if (args->heads.keys == 0) return;
    const struct attention_job job = plan_job(cpu, args);
    const uint32_t threads = pool_threads(cpu->pool);
    const uint32_t bundles = job.bundles;
    const size_t split_bytes = partial_bytes(args->heads.size) * job.bundle_queries * job.segments * bundles;
    if (threads == 1 || job.segments == 1 || bundles >= BUNDLES_PER_THREAD * threads ||
        split_bytes > SPLIT_BYTES) {
        pool_run(cpu->pool, bundles, whole_bundle_task, &job);
        return;
    }
    pool_run(cpu->pool, bundles * job.segments, segment_task, &job);
    pool_run(cpu->pool, bundles, merge_task, &job);
}
