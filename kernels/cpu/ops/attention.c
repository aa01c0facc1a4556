/* Causal attention over the paged cache.
 *
 * Each segment of keys gives each query a partial result, and these are merged in ascending order.
 * A large batch gives a thread all the segments of a bundle of queries. A small one would leave
 * threads idle that way, so its segments are tasks of their own, and whoever ends a bundle's last
 * merges them: the same operations, and so the same bits. A sink belongs to no segment: it joins the
 * merged total. */
#include <stdatomic.h>

#include "kernels/cpu/ops/ops.h"
#include "kernels/cpu/ops/segment.h"
#include "kernels/cpu/vector_math.h"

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
    struct key_range keys; /* From the first that any query sees to the last. */
};

/* A thread's scratch memory. */
struct workspace {
    struct query_note notes[BUNDLE_QUERIES];
    alignas(CACHE_LINE_BYTES) float queries[BUNDLE_QUERIES][QUERY_STRIDE];
    char partials[2][BUNDLE_QUERIES * (sizeof(struct partial) + sizeof(float[MAX_HEAD_SIZE]))];
};

/* How many segments of a split bundle are done. Each has a cache line to itself. */
struct tally {
    alignas(CACHE_LINE_BYTES) _Atomic uint32_t done;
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
    struct tally *tallies;        /* [bundles], if they are split. */
    struct partial *split;        /* [bundles, segments, bundle_queries] */
};

/* A query's place in the batch. */
struct place {
    size_t row, head;
};

static struct place place_of(const struct attention_job *job, const struct bundle *bundle, uint32_t query)
{
    query += bundle->first_query;
    return (struct place){bundle->run.first_row + query / job->group_heads,
                          bundle->key_head * job->group_heads + query % job->group_heads};
}

/* Without place_of's division. */
static struct place place_after(const struct attention_job *job, const struct bundle *bundle,
                                struct place place)
{
    if (++place.head < (bundle->key_head + 1) * job->group_heads) return place;
    return (struct place){place.row + 1, place.head - job->group_heads};
}

static struct key_range visible_keys(const struct attention_args *args, size_t row)
{
    const uint32_t end = args->batch.rows[row].position + 1;
    const uint32_t window_first = args->window && end > args->window ? end - args->window : 0;
    return (struct key_range){MAX(window_first, args->first_key), end};
}

static struct bundle bundle_at(const struct attention_job *job, uint32_t index)
{
    /* Heads vary slowest, so that each thread gets early and late rows of a prompt alike. */
    const uint32_t runs = job->args->batch.run_count, pair = index / job->bundles_per_head;
    struct bundle bundle = {.run = job->args->batch.runs[pair % runs],
                            .index = index,
                            .key_head = pair / runs,
                            .first_query = index % job->bundles_per_head * BUNDLE_QUERIES};
    const uint32_t queries = bundle.run.row_count * job->group_heads;
    if (queries <= bundle.first_query) return bundle;
    bundle.count = MIN(queries - bundle.first_query, BUNDLE_QUERIES);
    bundle.keys.first = visible_keys(job->args, place_of(job, &bundle, 0).row).first;
    bundle.keys.end = visible_keys(job->args, place_of(job, &bundle, bundle.count - 1).row).end;
    return bundle;
}

static struct key_range visible_segments(const struct bundle *bundle)
{
    return (struct key_range){bundle->keys.first / SEGMENT_KEYS, DIVIDE_UP(bundle->keys.end, SEGMENT_KEYS)};
}

static float *result_at(const struct attention_args *args, struct place place)
{
    return (float *)args->out + place.row * args->out_stride + place.head * args->heads.size;
}

static const float *query_at(const struct attention_args *args, size_t row, size_t head)
{
    return (const float *)args->queries + (row * args->heads.queries + head) * args->heads.size;
}

static void gather_queries(const struct attention_job *job, const struct bundle *bundle,
                           struct workspace *workspace)
{
    const struct attention_args *args = job->args;
    const uint32_t size = args->heads.size;
    const float scale = args->scale;
    const bool bf16 = job->type == NUMBER_BF16;
    struct place place = place_of(job, bundle, 0);
    for (uint32_t q = 0; q < bundle->count; q++, place = place_after(job, bundle, place)) {
        const float *query = query_at(args, place.row, place.head);
        for (uint32_t i = 0; i < size; i += LANES) {
            const struct floats scaled = floats_scale(floats_load_first(query + i, size - i, 0), scale);
            factors_store(workspace->queries[q] + i, bf16 ? floats_operand(scaled) : scaled, bf16);
        }
        const size_t next_row = MIN(place.row + bundle->run.row_count, args->batch.row_count - 1);
        workspace->notes[q] = (struct query_note){visible_keys(args, place.row), result_at(args, place),
                                                  query_at(args, next_row, place.head)};
    }
}

static void find_blocks(struct segment_blocks *blocks, const struct attention_job *job,
                        const struct bundle *bundle, uint32_t segment)
{
    const struct attention_args *args = job->args;
    const uint32_t slot = args->batch.rows[bundle->run.first_row].slot, first_key = segment * SEGMENT_KEYS;
    const struct kv_head head =
        kv_head_of(args->cache, &args->batch.tables, slot, bundle->key_head, job->head_bytes);
    blocks->first = (MAX(bundle->keys.first, first_key) - first_key) / TOKENS_PER_BLOCK;
    blocks->end = MIN(DIVIDE_UP(bundle->keys.end - first_key, TOKENS_PER_BLOCK), SEGMENT_BLOCKS);
    for (uint32_t i = blocks->first; i < blocks->end; i++)
        blocks->keys[i] = kv_keys(&head, first_key + i * TOKENS_PER_BLOCK);
}

/* What this thread will most likely read next, since it takes its tasks in order. */
static void find_blocks_after(struct segment_blocks *blocks, const struct attention_job *job,
                              const struct bundle *bundle, uint32_t segment)
{
    if (segment + 1 < visible_segments(bundle).end) {
        find_blocks(blocks, job, bundle, segment + 1);
        return;
    }
    struct bundle next = {0};
    for (uint32_t i = bundle->index + 1; i < job->bundles && next.count == 0; i++) next = bundle_at(job, i);
    blocks->first = blocks->end = 0;
    if (next.count) find_blocks(blocks, job, &next, visible_segments(&next).first);
}

static void attend(const struct attention_job *job, const struct bundle *bundle,
                   const struct workspace *workspace, uint32_t segment, struct partial *out)
{
    struct segment_blocks blocks, ahead;
    find_blocks(&blocks, job, bundle, segment);
    find_blocks_after(&ahead, job, bundle, segment);
    const struct segment_args args = {.out = out,
                                      .queries = workspace->queries[0],
                                      .count = bundle->count,
                                      .notes = workspace->notes,
                                      .last = segment + 1 == visible_segments(bundle).end,
                                      .first_key = segment * SEGMENT_KEYS,
                                      .blocks = &blocks,
                                      .ahead = &ahead,
                                      .head_bytes = job->head_bytes,
                                      .head_size = job->args->heads.size,
                                      .type = job->type};
    ISA(cpu_attend_segment)(&args);
}

/* `factors` are those of `into` and of `next`, which bring both to the higher of their highest scores. */
static void merge(struct partial *into, const struct partial *next, const float factors[2],
                  uint32_t head_size)
{
    if (next->total == 0) return;
    if (into->total == 0) {
        memcpy(into, next, partial_bytes(head_size));
        return;
    }
    const float old_factor = factors[0], new_factor = factors[1];
    for (uint32_t i = 0; i < head_size; i += LANES) {
        const struct floats old = floats_scale(floats_load(into->sums + i), old_factor);
        floats_store(into->sums + i, floats_fma(floats_load(next->sums + i), floats_splat(new_factor), old));
    }
    into->total = fmaf(next->total, new_factor, into->total * old_factor);
    into->highest = MAX(into->highest, next->highest);
}

static void merge_bundle(struct partial *into, struct partial *next, uint32_t count, uint32_t head_size)
{
    float factors[2 * BUNDLE_QUERIES];
    floats_store(factors + (2 * count - 1) / LANES * LANES, floats_splat(0));
    for (size_t q = 0; q < count; q++) {
        const float old = partial_at(into, q, head_size)->highest,
                    new = partial_at(next, q, head_size)->highest;
        factors[2 * q] = old - MAX(old, new);
        factors[2 * q + 1] = new - MAX(old, new);
    }
    for (uint32_t i = 0; i < 2 * count; i += LANES)
        floats_store(factors + i, floats_exp_bounded(floats_load(factors + i)));
    for (size_t q = 0; q < count; q++)
        merge(partial_at(into, q, head_size), partial_at(next, q, head_size), factors + 2 * q, head_size);
}

static void write_results(const struct attention_job *job, const struct bundle *bundle,
                          struct partial *merged)
{
    const struct attention_args *args = job->args;
    const uint32_t size = args->heads.size;
    struct place place = place_of(job, bundle, 0);
    for (uint32_t q = 0; q < bundle->count; q++, place = place_after(job, bundle, place)) {
        const struct partial *partial = partial_at(merged, q, size);
        float *out = result_at(args, place);
        /* A sink so high that its weight is infinite gives zeros, as it should. */
        const float sink_weight = args->sinks ? math_exp(args->sinks[place.head] - partial->highest) : 0;
        const float factor = 1 / (partial->total + sink_weight);
        for (uint32_t i = 0; i < size; i += LANES)
            floats_store_first(out + i, size - i, floats_scale(floats_load(partial->sums + i), factor));
    }
}

static void whole_bundle_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct attention_job *job = argument;
    const struct bundle bundle = bundle_at(job, task);
    if (bundle.count == 0) return;
    struct workspace *workspace = &job->workspaces[thread];
    struct partial *merged = (struct partial *)workspace->partials[0],
                   *next = (struct partial *)workspace->partials[1];
    const struct key_range segments = visible_segments(&bundle);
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

static void merge_split(const struct attention_job *job, const struct bundle *bundle)
{
    const struct key_range segments = visible_segments(bundle);
    struct partial *merged = split_partials(job, bundle->index, segments.first);
    for (uint32_t segment = segments.first + 1; segment < segments.end; segment++)
        merge_bundle(merged, split_partials(job, bundle->index, segment), bundle->count,
                     job->args->heads.size);
    write_results(job, bundle, merged);
}

static void segment_task(const void *argument, uint32_t task, uint32_t thread)
{
    const struct attention_job *job = argument;
    const uint32_t index = task / job->segments, segment = task % job->segments;
    const struct bundle bundle = bundle_at(job, index);
    const struct key_range segments = visible_segments(&bundle);
    if (segment < segments.first || segment >= segments.end) return;
    gather_queries(job, &bundle, &job->workspaces[thread]);
    attend(job, &bundle, &job->workspaces[thread], segment, split_partials(job, index, segment));
    if (atomic_fetch_add(&job->tallies[index].done, 1) + 1 == segments.end - segments.first)
        merge_split(job, &bundle);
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
    struct workspace *workspaces = cpu->scratch;
    struct tally *tallies = (struct tally *)(workspaces + pool_threads(cpu->pool));
    return (struct attention_job){
        .args = args,
        .type = cpu->kv_type,
        .group_heads = group_heads,
        .bundle_queries = MIN(longest_run * group_heads, BUNDLE_QUERIES),
        .bundles_per_head = bundles_per_head,
        .bundles = args->batch.run_count * args->heads.keys * bundles_per_head,
        .head_bytes = kv_head_bytes(args->heads.size, cpu->kv_type),
        .segments = last_position / SEGMENT_KEYS + 1,
        .workspaces = workspaces,
        .tallies = tallies,
        .split = (struct partial *)(tallies + BUNDLES_PER_THREAD * pool_threads(cpu->pool))};
}

size_t ISA(cpu_attention_scratch_bytes)(uint32_t threads)
{
    return threads * (sizeof(struct workspace) + sizeof(struct tally[BUNDLES_PER_THREAD])) + SPLIT_BYTES;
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
    for (uint32_t i = 0; i < bundles; i++) atomic_init(&job.tallies[i].done, 0);
    pool_run(cpu->pool, bundles * job.segments, segment_task, &job);
}
