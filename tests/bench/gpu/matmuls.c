/* Each matmul shape of the model beside cuBLASLt, on the same numbers. Both go round several copies of the
 * weights, so that these come from memory as a model's do. Then the same for one share of eight ranks. Or
 * each shape in each format of weights, beside bf16. */
#include <math.h>
#include <stdio.h>

#include "common/memory.h"
#include "kernels/cuda/self_test.h"
#include "tests/bench/gpu/cublaslt.h"
#include "tests/unit/worker/llama_spec.h"

enum { FEWEST_COPIES = 2, MOST_COPIES = 64, MOST_RANKS = 8, MATRICES = 5 };

struct contest {
    const struct bench *bench;
    const char *name;
    uint32_t outputs, inputs;
    uint32_t ranks; /* Of which the first one's share is multiplied. */
    const struct weight_format *format;
    uint32_t rows, copies;
    struct matrix *packed[MOST_COPIES];
    void *plain[MOST_COPIES];
    void *in;
    float *ours, *theirs;
    struct yardstick *yardstick;
};

static void prepare(struct contest *contest, uint32_t most_rows)
{
    const struct bench *bench = contest->bench;
    struct backend *backend = bench->backend;
    const struct matrix_shape shape =
        shape_in_format((struct matrix_shape){contest->outputs, contest->inputs,
                                              .whole_outputs = contest->outputs * contest->ranks},
                        contest->format);
    const size_t count = (size_t)shape.outputs * shape.inputs, in_count = (size_t)most_rows * shape.inputs;
    const size_t copies = DIVIDE_UP(bench->size->uncached_bytes, count * (size_t)contest->format->bits / 8);
    contest->copies = (uint32_t)MIN(MAX(copies, FEWEST_COPIES), MOST_COPIES);

    const struct backend_demand demand = {.rows = most_rows, .matmul_outputs = shape.outputs};
    struct error err;
    require_success(backend->ops->reserve(backend, &demand, &err), &err);
    const bool plain = shape.format == MATRIX_PLAIN;
    void *staged = plain ? NEW_ARRAY(uint16_t, count) : self_test_weights(&shape, &(uint32_t){1});
    for (uint32_t copy = 0; copy < contest->copies; copy++) {
        contest->plain[copy] = plain ? bench_upload_random(bench, copy, count) : NULL;
        if (plain) fill_with_weights(staged, copy, count);
        contest->packed[copy] = backend->ops->matrix_create(backend, &shape, &err);
        require_success(contest->packed[copy], &err);
        backend->ops->matrix_fill(backend, contest->packed[copy], 0, 0, shape.outputs, staged);
    }
    contest->in = bench_upload_random(bench, count, in_count);
    contest->ours = bench_allocate(bench, sizeof(float) * most_rows * shape.outputs);
    contest->theirs = bench_allocate(bench, sizeof(float) * most_rows * shape.outputs);
    free(staged);
}

static void clear_away(struct contest *contest)
{
    struct backend *backend = contest->bench->backend;
    for (uint32_t copy = 0; copy < contest->copies; copy++) {
        backend->ops->matrix_destroy(backend, contest->packed[copy]);
        backend->ops->release(backend, contest->plain[copy]);
    }
    backend->ops->release(backend, contest->in);
    backend->ops->release(backend, contest->ours);
    backend->ops->release(backend, contest->theirs);
}

static void run_ours(void *context)
{
    const struct contest *contest = context;
    struct backend *backend = contest->bench->backend;
    for (uint32_t copy = 0; copy < contest->copies; copy++)
        backend->ops->matmul(backend, &(struct matmul_args){.out = contest->ours,
                                                            .out_stride = contest->outputs,
                                                            .in = contest->in,
                                                            .weights = contest->packed[copy],
                                                            .rows = contest->rows,
                                                            .epilogue = EPILOGUE_STORE});
}

static void run_theirs(void *context)
{
    const struct contest *contest = context;
    for (uint32_t copy = 0; copy < contest->copies; copy++)
        yardstick_multiply(contest->yardstick, contest->theirs, contest->in, contest->plain[copy]);
}

/* The last rows differ by at most a hundredth of their length. */
static bool results_agree(const struct contest *contest)
{
    const size_t count = contest->outputs, last_row = (contest->rows - 1) * count;
    float *ours = NEW_ARRAY(float, 2 * count), *theirs = ours + count;
    bench_download(contest->bench, ours, contest->ours + last_row, count * sizeof(float));
    bench_download(contest->bench, theirs, contest->theirs + last_row, count * sizeof(float));
    double distance = 0, length = 0;
    for (size_t i = 0; i < count; i++) {
        distance = hypot(distance, ours[i] - theirs[i]);
        length = hypot(length, theirs[i]);
    }
    free(ours);
    return distance < 0.01 * length;
}

/* The ratio is our speed over cuBLASLt's. */
static bool print_comparison(struct contest *contest, double our_seconds)
{
    const struct bench *bench = contest->bench;
    contest->yardstick = yardstick_create(bench, contest->rows, contest->outputs, contest->inputs);
    run_theirs(contest); /* Whatever cuBLASLt does only once stays out of the graph. */
    const double seconds = best_seconds(bench, run_theirs, contest) / contest->copies;
    const bool agree = results_agree(contest);
    yardstick_destroy(contest->yardstick);
    printf(", \"cublaslt_us\": %.1f, \"ratio\": %.3f, \"verdict\": \"%s\"", seconds * 1e6,
           seconds / our_seconds, agree ? "passed" : "failed");
    return agree;
}

/* Leaves the result's object open, and returns the seconds of one matmul. */
static double print_timing(struct contest *contest)
{
    const struct bench *bench = contest->bench;
    const double seconds = best_seconds(bench, run_ours, contest) / contest->copies;
    const double weights = (double)contest->outputs * contest->inputs;
    printf("{\"check\": \"matmul %s", contest->name);
    if (contest->format != WEIGHT_FORMATS) printf(" in %s", contest->format->name);
    printf(", %u x %u, %u rows\", \"us\": %.1f, \"memory_share\": %.3f, \"tflops\": %.1f", contest->outputs,
           contest->inputs, contest->rows, seconds * 1e6,
           contest->format->bits / 8 * weights / seconds / bench->limits.bytes_per_second,
           2e-12 * weights * contest->rows / seconds);
    printf(", \"us_without_wgmma\": %.1f",
           best_seconds_without_wgmma(bench, run_ours, contest) / contest->copies * 1e6);
    return seconds;
}

static struct contest contest_for(const struct bench *bench, uint32_t matrix, uint32_t ranks,
                                  const struct weight_format *format)
{
    const struct llama_sizes *model = bench->size->model;
    const struct head_shape heads = model->heads;
    const struct contest contests[MATRICES] = {
        {bench, "qkv", (heads.queries + 2 * heads.keys) * heads.size, .inputs = model->hidden},
        {bench, "output", model->hidden, .inputs = heads.queries * heads.size},
        {bench, "up", 2 * model->intermediate, .inputs = model->hidden},
        {bench, "down", model->hidden, .inputs = model->intermediate},
        {bench, "head", model->vocabulary, .inputs = model->hidden},
    };
    struct contest contest = contests[matrix];
    contest.ranks = ranks;
    contest.outputs /= ranks;
    contest.format = format;
    prepare(&contest, bench->size->prompt_tokens);
    return contest;
}

static bool measure_model(const struct bench *bench, uint32_t ranks, bool compared)
{
    bool agree = true;
    for (uint32_t matrix = 0; matrix < MATRICES; matrix++) {
        struct contest contest = contest_for(bench, matrix, ranks, WEIGHT_FORMATS);
        for (const uint32_t *rows = bench->size->row_counts; *rows; rows++) {
            contest.rows = *rows;
            const double seconds = print_timing(&contest);
            agree &= !compared || print_comparison(&contest, seconds);
            puts("}");
        }
        clear_away(&contest);
    }
    return agree;
}

bool bench_matmuls(const struct bench *bench)
{
    const bool compared = yardstick_load(bench->cublaslt);
    if (!compared)
        puts("{\"check\": \"matmuls beside cuBLASLt\", \"verdict\": \"skipped\", \"note\": \"it cannot be "
             "loaded\"}");
    const bool whole_agree = measure_model(bench, 1, compared);
    const bool shares_agree = measure_model(bench, MOST_RANKS, compared);
    bench_experts(bench, WEIGHT_FORMATS);
    return whole_agree && shares_agree;
}

/* The ratio is a format's speed over that of bf16. */
static void measure_formats(const struct bench *bench, uint32_t matrix)
{
    double plain_seconds[COUNT_OF(bench->size->row_counts)] = {0};
    for (const struct weight_format *format = WEIGHT_FORMATS; format->name; format++) {
        struct contest contest = contest_for(bench, matrix, 1, format);
        for (size_t i = 0; bench->size->row_counts[i]; i++) {
            contest.rows = bench->size->row_counts[i];
            const double seconds = print_timing(&contest);
            if (format == WEIGHT_FORMATS)
                plain_seconds[i] = seconds;
            else
                printf(", \"ratio\": %.3f", plain_seconds[i] / seconds);
            puts("}");
        }
        clear_away(&contest);
    }
}

void bench_formats(const struct bench *bench)
{
    for (uint32_t matrix = 0; matrix < MATRICES; matrix++) measure_formats(bench, matrix);
    for (const struct weight_format *format = WEIGHT_FORMATS; format->name; format++)
        if (format->for_experts) bench_experts(bench, format);
}
