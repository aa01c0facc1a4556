/* Attention alone, with the model's heads. It goes round several caches, so that keys come from memory. */
#include <stdio.h>

#include "common/memory.h"
#include "tests/bench/gpu/bench.h"
#include "tests/unit/worker/llama_spec.h"

enum { MOST_CACHES = 32, MOST_SEQUENCES = 1024, MOST_KEYS = 1 << 17, MOST_ROWS = 1 << 16 };

struct sequence {
    uint32_t rows, keys;
};

struct load {
    struct sequence sequences[MOST_SEQUENCES];
    uint32_t count, rows, blocks, longest;
};

struct attention_run {
    struct backend *backend;
    struct attention_args args;
    uint32_t caches;
    size_t cache_bytes;
};

static bool parse_load(const char *text, struct load *load)
{
    for (int length = 0;; text += length + 1) {
        uint32_t count = 0;
        struct sequence each = {0};
        // NOLINTNEXTLINE(cert-err34-c): the widths rule out an overflow.
        if (sscanf(text, "%4ux%6ux%6u%n", &count, &each.rows, &each.keys, &length) != 3) return false;
        if (count == 0 || count > MOST_SEQUENCES - load->count || each.rows == 0 || each.rows > each.keys ||
            each.keys > MOST_KEYS || count * each.rows > MOST_ROWS - load->rows)
            return false;
        for (uint32_t i = 0; i < count; i++) load->sequences[load->count++] = each;
        load->rows += count * each.rows;
        load->blocks += count * DIVIDE_UP(each.keys, TOKENS_PER_BLOCK);
        load->longest = MAX(load->longest, each.keys);
        if (text[length] != '+') return text[length] == '\0';
    }
}

static const void *hand_over(const struct bench *bench, void *host, size_t bytes)
{
    void *memory = bench_allocate(bench, bytes);
    bench_upload(bench, memory, host, bytes);
    free(host);
    return memory;
}

static struct batch upload_batch(const struct bench *bench, const struct load *load)
{
    const uint32_t stride = DIVIDE_UP(load->longest, TOKENS_PER_BLOCK);
    struct batch batch = {.position_limit = load->longest, .tables.block_stride = stride};
    struct batch_row *rows = NEW_ARRAY(struct batch_row, load->rows);
    struct batch_run *runs = NEW_ARRAY(struct batch_run, load->rows);
    uint32_t *blocks = NEW_ARRAY(uint32_t, (size_t)load->count * stride), next_block = 0;
    for (uint32_t slot = 0; slot < load->count; slot++) {
        const struct sequence each = load->sequences[slot];
        for (uint32_t i = 0; i * TOKENS_PER_BLOCK < each.keys; i++) blocks[slot * stride + i] = next_block++;
        for (uint32_t i = 0; i < each.rows; i++) {
            if (i % RUN_MAX_ROWS == 0)
                runs[batch.run_count++] =
                    (struct batch_run){batch.row_count, MIN(each.rows - i, RUN_MAX_ROWS)};
            rows[batch.row_count++] = (struct batch_row){slot, each.keys - each.rows + i};
        }
    }
    batch.rows = hand_over(bench, rows, load->rows * sizeof *rows);
    batch.runs = hand_over(bench, runs, load->rows * sizeof *runs);
    batch.tables.blocks = hand_over(bench, blocks, sizeof *blocks * load->count * stride);
    return batch;
}

static void attend(void *context)
{
    const struct attention_run *run = context;
    struct attention_args args = run->args;
    for (uint32_t i = 0; i < run->caches; i++) {
        args.cache.blocks = (char *)run->args.cache.blocks + i * run->cache_bytes;
        run->backend->ops->attention(run->backend, &args);
    }
}

static struct attention_run prepare(const struct bench *bench, const struct load *load)
{
    struct backend *backend = bench->backend;
    const struct head_shape heads = bench->size->model->heads;
    const struct backend_demand demand = {.rows = load->rows,
                                          .query_heads = heads.queries,
                                          .head_size = heads.size,
                                          .context_tokens = load->longest};
    struct error err;
    require_success(backend->ops->reserve(backend, &demand, &err), &err);
    const size_t block_bytes = backend->ops->kv_block_bytes(backend, heads, &err);
    const size_t cache_bytes = block_bytes * load->blocks,
                 numbers = (size_t)load->rows * heads.queries * heads.size;
    const uint32_t caches = (uint32_t)MIN(DIVIDE_UP(bench->size->uncached_bytes, cache_bytes), MOST_CACHES);
    const struct attention_args args = {
        .out = bench_allocate(bench, numbers * sizeof(uint16_t)),
        .out_stride = heads.queries * heads.size,
        .queries = bench_upload_random(bench, 1, numbers),
        .cache = {bench_upload_random(bench, 0, caches * cache_bytes / sizeof(uint16_t)), block_bytes},
        .heads = heads,
        .scale = 1,
        .batch = upload_batch(bench, load),
    };
    return (struct attention_run){backend, args, caches, cache_bytes};
}

bool bench_attention(const struct bench *bench, const char *text, struct error *err)
{
    struct load load = {0};
    if (!parse_load(text, &load))
        return error_set(
            err, ERROR_INVALID,
            "--load %s: must be SEQUENCESxROWSxKEYS, joined by +, within %d sequences, %d rows and %d keys",
            text, MOST_SEQUENCES, MOST_ROWS, MOST_KEYS);
    struct attention_run run = prepare(bench, &load);
    const double seconds = best_seconds(bench, attend, &run) / run.caches;
    printf(
        "{\"check\": \"attention %s\", \"us\": %.1f, \"us_without_wgmma\": %.1f, \"memory_share\": %.3f}\n",
        text, seconds * 1e6, best_seconds_without_wgmma(bench, attend, &run) / run.caches * 1e6,
        (double)run.cache_bytes / seconds / bench->limits.bytes_per_second);

    const struct batch *batch = &run.args.batch;
    const void *const held[] = {run.args.out, run.args.queries, run.args.cache.blocks,
                                batch->rows,  batch->runs,      batch->tables.blocks};
    for (size_t i = 0; i < COUNT_OF(held); i++) bench->backend->ops->release(bench->backend, (void *)held[i]);
    return true;
}
