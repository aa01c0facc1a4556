/* The sampler alone. Normal logits are a hard case for top_p, which keeps thousands of them. */
#include <stdio.h>

#include "common/memory.h"
#include "common/numbers.h"
#include "tests/bench/gpu/bench.h"
#include "tests/unit/worker/llama_spec.h"

enum { CALLS_PER_GRAPH = 8, ROWS_PER_STREAM = 8 };

static const struct setting {
    const char *name;
    uint32_t top_k;
    float top_p;
    uint32_t mode, top;
    bool masked;
} settings[] = {
    {"greedy, token only", 1, 1, REPORT_TOKEN_ONLY, .top = 0},
    {"unfiltered, logprob", 0, 1, REPORT_RAW_LOGPROBS, .top = 0},
    {"masked, logprob", 0, 1, REPORT_RAW_LOGPROBS, .masked = true},
    {"top_k, top_p, top 20", 50, 0.95F, REPORT_PROCESSED_LOGPROBS, .top = 20},
    {"top_p, top 200", 0, 0.95F, REPORT_RAW_LOGPROBS, .top = 200},
};

struct sampler_load {
    const struct bench *bench;
    struct sample_args args;
};

static uint32_t mask_words(const struct bench *bench)
{
    return DIVIDE_UP(bench->size->model->vocabulary, MASK_WORD_IDS);
}

/* It allows every other id. */
static uint32_t *upload_mask(const struct bench *bench)
{
    const size_t bytes = mask_words(bench) * sizeof(uint32_t);
    uint32_t *staged = memset(NEW_ARRAY(uint32_t, mask_words(bench)), 0x55, bytes);
    uint32_t *mask = bench_allocate(bench, bytes);
    bench_upload(bench, mask, staged, bytes);
    free(staged);
    return mask;
}

static void run_sampler(void *context)
{
    const struct sampler_load *load = context;
    struct backend *backend = load->bench->backend;
    for (uint32_t call = 0; call < CALLS_PER_GRAPH; call++) backend->ops->sample(backend, &load->args);
}

static double seconds_for(struct sampler_load *load, const struct setting *setting, uint32_t row_count)
{
    const struct bench *bench = load->bench;
    const struct report_shape shape = {.top = setting->top};
    struct sample_row *rows = NEW_ARRAY(struct sample_row, row_count);
    for (uint32_t row = 0; row < row_count; row++)
        rows[row] = (struct sample_row){.seed_low = row,
                                        .sampling = {.repetition_penalty = 1,
                                                     .temperature = 1,
                                                     .top_k = setting->top_k,
                                                     .top_p = setting->top_p},
                                        .constraint.count = setting->masked ? mask_words(bench) : 0,
                                        .mode = setting->mode,
                                        .shape = shape,
                                        .report_first = row * report_words(shape)};
    void *device_rows = bench_allocate(bench, row_count * sizeof *rows);
    bench_upload(bench, device_rows, rows, row_count * sizeof *rows);
    free(rows);

    load->args.rows = device_rows;
    load->args.row_count = row_count;
    load->args.reports = bench_allocate(bench, sizeof(uint32_t) * row_count * report_words(shape));
    const double seconds = best_seconds(bench, run_sampler, load) / CALLS_PER_GRAPH;
    bench->backend->ops->release(bench->backend, load->args.reports);
    bench->backend->ops->release(bench->backend, device_rows);
    return seconds;
}

static float *upload_logits(const struct bench *bench, size_t count)
{
    float *staged = NEW_ARRAY(float, count), *logits = bench_allocate(bench, count * sizeof(float));
    for (size_t i = 0; i < count; i++) staged[i] = 3 * random_normal(i);
    bench_upload(bench, logits, staged, count * sizeof(float));
    free(staged);
    return logits;
}

void bench_sampler(const struct bench *bench)
{
    struct backend *backend = bench->backend;
    const uint32_t vocabulary = bench->size->model->vocabulary,
                   most_rows = ROWS_PER_STREAM * bench->size->streams;
    const struct backend_demand demand = {.sample_rows = most_rows, .vocabulary = vocabulary};
    struct error err;
    require_success(backend->ops->reserve(backend, &demand, &err), &err);
    float *logits = upload_logits(bench, (size_t)most_rows * vocabulary);
    uint32_t *tokens = bench_allocate(bench, 2 * sizeof *tokens), *mask = upload_mask(bench);
    struct sampler_load load = {bench,
                                {.logits = logits,
                                 .logits_stride = vocabulary,
                                 .lists = mask,
                                 .vocabulary = vocabulary,
                                 .tables.tokens = tokens}};

    printf("\nThe sampler, on %u logits a row.\n%-22s %10s %5u rows us\n", vocabulary, "settings", "1 row us",
           most_rows);
    for (const struct setting *setting = settings; setting < settings + COUNT_OF(settings); setting++)
        printf("%-22s %10.1f %13.1f\n", setting->name, 1e6 * seconds_for(&load, setting, 1),
               1e6 * seconds_for(&load, setting, most_rows));
    backend->ops->release(backend, logits);
    backend->ops->release(backend, tokens);
    backend->ops->release(backend, mask);
}
